// Carries out the engine's messages on one rank.
#include "engine/ranks/rank.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <mutex>
#include <new>
#include <stdexcept>
#include <utility>

#include "model/step_runner.h"

namespace outrider::ranks {
namespace {

// The copier's threads report a job themselves, since the rank's own may be in a step or waiting for the leader.
struct CopyJob {
  std::uint64_t number = 0;
  Copier::Direction direction{};
  std::vector<Copier::Copy> copies;
  std::vector<RankMemory::Shared> held;
  std::mutex mutex;  // guards the members from here on
  std::size_t ended = 0;
  std::string error;
};

Address address_of(const std::byte* pointer) { return reinterpret_cast<Address>(pointer); }

}  // namespace

void Rank::obey(std::string_view message) {
  Reader reader(message);
  ops::Device& device = loaded_->device();
  Address to = 0;
  Address from = 0;
  std::size_t bytes = 0;
  switch (reader.next<Topic>()) {
    case Topic::Allocate:
      allocate(reader);
      break;
    case Topic::Free:
      free(reader.next<Address>());
      break;
    case Topic::Upload:
      reader(to);
      upload(to, reader.view());
      break;
    case Topic::Copy:
      reader(to, from, bytes);
      copy(to, from, bytes);
      break;
    case Topic::Zero:
      reader(to, bytes);
      memory_.for_each(to, bytes, [&](std::size_t, std::byte* data, std::size_t count) { device.zero(data, count); });
      break;
    case Topic::StartCopies:
      start_copies(reader);
      break;
    case Topic::AddHandles:
      add_handles(reader);
      break;
    case Topic::Run:
      run(reader);
      break;
    case Topic::KeepPaths:
      keep_paths(reader);
      break;
    case Topic::FillSharedBlock:
      fill_shared_block();
      break;
    case Topic::Plan:
      make_plan();
      break;
    case Topic::Finish:
      device.wait();
      team_.gather("");
      break;
    default:
      throw std::logic_error("a rank got a message out of turn");
  }
  copier_->poll();
}

// A lack of memory is no failure of the rank's, since the engine may do without.
void Rank::allocate(Reader& message) {
  Address start = 0;
  MemoryKind kind{};
  std::size_t bytes = 0;
  std::vector<Elements> runs;
  message(start, kind, bytes, runs);
  std::string error;
  try {
    memory_.add(start, std::make_shared<Allocation>(loaded_->device(), kind, start, bytes, std::move(runs), gaps_));
  } catch (const ops::OutOfMemory& lack) {
    error = lack.what();
  } catch (const std::bad_alloc&) {
    error = "the host is out of memory";
  }
  allocation_error_.clear();
  const std::vector<std::string> errors = team_.gather(error);
  for (int rank = 0; rank < std::ssize(errors); ++rank) {
    if (!errors[rank].empty()) allocation_error_ = fmt::format("on {}, {}", team_.name(rank), errors[rank]);
  }
}

void Rank::upload(Address to, std::span<const std::byte> from) {
  memory_.for_each(to, from.size(), [&](std::size_t offset, std::byte* data, std::size_t bytes) {
    loaded_->device().upload(data, from.subspan(offset, bytes));
  });
}

void Rank::copy(Address to, Address from, std::size_t bytes) {
  ops::Device& device = loaded_->device();
  for (const Copier::Copy& part : memory_.copies(to, from, bytes)) {
    memory_.find(from)->kind() == MemoryKind::Pageable ? device.upload(part.to, {part.from, part.bytes})
                                                       : device.copy(part.to, part.from, part.bytes);
  }
}

void Rank::start_copies(Reader& message) {
  const auto job = std::make_shared<CopyJob>();
  Copier::Urgency urgency{};
  std::vector<Copier::Copy> asked;
  message(job->number, urgency, job->direction, asked);
  for (const auto& [to, from, bytes] : asked) {
    std::ranges::copy(memory_.copies(address_of(to), address_of(from), bytes), std::back_inserter(job->copies));
    job->held.insert(job->held.end(), {memory_.find(address_of(to)), memory_.find(address_of(from))});
  }
  if (job->copies.empty()) return team_.report_copies(job->number, "");
  const auto task = [job, &team = team_](const Copier::Lane& lane, std::size_t index) {
    std::string error;
    try {
      lane.copy(job->direction, job->copies[index]);
    } catch (const std::exception& problem) {
      error = problem.what();
    }
    const std::scoped_lock lock(job->mutex);
    if (job->error.empty()) job->error = error;
    if (++job->ended < job->copies.size()) return;
    job->held.clear();
    team.report_copies(job->number, job->error);
  };
  // Only a lost device keeps the tasks from running.
  copier_->submit(urgency, job->copies.size(), task, [](const std::string& error) {
    if (!error.empty()) throw ops::DeviceLost(error);
  });
}

// An array that only the leader has, or that is gone already, is never named in a step.
void Rank::add_handles(Reader& message) {
  for (const auto& [data, element_bytes] : message.next<std::vector<ops::HandleTable::Array>>()) {
    const RankMemory::Shared allocation = memory_.find(address_of(data));
    loaded_->model().handles().add(allocation ? allocation->at(address_of(data)).data : nullptr, element_bytes);
  }
}

void Rank::run(Reader& message) {
  StepRunner::Network network{};
  int shortlist = 0;
  message(network, shortlist, step_.kind, step_.cache, step_.rows, step_.sequences, step_.draws, step_.snapshots);
  team_.count_step();
  Model& model = loaded_->model();
  if (network == StepRunner::Network::Target) last_step_ = model.run(step_);
  if (network == StepRunner::Network::Mtp) last_step_ = model.run_mtp(step_, shortlist);
  if (network == StepRunner::Network::Block) last_step_ = model.run_block(step_, shortlist);
}

void Rank::keep_paths(Reader& message) {
  const auto sent = message.next<std::vector<SentPath>>();
  std::vector<AcceptedPath> paths;
  paths.reserve(sent.size());
  for (const SentPath& path : sent) paths.push_back({path.memory, path.start, std::span(path.rows).first(path.length)});
  loaded_->model().keep_paths(paths);
}

}  // namespace outrider::ranks

#include "engine/ranks/all_ranks.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <stdexcept>
#include <utility>

#include "engine/ranks/pieces.h"

namespace outrider::ranks {
namespace {

// A prefill step is cut into this many pieces for each rank, as long as a piece keeps its device busy.
constexpr int kPiecesForEachRank = 2;
constexpr int kLeastGpuPiece = 512;

std::size_t header_bytes() { return sysconf(_SC_PAGESIZE); }

std::string run_message(StepRunner::Network network, const ops::Step& step, int shortlist) {
  return pack(Topic::Run, network, shortlist, step.kind, step.cache, step.rows, step.sequences, step.draws,
              step.snapshots);
}

}  // namespace

// It lies in the page before the addresses, since a Buffer's deleter is given nothing else.
struct AllRanks::Reservation {
  AllRanks* owner;
  std::size_t bytes;
};

void AllRanks::refuse() { throw std::logic_error("this needs one rank's own device"); }

std::string AllRanks::name() const { return fmt::format("{} ranks led by {}", team_.ranks(), device_.name()); }

// The last check matters most: after an abort, the leader's device ends its step with meaningless draws.
void AllRanks::do_own(const std::function<void()>& work, bool timed) {
  team_.check();
  try {
    std::optional<Team::Busy> busy;
    if (timed) busy.emplace(team_);
    work();
  } catch (const std::exception& error) {
    team_.fail(error);
  }
  team_.check();
}

void AllRanks::tell(const std::string& message, bool timed) {
  const auto work = [&] {
    team_.post(message);
    own_.obey(message);
  };
  do_own(work, timed);
}

ops::Buffer AllRanks::allocate_on_ranks(MemoryKind kind, std::size_t bytes, const std::vector<Elements>& runs) {
  // The address just past the end counts as part of it, so it must not be ordinary memory.
  const std::size_t reserved = header_bytes() + bytes + 1;
  void* const header = mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (header == MAP_FAILED || mprotect(header, header_bytes(), PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  new (header) Reservation{this, reserved};
  ops::Buffer buffer(static_cast<std::byte*>(header) + header_bytes(), release);
  tell(pack(Topic::Allocate, buffer.get(), kind, bytes, runs));
  if (own_.allocation_error().empty()) return buffer;
  if (kind == MemoryKind::Pageable) throw std::bad_alloc();
  if (kind == MemoryKind::Pinned) throw ops::CannotPin(own_.allocation_error());
  throw ops::OutOfMemory(own_.allocation_error());
}

// The addresses stay reserved until every rank has been told, so that none hears of their next use first.
void AllRanks::release(std::byte* start) {
  std::byte* const header = start - header_bytes();
  const auto [owner, bytes] = *reinterpret_cast<Reservation*>(header);
  owner->team_.post(pack(Topic::Free, start));
  owner->own_.free(reinterpret_cast<Address>(start));
  munmap(header, bytes);
}

void AllRanks::upload(std::byte* to, std::span<const std::byte> from) {
  own_.has(from.data()) ? copy(to, from.data(), from.size()) : tell(pack(Topic::Upload, to, from));
}

void AllRanks::copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  own_.has(to) ? tell(pack(Topic::Copy, to, from, bytes)) : device_.copy(to, from, bytes);
}

std::function<void()> AllRanks::start_copies(Copier::Urgency urgency, Copier::Direction direction,
                                             std::span<const Copier::Copy> copies) {
  const std::uint64_t job = copy_jobs_++;
  try {
    tell(pack(Topic::StartCopies, job, urgency, direction, copies));
  } catch (const ops::DeviceLost&) {  // NOLINT(bugprone-empty-catch)
    // The wait throws the same, which is where a Copier expects it.
  }
  return [this, job] {
    if (const std::string error = team_.await_copies(job); !error.empty()) throw std::runtime_error(error);
  };
}

void AllRanks::share_handles(const ops::HandleTable& handles) {
  const auto added = std::span(handles.arrays()).subspan(std::exchange(shared_arrays_, handles.arrays().size()));
  if (!added.empty()) tell(pack(Topic::AddHandles, added));
}

void AllRanks::expect_images(Model& model) {
  const std::size_t row_bytes = sizeof(float) * model.config().width;
  image_rows_ = allocate(model.options().max_prefill_rows * row_bytes);
  image_row_ = model.handles().add(image_rows_.get(), row_bytes);
}

// The tower runs on the leader alone, so its rows travel with each step that reads them.
ops::Step AllRanks::with_shared_images(ops::Step step, const ops::HandleTable& handles) {
  const std::size_t row_bytes = handles.arrays()[image_row_.array].element_bytes;
  std::vector<std::byte> values;
  for (int first = 0, end = 1; first < std::ssize(step.rows); first = end++) {
    if (!step.rows[first].embedding) continue;
    const std::byte* const start = handles.address(step.rows[first].embedding);
    const auto follows = [&](int row) {
      return handles.address(step.rows[row].embedding) == start + (row - first) * row_bytes;
    };
    while (end < std::ssize(step.rows) && follows(end)) ++end;
    values.resize((end - first) * row_bytes);
    do_own([&] { device_.download(values, start); });
    tell(pack(Topic::Upload, handles.address(image_row_.at(first)), std::span<const std::byte>(values)));
    for (int row = first; row < end; ++row) step.rows[row].embedding = image_row_.at(row);
  }
  return step;
}

// Offloaded experts cross the bus once for each piece, which would cost more than the overlap gains.
int AllRanks::piece_rows(int rows) const {
  if (own_.loaded().model().options().shard.split != Split::Layers || own_.any_offloads()) return rows;
  const int even = pages_for(rows / (kPiecesForEachRank * team_.ranks())) * ops::kPageTokens;
  return std::max(even, device_.traits().batches_cheaply ? kLeastGpuPiece : ops::kPageTokens);
}

// The followers get all the pieces first, so that those with the early layers can run ahead.
std::vector<ops::Drawn> AllRanks::run_in_pieces(const ops::Step& step) {
  std::vector<std::string> messages;
  for (const ops::Step& piece : cut_into_pieces(step, piece_rows(static_cast<int>(step.rows.size())))) {
    team_.post(messages.emplace_back(run_message(Network::Target, piece, 0)));
  }
  std::vector<ops::Drawn> drawn;
  for (const std::string& message : messages) {
    do_own([&] {
      own_.obey(message);
      const std::span<const ops::Drawn> own = device_.wait_for(own_.last_step());
      drawn.insert(drawn.end(), own.begin(), own.end());
    });
  }
  return drawn;
}

ops::StepId AllRanks::run(Network network, const ops::Step& step, int shortlist, const ops::HandleTable& handles) {
  share_handles(handles);
  std::optional<ops::Step> with_images;
  if (std::ranges::any_of(step.rows, [](const ops::Row& row) { return static_cast<bool>(row.embedding); })) {
    with_images = with_shared_images(step, handles);
  }
  const ops::Step& shared = with_images ? *with_images : step;
  const auto rows = static_cast<int>(step.rows.size());
  Queued& queued = queue_[steps_ % queue_.size()];
  queued = {};
  if (network == Network::Target && step.kind == ops::StepKind::Prefill && piece_rows(rows) < rows) {
    queued.drawn = run_in_pieces(shared);
  } else {
    tell(run_message(network, shared, shortlist));
  }
  queued.own = own_.last_step();
  return steps_++;
}

void AllRanks::keep_paths(std::span<const AcceptedPath> paths, const ops::HandleTable& handles) {
  share_handles(handles);
  std::vector<SentPath> sent;
  for (const auto& [memory, start, rows] : paths) {
    SentPath& path = sent.emplace_back(SentPath{memory, start, static_cast<int>(rows.size())});
    path.memory.page_ids = nullptr;
    std::ranges::copy(rows, path.rows.begin());
  }
  tell(pack(Topic::KeepPaths, sent));
}

std::span<const ops::Drawn> AllRanks::wait_for(ops::StepId step) {
  const Queued& queued = queue_[step % queue_.size()];
  std::span<const ops::Drawn> drawn;
  do_own([&] { drawn = device_.wait_for(queued.own); });
  return queued.drawn ? *queued.drawn : drawn;
}

std::span<const ops::Drawn> AllRanks::wait() {
  const Queued& last = queue_[(steps_ + queue_.size() - 1) % queue_.size()];
  std::span<const ops::Drawn> drawn;
  do_own([&] { drawn = device_.wait(); });
  return last.drawn ? *last.drawn : drawn;
}

}  // namespace outrider::ranks

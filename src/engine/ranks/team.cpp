#include "engine/ranks/team.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "ops/collectives.h"
#include "ops/device.h"

namespace outrider::ranks {
namespace {

constexpr std::chrono::milliseconds kBeat{500};
constexpr std::chrono::seconds kVerdictTime{2};
constexpr int kWarmUpPatience = 10;

// Gives false once it is asked to stop.
bool rest(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, kBeat, [] { return false; });
  return !stop.stop_requested();
}

}  // namespace

Team::Team(int rank, int ranks, std::chrono::seconds timeout) : rank_(rank), ranks_(ranks), timeout_(timeout) {
  if (rank == 0) watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

Team::~Team() {
  {
    const std::scoped_lock lock(mutex_);
    ending_ = true;
  }
  for (const auto& [rank, link] : links_) link.socket.shut_down();
  watcher_ = {};
  // A reader may still be telling the other links of a failure.
  for (auto& [rank, link] : links_) link.reader = {};
}

void Team::add(int rank, const std::string& where, Socket socket) {
  const std::scoped_lock lock(mutex_);
  Link& link = links_[rank];
  link.name = where.empty() ? fmt::format("rank {}", rank) : fmt::format("rank {} ({})", rank, where);
  link.socket = std::move(socket);
  link.socket.limit_silence(timeout_);
  link.reader = std::jthread([this, &link] { read(link); });
  link.beater = std::jthread([this, &link](const std::stop_token& stop) { beat(link, stop); });
}

std::string Team::name(int rank) const { return has(rank) ? links_.at(rank).name : fmt::format("rank {}", rank); }

std::vector<Team::Link*> Team::all_links() {
  const std::scoped_lock lock(mutex_);
  std::vector<Link*> all;
  all.reserve(links_.size());
  for (auto& [rank, link] : links_) all.push_back(&link);
  return all;
}

void Team::send(Link& link, const std::string& message) {
  const std::scoped_lock lock(link.sending);
  try {
    link.socket.send(message);
  } catch (const Disconnected&) {
    // The reader then names the fault, after any last words that are still to be read.
    link.socket.shut_down();
  }
}

void Team::post(const std::string& message) {
  for (Link* link : all_links()) send(*link, message);
}

void Team::beat(Link& link, const std::stop_token& stop) {
  while (rest(stop)) send(link, pack(Topic::Heartbeat, steps_.load()));
}

// Says whether more is to come.
bool Team::handle(Link& link, std::string message) {
  Reader reader(message);
  const auto topic = reader.next<Topic>();
  if (topic == Topic::Heartbeat) {
    link.steps = reader.next<std::uint64_t>();
  } else if (topic == Topic::Failed) {
    fail(reader.next<std::string>());
  } else if (topic == Topic::Copied) {
    const auto job = reader.next<std::uint64_t>();
    count_copies(job, reader.next<std::string>());
  } else {
    const std::scoped_lock lock(mutex_);
    link.queue.push_back(std::move(message));
    changed_.notify_all();
  }
  return topic != Topic::Stop;
}

void Team::read(Link& link) {
  try {
    while (handle(link, link.socket.receive())) {
    }
  } catch (const Disconnected& error) {
    link.socket.shut_down();
    fail(fmt::format("{} {}", link.name, error.what()));
  } catch (const std::exception& error) {
    link.socket.shut_down();
    fail(fmt::format("{}: {}", link.name, error.what()));
  }
  const std::scoped_lock lock(mutex_);
  link.open = false;
  changed_.notify_all();
}

// It waits longer than the readers do, since a silent rank is the likelier cause and they know which.
void Team::watch(const std::stop_token& stop) {
  while (rest(stop)) {
    const auto limit = warm_ ? timeout_ + std::max(timeout_ / 4, kVerdictTime) : kWarmUpPatience * timeout_;
    if (busy_since_.load() > Clock::now() - limit) continue;
    std::vector<std::string> all{"rank 0"};
    std::vector<std::string> behind;
    for (const Link* link : all_links()) {
      all.push_back(link->name);
      if (link->steps < steps_) behind.push_back(link->name);
    }
    return fail(fmt::format("a step has not ended on {} for {} s; if the machines are only slow, raise --rank-timeout",
                            fmt::join(behind.empty() ? all : behind, " and "), limit.count()));
  }
}

std::string Team::take(int rank) {
  std::unique_lock lock(mutex_);
  std::deque<std::string>& queue = links_.at(rank).queue;
  changed_.wait(lock, [&] { return failure_ || !queue.empty(); });
  if (failure_) throw ops::DeviceLost(*failure_);
  std::string message = std::move(queue.front());
  queue.pop_front();
  return message;
}

bool Team::has_message(int rank) {
  const std::scoped_lock lock(mutex_);
  return !links_.at(rank).queue.empty();
}

std::vector<std::string> Team::gather(const std::string& note) {
  if (rank_ != 0) {
    post(pack(Topic::Note) + note);
    return {};
  }
  std::vector<std::string> notes{note};
  for (int rank = 1; rank < ranks_; ++rank) notes.push_back(take(rank).substr(sizeof(Topic)));
  return notes;
}

std::vector<std::string> Team::swap(const std::string& note) {
  std::vector<std::string> notes = gather(note);
  if (rank_ == 0) {
    post(pack(Topic::Note, notes));
    return notes;
  }
  return Reader(take(0).substr(sizeof(Topic))).next<std::vector<std::string>>();
}

void Team::report_copies(std::uint64_t job, const std::string& error) {
  rank_ == 0 ? count_copies(job, error) : post(pack(Topic::Copied, job, error));
}

void Team::count_copies(std::uint64_t job, const std::string& error) {
  const std::scoped_lock lock(mutex_);
  Copies& copies = copies_[job];
  if (copies.error.empty()) copies.error = error;
  if (++copies.reports == ranks_) changed_.notify_all();
}

std::string Team::await_copies(std::uint64_t job) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failure_ || copies_[job].reports == ranks_; });
  if (failure_) throw ops::DeviceLost(*failure_);
  return copies_.extract(job).mapped().error;
}

void Team::on_failure(OnFailure callback) {
  const std::scoped_lock lock(callback_mutex_);
  on_failure_ = std::move(callback);
}

void Team::fail(const std::string& why) {
  std::unique_lock lock(mutex_);
  if (std::exchange(failing_, true)) return changed_.wait(lock, [this] { return failure_.has_value(); });
  const bool expected = ending_;
  lock.unlock();
  // The others hear why before anything here can take the connections down.
  if (!expected) post(pack(Topic::Failed, why));
  lock.lock();
  failure_ = why;
  changed_.notify_all();
  lock.unlock();
  const std::scoped_lock calling(callback_mutex_);
  if (on_failure_ && !expected) on_failure_(why);
}

void Team::fail(const std::exception& error) {
  if (dynamic_cast<const ops::ExchangeFailed*>(&error) != nullptr) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kVerdictTime, [this] { return failure_.has_value(); });
  }
  fail(fmt::format("rank {} failed: {}", rank_, error.what()));
}

std::optional<std::string> Team::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void Team::check() const {
  if (const std::optional<std::string> why = failure()) throw ops::DeviceLost(*why);
}

void Team::dismiss() {
  std::unique_lock lock(mutex_);
  if (failure_) return;
  ending_ = true;
  lock.unlock();
  post(pack(Topic::Stop));
  lock.lock();
  changed_.wait_for(lock, timeout_, [this] {
    return std::ranges::none_of(links_, [](const auto& entry) { return entry.second.open; });
  });
}

}  // namespace outrider::ranks

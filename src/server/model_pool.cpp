#include "server/model_pool.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <exception>
#include <tuple>
#include <utility>

namespace outrider {
namespace {

// Clients retry a 503, and each attempt at a broken model would unload one that works.
constexpr std::chrono::seconds kRetryPause{30};

ApiError shutting_down() { return {503, "the server is shutting down"}; }

}  // namespace

ModelPool::ModelPool(const ServerOptions& options)
    : max_loaded_(options.max_loaded_models), idle_limit_(options.idle_unload), defaults_(options.defaults) {}

void ModelPool::open(std::vector<ModelSource> sources) {
  OwnedModel first = sources.front().load();
  const Lock lock(mutex_);
  for (ModelSource& source : sources) entries_.push_back({.source = std::move(source)});
  take_in(entries_.front(), std::move(first));
  loader_ = std::thread([this] { work(); });
}

void ModelPool::stop_loading() {
  const Lock lock(mutex_);
  stopping_ = true;
  for (Entry& entry : entries_) answer_waiters(entry, shutting_down());
}

void ModelPool::close() {
  stop_loading();
  if (loader_.joinable()) loader_.join();
  Lock lock(mutex_);
  for (Entry& entry : entries_) {
    changed_.wait(lock, [&] { return entry.users == 0; });
    if (entry.loaded) unload(entry, {}, lock);
  }
}

std::shared_ptr<const ServedModel> ModelPool::acquire(std::string_view name, const std::stop_token& gone) {
  Lock lock(mutex_);
  Entry& entry = entries_[index_of(name)];
  if (entry.loaded && !entry.leaving) {
    ++entry.users;
  } else {
    wait_for_load(entry, gone, lock);
  }
  lock.unlock();
  // The last holder may be the engine's own thread, so it only tells the loader.
  const auto release = [this, &entry](const ServedModel* copy) {
    delete copy;
    const Lock held(mutex_);
    --entry.users;
    entry.last_used = Clock::now();
    changed_.notify_all();
  };
  const std::shared_ptr<ServedModel> model(new ServedModel(entry.loaded->served), release);
  model->cancelled = gone;
  return model;
}

void ModelPool::wait_for_load(Entry& entry, const std::stop_token& gone, Lock& lock) {
  if (stopping_) throw shutting_down();
  if (entry.refusal && Clock::now() < entry.next_attempt) throw ApiError(*entry.refusal);
  Waiter waiter{.entry = &entry};
  waiters_.push_back(&waiter);
  changed_.notify_all();
  if (!changed_.wait(lock, gone, [&] { return waiter.answered; })) {
    waiters_.remove(&waiter);
    changed_.notify_all();
    throw ApiError(503, "the client left before the model was loaded");
  }
  if (waiter.refusal) throw ApiError(*waiter.refusal);
}

// The waiters count as users from now, or the next in line could have the model unloaded before they wake.
void ModelPool::answer_waiters(Entry& entry, const std::optional<ApiError>& refusal) {
  for (Waiter* waiter : waiters_) {
    if (waiter->entry != &entry) continue;
    waiter->answered = true;
    waiter->refusal = refusal;
    if (!refusal) ++entry.users;
  }
  waiters_.remove_if([](const Waiter* waiter) { return waiter->answered; });
  changed_.notify_all();
}

bool ModelPool::is_open() const {
  const Lock lock(mutex_);
  return !entries_.empty();
}

void ModelPool::check_open() const {
  if (entries_.empty()) throw ApiError(503, "the model is still loading", "loading");
}

void ModelPool::check_usable() const {
  if (const auto why = failure()) throw ApiError(503, "the engine has failed: " + *why, "engine_failed");
  const Lock lock(mutex_);
  check_open();
}

std::size_t ModelPool::index_of(std::string_view name) const {
  check_open();
  if (name.empty() || entries_.size() == 1) return 0;
  std::vector<std::string_view> known;
  for (const Entry& entry : entries_) {
    if (std::ranges::count(entry.source.names, name) > 0) return known.size();
    known.emplace_back(entry.name());
  }
  throw ApiError(404,
                 fmt::format("this server has no model {}; it has {}", name.substr(0, 100), fmt::join(known, ", ")),
                 "model_not_found", "model");
}

ModelStatus ModelPool::status_of(const Entry& entry) {
  ModelStatus status{.name = entry.name(),
                     .state = "unloaded",
                     .context_tokens = entry.context_tokens,
                     .loads = entry.loads,
                     .sees = entry.sees};
  if (entry.refusal) status.state = "failed";
  if (entry.loading) status.state = "loading";
  if (entry.loaded) {
    status.state = "loaded";
    status.engine = entry.loaded->served.generator->stats();
  }
  return status;
}

std::vector<ModelStatus> ModelPool::statuses() const {
  const Lock lock(mutex_);
  check_open();
  std::vector<ModelStatus> all(entries_.size());
  std::ranges::transform(entries_, all.begin(), status_of);
  return all;
}

ModelStatus ModelPool::status(std::string_view name) const {
  const Lock lock(mutex_);
  return status_of(entries_[index_of(name)]);
}

std::optional<std::string> ModelPool::failure() const {
  const Lock lock(mutex_);
  for (const Entry& entry : entries_) {
    if (!entry.loaded) continue;
    if (auto why = entry.loaded->served.generator->failure()) return why;
  }
  return unloaded_failure_;
}

int ModelPool::loaded_count() const {
  return static_cast<int>(std::ranges::count_if(entries_, [](const Entry& entry) { return entry.loaded.has_value(); }));
}

// Marks the model that must go before the first waiter's can load, if one must: an idle one if there is any, and of
// those the least recently used.
ModelPool::Entry* ModelPool::choose_leaver() {
  Entry* leaver = nullptr;
  const Entry* wanted = waiters_.empty() ? nullptr : waiters_.front()->entry;
  if (wanted != nullptr && !wanted->loaded && loaded_count() >= (wanted->loads_alone ? 1 : max_loaded_)) {
    leaver = &*std::ranges::min_element(entries_, {}, [](const Entry& entry) {
      return std::tuple(!entry.loaded, entry.users > 0, !entry.leaving, entry.last_used);
    });
  }
  for (Entry& entry : entries_) entry.leaving = &entry == leaver;
  return leaver;
}

ModelPool::Entry* ModelPool::longest_idle() {
  Entry* found = nullptr;
  for (Entry& entry : entries_) {
    if (entry.loaded && entry.users == 0 && (found == nullptr || entry.last_used < found->last_used)) found = &entry;
  }
  return found;
}

void ModelPool::take_in(Entry& entry, OwnedModel model) const {
  model.served.name = entry.name();
  model.served.defaults = defaults_;
  entry.context_tokens = model.served.generator->context_tokens();
  entry.sees = model.served.generator->sees();
  entry.loaded = std::move(model);
  entry.refusal.reset();
  entry.last_used = Clock::now();
  ++entry.loads;
}

void ModelPool::load(Entry& entry, Lock& lock) {
  entry.loading = true;
  lock.unlock();
  spdlog::info("loading {} for a request", entry.name());
  std::optional<OwnedModel> model;
  std::string why;
  try {
    model = entry.source.load();
  } catch (const std::exception& error) {
    why = error.what();
  }
  lock.lock();
  entry.loading = false;
  if (model) {
    take_in(entry, std::move(*model));
    return answer_waiters(entry, {});
  }
  entry.loads_alone = loaded_count() > 0;
  if (entry.loads_alone) {
    return spdlog::warn("{} did not load beside other models, so it will be tried alone: {}", entry.name(), why);
  }
  entry.refusal = ApiError(503, fmt::format("{} could not be loaded: {}", entry.name(), why), "load_failed");
  entry.next_attempt = Clock::now() + kRetryPause;
  spdlog::error("{}", entry.refusal->what());
  answer_waiters(entry, entry.refusal);
}

void ModelPool::unload(Entry& entry, std::string_view why, Lock& lock) {
  if (!unloaded_failure_) unloaded_failure_ = entry.loaded->served.generator->failure();
  std::optional<OwnedModel> model = std::exchange(entry.loaded, {});
  lock.unlock();
  model.reset();
  if (!why.empty()) spdlog::info("unloaded {}, {}", entry.name(), why);
  lock.lock();
}

void ModelPool::work() {
  Lock lock(mutex_);
  while (!stopping_) {
    Entry* leaver = choose_leaver();
    Entry* idle = idle_limit_.count() > 0 ? longest_idle() : nullptr;
    if (leaver != nullptr && leaver->users == 0) {
      unload(*leaver, "to make room", lock);
    } else if (leaver == nullptr && !waiters_.empty()) {
      Entry& wanted = *waiters_.front()->entry;
      wanted.loaded ? answer_waiters(wanted, {}) : load(wanted, lock);
    } else if (idle == nullptr) {
      changed_.wait(lock);
    } else if (const Clock::time_point due = idle->last_used + idle_limit_; Clock::now() < due) {
      changed_.wait_until(lock, due);
    } else {
      unload(*idle, "which was idle", lock);
    }
  }
}

}  // namespace outrider

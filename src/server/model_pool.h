// The models of a server. One thread loads each when a request names it, and unloads it when it has been idle or
// another needs its room. A model is never unloaded under a request.
#pragma once

#include <chrono>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "server/api_error.h"
#include "server/server.h"

namespace outrider {

struct ModelStatus {
  std::string name;
  std::string_view state;             // loaded, loading, unloaded or failed
  std::optional<int> context_tokens;  // as of its last load, since it depends on the memory that is free
  std::optional<EngineStats> engine;  // while it is loaded
  int loads = 0;
  std::optional<bool> sees;  // as of its last load
};

// Any thread may call it. Until open() has returned, whatever needs a model throws a 503.
class ModelPool {
 public:
  explicit ModelPool(const ServerOptions& options);
  ModelPool(const ModelPool&) = delete;
  ModelPool& operator=(const ModelPool&) = delete;
  ~ModelPool() { close(); }

  // Loads the first model on this thread, and throws if that fails.
  void open(std::vector<ModelSource> sources);
  // Refuses the requests that wait for a model, and all later ones.
  void stop_loading();
  // Waits for a load that has begun and for the models' users, and unloads all.
  void close();

  // Waits until the model is loaded, and gives a copy that keeps it so. An empty name is the first model's, and a lone
  // model answers to any. Throws a 404 for an unknown name, and a 503 if the load fails or the client has `gone`.
  std::shared_ptr<const ServedModel> acquire(std::string_view name, const std::stop_token& gone);

  [[nodiscard]] bool is_open() const;
  // Throws a 503 if no request can be served now.
  void check_usable() const;
  [[nodiscard]] std::vector<ModelStatus> statuses() const;
  [[nodiscard]] ModelStatus status(std::string_view name) const;
  // Says why, once any model's engine has failed for good.
  [[nodiscard]] std::optional<std::string> failure() const;

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  struct Entry {
    ModelSource source;
    std::optional<OwnedModel> loaded;
    bool loading = false;
    bool leaving = false;      // another model waits for its room, so it takes no new users
    bool loads_alone = false;  // it did not load beside others
    int users = 0;
    int loads = 0;
    std::optional<int> context_tokens;
    std::optional<bool> sees;
    Clock::time_point last_used;
    std::optional<ApiError> refusal;  // why its last load failed
    Clock::time_point next_attempt;

    [[nodiscard]] const std::string& name() const { return source.names.front(); }
  };
  struct Waiter {
    Entry* entry;
    bool answered = false;
    std::optional<ApiError> refusal;
  };

  // These need the mutex, and those that take its lock release it for their slow part.
  void check_open() const;
  [[nodiscard]] std::size_t index_of(std::string_view name) const;
  [[nodiscard]] static ModelStatus status_of(const Entry& entry);
  void wait_for_load(Entry& entry, const std::stop_token& gone, Lock& lock);
  void answer_waiters(Entry& entry, const std::optional<ApiError>& refusal);
  [[nodiscard]] int loaded_count() const;
  Entry* choose_leaver();
  Entry* longest_idle();
  void take_in(Entry& entry, OwnedModel model) const;
  void load(Entry& entry, Lock& lock);
  void unload(Entry& entry, std::string_view why, Lock& lock);
  void work();

  int max_loaded_;
  std::chrono::milliseconds idle_limit_;
  ReplyDefaults defaults_;
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<Entry> entries_;
  std::list<Waiter*> waiters_;  // in the order of arrival
  std::optional<std::string> unloaded_failure_;
  bool stopping_ = false;
  std::thread loader_;
};

}  // namespace outrider

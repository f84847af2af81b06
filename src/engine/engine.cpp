#include "engine/engine.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "engine/scheduler.h"
#include "engine/startup/loaded_model.h"
#include "engine/startup/warm_up.h"
#include "ops/offload.h"

namespace outrider {

// The engine's thread, and the mailbox through which other threads reach it.
class Engine::Worker {
 public:
  Worker(const std::filesystem::path& path, const EngineOptions& options)
      : loaded_(path, options, notes),
        masks_(loaded_.model(), loaded_.device()),
        speculator_(loaded_.model(), loaded_.device(), options.speculation, stats_,
                    spec::load_drafters(loaded_.model(), loaded_.device())),
        plan_(warm_up_and_plan(loaded_.options())),
        residency_(loaded_.model(), loaded_.device(), plan_, loaded_.layout()),
        scheduler_(loaded_.model(), loaded_.device(), plan_, residency_, speculator_, masks_, stats_,
                   [this](const EngineStats& stats, int ended) { publish(stats, ended); }),
        capacity_(std::int64_t{plan_.max_requests} + options.max_waiting) {
    device_name = loaded_.device().name();
    on_gpu = !loaded_.device().traits().shares_host_memory;
    drafters = speculator_.names_in_use();
    stats_.cache_tokens = plan_.cache_tokens;
    published_ = stats_;
    warm_up_traffic_ = expert_traffic();
    thread_ = std::thread([this] { serve(); });
  }

  void stop() {
    post([](Mail& mail) { mail.stop = true; });
    thread_.join();
  }

  RequestId submit(Request request, Listener listener) {
    const Model& model = loaded_.model();
    check_request(request, plan_.context_tokens,
                  request.score_prompt ? model.options().token_count : model.config().vocabulary);
    const RequestId id = ++last_id_;
    auto sequence = std::make_unique<Sequence>(id, std::move(request), std::move(listener), plan_.context_tokens,
                                               model.config().vocabulary);
    post([&](Mail& mail) {
      if (failure_) throw std::runtime_error(*failure_);
      if (mail.stop) throw QueueFull("the engine is shutting down");
      if (unfinished_ >= capacity_) {
        throw QueueFull(fmt::format("the queue is full: {} requests are running or waiting", unfinished_));
      }
      mail.requests.push_back(std::move(sequence));
      ++unfinished_;
    });
    return id;
  }

  void cancel(RequestId id) {
    post([id](Mail& mail) { mail.cancelled.push_back(id); });
  }

  void set_speculation(const SpeculationOptions& options) {
    check_speculation(options, loaded_.model().has_mtp(), loaded_.model().block_draft() != nullptr);
    post([&](Mail& mail) { mail.speculation = options; });
  }

  void clear_prefix_cache() {
    post([](Mail& mail) { mail.clear_prefixes = true; });
  }

  EngineStats stats() {
    const std::scoped_lock lock(mutex_);
    EngineStats stats = published_;
    stats.waiting = static_cast<int>(unfinished_) - stats.running;
    return stats;
  }

  std::optional<std::string> failure() {
    const std::scoped_lock lock(mutex_);
    return failure_;
  }

  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }

  std::vector<std::string> notes;
  std::vector<std::string> drafters;
  std::string device_name;
  bool on_gpu = false;

 private:
  struct Mail {
    std::vector<std::unique_ptr<Sequence>> requests;
    std::vector<RequestId> cancelled;
    std::optional<SpeculationOptions> speculation;
    bool clear_prefixes = false;
    bool stop = false;
    bool unread = false;
  };

  MemoryPlan warm_up_and_plan(const EngineOptions& options) {
    settle_scratch(loaded_.model(), loaded_.device(), loaded_.layout());
    loaded_.keep_experts(notes);
    const MemoryFacts facts = loaded_.facts();
    warm_up(loaded_.model(), loaded_.device(), loaded_.layout(), facts.available,
            std::min(options.requests_at_once(), facts.most_requests), speculator_);
    return plan_memory(loaded_.facts(), options, notes);
  }

  template <typename Write>
  void post(Write write) {
    {
      const std::scoped_lock lock(mutex_);
      write(mail_);
      mail_.unread = true;
    }
    mail_arrived_.notify_one();
  }

  ops::ExpertTraffic expert_traffic() {
    const ops::Offload* offload = loaded_.device().offload();
    return offload != nullptr ? offload->traffic() : ops::ExpertTraffic{};
  }

  void publish(const EngineStats& stats, int ended) {
    const ops::ExpertTraffic traffic = expert_traffic();
    const std::scoped_lock lock(mutex_);
    failure_ = scheduler_.failure();
    published_ = stats;
    published_.expert_hits = traffic.hits - warm_up_traffic_.hits;
    published_.expert_misses = traffic.misses - warm_up_traffic_.misses;
    published_.experts_on_cpu = traffic.on_cpu - warm_up_traffic_.on_cpu;
    unfinished_ -= ended;
  }

  Mail take_mail() {
    std::unique_lock lock(mutex_);
    mail_arrived_.wait(lock, [this] { return mail_.unread || !scheduler_.idle(); });
    return std::exchange(mail_, {.stop = mail_.stop});
  }

  void serve() {
    while (true) {
      Mail mail = take_mail();
      if (mail.speculation) speculator_.set_options(std::move(*mail.speculation));
      if (mail.clear_prefixes) residency_.prefixes().clear();
      for (auto& sequence : mail.requests) scheduler_.add(std::move(sequence));
      for (const RequestId id : mail.cancelled) scheduler_.cancel(id);
      if (mail.stop) break;
      scheduler_.advance();
    }
    scheduler_.cancel_all();
  }

  LoadedModel loaded_;
  EngineStats stats_;
  Masks masks_;
  Speculator speculator_;
  MemoryPlan plan_;
  Residency residency_;
  Scheduler scheduler_;
  std::int64_t capacity_;
  ops::ExpertTraffic warm_up_traffic_;
  std::atomic<RequestId> last_id_ = 0;

  std::mutex mutex_;  // guards the members from here on
  std::condition_variable mail_arrived_;
  Mail mail_;
  EngineStats published_;
  std::optional<std::string> failure_;
  std::int64_t unfinished_ = 0;
  std::thread thread_;
};

Engine::Engine(const std::filesystem::path& model, const EngineOptions& options)
    : worker_(std::make_unique<Worker>(model, options)) {}

// The thread stops first, since the listeners that it calls may still use the engine.
Engine::~Engine() { worker_->stop(); }

RequestId Engine::submit(Request request, Listener listener) {
  return worker_->submit(std::move(request), std::move(listener));
}

void Engine::cancel(RequestId id) { worker_->cancel(id); }
int Engine::context_tokens() const { return worker_->plan().context_tokens; }
std::optional<std::string> Engine::failure() const { return worker_->failure(); }
EngineStats Engine::stats() const { return worker_->stats(); }
void Engine::set_speculation(const SpeculationOptions& options) { worker_->set_speculation(options); }
void Engine::clear_prefix_cache() { worker_->clear_prefix_cache(); }
const std::string& Engine::device_name() const { return worker_->device_name; }
bool Engine::on_gpu() const { return worker_->on_gpu; }
const MemoryPlan& Engine::memory_plan() const { return worker_->plan(); }
const std::vector<std::string>& Engine::drafters() const { return worker_->drafters; }
const std::vector<std::string>& Engine::notes() const { return worker_->notes; }

}  // namespace outrider

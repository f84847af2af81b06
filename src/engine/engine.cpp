#include "engine/engine.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "engine/headroom_watch.h"
#include "engine/memory/disk_tier.h"
#include "engine/prompt_images.h"
#include "engine/ranks/loaded_ranks.h"
#include "engine/scheduler.h"
#include "engine/startup/cache_identity.h"
#include "engine/startup/self_check.h"
#include "engine/startup/warm_up.h"
#include "ops/offload.h"

namespace outrider {
namespace {

constexpr auto kCopyPollPeriod = std::chrono::milliseconds(1);

}  // namespace

// The engine's thread and all that it works with. Other threads reach it through the mailbox.
struct Engine::Worker {
  struct Mail {
    std::vector<std::unique_ptr<Sequence>> requests;
    std::vector<RequestId> cancelled;
    std::optional<SpeculationOptions> speculation;
    bool clear_prefixes = false;
    bool stop = false;
    bool unread = false;
  };

  Worker(const std::filesystem::path& path, const EngineOptions& options)
      : loaded(path, options, notes),
        masks(loaded.model(), loaded.device()),
        speculator(loaded.model(), loaded.device(), options.speculation, stats,
                   spec::load_drafters(loaded.model(), loaded.device())),
        plan(warm_up_and_plan()),
        residency(loaded.model(), loaded.device(), plan, loaded.layout(), disk_options().get(),
                  loaded.own().page_space()),
        scheduler(
            loaded.model(), loaded.device(), plan, residency, speculator, masks, stats,
            [this](const EngineStats& latest, int ended) { publish(latest, ended); }, loaded.tower().tower()),
        capacity(std::int64_t{plan.max_requests} + options.max_waiting) {
    stats.cache_tokens = plan.cache_tokens;
    stats.experts_kept = plan.experts.kept;
    published = stats;
    thread = std::thread([this] { serve(); });
  }

  MemoryPlan warm_up_and_plan() {
    settle_scratch(loaded.model(), loaded.device(), loaded.layout());
    const LoadedRanks::Room room = loaded.fill_shared_block();
    const bool one_row = loaded.options().speculation.drafters == DrafterChoice::Off && room.requests == 1;
    if (loaded.device().traits().batches_cheaply && !one_row) check_same_bits(loaded.model(), loaded.device());
    warm_up(loaded.model(), loaded.device(), loaded.layout(), room.bytes, room.requests, speculator);
    return loaded.plan();
  }

  std::unique_ptr<DiskOptions> disk_options() {
    const EngineOptions& options = loaded.options();
    if (options.cache_dir.empty()) return nullptr;
    if (plan.device_snapshots + plan.host_snapshots == 0) {
      notes.emplace_back("--cache-dir has no effect while the prefix cache is off");
      return nullptr;
    }
    const Digest identity = cache_identity(loaded.own().files_digest(), loaded.model(), loaded.device(), options);
    return std::make_unique<DiskOptions>(DiskOptions{options.cache_dir, options.cache_dir_bytes, identity});
  }

  // Any thread may call this. `write` runs under the lock.
  template <typename Write>
  void post(Write write) {
    {
      const std::scoped_lock lock(mutex);
      write(mailbox);
      mailbox.unread = true;
    }
    mail_arrived.notify_one();
  }

  ops::ExpertTraffic expert_traffic() {
    const ops::Offload* offload = loaded.device().offload();
    return offload != nullptr ? offload->traffic() : ops::ExpertTraffic{};
  }

  void publish(const EngineStats& latest, int ended) {
    const ops::ExpertTraffic traffic = expert_traffic();
    const std::scoped_lock lock(mutex);
    failure = scheduler.failure();
    published = latest;
    published.expert_hits = traffic.hits - warm_up_traffic.hits;
    published.expert_misses = traffic.misses - warm_up_traffic.misses;
    published.experts_on_cpu = traffic.on_cpu - warm_up_traffic.on_cpu;
    if (ops::Offload* offload = loaded.device().offload()) published.experts_kept = offload->kept_experts();
    unfinished -= ended;
  }

  Mail take_mail() {
    std::unique_lock lock(mutex);
    if (scheduler.waits_for_copies()) {
      mail_arrived.wait_for(lock, kCopyPollPeriod, [this] { return mailbox.unread; });
    } else {
      mail_arrived.wait(lock, [this] { return mailbox.unread || !scheduler.idle(); });
    }
    return std::exchange(mailbox, {.stop = mailbox.stop});
  }

  void serve() {
    while (true) {
      Mail mail = take_mail();
      if (mail.speculation) speculator.set_options(std::move(*mail.speculation));
      if (mail.clear_prefixes) residency.forget_prefixes();
      for (auto& sequence : mail.requests) scheduler.add(std::move(sequence));
      for (const RequestId id : mail.cancelled) scheduler.cancel(id);
      if (mail.stop) break;
      if (const auto warning = headroom.look(loaded.device())) spdlog::warn("{}", *warning);
      scheduler.advance();
    }
    scheduler.cancel_all();
    residency.flush();
  }

  std::vector<std::string> notes;
  LoadedRanks loaded;
  EngineStats stats;
  Masks masks;
  Speculator speculator;
  MemoryPlan plan;
  Residency residency;
  Scheduler scheduler;
  std::int64_t capacity;
  HeadroomWatch headroom;
  // These are noted before the thread starts, since only it may ask the device and the speculator from then on.
  std::string device_name = loaded.device().name();
  bool on_gpu = loaded.device().traits().asynchronous;
  std::vector<std::string> drafters = speculator.names_in_use();
  ops::ExpertTraffic warm_up_traffic = expert_traffic();
  std::atomic<RequestId> last_id = 0;

  std::mutex mutex;  // guards the members from here on
  std::condition_variable mail_arrived;
  Mail mailbox;
  EngineStats published;
  std::optional<std::string> failure;
  std::int64_t unfinished = 0;

  std::thread thread;
};

Engine::Engine(const std::filesystem::path& model, const EngineOptions& options) {
  // A folder that cannot be used is refused before the weights are read.
  if (!options.cache_dir.empty()) BlockFiles::make_folder(options.cache_dir);
  worker_ = std::make_unique<Worker>(model, options);
}

// The thread stops first, since the listeners that it calls may still use the engine.
Engine::~Engine() {
  worker_->post([](Worker::Mail& mail) { mail.stop = true; });
  worker_->thread.join();
}

RequestId Engine::submit(Request request, Listener listener) {
  const Model& model = worker_->loaded.model();
  const int vocabulary = model.config().vocabulary;
  check_request(request, context_tokens(), request.score_prompt ? model.options().token_count : vocabulary);
  check_image_places(request, *image_reader());
  const RequestId id = ++worker_->last_id;
  auto sequence = std::make_unique<Sequence>(id, std::move(request), std::move(listener), context_tokens(), vocabulary);
  worker_->post([&](Worker::Mail& mail) {
    if (worker_->failure) throw std::runtime_error(*worker_->failure);
    if (mail.stop) throw QueueFull("the engine is shutting down");
    if (worker_->unfinished >= worker_->capacity) {
      throw QueueFull(fmt::format("the queue is full: {} requests are running or waiting", worker_->unfinished));
    }
    mail.requests.push_back(std::move(sequence));
    ++worker_->unfinished;
  });
  return id;
}

void Engine::cancel(RequestId id) {
  worker_->post([id](Worker::Mail& mail) { mail.cancelled.push_back(id); });
}

void Engine::set_speculation(const SpeculationOptions& options) {
  const Model& model = worker_->loaded.model();
  check_speculation(options, model.has_mtp(), model.block_draft() != nullptr);
  worker_->post([&](Worker::Mail& mail) { mail.speculation = options; });
}

void Engine::clear_prefix_cache() {
  worker_->post([](Worker::Mail& mail) { mail.clear_prefixes = true; });
}

EngineStats Engine::stats() const {
  const std::scoped_lock lock(worker_->mutex);
  EngineStats stats = worker_->published;
  stats.waiting = static_cast<int>(worker_->unfinished) - stats.running;
  stats.images_decoded = image_reader()->decoded();
  return stats;
}

std::optional<std::string> Engine::failure() const {
  const std::scoped_lock lock(worker_->mutex);
  // An idle engine makes no call that would find a lost rank.
  return worker_->failure ? worker_->failure : worker_->loaded.failure();
}

int Engine::context_tokens() const { return worker_->plan.context_tokens; }
const vision::ImageReader* Engine::image_reader() const { return &worker_->loaded.tower().reader(); }
bool Engine::sees() const { return image_reader()->is_on(); }
const std::string& Engine::device_name() const { return worker_->device_name; }
bool Engine::on_gpu() const { return worker_->on_gpu; }
const MemoryPlan& Engine::memory_plan() const { return worker_->plan; }
const std::vector<std::string>& Engine::drafters() const { return worker_->drafters; }
const std::vector<std::string>& Engine::notes() const { return worker_->notes; }

}  // namespace outrider

#include "ops/cuda/offload/expert_cache.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <utility>

#include "ops/cuda/offload/expert_store.h"
#include "ops/offload/job_runner.h"

namespace outrider::ops::cuda {
namespace {

constexpr std::size_t kChunkListReach = std::size_t{16} << 31;  // they count 16 bytes at a time in an int

int stage_pieces(const LayerExperts& layer) {
  return ceil_div(static_cast<int>(layer.expert_bytes()), kStagePieceBytes);
}

}  // namespace

ExpertCache::ExpertCache() = default;

ExpertCache::~ExpertCache() {
  if (side_stream_) cudaStreamSynchronize(side_stream_.get());
}

// All that steps need beside the store is allocated here, so that it counts among the measured scratch.
void ExpertCache::add(OffloadedLayer layer) {
  const LayerExperts& added = layers_.emplace_back(layer.routed, layer.most_choices);
  sources_.push_back(std::move(layer));
  const auto reserve = [](Buffer& buffer, std::size_t& size, std::size_t bytes, std::size_t count) {
    if (bytes <= size) return;
    buffer.reset();
    buffer = allocate_zeroed(count * bytes);
    size = bytes;
  };
  reserve(zeros_, zero_bytes_, std::max(added.count * std::ranges::max(added.sizes), sizeof(LayerSlots)), 1);
  reserve(stages_, stage_bytes_, std::size_t{Prediction::kMostStaged} * stage_pieces(added) * kStagePieceBytes, 2);
  if (side_stream_) return;
  orders_ = allocate_zeroed(sizeof(FetchOrders));
  known_orders_ = allocate_pinned<FetchOrders>(1);
  traffic_ = allocate_pinned<ExpertTraffic>(1);
  *traffic_ = {};
  prefetch_queue_ = allocate_zeroed(sizeof(PrefetchQueue));
  next_logits_ = allocate_zeroed(sizeof(float) * kMostPredictedRows * kMaxExperts);
  std::ranges::generate(arrived_, make_event);
  std::ranges::generate(used_, make_event);
  side_stream_ = make_urgent_stream();
}

ExpertSizes ExpertCache::sizes() const {
  if (layers_.empty()) return {};
  return {.held = store_ ? store_->block_bytes() : zero_bytes_,
          .least = SlotRows::bytes_for(layers_, 1),
          .most = SlotRows::bytes_for(layers_, SlotRows::all_rows(layers_))};
}

void ExpertCache::start_runner(const Context& context, int threads) {
  std::size_t width = 0;
  for (const OffloadedLayer& layer : sources_) width = std::max<std::size_t>(width, layer.router.columns);
  record_ = allocate_zeroed(sizeof(CpuJobRecord));
  std::array<float, kCpuShares + 1> shares;  // the last is for layers in which the CPU has no choice
  shares.fill(kFirstCpuShare);
  cpu_shares_ = allocate_zeroed(sizeof shares);
  check(cudaMemcpyAsync(cpu_shares_.get(), &shares, sizeof shares, cudaMemcpyHostToDevice, context.stream));
  cpu_job_ = allocate_pinned<CpuJob>(1);
  *cpu_job_ = {};
  const std::size_t input_words = std::size_t{kMostCpuJobRows} * ceil_div(static_cast<int>(width), kSlab) * kSlabWords;
  cpu_job_inputs_ = allocate_pinned<Sequenced<std::uint32_t>>(input_words);
  std::fill_n(cpu_job_inputs_.get(), input_words, Sequenced<std::uint32_t>{});
  cpu_job_results_ = allocate_pinned<float>(kMostCpuJobItems * width);
  runner_ = std::make_unique<JobRunner>(store_->host().stacks(), threads, *cpu_job_, cpu_job_inputs_.get(),
                                        cpu_job_results_.get(), store_->host().layout());
}

KeptExperts ExpertCache::keep(const Context& context, const ExpertBudget& budget) {
  if (layers_.empty()) return {};
  check(cudaStreamSynchronize(side_stream_.get()));
  runner_.reset();
  store_.reset();
  zeros_.reset();
  zero_bytes_ = 0;
  orders_ = allocate_zeroed(sizeof(FetchOrders));
  prefetch_queue_ = allocate_zeroed(sizeof(PrefetchQueue));
  *traffic_ = {};
  store_ = std::make_unique<ExpertStore>(context.card, context.stream, sources_, budget);
  KeptExperts kept = store_->summary();
  kept.cpu_layers = static_cast<int>(std::ranges::count_if(sources_, JobRunner::can_run, &OffloadedLayer::routed));
  if (budget.cpu_threads > 0 && kept.cpu_layers > 0) start_runner(context, budget.cpu_threads);
  return kept;
}

PageSpace* ExpertCache::page_space() const { return store_.get(); }
int ExpertCache::kept() const { return store_ ? store_->kept_experts() : 0; }
bool ExpertCache::may_miss() const { return store_ && !store_->is_whole(); }

ExpertTraffic ExpertCache::traffic() const {
  if (!traffic_) return {};
  return {.hits = std::atomic_ref(traffic_->hits).load(),
          .misses = std::atomic_ref(traffic_->misses).load(),
          .on_cpu = std::atomic_ref(traffic_->on_cpu).load()};
}

// The first layer is never predicted, and pinned layers come first.
void ExpertCache::reserve_sms(Card& card) const {
  const int all = card.sm_count + card.reserved_sms;
  const bool prefetches = may_miss() && store_->host().is_pinned(1) && !card.serial_streams;
  card.reserved_sms = prefetches ? std::clamp(all / 24, 1, 3) : 0;
  card.sm_count = all - card.reserved_sms;
}

ExpertCache::StepTerms ExpertCache::begin_step(Context& context) {
  if (!store_) return {};
  StepTerms terms{.outdates_graphs = std::exchange(could_miss_, may_miss()) != may_miss()};
  reserve_sms(context.card);
  if (!may_miss()) return terms;
  if (runner_) runner_->expect_cpu_jobs(!context.is_prefill() && context.size.rows <= kMostCpuJobRows);
  if (!store_->host().all_pinned()) {
    for (std::size_t layer = 0; layer < layers_.size(); ++layer) terms.recordable &= !is_staged(context, layer);
    terms.recordable ? store_->refill() : store_->prepare_staging();
  }
  if (context.card.reserved_sms == 0 || context.is_prefill() || context.size.rows > kMostPredictedRows) return terms;
  if (const cudaError_t status = cudaStreamQuery(side_stream_.get()); status != cudaErrorNotReady) {
    check(status);
    launch_prefetch(context.card, side_stream_.get(), reinterpret_cast<PrefetchQueue*>(prefetch_queue_.get()));
  }
  return terms;
}

void ExpertCache::end_step() {
  if (runner_) runner_->expect_cpu_jobs(false);
}

// Returns the number of layers if the experts are not offloaded.
std::size_t ExpertCache::layer_of(const Experts& op) const {
  if (op.routed.gate.data != nullptr) return sources_.size();
  return std::ranges::find(sources_, op.router.data, [](const OffloadedLayer& own) { return own.router.data; }) -
         sources_.begin();
}

HostCopy ExpertCache::host_copy_of(std::size_t layer) const {
  const FeedForward& stacks = store_->host().stacks()[layer];
  HostCopy host{.stacks = {stacks.gate.data, stacks.up.data, stacks.down.data},
                .pieces = stage_pieces(layers_[layer]),
                .pinned = store_->host().is_pinned(layer),
                .stage = stages_.get() + layer % 2 * stage_bytes_};
  std::ranges::copy(layers_[layer].sizes, host.sizes.begin());
  return host;
}

bool ExpertCache::cpu_helps(const Context& context, std::size_t layer) const {
  return runner_ && !context.is_prefill() && context.size.rows <= kMostCpuJobRows &&
         JobRunner::can_run(sources_[layer].routed);
}

// Whether the host must bring the layer's misses.
bool ExpertCache::is_staged(const Context& context, std::size_t layer) const {
  return !store_->host().is_pinned(layer) && !cpu_helps(context, layer);
}

CpuJobLink ExpertCache::cpu_job_link(const Context& context, std::size_t layer) const {
  if (!cpu_helps(context, layer)) return {};
  const int size_class = static_cast<int>(std::bit_width(static_cast<unsigned>(context.size.rows - 1)));
  return {.record = reinterpret_cast<CpuJobRecord*>(record_.get()),
          .cpu_share =
              reinterpret_cast<float*>(cpu_shares_.get()) + (store_->host().is_pinned(layer) ? size_class : kCpuShares),
          .cpu_job = cpu_job_.get(),
          .inputs = cpu_job_inputs_.get(),
          .results = cpu_job_results_.get()};
}

NextRouter ExpertCache::next_router(const Context& context, const Experts& op) const {
  const std::size_t next = layer_of(op) + 1;
  if (!may_miss() || next >= sources_.size() || context.size.rows > kMostPredictedRows ||
      sources_[next].router.rows < op.active || is_staged(context, next - 1) || is_staged(context, next)) {
    return {};
  }
  return {Tiles(sources_[next].router), reinterpret_cast<float*>(next_logits_.get())};
}

RoutedTiles ExpertCache::bring(Context& context, const Experts& op, Choices choices) {
  const std::size_t layer = layer_of(op);
  RoutedTiles tiles{.gate = Tiles(op.routed.gate), .up = Tiles(op.routed.up), .down = Tiles(op.routed.down)};
  if (layer == sources_.size()) return tiles;
  std::byte* block = store_ ? store_->start() : zeros_.get();
  const LayerSlots* slots = store_ ? store_->slots(layer) : reinterpret_cast<const LayerSlots*>(block);
  auto* orders = reinterpret_cast<FetchOrders*>(orders_.get());
  tiles.gate.data = tiles.up.data = tiles.down.data = block;
  tiles.layer = layer;
  tiles.may_miss = may_miss();
  tiles.far_apart = store_ && store_->block_bytes() > kChunkListReach;
  for (int matrix = 0; matrix < kExpertMatrices; ++matrix) {
    tiles.slots[matrix] = {(tiles.may_miss ? orders->indices : slots->indices)[matrix].data()};
  }
  if (!tiles.may_miss) return tiles;

  tiles.cpu_jobs = cpu_job_link(context, layer);
  tiles.streamed = context.is_prefill() && context.size.rows * op.active >= kStreamedChoices * op.router.rows;
  PlanArguments arguments{.step = context.step,
                          .choices = choices,
                          .layer = static_cast<int>(layer),
                          .experts = op.router.rows,
                          .active = op.active,
                          .width = op.router.columns,
                          .for_good = store_->host().for_good(),
                          .cpu_jobs = tiles.cpu_jobs,
                          .slots = slots,
                          .states = store_->states(layer),
                          .orders = orders,
                          .queue = reinterpret_cast<PrefetchQueue*>(prefetch_queue_.get()),
                          .traffic = traffic_.get(),
                          .host = host_copy_of(layer),
                          .to = {block, block, block}};
  if (choices.next_logits != nullptr) {
    arguments.next = {.experts = layers_[layer + 1].count,
                      .cpu_helps = cpu_helps(context, layer + 1),
                      .bus_helps = context.card.reserved_sms > 0 && store_->host().is_pinned(layer + 1),
                      .states = store_->states(layer + 1),
                      .cpu_job = cpu_job_.get(),
                      .host = host_copy_of(layer + 1)};
  }
  if (tiles.streamed) {
    stream_layer(context, arguments);
  } else {
    plan_cache(context, arguments);
    is_staged(context, layer) ? stage_layer(context, arguments) : fetch_experts(context, arguments);
  }
  return tiles;
}

void ExpertCache::stream_layer(Context& context, const PlanArguments& arguments) {
  rate_experts(context, arguments);
  for (int matrix = 0; matrix < kExpertMatrices; ++matrix) {
    check(cudaStreamWaitEvent(side_stream_.get(), used_[matrix].get()));
    stream_matrix(side_stream_.get(), arguments, matrix);
    check(cudaEventRecord(arrived_[matrix].get(), side_stream_.get()));
  }
}

// The host waits for the plan, and does the fetch kernel's work.
void ExpertCache::stage_layer(Context& context, const PlanArguments& arguments) {
  check(cudaMemcpyAsync(known_orders_.get(), arguments.orders, sizeof(FetchOrders), cudaMemcpyDeviceToHost,
                        context.stream));
  check(cudaStreamSynchronize(context.stream));
  store_->stage_fetches(arguments.layer, *known_orders_);
  context.separate();
}

void ExpertCache::multiply(Context& context, const RoutedTiles& tiles, int matrix,
                           const std::function<void()>& product) {
  if (tiles.streamed) {
    if (is_staged(context, tiles.layer)) store_->stage_missing(tiles.layer, matrix, used_[matrix].get());
    check(cudaStreamWaitEvent(context.stream, arrived_[matrix].get()));
    context.separate();
  }
  product();
  if (tiles.may_miss) check(cudaEventRecord(used_[matrix].get(), context.stream));
}

}  // namespace outrider::ops::cuda

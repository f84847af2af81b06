#include "ops/cuda/offload/expert_cache.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "ops/offload/job_runner.h"

namespace outrider::ops::cuda {
namespace {

std::size_t expert_bytes(const Matrix& stack) {
  const Tiles tiles(stack);
  return static_cast<std::size_t>(tiles.tiles) * tiles.tile_bytes();
}

std::array<const std::byte*, kExpertMatrices> stacks_of(const FeedForward& routed) {
  return {routed.gate.data, routed.up.data, routed.down.data};
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return Event(event);
}

}  // namespace

ExpertCache::ExpertCache() = default;

ExpertCache::~ExpertCache() {
  if (side_stream_) cudaStreamSynchronize(side_stream_.get());
}

void ExpertCache::add(const Matrix& router, const FeedForward& routed) {
  routers_.push_back(router);
  host_experts_.push_back(routed);
  layers_.push_back(
      {routed.gate.count, {expert_bytes(routed.gate), expert_bytes(routed.up), expert_bytes(routed.down)}});
}

// Returns how many layers have weights that the CPU can multiply.
int ExpertCache::start_runner(int threads) {
  runner_.reset();
  const auto layers = static_cast<int>(std::ranges::count_if(host_experts_, JobRunner::can_run));
  if (threads == 0 || layers == 0) return layers;
  std::size_t width = 0;
  for (const FeedForward& host : host_experts_) width = std::max<std::size_t>(width, host.down.rows);
  record_ = allocate_zeroed(sizeof(CpuJobRecord));
  cpu_shares_ = allocate_zeroed(kCpuShares * sizeof(float));
  cpu_job_ = allocate_pinned<CpuJob>(1);
  *cpu_job_ = {};
  const std::size_t input_words = kMostCpuJobRows * width / kSlab * kSlabWords;
  cpu_job_inputs_ = allocate_pinned<Sequenced<std::uint32_t>>(input_words);
  std::fill_n(cpu_job_inputs_.get(), input_words, Sequenced<std::uint32_t>{});
  cpu_job_results_ = allocate_pinned<float>(kMostCpuJobItems * width);
  runner_ =
      std::make_unique<JobRunner>(host_experts_, threads, *cpu_job_, cpu_job_inputs_.get(), cpu_job_results_.get());
  return layers;
}

void ExpertCache::set_up_prefetch(Card& card) {
  if (!side_stream_) {
    cudaStream_t stream = nullptr;
    int urgent = 0;
    check(cudaDeviceGetStreamPriorityRange(nullptr, &urgent));
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent));
    side_stream_.reset(stream);
    std::ranges::generate(arrived_, make_event);
    std::ranges::generate(used_, make_event);
    card.reserved_sms = card.serial_streams ? 0 : std::clamp(card.sm_count / 24, 1, 3);
    card.sm_count -= card.reserved_sms;
  }
  check(cudaStreamSynchronize(side_stream_.get()));
  for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
    const HostCopy host = host_copy_of(layer);
    stage_bytes_ = std::max(stage_bytes_, std::size_t{Prediction::kMostStaged} * host.pieces * kStagePieceBytes);
  }
  stages_ = allocate_zeroed(2 * stage_bytes_);
  prefetch_queue_ = allocate_zeroed(sizeof(PrefetchQueue));
  next_logits_ = allocate_zeroed(sizeof(float) * kMostPredictedRows * kMaxExperts);
}

void ExpertCache::begin_step(const Context& context) {
  if (runner_) runner_->expect_cpu_jobs(!context.is_prefill());
  if (context.card.reserved_sms == 0 || context.is_prefill() || context.size.rows > kMostPredictedRows) return;
  const cudaError_t status = cudaStreamQuery(side_stream_.get());
  if (status == cudaErrorNotReady) return;
  check(status);
  launch_prefetch(context.card, side_stream_.get(), reinterpret_cast<PrefetchQueue*>(prefetch_queue_.get()));
}

void ExpertCache::end_step() {
  if (runner_) runner_->expect_cpu_jobs(false);
}

KeptExperts ExpertCache::keep(Context& context, std::size_t bytes, int cpu_threads) {
  if (layers_.empty()) return {};
  cudaStream_t stream = context.stream;
  set_up_prefetch(context.card);
  plan_ = {};
  slots_.reset();
  SlotPlan plan = fit_slots(layers_, bytes);
  slots_ = allocate_zeroed(plan.bytes);
  orders_ = allocate_zeroed(sizeof(FetchOrders));
  if (!traffic_) traffic_ = allocate_pinned<ExpertTraffic>(1);
  *traffic_ = {};
  const int cpu_layers = start_runner(cpu_threads);
  std::array<float, kCpuShares> shares;
  shares.fill(kFirstCpuShare);
  if (runner_) check(cudaMemcpyAsync(cpu_shares_.get(), &shares, sizeof shares, cudaMemcpyHostToDevice, stream));

  // With nothing known of the traffic, the first experts are as good as any.
  std::vector<ExpertState> states(layers_.size() * kMaxExperts, {.score = 0, .slot = kNoSlot});
  for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
    const LayerSlots& slots = plan.layers[layer];
    for (int expert = 0; expert < slots.kept; ++expert) states[layer * kMaxExperts + expert].slot = expert;
    for (int matrix = 0; matrix < kExpertMatrices; ++matrix) {
      check(cudaMemcpyAsync(slots_.get() + slots.starts[matrix], stacks_of(host_experts_[layer])[matrix],
                            slots.kept * layers_[layer].sizes[matrix], cudaMemcpyHostToDevice, stream));
    }
  }
  const std::size_t state_bytes = states.size() * sizeof(ExpertState);
  states_ = allocate_zeroed(state_bytes);
  check(cudaMemcpyAsync(states_.get(), states.data(), state_bytes, cudaMemcpyHostToDevice, stream));
  check(cudaStreamSynchronize(stream));
  plan_ = std::move(plan);
  return {.count = plan_.kept, .bytes = plan_.bytes, .cpu_layers = cpu_layers};
}

ExpertTraffic ExpertCache::traffic() const {
  if (!traffic_) return {};
  return {.hits = std::atomic_ref(traffic_->hits).load(),
          .misses = std::atomic_ref(traffic_->misses).load(),
          .on_cpu = std::atomic_ref(traffic_->on_cpu).load()};
}

// Returns the number of layers if the experts are on the GPU.
std::size_t ExpertCache::layer_of(const Experts& op) const {
  return std::ranges::find(host_experts_, op.routed.gate.data, [](const FeedForward& own) { return own.gate.data; }) -
         host_experts_.begin();
}

HostCopy ExpertCache::host_copy_of(std::size_t layer) const {
  HostCopy host{.stacks = stacks_of(host_experts_[layer]), .stage = stages_.get() + layer % 2 * stage_bytes_};
  std::ranges::copy(layers_[layer].sizes, host.sizes.begin());
  host.pieces = ceil_div(host.sizes[0] + host.sizes[1] + host.sizes[2], kStagePieceBytes);
  return host;
}

ExpertState* ExpertCache::states_of(std::size_t layer) const {
  return reinterpret_cast<ExpertState*>(states_.get()) + layer * kMaxExperts;
}

bool ExpertCache::cpu_helps(const Context& context, std::size_t layer) const {
  return runner_ && !context.is_prefill() && context.size.rows <= kMostCpuJobRows &&
         JobRunner::can_run(host_experts_[layer]);
}

NextRouter ExpertCache::next_router(const Context& context, const Experts& op) const {
  const std::size_t next = layer_of(op) + 1;
  if (next >= host_experts_.size() || context.size.rows > kMostPredictedRows || routers_[next].rows < op.active)
    return {};
  return {Tiles(routers_[next]), reinterpret_cast<float*>(next_logits_.get())};
}

RoutedTiles ExpertCache::bring(Context& context, const Experts& op, Choices choices) {
  RoutedTiles tiles{Tiles(op.routed.gate), Tiles(op.routed.up), Tiles(op.routed.down)};
  const std::size_t layer = layer_of(op);
  if (layer == host_experts_.size()) return tiles;
  const LayerSlots& slots = plan_.layers.at(layer);
  auto* orders = reinterpret_cast<FetchOrders*>(orders_.get());
  if (cpu_helps(context, layer)) {
    const auto size_class = std::bit_width(static_cast<unsigned>(context.size.rows - 1));
    tiles.cpu_jobs = {reinterpret_cast<CpuJobRecord*>(record_.get()),
                      reinterpret_cast<float*>(cpu_shares_.get()) + size_class, cpu_job_.get(), cpu_job_inputs_.get(),
                      cpu_job_results_.get()};
  }
  PlanArguments arguments{.step = context.step,
                          .choices = choices,
                          .layer = static_cast<int>(layer),
                          .experts = op.router.rows,
                          .active = op.active,
                          .width = op.router.columns,
                          .cpu_jobs = tiles.cpu_jobs,
                          .slots = slots,
                          .states = states_of(layer),
                          .orders = orders,
                          .queue = reinterpret_cast<PrefetchQueue*>(prefetch_queue_.get()),
                          .traffic = traffic_.get(),
                          .host = host_copy_of(layer)};
  if (choices.next_logits != nullptr) {
    arguments.next = {layers_[layer + 1].count, cpu_helps(context, layer + 1), states_of(layer + 1), cpu_job_.get(),
                      host_copy_of(layer + 1)};
  }
  const std::array stacks{&tiles.gate, &tiles.up, &tiles.down};
  for (int matrix = 0; matrix < kExpertMatrices; ++matrix) {
    stacks[matrix]->data = arguments.to[matrix] = slots_.get() + slots.starts[matrix];
    tiles.slots[matrix] = {orders->indices[matrix].data()};
  }
  tiles.offloaded = true;
  tiles.streamed = context.is_prefill() && context.size.rows * op.active >= kStreamedChoices * op.router.rows;
  if (!tiles.streamed) {
    plan_cache(context, arguments);
    fetch_experts(context, arguments);
    return tiles;
  }
  rate_experts(context, arguments);
  for (int matrix = 0; matrix < kExpertMatrices; ++matrix) {
    check(cudaStreamWaitEvent(side_stream_.get(), used_[matrix].get()));
    stream_matrix(side_stream_.get(), arguments, matrix);
    check(cudaEventRecord(arrived_[matrix].get(), side_stream_.get()));
  }
  return tiles;
}

void ExpertCache::multiply(Context& context, const RoutedTiles& tiles, int matrix,
                           const std::function<void()>& product) {
  if (tiles.streamed) {
    check(cudaStreamWaitEvent(context.stream, arrived_[matrix].get()));
    context.separate();
  }
  product();
  if (tiles.offloaded) check(cudaEventRecord(used_[matrix].get(), context.stream));
}

}  // namespace outrider::ops::cuda

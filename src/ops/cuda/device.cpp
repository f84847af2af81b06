#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ops/cuda/attention/sparse.h"
#include "ops/cuda/delta_rule/state.h"
#include "ops/cuda/drafting/drafting.h"
#include "ops/cuda/experts/expert_plan.h"
#include "ops/cuda/offload/expert_cache.h"
#include "ops/cuda/open.h"
#include "ops/cuda/operators.h"
#include "ops/cuda/runtime/context.h"
#include "ops/cuda/runtime/copy_stream.h"
#include "ops/cuda/runtime/graph.h"
#include "ops/cuda/runtime/handles.h"
#include "ops/cuda/runtime/memory.h"
#include "ops/cuda/runtime/select_card.h"
#include "ops/cuda/streams/streams.h"
#include "ops/cuda/vision/vision.h"
#include "ops/cuda/weights/uploader.h"
#include "ops/ranks/launch_queue.h"
#include "ops/transfers.h"

namespace outrider::ops {
namespace cuda {
namespace {

// What the host and the GPU exchange for one step in the queue.
struct QueuedStep {
  QueuedStep() {
    data->counts = {};
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    done.reset(event);
  }

  [[nodiscard]] std::span<const Drawn> draws() const {
    return {drawn.get(), static_cast<std::size_t>(data->counts.draws)};
  }

  Pinned<StepData> data = allocate_pinned<StepData>(1);
  Pinned<Drawn> drawn = allocate_pinned<Drawn>(kMaxStepRows);
  Event done;
};

class CudaDevice final : public Device,
                         public CopyStreams,
                         public Offload,
                         public Transfers,
                         public LaunchQueue,
                         public SparseMixer {
 public:
  explicit CudaDevice(const SelectedCard& selected)
      : index_(selected.info.index), info_(selected.info), context_bytes_(selected.context_bytes) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    stream_.reset(stream);
    context_.stream = stream;
    context_.card = selected.card;
    context_.step = device_step();
    *gave_up_ = 0;
    if (info_.watchdog) context_.host_wait.gave_up = gave_up_.get();
  }

  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice() override { cudaStreamSynchronize(stream_.get()); }

  [[nodiscard]] std::string name() const override { return info_.name; }
  [[nodiscard]] DeviceTraits traits() const override {
    return {.shares_host_memory = info_.integrated,
            .commits_memory = true,
            .asynchronous = true,
            .records_graphs = true,
            .batches_cheaply = true,
            .has_crossovers = true,
            .max_query_group = 16,
            .max_vocabulary = 262'144,
            .max_tree_rows = context_.card.shared_bytes >= kRoomySharedBytes ? kMaxStepRows : kUsualStepRows};
  }

  [[nodiscard]] MemoryInfo memory() const override {
    select();
    MemoryInfo info = card_memory();
    info.context = context_bytes_;
    info.display = info_.display ? kDisplayBytes : 0;
    return info;
  }

  [[nodiscard]] int max_tree_rows(const Experts& op) const override {
    return most_expert_rows(context_.card, op, traits().max_tree_rows);
  }

  Offload* offload() override { return info_.integrated ? nullptr : this; }

  Buffer allocate_host(std::size_t bytes) override {
    select();
    return allocate_mapped(bytes);
  }

  void add_experts(OffloadedLayer layer) override {
    check(cudaStreamSynchronize(stream()));
    graphs_.clear();
    experts_.add(std::move(layer));
  }

  KeptExperts keep_experts(const ExpertBudget& budget) override {
    check(cudaStreamSynchronize(stream()));
    graphs_.clear();
    return experts_.keep(context_, budget);
  }

  [[nodiscard]] ExpertSizes expert_sizes() const override { return experts_.sizes(); }
  PageSpace* page_space() override { return experts_.page_space(); }
  [[nodiscard]] int kept_experts() const override { return experts_.kept(); }
  [[nodiscard]] ExpertTraffic traffic() const override { return experts_.traffic(); }

  Buffer allocate(std::size_t bytes) override {
    select();
    return allocate_zeroed(std::max<std::size_t>(bytes, 1));
  }

  void upload(std::byte* to, std::span<const std::byte> from) override {
    check(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice, stream()));
  }

  void download(std::span<std::byte> to, const std::byte* from) override {
    check(cudaMemcpyAsync(to.data(), from, to.size(), cudaMemcpyDefault, stream()));
    wait();
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
  }

  void zero(std::byte* to, std::size_t bytes) override { check(cudaMemsetAsync(to, 0, bytes, stream())); }

  Buffer allocate_staging(std::size_t bytes) override {
    select();
    return allocate_for_copies(bytes);
  }

  std::function<void()> fence() override {
    select();
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync));
    const std::shared_ptr<CUevent_st> reached(event, cudaEventDestroy);
    check(cudaEventRecord(event, stream_.get()));
    return [this, reached] {
      select();
      check(cudaEventSynchronize(reached.get()));
    };
  }

  void transfer(std::byte* to, const std::byte* from, std::size_t bytes) override {
    select();
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread));
    check(cudaStreamSynchronize(cudaStreamPerThread));
  }

  void make_current() const override { select(); }

  void enqueue(const std::function<void(void*)>& launch) override {
    if (context_.lookahead.rehearsing()) return;
    launch(stream());
    context_.separate();
  }

  std::unique_ptr<CopyStream> open_copy_stream() override { return cuda::open_copy_stream(context_, index_); }

  void keep(const KeepPaths& op) override {
    select();
    keep_paths(context_, op);
  }

  [[nodiscard]] std::size_t matrix_bytes(const Matrix& matrix) const override {
    const Tiles tiles(matrix);
    return static_cast<std::size_t>(matrix.count) * tiles.tiles * tiles.tile_bytes();
  }

  void write_matrix(const Matrix& to, int index, int first_row, const MatrixData& from) override {
    select();
    uploader_.write(context_, to, index, first_row, from);
  }

  [[nodiscard]] std::size_t operand_bytes(int rows, int width) const override {
    return std::size_t{2} * rows * operand_stride(width);
  }

  [[nodiscard]] std::size_t squares_bytes(int width) const override {
    return sizeof(float) * kMaxStepRows * (width / kTileRows);
  }

  [[nodiscard]] DeltaBytes delta_bytes(const DeltaShape& shape) const override {
    return {.state = shape.value_heads * sizeof(HeadState),
            .pending = std::size_t{kMaxTreeRows} * pending_row_bytes(shape.value_heads)};
  }

  StepId run(const BoundStep& step, int program, const std::function<void()>& operators) override {
    select();
    // The CPU's expert threads and the prefetch kernel serve one step at a time.
    if (experts_.may_miss() && finished_ < steps_) wait();
    if (steps_ - finished_ == kMaxQueuedSteps) wait_for(finished_);
    const QueuedStep& queued = queue_[steps_ % kMaxQueuedSteps];
    context_.size = describe_step(step, *queued.data);
    context_.host_step = &step;
    queued.data->counts.drawn = queued.drawn.get();
    const ExpertCache::StepTerms terms = experts_.begin_step(context_);
    if (terms.outdates_graphs) graphs_.clear();
    if (!terms.recordable) program = kUnrecorded;
    // The fetch stays out of the graph, so that one graph serves every place in the queue.
    fetch_step(context_, queued.data.get(), device_step());
    const std::pair key(program, context_.size);
    const auto graph = graphs_.find(key);
    graph == graphs_.end() ? operators() : launch_graph(context_, graph->second);
    check(cudaEventRecord(queued.done.get(), stream_.get()));
    // A capture takes about as long as a large step, so the first step of each size runs meanwhile, without a graph.
    if (graph == graphs_.end() && program != kUnrecorded && !context_.is_prefill()) {
      graphs_.emplace(key, capture_graph(context_, operators));
    }
    return steps_++;
  }

  std::span<const Drawn> wait_for(StepId step) override {
    const QueuedStep& queued = queue_[step % kMaxQueuedSteps];
    check_steps(cudaEventSynchronize(queued.done.get()));
    finished_ = std::max(finished_, step + 1);
    if (finished_ == steps_) experts_.end_step();
    return queued.draws();
  }

  std::span<const Drawn> wait() override {
    const cudaError_t status = cudaStreamSynchronize(stream_.get());
    experts_.end_step();
    check_steps(status);
    finished_ = steps_;
    return queue_[(steps_ + kMaxQueuedSteps - 1) % kMaxQueuedSteps].draws();
  }

  [[nodiscard]] int graphs() const override { return static_cast<int>(graphs_.size()); }

  void apply(const Embed& op) override { embed(context_, op); }
  void apply(const MtpInput& op) override { mtp_input(context_, op); }
  void apply(const Attention& op) override { attend(context_, op); }
  void apply(const SparseAttention& op) override { attend_sparse(context_, op); }
  void apply(const LmHead& op) override { lm_head(context_, op); }
  void apply(const Sample& op) override { sample(context_, op); }
  Drafting* drafting() override { return &drafting_; }
  Streams* streams() override { return &streams_; }
  Vision* vision() override {
    select();
    return &vision_;
  }

  void apply(const Project& op) override {
    context_.is_prefill() ? project_prefill(context_, op) : project_tree(context_, op, context_.size.rows);
  }
  void apply(const ProjectGated& op) override {
    context_.is_prefill() ? project_prefill(context_, op) : project_tree(context_, op);
  }
  void apply(const ProjectResidual& op) override {
    context_.is_prefill() ? project_prefill(context_, op) : project_tree(context_, op);
  }
  void apply(const DeltaRule& op) override {
    context_.is_prefill() ? delta_rule_prefill(context_, op) : delta_rule_tree(context_, op);
  }
  void apply(const Experts& op) override {
    context_.is_prefill() ? experts_prefill(context_, op, experts_) : experts_tree(context_, op, experts_);
  }

 private:
  // The current card is a setting of the calling thread.
  void select() const { check(cudaSetDevice(index_)); }

  void check_steps(cudaError_t status) const {
    if (status == cudaSuccess || *gave_up_ == 0) return check(status);
    throw DeviceLost(
        "a kernel waited too long for the CPU, and ended before the display's watchdog could reset the card. The "
        "program was suspended or is swapped out; start it again");
  }

  cudaStream_t stream() {
    select();
    return stream_.get();
  }

  StepData* device_step() { return reinterpret_cast<StepData*>(device_step_.get()); }

  int index_;
  CardInfo info_;
  std::size_t context_bytes_;
  Pinned<std::uint32_t> gave_up_ = allocate_pinned<std::uint32_t>(1);  // see HostWait
  Stream stream_;
  std::array<QueuedStep, kMaxQueuedSteps> queue_;
  StepId steps_ = 0;
  StepId finished_ = 0;  // the steps below it are known to have ended
  Buffer device_step_ = allocate_zeroed(sizeof(StepData));
  Context context_;
  CudaDrafting drafting_{context_};
  CudaStreams streams_{context_};
  CudaVision vision_{context_};
  Uploader uploader_;
  ExpertCache experts_;
  std::map<std::pair<int, StepSize>, StepGraph> graphs_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Device> open_cuda(const CudaOptions& options) {
  return std::make_unique<cuda::CudaDevice>(cuda::select_card(options));
}

}  // namespace outrider::ops

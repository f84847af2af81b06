// The expert cache: it owns the GPU's slots for routed experts that live in host memory, launches the kernels of
// cache_plan.h around each layer's experts, and starts the threads that run CPU expert jobs.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "ops/cuda/offload/cache_plan.h"

namespace outrider::ops {
class JobRunner;
}

namespace outrider::ops::cuda {

// Where an Experts operator's kernels find its routed matrices.
struct RoutedTiles {
  Tiles gate, up, down;
  std::array<SlotTable, kExpertMatrices> slots;
  CpuJobLink cpu_jobs;
  bool offloaded = false;
  bool streamed = false;
};

// The next layer's router, which is multiplied beside this layer's unless `logits` is null.
struct NextRouter {
  Tiles router;
  float* logits = nullptr;
};

class ExpertCache {
 public:
  ExpertCache();
  ExpertCache(const ExpertCache&) = delete;
  ExpertCache& operator=(const ExpertCache&) = delete;
  ~ExpertCache();

  void add(const Matrix& router, const FeedForward& routed);
  // The stream must be idle. Sets a few SMs aside for the prefetch kernel.
  KeptExperts keep(Context& context, std::size_t bytes, int cpu_threads);
  [[nodiscard]] bool empty() const { return layers_.empty(); }
  [[nodiscard]] ExpertTraffic traffic() const;
  // These start the prefetch kernel and wake the CPU's threads if the step may need them, and let the threads sleep.
  void begin_step(const Context& context);
  void end_step();

  // A layer changes the residual little, so the next layer's router predicts well from this one's input.
  [[nodiscard]] NextRouter next_router(const Context& context, const Experts& op) const;

  // If the layer is one of the cache's, launches the kernels that bring its chosen experts to the GPU. The next kernel
  // must wait for its inputs before it reads the tiles, or releases a kernel that does.
  RoutedTiles bring(Context& context, const Experts& op, Choices choices);
  // A prefill launches its gate, up and down GEMMs through this, so that each waits for its matrix to arrive.
  void multiply(Context& context, const RoutedTiles& tiles, int matrix, const std::function<void()>& product);

 private:
  int start_runner(int threads);
  void set_up_prefetch(Card& card);
  [[nodiscard]] std::size_t layer_of(const Experts& op) const;
  [[nodiscard]] HostCopy host_copy_of(std::size_t layer) const;
  [[nodiscard]] ExpertState* states_of(std::size_t layer) const;
  [[nodiscard]] bool cpu_helps(const Context& context, std::size_t layer) const;

  std::vector<Matrix> routers_;
  std::vector<FeedForward> host_experts_;
  std::vector<LayerExperts> layers_;
  SlotPlan plan_;
  Buffer slots_{nullptr, nullptr};
  Buffer states_{nullptr, nullptr};
  Buffer orders_{nullptr, nullptr};
  Pinned<ExpertTraffic> traffic_;
  Buffer next_logits_{nullptr, nullptr};
  Buffer prefetch_queue_{nullptr, nullptr};
  Buffer stages_{nullptr, nullptr};
  std::size_t stage_bytes_ = 0;
  Stream side_stream_;  // for the prefetch kernel, and for the matrices of long prefills
  std::array<Event, kExpertMatrices> arrived_;
  std::array<Event, kExpertMatrices> used_;
  Buffer record_{nullptr, nullptr};
  Buffer cpu_shares_{nullptr, nullptr};
  Pinned<CpuJob> cpu_job_;
  Pinned<Sequenced<std::uint32_t>> cpu_job_inputs_;
  Pinned<float> cpu_job_results_;
  std::unique_ptr<JobRunner> runner_;
};

}  // namespace outrider::ops::cuda

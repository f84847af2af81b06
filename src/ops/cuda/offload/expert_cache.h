// The expert cache's part in a step: it launches the kernels of cache_plan.h around each layer's experts, and starts
// the threads that run CPU expert jobs. expert_store.h has the memory.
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

class ExpertStore;

// Where an Experts operator's kernels find its routed matrices.
struct RoutedTiles {
  Tiles gate, up, down;
  std::array<SlotTable, kExpertMatrices> slots;
  CpuJobLink cpu_jobs;
  std::size_t layer = 0;
  bool may_miss = false;
  bool streamed = false;
  bool far_apart = false;  // beyond the reach of the half-occupancy kernels' chunk lists
};

// The next layer's router, which is multiplied beside this layer's unless `logits` is null.
struct NextRouter {
  Tiles router;
  float* logits = nullptr;
};

class ExpertCache {
 public:
  struct StepTerms {
    bool outdates_graphs = false;
    bool recordable = true;  // otherwise the host takes part, between launches
  };

  ExpertCache();
  ExpertCache(const ExpertCache&) = delete;
  ExpertCache& operator=(const ExpertCache&) = delete;
  ~ExpertCache();

  // These are Offload's. For the first two the stream must be idle, and they outdate its graphs.
  void add(OffloadedLayer layer);
  KeptExperts keep(const Context& context, const ExpertBudget& budget);
  [[nodiscard]] ExpertSizes sizes() const;
  [[nodiscard]] PageSpace* page_space() const;
  [[nodiscard]] int kept() const;
  [[nodiscard]] ExpertTraffic traffic() const;

  // While experts can miss, a step must end before the next begins.
  [[nodiscard]] bool may_miss() const;
  // These start the prefetch kernel, on a few SMs that are taken from the card, and wake the CPU's threads if the step
  // may need them, and let the threads sleep.
  StepTerms begin_step(Context& context);
  void end_step();

  // A layer changes the residual little, so the next layer's router predicts well from this one's input.
  [[nodiscard]] NextRouter next_router(const Context& context, const Experts& op) const;

  // If the layer is one of the cache's, launches the kernels that bring its chosen experts to the GPU. The next kernel
  // must wait for its inputs before it reads the tiles, or releases a kernel that does.
  RoutedTiles bring(Context& context, const Experts& op, Choices choices);
  // A prefill launches its gate, up and down GEMMs through this, so that each waits for its matrix to arrive.
  void multiply(Context& context, const RoutedTiles& tiles, int matrix, const std::function<void()>& product);

 private:
  void start_runner(const Context& context, int threads);
  void reserve_sms(Card& card) const;
  [[nodiscard]] std::size_t layer_of(const Experts& op) const;
  [[nodiscard]] HostCopy host_copy_of(std::size_t layer) const;
  [[nodiscard]] bool cpu_helps(const Context& context, std::size_t layer) const;
  [[nodiscard]] bool is_staged(const Context& context, std::size_t layer) const;
  [[nodiscard]] CpuJobLink cpu_job_link(const Context& context, std::size_t layer) const;
  void stream_layer(Context& context, const PlanArguments& arguments);
  void stage_layer(Context& context, const PlanArguments& arguments);

  std::vector<OffloadedLayer> sources_;
  std::vector<LayerExperts> layers_;
  Buffer zeros_{nullptr, nullptr};  // every layer's weights and indices, until there is a store
  std::size_t zero_bytes_ = 0;
  std::unique_ptr<ExpertStore> store_;
  bool could_miss_ = false;  // at the last step
  Buffer orders_{nullptr, nullptr};
  Pinned<FetchOrders> known_orders_;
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

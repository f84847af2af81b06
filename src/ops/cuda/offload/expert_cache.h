// The GPU's copies of routed experts that live in host memory.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "ops/cuda/offload/cache_plan.h"

namespace outrider::ops::cuda {

// What an Experts operator's kernels read its routed matrices through.
struct RoutedTiles {
  Tiles gate, up, down;
  std::array<SlotTable, kExpertMatrices> slots;
  CpuJobLink cpu_jobs;
  bool offloaded = false;
  bool streamed = false;
};

// A product to add to those of a layer's router; there is none if `logits` is null.
struct NextRouter {
  Tiles router;
  float* logits = nullptr;
};

class JobRunner;

class ExpertCache {
 public:
  ExpertCache();
  ExpertCache(const ExpertCache&) = delete;
  ExpertCache& operator=(const ExpertCache&) = delete;
  ~ExpertCache();

  void add(const Matrix& router, const FeedForward& routed);
  // The stream must be idle. Sets some of the card's multiprocessors aside.
  KeptExperts keep(Context& context, std::size_t bytes, int cpu_threads);
  [[nodiscard]] ExpertTraffic traffic() const;
  // These wake the helpers that a step of the context's size may need, and let them rest.
  void begin_step(const Context& context);
  void end_step();

  // A layer changes the residual little, so the next layer's router makes good guesses from this one's input.
  [[nodiscard]] NextRouter next_router(const Context& context, const Experts& op) const;

  // If the layer is one of the cache's, launches the kernels that bring its chosen experts to the GPU. The next kernel
  // must wait for its inputs before it reads the tiles, or releases a kernel that does.
  RoutedTiles bring(Context& context, const Experts& op, Choices choices);
  // A prompt step launches each of the three products with such tiles through this.
  void multiply(Context& context, const RoutedTiles& tiles, int matrix, const std::function<void()>& product);

 private:
  int start_runner(int threads);
  void set_up_courier(Card& card);
  [[nodiscard]] std::size_t layer_of(const Experts& op) const;
  [[nodiscard]] HostCopy home_of(std::size_t layer) const;
  [[nodiscard]] ExpertState* states_of(std::size_t layer) const;
  [[nodiscard]] bool cpu_helps(const Context& context, std::size_t layer) const;

  std::vector<Matrix> routers_;
  std::vector<FeedForward> homes_;
  std::vector<LayerExperts> layers_;
  SlotPlan plan_;
  Buffer slots_{nullptr, nullptr};
  Buffer states_{nullptr, nullptr};
  Buffer orders_{nullptr, nullptr};
  Pinned<ExpertTraffic> traffic_;
  Buffer next_logits_{nullptr, nullptr};
  Buffer courier_{nullptr, nullptr};
  Buffer stages_{nullptr, nullptr};
  std::size_t stage_bytes_ = 0;
  Stream side_stream_;  // for the courier, and for the matrices of long prompts
  std::array<Event, kExpertMatrices> arrived_;
  std::array<Event, kExpertMatrices> used_;
  Buffer record_{nullptr, nullptr};
  Buffer cpu_shares_{nullptr, nullptr};
  Pinned<CpuJob> cpu_job_;
  Pinned<Sequenced<std::uint32_t>> cpu_job_inputs_;
  Pinned<float> cpu_job_results_;
  std::unique_ptr<JobRunner> runner_;
};

// See Offload::allocate_host().
Buffer allocate_locked(std::size_t bytes);

}  // namespace outrider::ops::cuda

// The routed experts' memory on the GPU and the host, and all that the host moves between the two: rows of slots as
// pages come and go, and whatever a layer without a pinned copy needs. Kernels fetch from the other layers by
// themselves.
#pragma once

#include <chrono>
#include <cstddef>
#include <future>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ops/cuda/offload/cache_plan.h"
#include "ops/cuda/offload/stager.h"
#include "ops/offload/host_copies.h"
#include "ops/offload/refills.h"

namespace outrider::ops::cuda {

class ExpertStore final : public PageSpace {
 public:
  // It reads the experts. `stream` is that of the steps.
  ExpertStore(const Card& card, cudaStream_t stream, std::span<const OffloadedLayer> layers,
              const ExpertBudget& budget);
  ExpertStore(const ExpertStore&) = delete;
  ExpertStore& operator=(const ExpertStore&) = delete;
  ~ExpertStore() override;

  [[nodiscard]] std::byte* start() const override { return block_.get(); }
  [[nodiscard]] std::size_t room() const override { return rows_.room(kept_); }
  void give_way(std::size_t bytes) override;
  [[nodiscard]] std::optional<std::size_t> room_after_taking_back() const override;
  void take_back() override;

  [[nodiscard]] KeptExperts summary() const;
  [[nodiscard]] int kept_experts() const { return experts_in(kept_); }
  [[nodiscard]] std::size_t block_bytes() const { return block_bytes_; }
  // Whether the GPU has every expert. The indices of slots() then go by expert, and no step changes them.
  [[nodiscard]] bool is_whole() const { return kept_ == SlotRows::all_rows(layers_); }
  [[nodiscard]] const HostCopies& host() const { return host_; }
  // These two are in device memory.
  [[nodiscard]] const LayerSlots* slots(std::size_t layer) const;
  [[nodiscard]] ExpertState* states(std::size_t layer) const;

  // Before a step in which the CPU takes all the misses of unpinned layers. Now and then it starts to exchange a few.
  void refill();
  // Before any other step with such layers. It may then call these, which hold up the stream until the matrices are
  // there.
  void prepare_staging();
  void stage_fetches(std::size_t layer, const FetchOrders& orders);
  // Missing experts take the temporary slots in the order of their numbers.
  void stage_missing(std::size_t layer, int matrix, cudaEvent_t after);

 private:
  using Clock = std::chrono::steady_clock;
  using Refills = std::vector<std::pair<std::size_t, Refill>>;  // with their layers

  void read_layer(std::size_t layer, const OffloadedLayer& source);
  [[nodiscard]] int experts_in(int rows) const;
  [[nodiscard]] Matrix on_gpu(std::size_t layer, int matrix, int index) const;
  [[nodiscard]] Move move(std::size_t layer, int matrix, int expert, int index) const;
  [[nodiscard]] std::span<ExpertState> known_states(std::size_t layer) const;
  void download_states();
  void upload_states();
  void set_rows(int rows);
  [[nodiscard]] int next_rows() const;
  void upload_slots();
  void copy_in(const Refills& refills, bool on_one_thread);
  [[nodiscard]] Refills best_exchanges() const;

  int card_index_ = 0;
  cudaStream_t stream_;
  std::vector<LayerExperts> layers_;
  std::size_t block_bytes_;
  SlotRows rows_;
  int most_kept_;
  int least_kept_;
  int kept_;  // rows
  Buffer block_;
  Buffer slots_;
  Buffer states_;
  Pinned<ExpertState> known_states_;  // as of the last download
  std::vector<LayerSlots> known_slots_;
  Stager stager_;
  HostCopies host_;
  Refills proposed_;
  Refills on_their_way_;  // their slots belong to no expert meanwhile
  Clock::time_point next_refill_;
  std::future<void> refilling_;
};

}  // namespace outrider::ops::cuda

// The large matrices of a dense model that does not fit its GPU. As many as the KV cache leaves room for are resident.
// The others are copied from host memory in every step, two layers ahead of their use. The same kernels read the same
// bytes either way, so where a matrix is changes no bit.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "model/checkpoint/tensor_table.h"
#include "model/stream_plan.h"
#include "ops/copy_stream.h"
#include "ops/device.h"
#include "ops/page_space.h"

namespace outrider {

struct LayerWeights;

class StreamedWeights final : public ops::PageSpace {
 public:
  // Puts a matrix of this role and of the layer with this index into the device's memory.
  using Load = std::function<void(Tensor role, int layer, const ops::Matrix& to)>;

  // The loader gives only the shapes of these.
  static bool takes(Tensor role);

  // `layers` must outlive it, and never move. It allocates nothing yet.
  StreamedWeights(ops::Device& device, std::span<LayerWeights> layers);

  [[nodiscard]] const StreamPlan& plan() const { return plan_; }

  // Gives steps zeros to multiply with, so that the device's scratch can be measured before the block is sized.
  void stand_in();
  // Allocates a block of `bytes`, of which pages will need `page_bytes` at most, and reads the matrices. Only those
  // that may have to give way get a copy in host memory. Throws ops::OutOfMemory.
  void load(std::size_t bytes, std::size_t page_bytes, std::unique_ptr<ops::CopyStream> copies, const Load& load);

  // Whether steps make no copies now, and so may be recorded.
  [[nodiscard]] bool all_resident() const { return copies_ != nullptr && level_ == 0; }
  [[nodiscard]] std::size_t streamed_bytes() const { return level().streamed_bytes; }
  [[nodiscard]] std::size_t host_bytes() const { return plan_.levels()[last_level_].streamed_bytes; }
  [[nodiscard]] std::size_t pinned_bytes() const { return pinned_bytes_; }

  // A step calls these around each layer's operators. enter() points the layer at its buffer.
  void enter(const LayerWeights& layer);
  void leave();

  [[nodiscard]] std::byte* start() const override { return block_.get(); }
  [[nodiscard]] std::size_t room() const override { return room_at(level_); }
  void give_way(std::size_t bytes) override;
  [[nodiscard]] std::optional<std::size_t> room_after_taking_back() const override;
  void take_back() override;

 private:
  struct Item {
    ops::Matrix* matrix = nullptr;  // in its layer
    Tensor role{};
    int layer = 0;
    std::size_t bytes = 0;
    std::size_t from_end = 0;  // of its place in the block
    ops::Buffer host{nullptr, nullptr};
  };

  [[nodiscard]] const StreamPlan::Level& level() const { return plan_.levels()[level_]; }
  [[nodiscard]] std::size_t room_at(int level) const { return bytes_ - plan_.levels()[level].held; }
  [[nodiscard]] std::byte* home(const Item& item) const { return start() + (bytes_ - item.from_end); }
  [[nodiscard]] std::byte* buffer(std::size_t turn) const;
  ops::Buffer allocate_copy(std::size_t bytes);
  void set_level(int level, const std::function<void()>& fill);
  void restart(std::size_t turn);
  void fetch_ahead();

  ops::Device& device_;
  std::span<LayerWeights> layers_;
  std::vector<Item> items_;  // in the order in which they give way
  StreamPlan plan_;
  ops::Buffer block_{nullptr, nullptr};
  std::size_t bytes_ = 0;
  std::size_t pinned_bytes_ = 0;
  int level_ = 0;
  int first_level_ = 0;
  int last_level_ = 0;
  // A turn is one layer's streamed matrices. Turns are counted on from step to step, and take the buffers in rotation.
  std::vector<std::vector<Item*>> turns_;
  std::vector<int> turn_of_layer_;  // -1 if it streams nothing
  std::size_t used_ = 0;
  std::size_t fetched_ = 0;
  bool in_turn_ = false;
  std::unique_ptr<ops::CopyStream> copies_;  // is destroyed first, and waits for its copies
};

}  // namespace outrider

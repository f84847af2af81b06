#pragma once

#include <cstddef>
#include <vector>

#include "engine/memory/request_memory.h"
#include "ops/offload.h"

namespace outrider {

// Takes snapshots in the middle of a prefill step. That pays where experts live in host memory: ending the step at
// each cut would bring most of them across the bus again.
class MidwaySnapshots {
 public:
  MidwaySnapshots(ops::Device& device, const RequestStateLayout& layout) : device_(device), layout_(layout) {}

  void clear() { places_.clear(); }
  // Asks for a snapshot after so many rows of the next step. Returns false if there is no room for another.
  bool add(int rows) {
    if (!has_room(places_.size())) return false;
    places_.push_back({rows, rooms_[places_.size()].get() + layout_.hidden_row});
    return true;
  }
  [[nodiscard]] std::size_t size() const { return places_.size(); }

  void before_step() {
    if (ops::Offload* offload = device_.offload()) offload->copy_states(places_);
  }

  void after_step(const ops::Step& step, const ops::HandleTable& handles) {
    for (std::size_t i = 0; i < places_.size(); ++i) {
      const std::byte* hidden = handles.address(step.rows[places_[i].rows - 1].hidden_out);
      if (hidden != nullptr) device_.copy(rooms_[i].get(), hidden, layout_.hidden_row);
    }
  }

  [[nodiscard]] const std::byte* snapshot(std::size_t index) const { return rooms_[index].get(); }

 private:
  bool has_room(std::size_t index) {
    constexpr std::size_t kMost = 3;
    try {
      if (index == rooms_.size() && index < kMost) rooms_.push_back(device_.allocate_host(layout_.snapshot_bytes()));
    } catch (const ops::OutOfMemory&) {
      return false;  // the step ends at the cut instead
    }
    return index < rooms_.size();
  }

  ops::Device& device_;
  RequestStateLayout layout_;
  std::vector<ops::Buffer> rooms_;
  std::vector<ops::Midway> places_;
};

}  // namespace outrider

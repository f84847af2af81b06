#pragma once

#include <cstddef>
#include <ranges>
#include <vector>

#include "engine/memory/request_state.h"
#include "engine/sequence.h"
#include "ops/offload.h"

namespace outrider {

// Takes snapshots in the middle of a prompt's chunk. That pays where experts live in host memory: ending the chunk at
// each cut would bring most of them across the bus again.
class MidwaySnapshots {
 public:
  MidwaySnapshots(ops::Device& device, const RequestStateLayout& layout) : device_(device), layout_(layout) {}

  // Chooses the next cuts of a sequence that a chunk of `rows` will pass, and returns how many they are.
  std::size_t plan(const Sequence& sequence, int rows) {
    places_.clear();
    for (const Cut& cut : *sequence.cuts | std::views::reverse) {
      if (cut.position >= sequence.read + rows || !has_room(places_.size())) break;
      places_.push_back({cut.position - sequence.read, rooms_[places_.size()].get() + layout_.hidden_row});
    }
    return places_.size();
  }

  void before_step() {
    if (ops::Offload* offload = device_.offload()) offload->copy_states(places_);
  }

  void after_step(const ops::Step& step) {
    for (std::size_t i = 0; i < places_.size(); ++i) {
      const auto* hidden = reinterpret_cast<const std::byte*>(step.rows[places_[i].rows - 1].hidden_out);
      if (hidden != nullptr) device_.download({rooms_[i].get(), layout_.hidden_row}, hidden);
    }
  }

  [[nodiscard]] const std::byte* snapshot(std::size_t index) const { return rooms_[index].get(); }

 private:
  bool has_room(std::size_t index) {
    constexpr std::size_t kMost = 3;
    try {
      if (index == rooms_.size() && index < kMost)
        rooms_.push_back(device_.offload()->allocate_host(layout_.snapshot_bytes()));
    } catch (const ops::OutOfMemory&) {
      return false;  // the chunk ends at the cut instead
    }
    return index < rooms_.size();
  }

  ops::Device& device_;
  RequestStateLayout layout_;
  std::vector<ops::Buffer> rooms_;
  std::vector<ops::Midway> places_;
};

}  // namespace outrider

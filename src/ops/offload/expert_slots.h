// How the slots of cache_policy.h lie in one allocation of GPU memory.
//
// It has a section each for the gate, up and down matrices. In a section each layer's own slots follow each other,
// from a multiple of 256 bytes, and the temporary slots, which all layers share, come last. A kernel finds a matrix as
// in a whole stack, at start + index * size, so a layer's temporary slots have the first indices that reach that far.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

namespace outrider::ops {

inline constexpr int kExpertMatrices = 3;

struct LayerExperts {
  int count = 0;
  std::array<std::size_t, kExpertMatrices> sizes{};  // of one expert's matrices
};

struct LayerSlots {
  int kept = 0;
  std::array<std::size_t, kExpertMatrices> starts{};
  std::array<int, kExpertMatrices> first_temporary{};

  [[nodiscard]] constexpr int index(int matrix, int slot) const {
    return slot < kept ? slot : first_temporary[matrix] + slot - kept;
  }
};

struct SlotPlan {
  std::vector<LayerSlots> layers;
  int kept = 0;
  std::size_t bytes = 0;
  std::size_t longest_section = 0;
};

// Deals `wanted` slots out evenly.
inline SlotPlan lay_out_slots(std::span<const LayerExperts> layers, int wanted) {
  constexpr std::size_t kAlignment = 256;
  const int count = static_cast<int>(layers.size());
  SlotPlan plan{.layers = std::vector<LayerSlots>(count)};
  for (int i = 0; i < count; ++i) plan.kept += plan.layers[i].kept = std::min((wanted + i) / count, layers[i].count);
  for (int matrix = 0; matrix < kExpertMatrices; ++matrix) {
    for (int i = 0; i < count; ++i) {
      const std::size_t start = (plan.bytes + kAlignment - 1) / kAlignment * kAlignment;
      plan.layers[i].starts[matrix] = start;
      plan.bytes = start + plan.layers[i].kept * layers[i].sizes[matrix];
    }
    const std::size_t temporary_room = plan.bytes;
    for (int i = 0; i < count; ++i) {
      LayerSlots& slots = plan.layers[i];
      const std::size_t size = layers[i].sizes[matrix];
      const std::size_t first = (temporary_room - slots.starts[matrix] + size - 1) / size;
      slots.first_temporary[matrix] = static_cast<int>(first);
      plan.bytes = std::max(plan.bytes, slots.starts[matrix] + (first + layers[i].count - slots.kept) * size);
    }
    plan.longest_section = std::max(plan.longest_section, plan.bytes - plan.layers[0].starts[matrix]);
  }
  return plan;
}

// The most slots that fit in `bytes`, or none but the temporary ones.
inline SlotPlan fit_slots(std::span<const LayerExperts> layers, std::size_t bytes) {
  constexpr std::size_t kLongestSection = std::size_t{16} << 31;  // kernels count 16 bytes at a time in an int
  int fitting = 0;
  int too_many = std::ranges::max(layers, {}, &LayerExperts::count).count * static_cast<int>(layers.size()) + 1;
  while (too_many - fitting > 1) {
    const int wanted = (fitting + too_many) / 2;
    const SlotPlan plan = lay_out_slots(layers, wanted);
    (plan.bytes <= bytes && plan.longest_section < kLongestSection ? fitting : too_many) = wanted;
  }
  return lay_out_slots(layers, fitting);
}

}  // namespace outrider::ops

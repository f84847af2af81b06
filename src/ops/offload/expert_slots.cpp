#include "ops/offload/expert_slots.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ops/tiles/layout.h"

namespace outrider::ops {
namespace {

// The layers and matrices of a row, by their size.
std::map<std::int64_t, std::vector<std::pair<std::size_t, int>>> row_by_size(std::span<const LayerExperts> layers,
                                                                             int row) {
  std::map<std::int64_t, std::vector<std::pair<std::size_t, int>>> sizes;
  for (std::size_t layer = 0; layer < layers.size(); ++layer) {
    for (int matrix = 0; matrix < kExpertMatrices && row < layers[layer].count; ++matrix) {
      sizes[static_cast<std::int64_t>(layers[layer].sizes[matrix])].emplace_back(layer, matrix);
    }
  }
  return sizes;
}

// One slot more lets each layer begin at a multiple of its own size.
std::int64_t temporary_bytes(std::span<const LayerExperts> layers, int rows, int matrix) {
  std::size_t bytes = 0;
  for (const LayerExperts& layer : layers) {
    if (layer.count > rows) bytes = std::max(bytes, (layer.temporary_slots(rows) + 1) * layer.sizes[matrix]);
  }
  return static_cast<std::int64_t>(bytes);
}

}  // namespace

LayerExperts::LayerExperts(const FeedForward& routed, int choices)
    : count(routed.gate.count), sizes(), most_choices(choices) {
  std::ranges::transform(stacks_of(routed), sizes.begin(), [](const Matrix& stack) {
    const Tiles tiles(stack);
    return static_cast<std::size_t>(tiles.tiles) * tiles.tile_bytes();
  });
}

SlotRows::SlotRows(std::span<const LayerExperts> layers, std::size_t block_bytes)
    : layers_(layers.begin(), layers.end()), own_(layers.size()), starts_{static_cast<std::int64_t>(block_bytes)} {
  for (int row = 0; row < all_rows(layers); ++row) {
    std::int64_t start = starts_.back();
    for (const auto& [size, members] : row_by_size(layers, row)) {
      std::int64_t index = start / size;
      for (const auto& [layer, matrix] : members) own_[layer].indices[matrix][row] = static_cast<int>(--index);
      start = index * size;
    }
    starts_.push_back(start);
  }
}

int SlotRows::all_rows(std::span<const LayerExperts> layers) {
  return std::ranges::max(layers, {}, &LayerExperts::count).count;
}

std::size_t SlotRows::bytes_for(std::span<const LayerExperts> layers, int rows) {
  std::size_t bytes = 0;
  for (int row = 0; row < rows; ++row) {
    for (const auto& [size, members] : row_by_size(layers, row)) bytes += (members.size() + 1) * size;
  }
  for (int matrix = 0; matrix < kExpertMatrices; ++matrix) bytes += temporary_bytes(layers, rows, matrix);
  return bytes;
}

std::int64_t SlotRows::room(int rows) const {
  std::int64_t start = starts_.at(rows);
  for (int matrix = 0; matrix < kExpertMatrices; ++matrix) start -= temporary_bytes(layers_, rows, matrix);
  return start;
}

int SlotRows::rows_leaving(std::size_t bytes, int limit) const {
  int rows = std::min(limit, all_rows(layers_));
  while (rows > 1 && std::cmp_less(room(rows), bytes)) --rows;
  return rows;
}

LayerSlots SlotRows::slots(std::size_t layer, int rows) const {
  LayerSlots slots = own_[layer];
  slots.kept = std::min(rows, layers_[layer].count);
  std::int64_t start = starts_.at(rows);
  for (int matrix = 0; matrix < kExpertMatrices; ++matrix) {
    start -= temporary_bytes(layers_, rows, matrix);
    const auto size = static_cast<std::int64_t>(layers_[layer].sizes[matrix]);
    auto index = static_cast<int>((start + size - 1) / size);
    for (int i = 0; i < layers_[layer].temporary_slots(rows); ++i) slots.indices[matrix][slots.kept + i] = index++;
  }
  return slots;
}

}  // namespace outrider::ops

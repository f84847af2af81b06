// The operators of the vision tower. They run outside steps, in the order of the device's other work, and each takes a
// range of one image's patches. A row's bits depend neither on that range nor on the size of the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/portable.h"

namespace outrider::ops {

inline constexpr int kPatchSide = 16;  // in pixels
inline constexpr int kCellSide = 2;    // in patches; a cell becomes one token
inline constexpr int kCellPatches = kCellSide * kCellSide;
inline constexpr int kPatchValues = 3 * 2 * kPatchSide * kPatchSide;  // [channel, frame, y, x]
inline constexpr int kLinearColumnUnit = 64;
inline constexpr int kLinearRowUnit = 32;
inline constexpr float kPatchRopeBase = 10'000;

struct PatchPlace {
  int y = 0;
  int x = 0;
};

// Patches are numbered cell after cell, and both cells and their patches go row by row.
struct PatchGrid {
  int rows = 0;
  int columns = 0;

  [[nodiscard]] OUTRIDER_PORTABLE int count() const { return rows * columns; }
  [[nodiscard]] OUTRIDER_PORTABLE PatchPlace place(int patch) const {
    const int cell = patch / kCellPatches;
    const int across = columns / kCellSide;
    return {cell / across * kCellSide + patch / kCellSide % kCellSide, cell % across * kCellSide + patch % kCellSide};
  }
};

struct PatchRange {
  PatchGrid grid;
  int first = 0;
  int count = 0;
};

// Rows without gaps, of Vision::activation_bytes() a value. Values must stay within +-65,504.
using Activations = std::byte*;

// One of the two table entries that a patch lies between, when the grid's corners are on the table's.
struct TableSample {
  int low = 0;
  int high = 0;
  float share = 0;  // of `high`
};

OUTRIDER_PORTABLE TableSample sample_table(int at, int size, int side) {
  const int scaled = at * (side - 1);
  const int low = scaled / (size - 1);
  return {low, low + 1 < side ? low + 1 : low, static_cast<float>(scaled % (size - 1)) / static_cast<float>(size - 1)};
}

// Gives value `index` of a patch, from -1 to 1. A still image fills both frames.
OUTRIDER_PORTABLE float patch_value(const std::uint8_t* pixels, PatchGrid grid, PatchPlace place, int index) {
  const int y = place.y * kPatchSide + index / kPatchSide % kPatchSide;
  const int x = place.x * kPatchSide + index % kPatchSide;
  const int channel = index / (kPatchValues / 3);
  return static_cast<float>(pixels[(y * grid.columns * kPatchSide + x) * 3 + channel]) / 127.5F - 1;
}

// Cuts out the patches, and starts their residual stream with the position table, which it samples bilinearly.
struct CutPatches {
  PatchRange range;
  const std::uint8_t* pixels = nullptr;  // RGB, row by row
  const float* table = nullptr;          // [side, side, width]
  int side = 0;
  int width = 0;
  Activations out = nullptr;  // [count, kPatchValues]
  float* residual = nullptr;  // [count, width]
};

// out = weights * (in - mean) / sqrt(variance + epsilon) + bias
struct LayerNorm {
  const float* in = nullptr;
  int count = 0;
  int width = 0;  // a multiple of kLinearColumnUnit
  const float* weights = nullptr;
  const float* bias = nullptr;
  float epsilon = 0;
  Activations out = nullptr;
};

enum class LinearOutput : std::uint8_t {
  Plain,     // activations
  GeluTanh,  // activations, after the GELU's approximation by tanh
  GeluErf,   // activations, after the exact GELU
  Floats,
  AddedFloats,  // floats, added to what is there
};

// out = weights in + bias
struct Linear {
  Activations in = nullptr;  // [count, columns]
  int count = 0;
  const std::byte* weights = nullptr;  // from Vision::write_weights()
  const float* bias = nullptr;
  int rows = 0;     // a multiple of kLinearRowUnit
  int columns = 0;  // a multiple of kLinearColumnUnit
  LinearOutput output = LinearOutput::Plain;
  std::byte* out = nullptr;  // [count, rows]
};

// The queries, keys and values of all the patches of an image, in Vision::heads_bytes() of the device's own layout.
struct PatchHeads {
  std::byte* data = nullptr;
  int count = 0;
  int size = 0;  // 64 or 72
};

// Applies RoPE to queries and keys, and stores them with the values. With n = size / 4, the pair (p, p + 2n) turns by
// y * kPatchRopeBase^(-p / n) for p below n, and the next n pairs likewise by x.
struct StoreHeads {
  PatchRange range;
  Activations projected = nullptr;  // [count, queries | keys | values]
  PatchHeads heads;
};

// The patches of the range attend to all of the image's, which must be stored by now.
struct AttendPatches {
  PatchRange range;
  PatchHeads heads;
  Activations out = nullptr;  // [count, heads.count * heads.size]
};

class Vision {
 public:
  Vision() = default;
  Vision(const Vision&) = delete;
  Vision& operator=(const Vision&) = delete;
  virtual ~Vision() = default;

  [[nodiscard]] virtual std::size_t activation_bytes() const = 0;
  [[nodiscard]] virtual std::size_t heads_bytes(const PatchHeads& heads, int patches) const = 0;
  // Arranges FP16 rows for Linear, in as many bytes. `to` is from Device::allocate() or allocate_host(), and the result
  // may be copied from one to the other.
  virtual void write_weights(std::byte* to, std::span<const std::uint16_t> from, int columns) = 0;

  virtual void apply(const CutPatches& op) = 0;
  virtual void apply(const LayerNorm& op) = 0;
  virtual void apply(const Linear& op) = 0;
  virtual void apply(const StoreHeads& op) = 0;
  virtual void apply(const AttendPatches& op) = 0;
};

}  // namespace outrider::ops

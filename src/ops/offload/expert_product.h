// The CPU's product with a routed expert's matrix, with the bits of expert_arithmetic.h. It reads every quantised type
// where it lies, in the GPU's tiles or in the file's rows, so the CPU needs no copy of its own.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "ops/sum_order.h"
#include "ops/tiles/layout.h"

namespace outrider::ops {

enum class InstructionSet : std::uint8_t;
class Prefetcher;

enum class ExpertLayout : std::uint8_t {
  Tiles,  // as in ops/tiles/
  File,   // row after row, as in MatrixData, with no alignment
};

// 64 columns of 8-bit activations, laid out as the GPU's QuantSlab is: quants by [t][block][8].
struct HostQuantSlab {
  std::array<std::int8_t, kSlab> quants;
  struct Block {
    float scale;
    float sum;
  };
  std::array<Block, 2> blocks;
};

// kInputBlock activations, ready for any type and layout.
struct ExpertInput {
  std::int8_t quants[kInputBlock];
  std::int8_t tile_quants[kInputBlock];  // each 8 in the order of quant_column()
  float scale;
  float sum;  // of the quants
  float half_sums[2];
};

// Block `block` of a row that the GPU has quantised.
ExpertInput expert_input(const HostQuantSlab* row, int block);
// Quantises expert_silu(gate) * up, of kInputBlock values each.
ExpertInput hidden_input(const float* gate, const float* up);

inline constexpr int kMostExpertInputs = 64;

// Some rows of one matrix times some rows of activations.
struct ExpertProduct {
  const std::byte* weights = nullptr;
  WeightType type = WeightType::Q8_0;
  ExpertLayout layout = ExpertLayout::Tiles;
  int rows = 0;  // a multiple of kTileRows
  int columns = 0;
  int partial_sums = 1;                        // 1 or kExpertSplits
  int count = 0;                               // at most kMostExpertInputs
  const ExpertInput* const* inputs = nullptr;  // [count][columns / kInputBlock]
  float* const* outputs = nullptr;             // [count][rows]
};

// Float weights have no product here, because their sums would differ from the GPU's.
constexpr bool cpu_multiplies(const Matrix& matrix) { return is_quantised(matrix.type); }

// The bytes from one tile's rows to the next's.
inline std::size_t tile_stride(const Matrix& matrix, ExpertLayout layout) {
  return layout == ExpertLayout::Tiles ? Tiles(matrix).tile_bytes()
                                       : kTileRows * row_bytes(matrix.type, matrix.columns);
}

// It reads no byte outside the rows. `ahead` advances once for each kTileRows * kSlab weights, whatever the count.
using MultiplyExpert = void (*)(const ExpertProduct& product, Prefetcher& ahead);

// Both throw std::runtime_error if the processor lacks the instruction set. The second takes the best that it has.
MultiplyExpert expert_kernel(InstructionSet instructions);
void multiply_expert(const ExpertProduct& product, Prefetcher& ahead);

}  // namespace outrider::ops

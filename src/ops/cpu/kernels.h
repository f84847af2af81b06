// The CPU's inner loops, as one table of functions for each instruction set. Each call runs on one thread. The vector
// width decides the order of some sums, so AVX-512, AVX2, NEON and the portable loops each have their own bits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/weight_type.h"
#include "ops/delta_rule.h"
#include "ops/expert_arithmetic.h"
#include "ops/sum_order.h"

// The kernels use plain arrays: a library function that they instantiated might be linked into code that has to run
// on processors without their instructions.
namespace outrider::ops::cpu {

using Half = std::uint16_t;

// Dense products take 16-bit inputs. Routed experts take the 8 bits of expert_arithmetic.h.
enum class InputBits : std::uint8_t { Sixteen, Eight };

// kInputBlock inputs of a quantised matrix.
struct InputBlock {
  // Each four are stored in the order 0, 2, 1, 3, which is how the bytes of a word split into pairs. NEON keeps
  // their high bytes here, and their low bytes in `bytes`.
  std::int16_t quants[kInputBlock];
  float scale;
  float sum;  // of the quants
  // For each half. Starting a dot product from these takes an offset of 32 out of the weights.
  std::int32_t offset_starts[2];
  std::int8_t bytes[kInputBlock];  // the quants in their own order, if they have 8 bits
};

// A quantised product with this many rows or more is fastest for this many outputs at a time. With fewer rows, all
// their inputs stay in the cache and the panels are read in order.
inline constexpr int kLeastPatchedRows = 24;
inline constexpr int kPatchOutputs = 256;

// A run of panels (see panels.h) times some rows.
struct PanelProduct {
  const std::byte* panels = nullptr;
  WeightType type = WeightType::F32;
  int columns = 0;
  int outputs = 0;
  const float* values = nullptr;       // [any, columns], read by a float matrix
  const InputBlock* blocks = nullptr;  // the same, read by a quantised one
  InputBits bits = InputBits::Sixteen;
  const int* sources = nullptr;  // the input row of each row; null means the row itself
  int rows = 0;
  int partial_sums = 1;  // 1 or kExpertSplits
  float* out = nullptr;
  std::size_t out_stride = 0;
  bool accumulate = false;
};

inline constexpr int kLargestHead = 256;

// Takes one page of the KV cache into the online softmax of some queries.
struct PageAttention {
  int head_size = 0;
  const Half* keys = nullptr;  // [kPageTokens, head_size]
  const Half* values = nullptr;
  int count = 0;
  const float* queries = nullptr;  // [count, head_size], already scaled
  int first = 0;                   // query i sees the page's keys from `first` up to ends[i]
  const int* ends = nullptr;
  float* peaks = nullptr;   // [count], the best score so far; kNoScore at first
  float* totals = nullptr;  // [count], the sum of exp(score - peak)
  float* sums = nullptr;    // [count, head_size], the values weighted likewise
};
inline constexpr float kNoScore = -1e30F;

// The columns of a head's state are independent, and a strip of kStripColumns stays in L1.
inline constexpr int kStripValues = kDeltaHeadSize * kStripColumns;

// One token of the delta rule on one strip.
struct StripUpdate {
  const float* before = nullptr;  // [kDeltaHeadSize, kStripColumns]
  float* after = nullptr;         // may be `before`; null if only `out` is wanted
  const float* query = nullptr;
  const float* key = nullptr;
  const float* value = nullptr;  // [kStripColumns]
  float decay = 0;
  float beta = 0;
  float* out = nullptr;  // [kStripColumns]; null if only `after` is wanted
};

// Counts are multiples of 16 unless a comment says otherwise. An output may be one of the inputs.
struct Kernels {
  const char* name;
  int panel_rows;

  void (*multiply_floats)(const PanelProduct& product);
  void (*multiply_quantised)(const PanelProduct& product);
  void (*quantise)(const float* values, int count, InputBits bits, InputBlock* blocks);
  void (*attend_page)(const PageAttention& page);
  // scores[i] = the sum over the heads of max(0, query . key i), for any count of keys and of heads
  void (*score_blocks)(const float* queries, int heads, int head_size, const Half* keys, int count, float* scores);
  void (*update_strip)(const StripUpdate& update);
  // One head: out = SiLU(sum of taps[i] * inputs[i]) with taps [kConvolutionWidth, kDeltaHeadSize]. A length other
  // than 0 then scales it by length / sqrt(sum out^2 + 1e-6).
  void (*convolve)(const float* const* inputs, const float* taps, float length, float* out);

  // out = weights * x / sqrt(mean(x^2) + epsilon)
  void (*rms_norm)(const float* x, const float* weights, float epsilon, int count, float* out);
  // out = expert_silu(gate) * x
  void (*silu_gate)(const float* gate, const float* x, int count, float* out);
  void (*sigmoid_gate)(const float* gate, const float* x, int count, float* out);
  // out += scale * x
  void (*add_scaled)(const float* x, float scale, int count, float* out);
  void (*to_halves)(const float* x, int count, Half* out);
  // out = quant * scale, with a scale for each kCacheBlock quants
  void (*widen_quants)(const std::int8_t* quants, const Half* scales, int count, Half* out);
  float (*largest)(const float* x, int count);
  // out = exp(x - peak), and gives their sum.
  float (*exponentials)(const float* x, float peak, int count, float* out);
};

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_vnni {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

}  // namespace outrider::ops::cpu

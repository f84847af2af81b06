// The operators of a model whose residual is several streams (hyper-connections). With C streams of width H, a row's
// residual R is [C, H] in FP32. n(x) = x / sqrt(mean(x^2) + epsilon), and G(R) applies n to each stream and multiplies
// by C * H weights. All these operators run in steps of either kind, and a row's bits never depend on its neighbours.
#pragma once

#include <algorithm>
#include <cstddef>

#include "ops/step.h"
#include "ops/tensors.h"

namespace outrider::ops {

inline constexpr int kMaxStreams = 8;

struct StreamSet {
  float* values = nullptr;  // [rows, count, width]; within +-1,000,000
  int count = 0;
  int width = 0;
  float epsilon = 0;

  [[nodiscard]] constexpr int row_values() const { return count * width; }
  [[nodiscard]] constexpr float* at(int row, int stream = 0) const {
    return values + (static_cast<std::size_t>(row) * count + stream) * width;
  }
};

// R_c = fma(gains[c], output, R_c). Without gains R_c = output, and without an output R stays as it is.
struct StreamUpdate {
  const float* output = nullptr;  // [rows, width]
  const float* gains = nullptr;   // [rows, count]
};

struct UpdateStreams {
  StreamSet streams;
  StreamUpdate update;
};

struct StreamMixer {
  const float* norm = nullptr;  // [count * width]
  Matrix down;                  // [rank, count * width]
  Matrix up;                    // [count * width, rank]
  Matrix inject;                // [count, count * width]; the mixer before the LM head has no rows here
};

// Applies the update, and gives the next sublayer its input and the gains for its output. With M = G(R):
//   m = sigmoid(up SiLU(down M / C));  out = the mean over c of m_c * M_c;  gains = 2 sigmoid(inject M / C)
struct MixStreams {
  StreamSet streams;
  StreamUpdate update;
  StreamMixer mixer;
  float* gains = nullptr;  // [rows, count]; not the update's
  Operand out;             // it is no norm's result
};

// R goes to each row's hidden_out, and logits[d] = head in[row] for each draw d.
struct StreamsHead {
  StreamSet streams;
  Operand in;  // from MixStreams
  Matrix head;
  float* logits = nullptr;  // [draws, head.rows]
};

// The input of the MTP layer: R_c = matrix [token_norm * n(embedded), h_c], with h = hidden_norm * n(row.hidden_in).
// A null hidden_in counts as zeros.
struct MtpStreams {
  const float* embedded = nullptr;  // [rows, width]
  const float* token_norm = nullptr;
  const float* hidden_norm = nullptr;  // [count * width]
  bool norms_each_stream = false;      // h = G(row.hidden_in) instead
  Matrix matrix;                       // [width, 2 * width]
  StreamSet streams;
};

// Adds hashed n-gram embeddings e to the streams:
//   s_c = G_key(key e)_c . G_query(R)_c / sqrt(H);  U_c = sigmoid(sign(s_c) sqrt(max(|s_c|, 1e-6))) * (value e)
//   Y = G_conv(U);  R += U + SiLU(sum over i of convolution[i] * Y at (taps - 1 - i) * dilation places back)
// Those places lie on the row's own path, and Y is zero before position 0. The sequence's state has Y of its last
// reach() positions, each in row position % reach(), and after them Y of each row of its last tree step. As DeltaRule
// does, a prefill step leaves the state after its last row, and a tree step first takes in its replay rows.
struct NgramLayer {
  StreamSet streams;
  const float* embedded = nullptr;  // [rows, key.columns]; may be in memory from Device::allocate_host()
  Matrix key;                       // [count * width, any]
  Matrix value;                     // [width, the same]
  const float* key_norm = nullptr;  // [count * width], like the next two
  const float* query_norm = nullptr;
  const float* convolution_norm = nullptr;
  const float* convolution = nullptr;  // [count * width, taps], oldest tap first
  int taps = 0;
  int dilation = 0;
  std::size_t state_offset = 0;  // of this layer in StepSequence::state

  // It is at most kPageTokens, so a snapshot needs only rows of its own step.
  [[nodiscard]] constexpr int reach() const { return std::max(1, (taps - 1) * dilation); }
  [[nodiscard]] constexpr std::size_t state_bytes() const {
    return (sizeof(float) * (reach() + kMaxTreeRows) * streams.row_values() + 255) / 256 * 256;
  }
  [[nodiscard]] constexpr std::size_t history_at(int position) const {
    return state_offset + sizeof(float) * (position % reach()) * streams.row_values();
  }
  [[nodiscard]] constexpr std::size_t tree_row_at(int row) const {
    return state_offset + sizeof(float) * (reach() + row) * streams.row_values();
  }
};

inline constexpr float kLeastNgramScore = 1e-6F;

// To be called within Device::run(), like Device::apply().
class Streams {
 public:
  Streams() = default;
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  virtual ~Streams() = default;

  virtual void apply(const UpdateStreams& op) = 0;
  virtual void apply(const MixStreams& op) = 0;
  virtual void apply(const StreamsHead& op) = 0;
  virtual void apply(const MtpStreams& op) = 0;
  virtual void apply(const NgramLayer& op) = 0;
};

}  // namespace outrider::ops

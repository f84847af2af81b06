#include "ops/cpu/streams.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <vector>

#include "ops/cpu/products.h"
#include "ops/expert_arithmetic.h"

namespace outrider::ops::cpu {
namespace {

constexpr int kConvolvedColumns = 32;  // for one task; every width is a multiple of it

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

Rows take_rows(Scratch<float>& scratch, int rows, int width) {
  return {scratch.take(static_cast<std::size_t>(rows) * width), width};
}

void update_stream(const Kernels& kernels, const StreamSet& streams, const StreamUpdate& update, int row, int stream) {
  if (update.output == nullptr) return;
  const float* output = ConstRows{update.output, streams.width}[row];
  if (update.gains == nullptr) {
    std::copy_n(output, streams.width, streams.at(row, stream));
  } else {
    kernels.add_scaled(output, update.gains[row * streams.count + stream], streams.width, streams.at(row, stream));
  }
}

// Adds U to one stream, and replaces its key by Y. `spare` has room for a stream.
void gate_stream(const Kernels& kernels, const NgramLayer& op, int row, int stream, Rows projected, float* spare) {
  const int width = op.streams.width;
  const int first = stream * width;
  float* residual = op.streams.at(row, stream);
  float* key = projected[row] + first;
  const float* value = projected[row] + op.key.rows;
  kernels.rms_norm(key, op.key_norm + first, op.streams.epsilon, width, key);
  kernels.rms_norm(residual, op.query_norm + first, op.streams.epsilon, width, spare);
  double product = 0;
  for (int i = 0; i < width; ++i) product += key[i] * spare[i];
  const auto score = static_cast<float>(product / std::sqrt(width));
  const float root = score == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(score), kLeastNgramScore)), score);
  const float gate = sigmoid(root);
  for (int i = 0; i < width; ++i) {
    key[i] = gate * value[i];
    residual[i] += key[i];
  }
  kernels.rms_norm(key, op.convolution_norm + first, op.streams.epsilon, width, key);
}

// Some columns of one sequence's convolution. No other task touches their part of the state.
class Convolution {
 public:
  Convolution(const BoundStep& step, const NgramLayer& op, Rows normed, int index, int column)
      : step_(step), op_(op), normed_(normed), index_(index), sequence_(step.sequences[index]), column_(column) {}

  void run() const {
    for (int i = 0; i < sequence_.replay_count; ++i) {
      const int position = sequence_.start - sequence_.replay_count + i;
      keep(in_state(sequence_.state, op_.tree_row_at(sequence_.replay[i])), sequence_.state, op_.history_at(position));
    }
    std::array<int, kMaxTreeRows> depths{};
    for (int row = 0; row < sequence_.row_count; ++row) {
      if (is_tree() && row > 0) depths[row] = depths[parent(row)] + 1;
      add_row(row, is_tree() ? depths[row] : row);
      if (is_tree()) keep(own(row), sequence_.state, op_.tree_row_at(row));
    }
    if (is_tree()) return;
    keep_history(sequence_.row_count, sequence_.state);
    for (const BoundSnapshot& snapshot : step_.snapshots) {
      if (snapshot.sequence == index_) keep_history(snapshot.rows, snapshot.state);
    }
  }

 private:
  [[nodiscard]] bool is_tree() const { return step_.kind == StepKind::Tree; }
  [[nodiscard]] int parent(int row) const { return step_.rows[sequence_.first_row + row].parent; }
  [[nodiscard]] const float* own(int row) const { return normed_[sequence_.first_row + row] + column_; }
  [[nodiscard]] float* in_state(std::byte* state, std::size_t offset) const {
    return reinterpret_cast<float*>(state + offset) + column_;
  }
  void keep(const float* values, std::byte* state, std::size_t offset) const {
    std::copy_n(values, kConvolvedColumns, in_state(state, offset));
  }
  void keep_history(int rows, std::byte* state) const {
    for (int row = std::max(0, rows - op_.reach()); row < rows; ++row) {
      keep(own(row), state, op_.history_at(sequence_.start + row));
    }
  }

  [[nodiscard]] const float* earlier(int row, int depth, int distance) const {
    if (distance > depth) return in_state(sequence_.state, op_.history_at(sequence_.start + depth - distance));
    if (!is_tree()) return own(row - distance);
    for (; distance > 0; --distance) row = parent(row);
    return own(row);
  }

  void add_row(int row, int depth) const {
    std::array<float, kConvolvedColumns> sums{};
    const ConstRows weights{op_.convolution, op_.taps};
    for (int tap = 0; tap < op_.taps; ++tap) {
      const int distance = (op_.taps - 1 - tap) * op_.dilation;
      if (distance > sequence_.start + depth) continue;
      const float* values = earlier(row, depth, distance);
      for (int i = 0; i < kConvolvedColumns; ++i) sums[i] += weights[column_ + i][tap] * values[i];
    }
    float* residual = op_.streams.at(sequence_.first_row + row) + column_;
    for (int i = 0; i < kConvolvedColumns; ++i) residual[i] += expert_silu(sums[i]);
  }

  const BoundStep& step_;
  const NgramLayer& op_;
  Rows normed_;
  int index_;
  const BoundSequence& sequence_;
  int column_;
};

}  // namespace

void CpuStreams::project(const float* in, int rows, std::span<const Matrix> matrices, Rows out) {
  const Inputs inputs = prepare_inputs(context_, in, rows, matrices, InputBits::Sixteen, blocks_);
  std::vector<Product> products;
  for (const Matrix& matrix : matrices) {
    if (matrix.rows > 0) products.push_back({.matrix = &matrix, .in = inputs, .rows = rows, .out = out});
    out.data += matrix.rows;
  }
  multiply(context_, products);
}

void CpuStreams::apply(const UpdateStreams& op) {
  const int count = op.streams.count;
  context_.for_each(context_.rows() * count, op.streams.width,
                    [&](int i) { update_stream(context_.kernels, op.streams, op.update, i / count, i % count); });
}

void CpuStreams::apply(const MixStreams& op) {
  const Kernels& kernels = context_.kernels;
  const StreamSet& streams = op.streams;
  const StreamMixer& mixer = op.mixer;
  const int rows = context_.rows();
  const int rank = mixer.down.rows;
  const float share = 1 / static_cast<float>(streams.count);
  const Rows normed = take_rows(inputs_, rows, streams.row_values());
  context_.for_each(rows, streams.row_values(), [&](int row) {
    for (int stream = 0, first = 0; stream < streams.count; ++stream, first += streams.width) {
      update_stream(kernels, streams, op.update, row, stream);
      kernels.rms_norm(streams.at(row, stream), mixer.norm + first, streams.epsilon, streams.width,
                       normed[row] + first);
    }
  });

  const Rows sums = take_rows(outputs_, rows, rank + mixer.inject.rows);
  const Rows hidden = take_rows(hidden_, rows, rank);
  project(normed.data, rows, std::array{mixer.down, mixer.inject}, sums);
  context_.for_each(rows, 8 * rank, [&](int row) {
    for (int i = 0; i < rank; ++i) hidden[row][i] = expert_silu(sums[row][i] * share);
    for (int i = 0; i < mixer.inject.rows; ++i) {
      op.gains[row * streams.count + i] = 2 * sigmoid(sums[row][rank + i] * share);
    }
  });

  const Rows gates = take_rows(outputs_, rows, streams.row_values());
  project(hidden.data, rows, {&mixer.up, 1}, gates);
  context_.for_each(rows, streams.row_values(), [&](int row) {
    float* out = rows_of(op.out)[row];
    kernels.sigmoid_gate(gates[row], normed[row], gates.width, gates[row]);
    std::fill_n(out, streams.width, 0.0F);
    for (int first = 0; first < gates.width; first += streams.width) {
      kernels.add_scaled(gates[row] + first, share, streams.width, out);
    }
  });
}

void CpuStreams::apply(const StreamsHead& op) {
  const BoundStep& step = *context_.step;
  context_.for_each(context_.rows(), op.streams.row_values(), [&](int row) {
    float* hidden = step.rows[row].hidden_out;
    if (hidden != nullptr) std::copy_n(op.streams.at(row), op.streams.row_values(), hidden);
  });
  const int draws = static_cast<int>(step.draws.size());
  const Rows chosen = take_rows(inputs_, draws, op.in.width);
  for (int draw = 0; draw < draws; ++draw)
    std::copy_n(rows_of(op.in)[step.draws[draw].row], chosen.width, chosen[draw]);
  project(chosen.data, draws, {&op.head, 1}, {op.logits, op.head.outputs()});
}

// The streams become rows of one GEMM, whose result is laid out as they are.
void CpuStreams::apply(const MtpStreams& op) {
  const Kernels& kernels = context_.kernels;
  const StreamSet& streams = op.streams;
  const int width = streams.width;
  const int normed_at_once = op.norms_each_stream ? width : streams.row_values();
  const Rows joined = take_rows(inputs_, context_.rows() * streams.count, 2 * width);
  context_.for_each(context_.rows(), 2 * streams.row_values(), [&](int row) {
    const float* hidden = context_.step->rows[row].hidden_in;
    float* normed = streams.at(row);
    if (hidden == nullptr) std::fill_n(normed, streams.row_values(), 0.0F);
    for (int first = 0; hidden != nullptr && first < streams.row_values(); first += normed_at_once) {
      kernels.rms_norm(hidden + first, op.hidden_norm + first, streams.epsilon, normed_at_once, normed + first);
    }
    for (int stream = 0; stream < streams.count; ++stream) {
      float* out = joined[row * streams.count + stream];
      kernels.rms_norm(ConstRows{op.embedded, width}[row], op.token_norm, streams.epsilon, width, out);
      std::copy_n(streams.at(row, stream), width, out + width);
    }
  });
  project(joined.data, context_.rows() * streams.count, {&op.matrix, 1}, {streams.values, width});
}

void CpuStreams::apply(const NgramLayer& op) {
  const BoundStep& step = *context_.step;
  const int rows = context_.rows();
  const Rows projected = take_rows(outputs_, rows, op.key.rows + op.value.rows);
  const Rows spare = take_rows(inputs_, rows, op.streams.width);
  project(op.embedded, rows, std::array{op.key, op.value}, projected);
  context_.for_each(rows, 4 * op.key.rows, [&](int row) {
    for (int stream = 0; stream < op.streams.count; ++stream) {
      gate_stream(context_.kernels, op, row, stream, projected, spare[row]);
    }
  });
  const int sequences = static_cast<int>(step.sequences.size());
  const int parts = op.key.rows / kConvolvedColumns;
  context_.for_each(sequences * parts, 8 * kConvolvedColumns * divide_up(rows, sequences),
                    [&](int i) { Convolution(step, op, projected, i / parts, i % parts * kConvolvedColumns).run(); });
}

}  // namespace outrider::ops::cpu

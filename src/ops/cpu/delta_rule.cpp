// The gated delta rule on the CPU, in its recurrent form for both kinds of step. The state is FP32
// [value_heads][strips][kDeltaHeadSize][kStripColumns], and then the last three inputs of the convolution. The pending
// memory holds the rows of the last tree step as they were projected.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <vector>

#include "ops/cpu/operators.h"

namespace outrider::ops::cpu {
namespace {

constexpr int kHistory = kConvolutionWidth - 1;
constexpr int kHeadValues = kDeltaHeadSize * kDeltaHeadSize;

int convolved_heads(const DeltaShape& shape) { return 2 * shape.key_heads + shape.value_heads; }
int channels(const DeltaShape& shape) { return convolved_heads(shape) * kDeltaHeadSize; }
int projected_width(const DeltaShape& shape) { return channels(shape) + shape.value_heads * (kDeltaHeadSize + 2); }

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// A sequence's entries are its replayed rows, then its own.
class DeltaRun {
 public:
  DeltaRun(Context& context, const DeltaRule& op, Scratch<float>& scratch)
      : context_(context), step_(*context.step), op_(op), projected_{op.projected, projected_width(op.shape)} {
    for (const BoundSequence& sequence : step_.sequences) {
      first_entries_.push_back(entries_);
      entries_ += sequence.replay_count + sequence.row_count;
    }
    convolved_ = scratch.take(static_cast<std::size_t>(entries_) * (channels(op.shape) + 2 * op.shape.value_heads));
    gates_ = convolved_ + static_cast<std::size_t>(entries_) * channels(op.shape);
  }

  void run() const {
    const int sequences = static_cast<int>(step_.sequences.size());
    const int heads = convolved_heads(op_.shape);
    context_.for_each(sequences * heads, 8 * kDeltaHeadSize * divide_up(entries_, sequences),
                      [&](int i) { prepare_head(i / heads, i % heads); });
    const int value_heads = op_.shape.value_heads;
    context_.pool.run(sequences * value_heads, [&](int i) { update_head(i / value_heads, i % value_heads); });
  }

 private:
  [[nodiscard]] float* state_of(const BoundSequence& sequence) const {
    return reinterpret_cast<float*>(sequence.state + op_.state_offset);
  }
  // Gives the place in the snapshot of a part of its sequence's state.
  [[nodiscard]] float* twin_in(const BoundSnapshot& snapshot, const float* part) const {
    const float* state = state_of(step_.sequences[snapshot.sequence]);
    return reinterpret_cast<float*>(snapshot.state + op_.state_offset) + (part - state);
  }
  [[nodiscard]] Rows pending_of(const BoundSequence& sequence) const {
    return {reinterpret_cast<float*>(sequence.pending + op_.pending_offset), projected_.width};
  }
  [[nodiscard]] Rows convolved_of(int index, int head) const {
    return {Rows{convolved_, kDeltaHeadSize}[head * entries_ + first_entries_[index]], kDeltaHeadSize};
  }
  // Gives each entry's decay and beta.
  [[nodiscard]] Rows gates_of(int index, int value_head) const {
    return {Rows{gates_, 2}[value_head * entries_ + first_entries_[index]], 2};
  }
  [[nodiscard]] const float* input_of(const BoundSequence& sequence, int entry) const {
    return entry < sequence.replay_count ? pending_of(sequence)[sequence.replay[entry]]
                                         : projected_[sequence.first_row + entry - sequence.replay_count];
  }
  // Entries below zero are the history.
  [[nodiscard]] int entry_before(const BoundSequence& sequence, int entry) const {
    const int row = entry - sequence.replay_count;
    return row <= 0 ? entry - 1 : sequence.replay_count + step_.rows[sequence.first_row + row].parent;
  }

  // Convolves one head of q | k | v, and updates its columns of the history and the pending rows.
  void prepare_head(int index, int head) const {
    const BoundSequence& sequence = step_.sequences[index];
    const int column = head * kDeltaHeadSize;
    const Rows history{Rows{state_of(sequence), kHeadValues}[op_.shape.value_heads] + column, channels(op_.shape)};
    const auto input = [&](int entry) {
      return entry < 0 ? history[kHistory + entry] : input_of(sequence, entry) + column;
    };

    // These rows have left the CPU's caches since the last step, and their misses would otherwise not overlap.
    for (int entry = -kHistory; entry < sequence.replay_count; ++entry) {
      for (int i = 0; i < kDeltaHeadSize; i += 16) __builtin_prefetch(input(entry) + i);
    }

    alignas(64) std::array<float, std::size_t{kConvolutionWidth} * kDeltaHeadSize> taps;
    const ConstRows weights{op_.convolution, kConvolutionWidth};
    for (int i = 0; i < kDeltaHeadSize; ++i) {
      for (int tap = 0; tap < kConvolutionWidth; ++tap) taps[tap * kDeltaHeadSize + i] = weights[column + i][tap];
    }
    const int value_head = head - 2 * op_.shape.key_heads;
    float length = value_head >= 0 ? 0 : 1;
    if (head < op_.shape.key_heads) length = 1 / std::sqrt(static_cast<float>(kDeltaHeadSize));

    const int entries = sequence.replay_count + sequence.row_count;
    for (int entry = 0; entry < entries; ++entry) {
      std::array<const float*, kConvolutionWidth> inputs{};
      for (int tap = kHistory, from = entry; tap >= 0; --tap, from = entry_before(sequence, from)) {
        inputs[tap] = input(from);
      }
      context_.kernels.convolve(inputs.data(), taps.data(), length, convolved_of(index, head)[entry]);
    }
    if (value_head >= 0) prepare_gates(index, value_head);

    for (const BoundSnapshot& snapshot : step_.snapshots) {
      for (int i = 0; snapshot.sequence == index && i < kHistory; ++i) {
        std::copy_n(input(snapshot.rows - kHistory + i), kDeltaHeadSize, twin_in(snapshot, history[i]));
      }
    }
    const int kept = step_.kind == StepKind::Prefill ? entries : sequence.replay_count;
    for (int i = 0; kept > 0 && i < kHistory; ++i) std::copy_n(input(kept - kHistory + i), kDeltaHeadSize, history[i]);
    for (int row = 0; step_.kind == StepKind::Tree && row < sequence.row_count; ++row) {
      std::copy_n(projected_[sequence.first_row + row] + column, kDeltaHeadSize, pending_of(sequence)[row] + column);
    }
  }

  void prepare_gates(int index, int value_head) const {
    const BoundSequence& sequence = step_.sequences[index];
    const int a = projected_.width - 2 * op_.shape.value_heads + value_head;
    const int b = a + op_.shape.value_heads;
    for (int entry = 0; entry < sequence.replay_count + sequence.row_count; ++entry) {
      const float* input = input_of(sequence, entry);
      const float exponent = op_.decay[value_head] * softplus(input[a] + op_.dt_bias[value_head]);
      float* gates = gates_of(index, value_head)[entry];
      gates[0] = exponent < -40 ? 0 : std::exp(exponent);  // subnormal states would be slow
      gates[1] = 1 / (1 + std::exp(-input[b]));
    }
    for (int row = 0; step_.kind == StepKind::Tree && row < sequence.row_count; ++row) {
      for (const int column : {a, b}) pending_of(sequence)[row][column] = projected_[sequence.first_row + row][column];
    }
  }

  // Gives the buffer in which each row leaves its state: none (-1) for a leaf, and its parent's for a last child.
  [[nodiscard]] std::array<int, kMaxTreeRows> assign_buffers(const BoundSequence& sequence) const {
    const BoundRow* rows = &step_.rows[sequence.first_row];
    std::array<int, kMaxTreeRows> last_child{};
    for (int row = 1; row < sequence.row_count; ++row) last_child[rows[row].parent] = row;
    std::array<int, kMaxTreeRows> buffers{};
    for (int row = 0, used = 0; row < sequence.row_count; ++row) {
      if (last_child[row] == 0) {
        buffers[row] = -1;
      } else {
        buffers[row] = row > 0 && last_child[rows[row].parent] == row ? buffers[rows[row].parent] : used++;
      }
    }
    return buffers;
  }

  void update_head(int index, int head) const {
    const BoundSequence& sequence = step_.sequences[index];
    const DeltaShape& shape = op_.shape;
    const int key_head = shape.tiled_heads ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
    const Rows queries = convolved_of(index, key_head);
    const Rows keys = convolved_of(index, shape.key_heads + key_head);
    const Rows values = convolved_of(index, 2 * shape.key_heads + head);
    const Rows gates = gates_of(index, head);
    const Rows out{Rows{rows_of(op_.out)[sequence.first_row], kDeltaHeadSize}[head], op_.out.width};
    const bool tree = step_.kind == StepKind::Tree;
    const std::array<int, kMaxTreeRows> buffers = tree ? assign_buffers(sequence) : std::array<int, kMaxTreeRows>{};
    // Each buffer in use leads to a leaf of its own, so at most half the rows open one.
    alignas(64) std::array<std::array<float, kStripValues>, kMaxTreeRows / 2> branches;

    float* strip = Rows{state_of(sequence), kHeadValues}[head];
    for (int column = 0; column < kDeltaHeadSize; column += kStripColumns, strip += kStripValues) {
      for (int entry = 0; entry < sequence.replay_count + sequence.row_count; ++entry) {
        const int row = entry - sequence.replay_count;
        StripUpdate update{.before = strip,
                           .after = strip,
                           .query = queries[entry],
                           .key = keys[entry],
                           .value = values[entry] + column,
                           .decay = gates[entry][0],
                           .beta = gates[entry][1],
                           .out = row >= 0 ? out[row] + column : nullptr};
        if (tree && row > 0) update.before = branches[buffers[step_.rows[sequence.first_row + row].parent]].data();
        if (tree && row >= 0) update.after = buffers[row] >= 0 ? branches[buffers[row]].data() : nullptr;
        context_.kernels.update_strip(update);
        if ((row + 1) % kPageTokens != 0) continue;
        for (const BoundSnapshot& snapshot : step_.snapshots) {
          if (snapshot.sequence != index || snapshot.rows != row + 1) continue;
          std::copy_n(strip, kStripValues, twin_in(snapshot, strip));
        }
      }
    }
    const auto gate = shape.sigmoid_gate ? context_.kernels.sigmoid_gate : context_.kernels.silu_gate;
    for (int row = 0; row < sequence.row_count; ++row) {
      const float* z = ConstRows{projected_[sequence.first_row + row], kDeltaHeadSize}[convolved_heads(shape) + head];
      context_.kernels.rms_norm(out[row], op_.norm, op_.epsilon, kDeltaHeadSize, out[row]);
      gate(z, out[row], kDeltaHeadSize, out[row]);
    }
  }

  Context& context_;
  const BoundStep& step_;
  const DeltaRule& op_;
  ConstRows projected_;
  std::vector<int> first_entries_;
  int entries_ = 0;
  float* convolved_ = nullptr;  // [heads of q | k | v][entries][kDeltaHeadSize]
  float* gates_ = nullptr;      // [value_heads][entries][2]
};

}  // namespace

DeltaBytes delta_rule_bytes(const DeltaShape& shape) {
  const auto bytes = [](int floats) { return std::size_t{256} * divide_up(floats, 256 / sizeof(float)); };
  return {.state = bytes(shape.value_heads * kHeadValues + kHistory * channels(shape)),
          .pending = bytes(kMaxTreeRows * projected_width(shape))};
}

void run_delta_rule(Context& context, const DeltaRule& op, Scratch<float>& scratch) {
  DeltaRun(context, op, scratch).run();
}

}  // namespace outrider::ops::cpu

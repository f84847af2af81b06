#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "ops/workbench.h"

namespace outrider::ops {
namespace {

constexpr int kSize = kDeltaHeadSize;

struct Memory {
  Grid states;   // [value_heads * kSize values, kSize keys]
  Grid history;  // the convolution's last inputs, oldest first
};

class Rig {
 public:
  Rig(Workbench& bench, const DeltaShape& shape, bool strong_decay, int most_rows)
      : bench_(bench),
        shape_(shape),
        channels_((2 * shape.key_heads + shape.value_heads) * kSize),
        width_(channels_ + shape.value_heads * (kSize + 2)),
        bytes_(bench.device.delta_bytes(shape)),
        convolution_(bench.random.grid(channels_, kConvolutionWidth, 0.5)),
        decay_(1, shape.value_heads),
        time_bias_(bench.random.grid(1, shape.value_heads)),
        norm_(bench.random.norm_weights(kSize)),
        observer_(bench.observer(most_rows, shape.value_heads * kSize)),
        projected_(bench.floats(most_rows, width_)),
        findings(fmt::format("DeltaRule, {} value heads on {}{}{}", shape.value_heads, shape.key_heads,
                             shape.tiled_heads ? ", tiled" : "", strong_decay ? ", strong decay" : "")) {
    for (int head = 0; head < shape.value_heads; ++head) {
      decay_[0][head] = static_cast<float>(-std::exp(bench.random.between(-6, -1)));
      if (strong_decay) decay_[0][head] = head % 2 == 0 ? -72 : -4;
      if (strong_decay && head % 4 == 0) time_bias_[0][head] = 15.5;
    }
    op_ = {.shape = shape,
           .projected = projected_,
           .convolution = bench.upload(convolution_),
           .decay = bench.upload(decay_),
           .dt_bias = bench.upload(time_bias_),
           .norm = bench.upload(norm_),
           .epsilon = kEpsilon,
           .state_offset = 256,
           .pending_offset = 768,
           .out = observer_.operand};
  }

  Grid inputs(int rows) { return bench_.random.grid(rows, width_); }
  [[nodiscard]] Memory empty_memory() const {
    return {Grid(shape_.value_heads * kSize, kSize), Grid(kConvolutionWidth - 1, width_)};
  }

  // Pending memory needs no initial value, so it gets NaNs.
  BoundSequence new_sequence() {
    return {.state = bench_.allocate(op_.state_offset + bytes_.state),
            .pending = bench_.upload(std::vector(op_.pending_offset + bytes_.pending, std::byte{0xff}))};
  }

  [[nodiscard]] std::size_t pending_row_bytes() const { return bytes_.pending / kMaxTreeRows; }

  BoundSequence twin_of(const BoundSequence& sequence) {
    BoundSequence twin = new_sequence();
    twin.start = sequence.start;
    bench_.device.copy(twin.state, sequence.state, op_.state_offset + bytes_.state);
    return twin;
  }

  Grid run(const BoundStep& step, const Grid& in) {
    bench_.write(projected_, in);
    bench_.device.run(step, Device::kUnrecorded, [&] {
      bench_.device.apply(op_);
      bench_.device.apply(observer_.project);
    });
    return bench_.read(observer_.project.out, in.rows, observer_.columns());
  }

  Grid run_prefill(BoundSequence& sequence, const Grid& in) {
    BoundStep step{.kind = StepKind::Prefill};
    add_sequence(step, sequence, chain(in.rows));
    sequence.start += in.rows;
    return run(step, in);
  }

  Grid decode(BoundSequence& sequence, const Grid& in) {
    Grid out;
    for (int row = 0; row < in.rows; ++row, ++sequence.start) {
      BoundStep step;
      add_sequence(step, sequence, chain(1));
      out.append(run(step, in.slice(row, 1)));
      set_replay(sequence, std::vector{0});
    }
    return out;
  }

  // The reference: takes the rows one after the other.
  Grid advance(Memory& memory, const Grid& in) const {
    Grid out(in.rows, shape_.value_heads * kSize);
    for (int row = 0; row < in.rows; ++row) {
      const Grid heads = convolved(memory, in.slice(row, 1));
      for (int head = 0; head < shape_.value_heads; ++head) advance_head(memory, heads, head, in[row], out[row]);
    }
    return observer_.seen(out);
  }

 private:
  Grid convolved(Memory& memory, const Grid& in) const {
    memory.history.append(in);
    Grid heads(channels_ / kSize, kSize);
    for (int c = 0; c < channels_; ++c) {
      double total = 0;
      for (int tap = 0; tap < kConvolutionWidth; ++tap) total += convolution_[c][tap] * memory.history[tap][c];
      heads.values[c] = silu(total);
    }
    memory.history = memory.history.slice(1, kConvolutionWidth - 1);
    for (int head = 0; head < 2 * shape_.key_heads; ++head) {
      const double length = std::sqrt(dot(heads[head], heads[head], kSize) + 1e-6);
      for (int i = 0; i < kSize; ++i) heads[head][i] /= length * (head < shape_.key_heads ? std::sqrt(kSize) : 1);
    }
    return heads;
  }

  void advance_head(Memory& memory, const Grid& heads, int head, const double* in, double* out) const {
    const int key_head = shape_.tiled_heads ? head % shape_.key_heads : head / (shape_.value_heads / shape_.key_heads);
    const double* key = heads[shape_.key_heads + key_head];
    const double* a = in + width_ - 2 * shape_.value_heads;
    const double decay = std::exp(decay_[0][head] * std::log1p(std::exp(a[head] + time_bias_[0][head])));
    const double strength = sigmoid(a[shape_.value_heads + head]);
    Grid answer(1, kSize);
    for (int v = 0; v < kSize; ++v) {
      double* state = memory.states[head * kSize + v];
      const double change = strength * (heads[2 * shape_.key_heads + head][v] - decay * dot(state, key, kSize));
      for (int k = 0; k < kSize; ++k) state[k] = decay * state[k] + key[k] * change;
      answer[0][v] = dot(state, heads[key_head], kSize);
    }
    answer = normalised(answer, norm_, kEpsilon);
    const auto gate = shape_.sigmoid_gate ? sigmoid : silu;
    for (int v = 0; v < kSize; ++v) out[head * kSize + v] = answer[0][v] * gate(in[channels_ + head * kSize + v]);
  }

  Workbench& bench_;
  DeltaShape shape_;
  int channels_;
  int width_;
  DeltaBytes bytes_;
  Grid convolution_;
  Grid decay_;
  Grid time_bias_;
  Grid norm_;
  Observer observer_;
  float* projected_;
  DeltaRule op_;

 public:
  Findings findings;
};

// A sequence that takes trees, its twin that takes the accepted tokens one by one, and the reference.
struct Request {
  BoundSequence sequence;
  BoundSequence twin;
  Memory memory;
};

Request start_request(Workbench& bench, Rig& rig, int prompt_rows) {
  Request request{.sequence = rig.new_sequence(), .memory = rig.empty_memory()};
  if (prompt_rows > 0) {
    const Grid in = rig.inputs(prompt_rows);
    rig.findings.add(
        fmt::format("prefill of {}", prompt_rows),
        difference(rig.run_prefill(request.sequence, in), rig.advance(request.memory, in), bench.tolerance(3)));
  }
  request.twin = rig.twin_of(request.sequence);
  return request;
}

// Checks a tree's outputs and accepts the path to `last`.
void check_tree(Workbench& bench, Rig& rig, Request& request, const std::vector<int>& parents, int last, const Grid& in,
                const Grid& out) {
  const std::string where = fmt::format("tree of {} at {} after replaying {}", in.rows, request.sequence.start,
                                        request.sequence.replay_count);
  std::vector<Memory> memories;
  Grid expected;
  for (int row = 0; row < in.rows; ++row) {
    memories.push_back(row == 0 ? request.memory : memories[parents[row]]);
    expected.append(rig.advance(memories.back(), in.slice(row, 1)));
  }
  rig.findings.add(where, difference(out, expected, bench.tolerance(3)));

  const std::vector<int> path = path_to(parents, last);
  rig.findings.add(where + ", token by token", bit_difference(rig.decode(request.twin, in.pick(path)), out.pick(path)));
  request.memory = memories[last];
  request.sequence.start += static_cast<int>(path.size());
  set_replay(request.sequence, path);
}

// Each round gives the tree sizes of all requests. Every third round is of chains that are accepted whole.
void check_rounds(Workbench& bench, const DeltaShape& shape, bool strong_decay, const std::vector<int>& prompts,
                  const std::vector<std::vector<int>>& rounds, int shared_rows = 0) {
  Rig rig(bench, shape, strong_decay, std::max(kMaxStepRows, std::ranges::max(prompts)));
  std::vector<Request> requests;
  requests.reserve(prompts.size());
  for (const int rows : prompts) requests.push_back(start_request(bench, rig, rows));
  for (std::size_t i = 0; shared_rows > 0 && i < requests.size(); ++i) {
    requests[i].sequence.pending = requests[0].sequence.pending + i * shared_rows * rig.pending_row_bytes();
  }
  for (std::size_t round = 0; round < rounds.size(); ++round) {
    const bool chains = round % 3 == 1;
    BoundStep step;
    std::vector<std::vector<int>> trees;
    for (std::size_t i = 0; i < requests.size(); ++i) {
      trees.push_back(chains ? chain(rounds[round][i]) : bench.random.tree(rounds[round][i]));
      add_sequence(step, requests[i].sequence, trees[i]);
    }
    const Grid in = rig.inputs(static_cast<int>(step.rows.size()));
    const Grid out = rig.run(step, in);
    for (std::size_t i = 0; i < requests.size(); ++i) {
      const int first = step.sequences[i].first_row;
      const int rows = step.sequences[i].row_count;
      const int last = rows - 1 - (chains ? 0 : bench.random.below((rows + 1) / 2));
      check_tree(bench, rig, requests[i], trees[i], last, in.slice(first, rows), out.slice(first, rows));
    }
  }
}

using DeltaRuleTest = DeviceTest;
OUTRIDER_ON_EVERY_DEVICE(DeltaRuleTest);

TEST_P(DeltaRuleTest, TreesFromAnEmptyState) {
  check_rounds(bench(), {1, 1}, false, {0}, {{1}, {1}, {2}, {3}, {16}, {16}, {13}, {8}, {16}, {1}});
  check_rounds(bench(), {2, 4, true}, false, {0, 0}, {{8, 1}, {2, 4}, {3, 13}});
}

TEST_P(DeltaRuleTest, PrefillThenTrees) {
  check_rounds(bench(), {2, 4, true}, false, {200, 1, 2}, {{3, 8, 1}, {4, 1, 2}, {13, 2, 3}});
  check_rounds(bench(), {2, 6, false}, false, {63, 65}, {{8, 2}, {1, 3}, {2, 2}});
  check_rounds(bench(), {1, 1}, false, {700}, {{4}, {1}});
}

TEST_P(DeltaRuleTest, StrongDecay) { check_rounds(bench(), {2, 4, false}, true, {130}, {{8}, {3}, {2}}); }

TEST_P(DeltaRuleTest, SigmoidGate) { check_rounds(bench(), {1, 3, false, true}, false, {70}, {{4}, {2}}); }

TEST_P(DeltaRuleTest, ManyHeads) { check_rounds(bench(), {16, 32, true}, false, {5}, {{4}, {2}}); }

TEST_P(DeltaRuleTest, FullStep) {
  std::vector<int> sizes(kMaxStepSequences);
  for (int i = 0; i < kMaxStepSequences; ++i) sizes[i] = i % 6 == 0 && i > 0 ? 7 : 1;
  check_rounds(bench(), {1, 3}, false, std::vector(kMaxStepSequences, 0), {sizes, std::vector(kMaxStepSequences, 2)});
}

TEST_P(DeltaRuleTest, SequencesShareOneSetOfPendingRows) {
  check_rounds(bench(), {1, 3}, false, {3, 0, 5, 1}, {{4, 4, 4, 4}, {4, 4, 4, 4}, {2, 4, 1, 3}}, 4);
}

// Keys that nearly agree make every row of a chunk depend on all before it. A query that is almost at right angles
// to them all gives a small output, whose relative error is larger than usual.
TEST_P(DeltaRuleTest, PrefillOfSimilarRows) {
  Rig rig(bench(), {1, 3}, false, 150);
  Grid in = rig.inputs(150);
  const Grid common = rig.inputs(1);
  for (int row = 0; row < in.rows; ++row) {
    for (int column = 0; column < in.columns; ++column) in[row][column] = common[0][column] + in[row][column] / 4;
  }
  BoundSequence sequence = rig.new_sequence();
  Memory memory = rig.empty_memory();
  rig.findings.add("150 rows",
                   difference(rig.run_prefill(sequence, in), rig.advance(memory, in), bench().tolerance(10)));
}

// There are more part-filled chunks than the GPU takes in one launch, and more blocks than it has SMs.
TEST_P(DeltaRuleTest, PackedPromptsChangeNothing) {
  Rig rig(bench(), {2, 6}, false, 1024);
  BoundStep step{.kind = StepKind::Prefill};
  for (int i = 0; i < kMaxPrefillSequences; ++i)
    add_sequence(step, rig.new_sequence(), chain(i % 32 == 3 ? 200 : 1 + i % 5));
  const Grid in = rig.inputs(static_cast<int>(step.rows.size()));
  const Grid together = rig.run(step, in);
  const Grid after = rig.inputs(1);
  for (BoundSequence& packed : step.sequences) {
    BoundSequence alone = rig.new_sequence();
    Grid expected = rig.run_prefill(alone, in.slice(packed.first_row, packed.row_count));
    expected.append(rig.decode(alone, after));
    Grid actual = together.slice(packed.first_row, packed.row_count);
    packed.start = packed.row_count;
    actual.append(rig.decode(packed, after));
    rig.findings.add(fmt::format("the prompt at row {}", packed.first_row), bit_difference(actual, expected));
  }
}

TEST_P(DeltaRuleTest, PrefillCutsChangeNothing) {
  Rig rig(bench(), {2, 4, true}, false, 322);
  const Grid in = rig.inputs(322);
  const Grid after = rig.inputs(4);
  BoundSequence whole = rig.new_sequence();
  Grid expected = rig.run_prefill(whole, in);
  expected.append(rig.decode(whole, after));
  for (const std::vector<int>& cuts : {std::vector{64, 192, 66}, std::vector{320, 2}}) {
    BoundSequence sequence = rig.new_sequence();
    Grid pieces;
    for (const int count : cuts) pieces.append(rig.run_prefill(sequence, in.slice(pieces.rows, count)));
    pieces.append(rig.decode(sequence, after));
    rig.findings.add(fmt::format("322 rows in {} pieces, then 4 tokens", cuts.size()),
                     bit_difference(pieces, expected));
  }
}

}  // namespace
}  // namespace outrider::ops

#include "ops/streams.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "ops/row_check.h"

namespace outrider::ops {
namespace {

using enum WeightType;

// Each stream has a size of its own, so that a norm over the wrong columns shows.
Grid random_streams(Random& random, int count, int width) {
  Grid values = random.grid(kTokens, count * width);
  for (std::size_t i = 0; i < values.values.size(); ++i) values.values[i] *= std::array{0.05, 4.0, 1.0}[i / width % 3];
  return rounded_to_f16(values);
}

Grid norm_groups(Grid x, const Grid& weights, int group) {
  for (std::size_t first = 0; first < x.values.size(); first += group) {
    double* values = &x.values[first];
    const double size = std::sqrt(dot(values, values, group) / group + kEpsilon);
    for (int i = 0; i < group; ++i) values[i] *= weights[0][first % x.columns + i] / size;
  }
  return x;
}

Grid each(Grid x, auto function) {
  for (double& value : x.values) value = function(value);
  return x;
}

struct MixerShape {
  int count;
  int width;
  int rank;
  std::array<WeightType, 3> types;  // down, up, inject
};

struct Mixer {
  MixerShape shape;
  Grid norm;
  Weights down;
  Weights up;
  Weights inject;

  Mixer(Random& random, const MixerShape& wanted)
      : shape(wanted),
        norm(each(random.norm_weights(shape.count * shape.width), [&](double w) { return 4 * w; })),
        down(random_weights(random, shape.types[0], shape.rank, norm.columns)),
        up(random_weights(random, shape.types[1], norm.columns, shape.rank)),
        inject(random_weights(random, shape.types[2], shape.count, norm.columns)) {}

  [[nodiscard]] Grid mixed(const Grid& streams) const {
    const Grid normed = norm_groups(streams, norm, shape.width);
    const Grid logits = up.times(each(down.times(normed), [&](double x) { return silu(x / shape.count); }));
    Grid out(streams.rows, shape.width);
    for (int row = 0; row < out.rows; ++row) {
      for (int c = 0; c < normed.columns; ++c) {
        out[row][c % shape.width] += sigmoid(logits[row][c]) * normed[row][c] / shape.count;
      }
    }
    return out;
  }

  [[nodiscard]] Grid gains(const Grid& streams) const {
    return each(inject.times(norm_groups(streams, norm, shape.width)),
                [&](double x) { return 2 * sigmoid(x / shape.count); });
  }

  [[nodiscard]] StreamMixer on(Workbench& bench) const {
    return {bench.upload(norm), bench.matrix(down), bench.matrix(up), bench.matrix(inject)};
  }
};

Grid updated(Grid streams, const Grid& gains, const Grid& output) {
  for (int row = 0; row < streams.rows; ++row) {
    for (int c = 0; c < streams.columns; ++c) {
      streams[row][c] += gains[row][c / output.columns] * output[row][c % output.columns];
    }
  }
  return streams;
}

// A mixer without an update, a sublayer, a mixer that adds its output, and a last mixer after a separate update.
void check_mixers(Workbench& bench, const MixerShape& shape) {
  const Mixer mixer(bench.random, shape);
  const Weights sublayer = random_weights(bench.random, F16, shape.width, shape.width);
  const Grid start = random_streams(bench.random, shape.count, shape.width);
  const Source source = embedded(bench, start, mixer.norm);
  const Observer seen = bench.observer(kMostRows, shape.width);
  const StreamSet streams{source.residual.values, shape.count, shape.width, kEpsilon};
  const MixStreams first{streams, {}, mixer.on(bench), bench.floats(kMostRows, shape.count), seen.operand};
  const Project project{seen.operand, {bench.matrix(sublayer)}, bench.floats(kMostRows, shape.width)};
  const MixStreams second{
      streams, {project.out, first.gains}, first.mixer, bench.floats(kMostRows, shape.count), seen.operand};
  MixStreams last{streams, {}, first.mixer, nullptr, seen.operand};
  last.mixer.inject = {};
  Project between = seen.project;
  between.out = bench.floats(kMostRows, seen.columns());

  const Grid output = sublayer.times(mixer.mixed(start));
  const Grid middle = updated(start, mixer.gains(start), output);
  const Grid gains = mixer.gains(middle);
  const Grid end = updated(middle, gains, output);
  const Tolerance tolerance = bench.tolerance(2.5);
  check_rows(bench, {.name = fmt::format("MixStreams, {} streams: {}, {}, {}", shape.count, mixer.down.describe(),
                                         mixer.up.describe(), mixer.inject.describe()),
                     .source = source,
                     .operators =
                         [&] {
                           Streams& device = *bench.device.streams();
                           device.apply(first);
                           bench.device.apply(project);
                           device.apply(second);
                           bench.device.apply(between);
                           device.apply(UpdateStreams{streams, {project.out, second.gains}});
                           device.apply(last);
                           bench.device.apply(seen.project);
                         },
                     .outputs = {{"the first output", project.out, output, tolerance},
                                 {"gains", second.gains, gains, bench.tolerance(4)},
                                 {"the second input", between.out, seen.seen(mixer.mixed(middle)), tolerance},
                                 {"streams", streams.values, end, tolerance},
                                 {"the last input", seen.project.out, seen.seen(mixer.mixed(end)), tolerance}},
                     .products_per_row = 6L * shape.count * shape.width * shape.rank});
}

using StreamsTest = DeviceTest;
OUTRIDER_ON_EVERY_DEVICE(StreamsTest);

TEST_P(StreamsTest, Mixers) {
  check_mixers(bench(), {2, 64, 32, {F32, F32, F32}});
  check_mixers(bench(), {4, 256, 64, {BF16, BF16, BF16}});
  check_mixers(bench(), {3, 96, 160, {Q8_0, Q8_0, F32}});
  check_mixers(bench(), {8, 160, 96, {F16, Q8_0, BF16}});
}

TEST_P(StreamsTest, MixersOfRareTypes) {
  check_mixers(bench(), {4, 192, 96, {Q4_K, IQ4_NL, Q6_K}});
  check_mixers(bench(), {2, 256, 256, {MXFP8, Q5_K, F16}});
  check_mixers(bench(), {4, 128, 128, {FP8, NVFP4, Q4_0}});
}

TEST_P(StreamsTest, MixersOfPublishedWidths) {
  if (!bench().on_gpu()) GTEST_SKIP() << "only a GPU's kernels depend on the widths";
  check_mixers(bench(), {4, 2560, 320, {BF16, BF16, BF16}});
  check_mixers(bench(), {4, 2560, 320, {Q8_0, Q8_0, F32}});
  check_mixers(bench(), {4, 4096, 512, {BF16, BF16, BF16}});
}

TEST_P(StreamsTest, AnUpdateWithoutGainsStartsEveryStream) {
  const MixerShape shape{3, 64, 32, {BF16, BF16, BF16}};
  const Mixer mixer(bench().random, shape);
  const Grid table = rounded_to_f16(bench().random.grid(kTokens, shape.width));
  const Source source = embedded(bench(), table, bench().random.norm_weights(shape.width));
  const Observer seen = bench().observer(kMostRows, shape.width);
  const auto stale = [&] {
    float* values = bench().upload(std::vector<float>(std::size_t{kMostRows} * 3 * shape.width, NAN));
    return StreamSet{values, shape.count, shape.width, kEpsilon};
  };
  const MixStreams mix{
      stale(), {source.residual.values}, mixer.on(bench()), bench().floats(kMostRows, 3), seen.operand};
  const UpdateStreams update{stale(), mix.update};
  const Grid streams = side_by_side(table, side_by_side(table, table));
  check_rows(bench(),
             {.name = "the first update",
              .source = source,
              .operators =
                  [&] {
                    bench().device.streams()->apply(mix);
                    bench().device.streams()->apply(update);
                    bench().device.apply(seen.project);
                  },
              .outputs = {{"mixed streams", mix.streams.values, streams, bench().tolerance()},
                          {"updated streams", update.streams.values, streams, bench().tolerance()},
                          {"input", seen.project.out, seen.seen(mixer.mixed(streams)), bench().tolerance(2)}}});
}

TEST_P(StreamsTest, TheHeadTakesTheDrawnRowsAndKeepsTheStreams) {
  constexpr int kRows = 5;
  const MixerShape shape{4, 96, 32, {F16, F16, F16}};
  const Mixer mixer(bench().random, shape);
  const Weights head = random_weights(bench().random, Q8_0, 48, shape.width);
  const Grid values = random_streams(bench().random, shape.count, shape.width).slice(0, kRows);
  const StreamSet streams{bench().floats(kRows, values.columns), shape.count, shape.width, kEpsilon};
  bench().write(streams.values, values);
  const MixStreams mix{streams, {}, mixer.on(bench()), bench().floats(kRows, 4), bench().operand(kRows, shape.width)};
  for (BoundStep step : {tree_step(bench().random, kRows), prefill_step(0, kRows)}) {
    const StreamsHead op{streams, mix.out, bench().matrix(head), bench().floats(kRows, head.rows)};
    step.draws = {{.row = 1}, {.row = 2}, {.row = 4}};
    step.rows[3].hidden_out = bench().floats(1, values.columns);
    bench().device.run(step, Device::kUnrecorded, [&] {
      bench().device.streams()->apply(mix);
      bench().device.streams()->apply(op);
    });
    const Grid logits = head.times(mixer.mixed(values)).pick(std::array{1, 2, 4});
    EXPECT_EQ(difference(bench().read(op.logits, 3, head.rows), logits, bench().tolerance(2)), "");
    EXPECT_EQ(bit_difference(bench().read(step.rows[3].hidden_out, 1, values.columns), values.slice(3, 1)), "");
  }
}

TEST_P(StreamsTest, MtpInputUnderEitherNorm) {
  constexpr int kWidth = 96;
  for (const auto& [count, norms_each] : {std::pair{4, false}, {3, true}}) {
    const Grid table = rounded_to_f16(bench().random.grid(kTokens, kWidth));
    const Grid hidden = random_streams(bench().random, count, kWidth);
    const Grid token_norm = bench().random.norm_weights(kWidth);
    const Grid hidden_norm = bench().random.norm_weights(hidden.columns);
    const Weights matrix = random_weights(bench().random, BF16, kWidth, 2 * kWidth);
    Source source = embedded(bench(), table, token_norm);
    source.hidden = bench().upload(hidden);
    source.operand.width = 2 * hidden.columns;
    const MtpStreams op{
        source.residual.values,      bench().upload(token_norm),
        bench().upload(hidden_norm), norms_each,
        bench().matrix(matrix),      {bench().floats(kMostRows, hidden.columns), count, kWidth, kEpsilon}};

    Grid normed = norm_groups(hidden, hidden_norm, norms_each ? kWidth : hidden.columns);
    normed.rows *= count;
    normed.columns = kWidth;
    std::vector<int> tokens(normed.rows);
    for (int i = 0; i < normed.rows; ++i) tokens[i] = i / count;
    Grid expected = matrix.times(side_by_side(source.values.pick(tokens), normed));
    expected.rows = kTokens;
    expected.columns = hidden.columns;
    check_rows(bench(), {.name = fmt::format("MtpStreams, {} streams", count),
                         .source = source,
                         .operators = [&] { bench().device.streams()->apply(op); },
                         .outputs = {{"streams", op.streams.values, expected, bench().tolerance()}},
                         .products_per_row = 2L * count * kWidth * kWidth});
  }
}

// An n-gram layer whose streams and embeddings are decided by a row's token.
class NgramRig {
 public:
  using Text = std::vector<int>;

  NgramRig(Workbench& bench, int count, int width, int embedded_width, int taps, int dilation)
      : bench_(bench),
        streams_(random_streams(bench.random, count, width)),
        embedded_(rounded_to_f16(bench.random.grid(kTokens, embedded_width))),
        convolution_(bench.random.grid(count * width, taps, 0.5)),
        embedded_rows_(bench.floats(kMostRows, embedded_width)) {
    const Weights key = random_weights(bench.random, BF16, count * width, embedded_width);
    const Weights value = random_weights(bench.random, Q8_0, width, embedded_width);
    const std::array norms{bench.random.norm_weights(key.rows), bench.random.norm_weights(key.rows),
                           bench.random.norm_weights(key.rows)};
    op_ = {.streams = {bench.floats(kMostRows, key.rows), count, width, kEpsilon},
           .embedded = embedded_rows_,
           .key = bench.matrix(key),
           .value = bench.matrix(value),
           .key_norm = bench.upload(norms[0]),
           .query_norm = bench.upload(norms[1]),
           .convolution_norm = bench.upload(norms[2]),
           .convolution = bench.upload(convolution_),
           .taps = taps,
           .dilation = dilation,
           .state_offset = 512};
    const Grid keys = norm_groups(key.times(embedded_), norms[0], width);
    const Grid queries = norm_groups(streams_, norms[1], width);
    Grid gates(kTokens, count);
    for (int i = 0; i < kTokens * count; ++i) {
      const std::size_t first = static_cast<std::size_t>(i) * width;
      const double score = dot(&keys.values[first], &queries.values[first], width) / std::sqrt(width);
      gates.values[i] = sigmoid(std::copysign(std::sqrt(std::max(std::abs(score), 1e-6)), score));
    }
    gated_ = updated(Grid(kTokens, key.rows), gates, value.times(embedded_));
    normed_ = norm_groups(gated_, norms[2], width);
  }

  std::byte* new_state() { return bench_.allocate(op_.state_offset + op_.state_bytes()); }

  // `texts` are the tokens before each sequence. It checks every row against the formula, and gives their values.
  Grid run(const BoundStep& step, const std::vector<Text>& texts) {
    Text tokens;
    Grid expected;
    for (std::size_t index = 0; index < texts.size(); ++index) {
      const auto rows = std::span(step.rows).subspan(step.sequences[index].first_row, step.sequences[index].row_count);
      std::vector<Text> paths;
      for (const BoundRow& row : rows) {
        Text path = row.parent < 0 ? texts[index] : paths[row.parent];
        path.push_back(row.token);
        tokens.push_back(row.token);
        expected.append(after(paths.emplace_back(path)));
      }
    }
    bench_.write(op_.streams.values, streams_.pick(tokens));
    bench_.write(embedded_rows_, embedded_.pick(tokens));
    bench_.device.run(step, program_, [&] { bench_.device.streams()->apply(op_); });
    Grid actual = bench_.read(op_.streams.values, expected.rows, expected.columns);
    // The gate's square root magnifies the rounding of a score near zero.
    EXPECT_EQ(difference(actual, expected, bench_.tolerance(2)), "") << "at " << step.sequences[0].start;
    return actual;
  }

 private:
  [[nodiscard]] Grid after(const Text& text) const {
    Grid out = sum(streams_.slice(text.back(), 1), gated_.slice(text.back(), 1));
    for (int c = 0; c < out.columns; ++c) {
      double total = 0;
      for (int tap = op_.taps - 1, at = static_cast<int>(text.size()) - 1; tap >= 0 && at >= 0;
           --tap, at -= op_.dilation) {
        total += convolution_[c][tap] * normed_[text[at]][c];
      }
      out[0][c] += silu(total);
    }
    return out;
  }

  Workbench& bench_;
  Grid streams_;
  Grid embedded_;
  Grid convolution_;
  Grid gated_;
  Grid normed_;
  float* embedded_rows_;
  NgramLayer op_;
  int program_ = bench_.new_program();
};

// One request reads a text at once and then a row at a time. Another resumes from its snapshot and goes through random
// trees, beside a third that starts with nothing.
void check_ngram_layer(Workbench& bench, NgramRig rig) {
  constexpr int kPrompt = 2 * kPageTokens + 3;
  constexpr int kLength = kPrompt + 50;
  NgramRig::Text text(kLength + kMaxTreeRows);
  for (int& token : text) token = bench.random.below(kTokens);
  const auto before = [&](const BoundSequence& at) { return NgramRig::Text(text.begin(), text.begin() + at.start); };
  const auto add_chain = [&](BoundStep& step, const BoundSequence& sequence, int rows) {
    add_sequence(step, sequence, chain(rows));
    for (int i = 0; i < rows; ++i) step.rows[step.sequences.back().first_row + i].token = text[sequence.start + i];
  };

  BoundSequence plain{.state = rig.new_state()};
  BoundSequence resumed{.start = kPageTokens, .state = rig.new_state()};
  BoundSequence fresh{.state = rig.new_state()};
  BoundStep step{.kind = StepKind::Prefill, .snapshots = {{1, kPageTokens, resumed.state}}};
  add_chain(step, fresh, 2);
  add_chain(step, plain, kPrompt);
  Grid expected = rig.run(step, {{}, {}}).slice(2, kPrompt);
  for (plain.start = kPrompt; plain.start < std::ssize(text); ++plain.start) {
    add_chain(step = {}, plain, 1);
    expected.append(rig.run(step, {before(plain)}));
    set_replay(plain, std::array{0});
  }

  for (const int rows : {kPageTokens, 3}) {
    add_chain(step = {.kind = StepKind::Prefill}, resumed, rows);
    EXPECT_EQ(bit_difference(rig.run(step, {before(resumed)}), expected.slice(resumed.start, rows)), "");
    resumed.start += rows;
  }
  fresh.start = 2;
  for (int round = 0; resumed.start < kLength; ++round) {
    step = {};
    std::array<std::vector<int>, 2> paths;
    const std::array sequences{&resumed, &fresh};
    for (int index = 0; index < 2; ++index) {
      const int rows = round == 2 ? kMaxTreeRows : 1 + bench.random.below(kMaxTreeRows);
      const std::vector<int> parents = round == 2 ? chain(rows) : bench.random.tree(rows);
      paths[index] = path_to(parents, round == 2 ? rows - 1 : bench.random.below(rows));
      add_sequence(step, *sequences[index], parents);
      const std::span own = std::span(step.rows).last(rows);
      for (BoundRow& row : own) row.token = bench.random.below(kTokens);
      for (int at = sequences[index]->start; const int row : paths[index]) own[row].token = text[at++];
    }
    const Grid accepted = rig.run(step, {before(resumed), before(fresh)}).pick(paths[0]);
    EXPECT_EQ(bit_difference(accepted, expected.slice(resumed.start, accepted.rows)), "") << "round " << round;
    for (int index = 0; index < 2; ++index) {
      set_replay(*sequences[index], paths[index]);
      sequences[index]->start += static_cast<int>(paths[index].size());
    }
  }
}

TEST_P(StreamsTest, NgramLayerFollowsEachBranch) {
  check_ngram_layer(bench(), {bench(), 4, 128, 160, 4, 3});
  check_ngram_layer(bench(), {bench(), 3, 96, 64, 2, 2});
  check_ngram_layer(bench(), {bench(), 2, 64, 32, 9, 5});
  if (bench().on_gpu()) check_ngram_layer(bench(), {bench(), 4, 2560, 2560, 4, 3});
}

}  // namespace
}  // namespace outrider::ops

// Embed, MtpInput, the three projections and LmHead.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "gpu.h"
#include "ops/row_check.h"

namespace outrider::ops {
namespace {

using enum WeightType;

// `narrow` for the types that allow it.
int columns_for(WeightType type, int narrow, int whole_blocks) {
  return narrow % column_unit(type) == 0 ? narrow : whole_blocks;
}

struct Projection {
  Project op;
  RowOutput output;
  std::string name;
  long products = 0;
};

Projection projection(Workbench& bench, const Operand& in, const Grid& values, const std::vector<Weights>& matrices) {
  Projection result{.op = {.in = in}, .output = {.name = "product", .tolerance = bench.tolerance()}};
  for (const Weights& weights : matrices) {
    result.op.matrices.push_back(bench.matrix(weights));
    result.output.expected = side_by_side(result.output.expected, weights.times(values));
    result.name += " " + weights.describe();
    result.products += weights.rows * weights.columns;
  }
  result.output.values = result.op.out = bench.floats(kMostRows, result.output.expected.columns);
  return result;
}

void check_projection(Workbench& bench, const Source& source, const Projection& checked) {
  check_rows(bench, {.name = "Project" + checked.name + (source.hidden != nullptr ? " after MtpInput" : " after Embed"),
                     .source = source,
                     .operators = [&] { bench.device.apply(checked.op); },
                     .outputs = {checked.output},
                     .products_per_row = checked.products});
}

void check_project(Workbench& bench, const Source& source, const std::vector<std::pair<WeightType, int>>& shapes) {
  std::vector<Weights> matrices;
  matrices.reserve(shapes.size());
  for (const auto& [type, rows] : shapes)
    matrices.push_back(random_weights(bench.random, type, rows, source.operand.width));
  check_projection(bench, source, projection(bench, source.operand, source.values, matrices));
}

// Checks an operand through a small product that follows.
Projection follower(Workbench& bench, const Operand& in, const Grid& values, double scale) {
  Projection result = projection(bench, in, values, {random_weights(bench.random, F32, 32, in.width)});
  result.output.name = "the next product";
  result.output.tolerance = bench.tolerance(scale);
  return result;
}

using EmbedTest = DeviceTest;
OUTRIDER_ON_EVERY_DEVICE(EmbedTest);

TEST_P(EmbedTest, LooksUpAndNormsEveryType) {
  for (const WeightType type : kWeightTypes) {
    const int width = columns_for(type, type == F16 ? 96 : 576, type == Q5_K ? 1280 : 512);
    const Weights table = random_weights(bench().random, type, kTokens, width);
    const Grid norm = bench().random.norm_weights(width);
    const Embed op{.table = bench().matrix(table), .residual = bench().residual(kMostRows, norm, 1e-4F)};
    const Projection next = follower(bench(), op.residual.normed, normalised(table.decoded(), norm, 1e-4F), 1.5);
    check_rows(bench(),
               {.name = "Embed " + table.describe(),
                .operators =
                    [&] {
                      bench().device.apply(op);
                      bench().device.apply(next.op);
                    },
                .outputs = {{"residual", op.residual.values, table.decoded(), bench().tolerance()}, next.output},
                .products_per_row = 2 * next.products});
  }
}

TEST_P(EmbedTest, JoinsTokenAndHiddenStateOrZeros) {
  for (const auto& [type, width] : {std::pair{BF16, 96}, {Q8_0, 576}, {Q4_K, 256}, {Q6_K, 1024}}) {
    const Weights table = random_weights(bench().random, type, kTokens, width);
    const Grid token_norm = bench().random.norm_weights(width);
    const Grid hidden_norm = bench().random.norm_weights(width);
    const Grid hidden = bench().random.grid(kTokens, width, 3);
    const Observer observer = bench().observer(kMostRows, 2 * width);
    const MtpInput op{bench().matrix(table), bench().upload(token_norm), bench().upload(hidden_norm), 1e-4F,
                      observer.operand};
    const Grid left = normalised(table.decoded(), token_norm, 1e-4F);
    for (const bool has_hidden : {true, false}) {
      const Grid right = has_hidden ? normalised(hidden, hidden_norm, 1e-4F) : Grid(kTokens, width);
      check_rows(bench(), {.name = "MtpInput " + table.describe() + (has_hidden ? "" : " without hidden states"),
                           .source = {.operand = op.out, .hidden = has_hidden ? bench().upload(hidden) : nullptr},
                           .operators =
                               [&] {
                                 bench().device.apply(op);
                                 bench().device.apply(observer.project);
                               },
                           .outputs = {{"operand", observer.project.out, observer.seen(side_by_side(left, right)),
                                        bench().tolerance()}},
                           .products_per_row = 200L * width});
    }
  }
}

using ProjectTest = DeviceTest;
OUTRIDER_ON_EVERY_DEVICE(ProjectTest);

TEST_P(ProjectTest, EveryTypeWithFewColumns) {
  for (const WeightType type : kWeightTypes) {
    check_project(bench(), embedded(bench(), columns_for(type, 96, 256)), {{type, 40}});
  }
}

TEST_P(ProjectTest, EveryTypeWithManyColumns) {
  const Source source = joined(bench(), 4352);
  for (const WeightType type : kWeightTypes) check_project(bench(), source, {{type, 72}});
}

TEST_P(ProjectTest, MixedTypesAndOddHeights) {
  check_project(bench(), embedded(bench(), 2048), {{Q4_K, 160}, {Q6_K, 40}, {F32, 4}, {BF16, 1}});
  check_project(bench(), embedded(bench(), 576), {{F16, 1}, {Q8_0, 192}, {BF16, 4}, {F32, 40}});
  check_project(bench(), joined(bench(), 512), {{Q5_K, 4}, {Q8_0, 1}, {Q4_K, 40}});
  check_project(bench(), embedded(bench(), 256), {{Q6_K, 1}});
}

TEST_P(ProjectTest, GenericTypesBesideTheOthers) {
  check_project(bench(), embedded(bench(), 1280), {{IQ4_XS, 160}, {Q6_K, 40}, {F32, 4}, {IQ3_S, 1}});
  check_project(bench(), embedded(bench(), 416), {{FP8, 100}, {NVFP4, 40}, {BF16, 4}, {Q5_0, 33}});
  check_project(bench(), embedded(bench(), 256), {{Q8_0, 40}, {NVFP4, 4200}});
}

TEST_P(ProjectTest, TallMatrices) {
  check_project(bench(), embedded(bench(), 256), {{Q4_K, 8200}, {F16, 300}});
  check_project(bench(), embedded(bench(), 1024), {{Q8_0, 2304}, {F32, 32}});
}

// Blocks of several warpgroups, and long rows whose parts have several slices.
TEST_P(ProjectTest, MatricesThatFillACard) {
  if (!bench().on_gpu()) GTEST_SKIP() << "a CPU has no schedule for them";
  check_project(bench(), embedded(bench(), 512), {{Q4_K, 10'240}, {Q6_K, 6144}, {F32, 48}, {F16, 48}});
  check_project(bench(), embedded(bench(), 256), {{Q8_0, 34'816}});
  check_project(bench(), joined(bench(), 8704), {{Q5_K, 1100}});
  check_project(bench(), embedded(bench(), 2048), {{Q8_0, 1100}, {Q4_K, 256}, {F32, 40}});
}

TEST_P(ProjectTest, TheOtherMatricesOfALaunchChangeNoBit) {
  const Source source = embedded(bench(), 2048);
  std::vector<Matrix> matrices;
  for (const auto& [type, rows] : {std::pair{Q8_0, 96}, {Q4_K, 1056}, {Q4_K, bench().on_gpu() ? 8192 : 64}}) {
    matrices.push_back(bench().matrix(random_weights(bench().random, type, rows, 2048)));
  }
  for (const int rows : {1, 40}) {
    BoundStep step = tree_step(bench().random, rows);
    for (int row = 0; row < rows; ++row) step.rows[row].token = row % kTokens;
    const auto product = [&](std::vector<Matrix> together) {
      int width = 0;
      for (const Matrix& matrix : together) width += matrix.rows;
      const Project op{source.operand, std::move(together), bench().floats(rows, width)};
      bench().device.run(step, Device::kUnrecorded, [&] {
        source.make();
        bench().device.apply(op);
      });
      return bench().read(op.out, rows, width);
    };
    const Grid two = side_by_side(product({matrices[0]}), product({matrices[1]}));
    EXPECT_EQ(bit_difference(product({matrices[0], matrices[1]}), two), "") << rows;
    EXPECT_EQ(bit_difference(product(matrices), side_by_side(two, product({matrices[2]}))), "") << rows;
  }
}

// The other tests spare a CPU their long steps, which it cuts into patches of rows, outputs and columns.
TEST_P(ProjectTest, ManyRowsOutputsAndColumnsAtOnce) {
  if (bench().on_gpu()) GTEST_SKIP() << "the other tests give a GPU these sizes";
  const Source source = embedded(bench(), 512);
  for (const auto& [gate_type, up_type] : {std::pair{Q4_K, Q8_0}, {Q6_K, Q4_1}}) {
    const Weights gate = random_weights(bench().random, gate_type, 1568, 512);
    const Weights up = random_weights(bench().random, up_type, 1568, 512);
    const Observer observer = bench().observer(kMostRows, gate.rows);
    const ProjectGated op{source.operand, bench().matrix(gate), bench().matrix(up), observer.operand};
    const Grid expected = observer.seen(gated(gate.times(source.values), up.times(source.values)));
    const auto run = [&](int rows) {
      BoundStep step = tree_step(bench().random, rows);
      std::vector<int> tokens(rows);
      for (int row = 0; row < rows; ++row) step.rows[row].token = tokens[row] = row % kTokens;
      bench().device.run(step, Device::kUnrecorded, [&] {
        source.make();
        bench().device.apply(op);
        bench().device.apply(observer.project);
      });
      return std::pair{bench().read(observer.project.out, rows, expected.columns), tokens};
    };
    const auto [many, tokens] = run(171);
    EXPECT_EQ(difference(many, expected.pick(tokens), bench().tolerance(2.5)), "");
    EXPECT_EQ(bit_difference(many, many.pick(tokens)), "");
    for (const int rows : {1, 5, 10, 11, 24})
      EXPECT_EQ(bit_difference(run(rows).first, many.slice(0, rows)), "") << rows;
  }
}

TEST_P(ProjectTest, HugeActivationsInAFewChannels) {
  // Weights that ignore those channels show whether their neighbours survive.
  constexpr int kWidth = 512;
  Grid table = bench().random.grid(kTokens, kWidth, 20);
  Grid blind = bench().random.grid(48, kWidth, 0.05);
  for (const int column : {7, 200, 511}) {
    for (int token = 0; token < kTokens; ++token) table[token][column] = bench().random.between(20'000, 26'000);
    for (int row = 0; row < blind.rows; ++row) blind[row][column] = 0;
  }
  Grid large_norm = bench().random.norm_weights(kWidth / 2);
  for (double& weight : large_norm.values) weight *= 16;
  large_norm[0][7] = large_norm[0][200] = 8000;
  const Source sources[] = {embedded(bench(), rounded_to_f16(table), bench().random.norm_weights(kWidth)),
                            joined(bench(), large_norm)};
  for (const Source& source : sources) {
    for (const WeightType type : {BF16, Q8_0, Q4_K, Q6_K}) {
      Projection checked =
          projection(bench(), source.operand, source.values, {random_weights(bench().random, type, 64, kWidth)});
      checked.output.tolerance = bench().tolerance(2);
      checked.output.tolerance.slope *= 3;  // one rounded input scales a whole row
      check_projection(bench(), source, checked);
    }
  }
  Projection checked = projection(bench(), sources[0].operand, sources[0].values, {encoded_weights(Q8_0, blind)});
  checked.output.tolerance = {.rms = 1e-2, .slope = 2e-3};
  check_projection(bench(), sources[0], checked);
}

TEST_P(ProjectTest, MatrixWrittenInPieces) {
  const Source source = embedded(bench(), 512);
  for (const WeightType type : kWeightTypes) {
    const Weights weights = random_weights(bench().random, type, 104, 512);
    Projection checked = projection(bench(), source.operand, source.values, {weights});
    checked.op.matrices[0] = bench().empty_matrix(weights);
    for (const auto& [first, rows] : {std::pair{48, 32}, {80, 24}, {0, 16}, {16, 32}}) {
      bench().device.write_matrix(checked.op.matrices[0], 0, first, weights.data(first, rows));
    }
    check_projection(bench(), source, checked);
  }
}

TEST_P(ProjectTest, AnErrorOfOnePartInAThousandIsNoticed) {
  const Source source = embedded(bench(), 512);
  const Grid weights = bench().random.grid(64, 512, 0.05);
  const Grid expected = encoded_weights(F32, weights).times(source.values);
  for (const double scale : {1.0, 1.001, 0.999}) {
    Grid scaled = weights;
    for (double& weight : scaled.values) weight *= scale;
    const Project op{source.operand, {bench().matrix(encoded_weights(F32, scaled))}, bench().floats(kTokens, 64)};
    BoundStep step = tree_step(bench().random, kTokens);
    for (int row = 0; row < kTokens; ++row) step.rows[row].token = row;
    bench().device.run(step, Device::kUnrecorded, [&] {
      source.make();
      bench().device.apply(op);
    });
    // Even the loosest limit on a row's error that any test uses leaves the slope to notice.
    const std::string problem =
        difference(bench().read(op.out, kTokens, 64), expected, {1e-2, bench().tolerance().slope});
    EXPECT_EQ(problem.empty(), scale == 1) << "scale " << scale << ": " << problem;
  }
}

struct FeedForwardShape {
  WeightType gate;
  WeightType up;
  WeightType down;
  int width;
  int hidden;
};

void check_feed_forward(Workbench& bench, const FeedForwardShape& shape) {
  const Grid table = rounded_to_f16(bench.random.grid(kTokens, shape.width, 0.25));
  const Source source = embedded(bench, table, bench.random.norm_weights(shape.width));
  const Weights gate = random_weights(bench.random, shape.gate, shape.hidden, shape.width);
  const Weights up = random_weights(bench.random, shape.up, shape.hidden, shape.width);
  const Weights down = random_weights(bench.random, shape.down, shape.width, shape.hidden);
  const Grid hidden = gated(gate.times(source.values), up.times(source.values));
  const Observer observer = bench.observer(kMostRows, shape.hidden);
  const ProjectGated first{source.operand, bench.matrix(gate), bench.matrix(up), observer.operand};
  const ProjectResidual second{first.out, bench.matrix(down), source.residual};
  check_rows(bench,
             {.name = fmt::format("ProjectGated {}, {}, then {}", gate.describe(), up.describe(), down.describe()),
              .source = source,
              .operators =
                  [&] {
                    bench.device.apply(first);
                    bench.device.apply(observer.project);
                    bench.device.apply(second);
                  },
              .outputs = {{"hidden", observer.project.out, observer.seen(hidden), bench.tolerance(2.5)},
                          {"residual", source.residual.values, sum(down.times(hidden), table), bench.tolerance(2.5)}},
              .products_per_row = 3L * shape.width * shape.hidden});
}

TEST_P(ProjectTest, GatedThenResidual) {
  for (const FeedForwardShape& shape : std::vector<FeedForwardShape>{{F32, BF16, F16, 96, 96},
                                                                     {BF16, BF16, BF16, 576, 352},
                                                                     {Q8_0, F16, Q8_0, 96, 32},
                                                                     {Q4_K, Q4_K, Q6_K, 256, 2304},
                                                                     {Q5_K, Q6_K, Q4_K, 512, 256},
                                                                     {Q8_0, Q4_K, F32, 2048, 96},
                                                                     {Q4_K, IQ3_XXS, Q3_K, 512, 256},
                                                                     {NVFP4, FP8, MXFP8, 512, 160}}) {
    check_feed_forward(bench(), shape);
  }
}

// Hopper's prefill then takes its largest blocks, and each of them several jobs.
TEST_P(ProjectTest, MoreTilesThanASmallCardTakesAtOnce) {
  if (GetParam() != "cuda") GTEST_SKIP() << "no other device has a persistent GEMM";
  Workbench small(open_gpu_or_skip({.sm_count = 28}));
  for (const WeightType type : {Q8_0, Q4_K, Q5_K, Q6_K, IQ4_XS})
    check_feed_forward(small, {type, type, type, 1280, 1280});
  check_project(small, embedded(small, 256), {{Q4_K, 4100}, {Q6_K, 2048}, {Q4_K, 1000}, {Q6_K, 20}});
}

TEST_P(ProjectTest, ResidualAndItsNextNorm) {
  constexpr std::array<std::pair<int, int>, 7> kShapes = {
      {{96, 64}, {576, 576}, {64, 2048}, {2048, 576}, {96, 4352}, {2304, 256}, {32, 512}}};
  for (int i = 0; i < std::ssize(kShapes); ++i) {
    const auto [width, columns] = kShapes[i];
    const bool overwrite = i % 3 == 2;
    const Grid table = rounded_to_f16(bench().random.grid(kTokens, width));
    const Source stream = embedded(bench(), table, bench().random.norm_weights(width));
    const Source source = joined(bench(), columns);
    const Weights weights = random_weights(bench().random, kWeightTypes[i], width, columns);
    const Grid norm = bench().random.norm_weights(width);
    ProjectResidual op{source.operand, bench().matrix(weights), stream.residual, overwrite};
    op.residual.norm = bench().upload(norm);
    const Grid expected = sum(weights.times(source.values), overwrite ? Grid(kTokens, width) : table);
    const Projection next = follower(bench(), op.residual.normed, normalised(expected, norm, kEpsilon), 1.5);
    check_rows(bench(), {.name = "ProjectResidual " + weights.describe() + (overwrite ? ", overwriting" : ""),
                         .source = source,
                         .operators =
                             [&] {
                               stream.make();
                               bench().device.apply(op);
                               bench().device.apply(next.op);
                             },
                         .outputs = {{"residual", op.residual.values, expected, bench().tolerance()}, next.output},
                         .products_per_row = long{width} * columns});
  }
}

using ScoreTest = DeviceTest;
OUTRIDER_ON_EVERY_DEVICE(ScoreTest);

// Every `spacing`-th row from the last draws, and every third gives its hidden state.
std::vector<int> ask_for_scores(BoundStep& step, int spacing, float* hidden, int width) {
  const int rows = static_cast<int>(step.rows.size());
  std::vector<int> drawn_tokens;
  for (int row = 0; row < rows; ++row) {
    if (row % 3 == 0) step.rows[row].hidden_out = hidden + (rows - 1 - row) * width;
    if (spacing == 0 || (rows - 1 - row) % spacing != 0) continue;
    step.draws.push_back({.row = row});
    drawn_tokens.push_back(step.rows[row].token);
  }
  return drawn_tokens;
}

TEST_P(ScoreTest, SparseDrawsAndHiddenStates) {
  for (const auto& [type, width] : {std::pair{BF16, 576}, {Q8_0, 96}, {Q6_K, 512}, {Q4_K, 1024}}) {
    const Weights head = random_weights(bench().random, type, 1001, width);
    const Grid residual = bench().random.grid(kTokens, width, 300);
    const Grid norm = bench().random.norm_weights(width);
    const Grid normed = normalised(residual, norm, kEpsilon);
    const Grid logits = head.times(normed);
    float* stream = bench().floats(kMostRows, width);
    float* hidden = bench().floats(kMostRows, width);
    const LmHead op{stream, bench().upload(norm), kEpsilon, bench().matrix(head),
                    bench().floats(kMaxStepRows, head.rows)};
    Findings findings("LmHead " + head.describe());
    std::vector<Grid> first_logits(kTokens);
    for (auto [step, spacing] : {std::pair{tree_step(bench().random, 40), 1},
                                 {tree_step(bench().random, 1), 1},
                                 {tree_step(bench().random, 13), 3},
                                 {tree_step(bench().random, 256), 11},
                                 {tree_step(bench().random, 8), 0},
                                 {prefill_step(64, 300), 300},
                                 {prefill_step(0, 700), 41},
                                 {prefill_step(0, 63), 0}}) {
      const int rows = static_cast<int>(step.rows.size());
      const std::vector<int> drawn = ask_for_scores(step, spacing, hidden, width);
      const std::string where = fmt::format("{} draws of {} rows", drawn.size(), rows);
      Grid inputs;
      Grid expected_hidden(rows, width);
      for (int row = 0; row < rows; ++row) {
        inputs.append(residual.slice(step.rows[row].token, 1));
        if (row % 3 == 0) std::copy_n(normed[step.rows[row].token], width, expected_hidden[rows - 1 - row]);
      }
      bench().write(stream, inputs);
      bench().write(hidden, Grid(rows, width));
      bench().device.run(step, Device::kUnrecorded, [&] { bench().device.apply(op); });
      findings.add(where + ", hidden", difference(bench().read(hidden, rows, width), expected_hidden, {1e-5, 1e-5}));
      if (drawn.empty()) continue;
      const Grid actual = bench().read(op.logits, static_cast<int>(drawn.size()), head.rows);
      findings.add(where + ", logits", difference(actual, logits.pick(drawn), bench().tolerance()));
      if (step.kind == StepKind::Prefill) continue;
      Grid first;
      for (int i = 0; i < actual.rows; ++i) {
        if (first_logits[drawn[i]].rows == 0) first_logits[drawn[i]] = actual.slice(i, 1);
        first.append(first_logits[drawn[i]]);
      }
      findings.add(where + ", bits", bit_difference(actual, first));
    }
  }
}

}  // namespace
}  // namespace outrider::ops

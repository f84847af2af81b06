#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <list>
#include <map>
#include <numeric>
#include <vector>

#include "formats/generic_row.h"
#include "formats/half.h"
#include "ops/expert_arithmetic.h"
#include "ops/offload.h"
#include "ops/row_check.h"

namespace outrider::ops {
namespace {

using enum WeightType;

enum class Routing : std::uint8_t { Spread, Concentrated, Tied };

struct Shape {
  int experts;
  int active;
  int width;
  int hidden;
  std::array<WeightType, 3> routed;  // gate, up, down
  WeightType shared = Q8_0;
  int shared_hidden = 64;
  WeightType router = F32;
  Routing routing = Routing::Spread;
};

// What a matrix makes of its inputs if it takes them as 8 bits.
Grid as_taken_by(const Weights& weights, Grid x, bool quantise) {
  for (std::size_t first = 0; quantise && is_quantised(weights.type) && first < x.values.size(); first += kInputBlock) {
    const std::span block(&x.values[first], kInputBlock);
    const double step = std::abs(std::ranges::max(block, {}, [](double v) { return std::abs(v); })) / 127;
    for (double& value : block) value = step > 0 ? std::rint(value / step) * step : 0;
  }
  return x;
}

struct FeedForwardWeights {
  Weights gate;
  Weights up;
  Weights down;

  FeedForwardWeights(Random& random, std::array<WeightType, 3> types, int width, int hidden, int count)
      : gate(random_weights(random, types[0], hidden, width, count)),
        up(random_weights(random, types[1], hidden, width, count)),
        down(random_weights(random, types[2], width, hidden, count)) {}

  [[nodiscard]] Grid apply(const Grid& x, int expert, bool quantise) const {
    const Grid hidden =
        gated(gate.times(as_taken_by(gate, x, quantise), expert), up.times(as_taken_by(up, x, quantise), expert));
    return down.times(as_taken_by(down, hidden, quantise), expert);
  }
};

// In one piece, expert by expert, and in pieces that end within experts.
FeedForward write_in_three_ways(Workbench& bench, const FeedForwardWeights& weights) {
  const FeedForward written{bench.matrix(weights.gate), bench.empty_matrix(weights.up),
                            bench.empty_matrix(weights.down)};
  for (int expert = weights.up.count - 1; expert >= 0; --expert) {
    bench.device.write_matrix(written.up, expert, 0, weights.up.data(expert * weights.up.rows, weights.up.rows));
  }
  const int rows = weights.down.rows;
  for (int first = 0, piece = 2 * rows + 48; first < rows * weights.down.count; first += piece) {
    const int count = std::min(piece, rows * weights.down.count - first);
    bench.device.write_matrix(written.down, first / rows, first % rows, weights.down.data(first, count));
  }
  return written;
}

std::vector<int> ranked(const Grid& logits, int row) {
  std::vector<int> order(logits.columns);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return logits[row][a] > logits[row][b]; });
  return order;
}

struct Layer {
  Shape shape;
  Weights router;
  Weights shared_gate;
  FeedForwardWeights routed;
  FeedForwardWeights shared;

  Layer(Random& random, const Shape& wanted)
      : shape(wanted),
        router(random_weights(random, shape.router, shape.experts, shape.width)),
        shared_gate(random_weights(random, shape.router, 1, shape.width)),
        routed(random, shape.routed, shape.width, shape.hidden, shape.experts),
        shared(random, {shape.shared, shape.shared, shape.shared}, shape.width, shape.shared_hidden, 1) {
    if (shape.routing == Routing::Tied) router = encoded_weights(shape.router, Grid(shape.experts, shape.width));
  }

  [[nodiscard]] std::string describe() const {
    return fmt::format("Experts, {} of {}: {}, {}, {}; shared {}; router {}", shape.active, shape.experts,
                       routed.gate.describe(), routed.up.describe(), routed.down.describe(), shared.gate.describe(),
                       router.describe());
  }

  // Rows for which rounding cannot change the chosen experts.
  [[nodiscard]] Grid clear_rows(const Grid& norm, const std::function<Grid()>& candidate) const {
    Grid rows;
    while (rows.rows < kTokens) {
      const Grid row = candidate();
      const Grid logits = router.times(normalised(row, norm, kEpsilon));
      const std::vector<int> order = ranked(logits, 0);
      const double margin = logits[0][order[shape.active - 1]] - logits[0][order[shape.active]];
      if (shape.routing == Routing::Tied || margin > 0.01) rows.append(row);
    }
    return rows;
  }

  [[nodiscard]] Grid update(const Grid& x, bool quantise) const {
    Grid out = shared.apply(x, 0, false);
    const Grid gates = shared_gate.times(x);
    const Grid logits = router.times(x);
    std::map<int, std::vector<int>> rows_of;
    std::vector<double> totals(x.rows);
    for (int row = 0; row < x.rows; ++row) {
      for (int c = 0; c < out.columns; ++c) out[row][c] *= sigmoid(gates[row][0]);
      const std::vector<int> order = ranked(logits, row);
      for (const int expert : std::span(order).first(shape.active)) {
        rows_of[expert].push_back(row);
        totals[row] += std::exp(logits[row][expert]);
      }
    }
    for (const auto& [expert, rows] : rows_of) {
      const Grid results = routed.apply(x.pick(rows), expert, quantise);
      for (int i = 0; i < results.rows; ++i) {
        const double share = std::exp(logits[rows[i]][expert]) / totals[rows[i]];
        for (int c = 0; c < out.columns; ++c) out[rows[i]][c] += share * results[i][c];
      }
    }
    return out;
  }

  [[nodiscard]] Experts on(Workbench& bench, const Source& source) const {
    return {.in_norm = source.residual.norm,
            .router = bench.matrix(router),
            .active = shape.active,
            .routed = write_in_three_ways(bench, routed),
            .shared_gate = bench.matrix(shared_gate),
            .shared = {bench.matrix(shared.gate), bench.matrix(shared.up), bench.matrix(shared.down)},
            .residual = source.residual};
  }
};

void check_experts(Workbench& bench, const Shape& shape) {
  const Layer layer(bench.random, shape);
  const Grid norm = bench.random.norm_weights(shape.width);
  const Grid common = bench.random.grid(1, shape.width, shape.routing == Routing::Concentrated ? 0.2 : 0);
  const Grid table =
      layer.clear_rows(norm, [&] { return rounded_to_f16(sum(bench.random.grid(1, shape.width, 0.06), common)); });
  const Source source = embedded(bench, table, norm);
  const Grid next_norm = bench.random.norm_weights(shape.width);
  Experts op = layer.on(bench, source);
  op.residual.norm = bench.upload(next_norm);
  const Weights next = random_weights(bench.random, F32, 32, shape.width);
  const Project follower{op.residual.normed, {bench.matrix(next)}, bench.floats(kMostRows, next.rows)};

  const bool quantised = std::ranges::any_of(shape.routed, is_quantised);
  const Grid in_tree = sum(layer.update(source.values, true), table);
  const Grid in_prefill = quantised && bench.on_gpu() ? sum(layer.update(source.values, false), table) : in_tree;
  // An input that rounds to the next quant disturbs its whole row. Many do after a float product, on FP16 inputs.
  const bool all_quantised = std::ranges::all_of(shape.routed, is_quantised);
  const Tolerance tolerance =
      quantised ? Tolerance{.rms = all_quantised ? 6e-3 : 1.2e-2, .slope = 3e-4} : bench.tolerance(2.5);
  const auto followed = [&](const Grid& x) { return next.times(normalised(x, next_norm, kEpsilon)); };
  check_rows(bench,
             {.name = layer.describe(),
              .source = source,
              .operators =
                  [&] {
                    bench.device.apply(op);
                    bench.device.apply(follower);
                  },
              .outputs = {{"residual", op.residual.values, in_tree, tolerance, in_prefill},
                          {"the next product", follower.out, followed(in_tree), tolerance, followed(in_prefill)}},
              .products_per_row = 3L * shape.width * shape.hidden * shape.active});
}

using ExpertsTest = DeviceTest;
OUTRIDER_ON_EVERY_DEVICE(ExpertsTest);

TEST_P(ExpertsTest, FloatWeights) {
  check_experts(bench(), {8, 2, 96, 32, {F32, F32, F32}, F32, 32});
  check_experts(bench(), {64, 10, 128, 96, {BF16, BF16, BF16}, BF16, 96, BF16});
  check_experts(bench(), {8, 2, 576, 64, {F16, BF16, F16}, F16, 160, F32, Routing::Concentrated});
}

TEST_P(ExpertsTest, QuantisedWeights) {
  check_experts(bench(), {8, 2, 96, 32, {Q8_0, Q8_0, Q8_0}});
  check_experts(bench(), {8, 2, 2048, 512, {Q4_K, Q4_K, Q5_K}, Q8_0, 512});
  check_experts(bench(), {64, 10, 256, 256, {Q5_K, Q6_K, Q4_K}, Q4_K, 256, BF16, Routing::Concentrated});
}

// With Q6_K, the largest step only just fits in the shared memory of the smallest cards.
TEST_P(ExpertsTest, ManyExperts) { check_experts(bench(), {256, 8, 256, 256, {Q4_K, Q6_K, Q6_K}}); }

TEST_P(ExpertsTest, FloatAndQuantisedWeightsTogether) {
  check_experts(bench(), {8, 2, 256, 96, {Q4_K, Q4_K, F16}});
  check_experts(bench(), {8, 2, 256, 64, {BF16, Q6_K, Q8_0}});
}

TEST_P(ExpertsTest, GenericWeights) {
  check_experts(bench(), {8, 2, 512, 256, {IQ3_S, Q4_K, IQ4_XS}});
  check_experts(bench(), {8, 2, 96, 32, {NVFP4, NVFP4, NVFP4}, NVFP4});
  check_experts(bench(), {8, 2, 1184, 160, {FP8, MXFP8, FP8}, FP8, 160});
  check_experts(bench(), {8, 2, 256, 256, {Q4_K, Q4_K, Q5_K}, IQ4_NL});
  check_experts(bench(), {8, 2, 384, 128, {INT4_G128, INT4_G128, INT4_G32}, INT4_G128, 128});
  check_experts(bench(), {8, 2, 256, 256, {IQ1_M, Q1_0, IQ1_S}, TQ1_0, 256});
}

TEST_P(ExpertsTest, InputWithoutANormAndOutputApart) {
  for (const Shape& shape : {Shape{8, 2, 256, 64, {Q4_K, Q4_K, Q8_0}}, {8, 2, 192, 32, {BF16, BF16, BF16}}}) {
    const Layer layer(bench().random, shape);
    // MtpInput gives the two halves back as they are, since their values are +-1 and the norm's weights are exact.
    const int half = shape.width / 2;
    const Grid norm = rounded_to_f16(bench().random.norm_weights(half));
    const Grid both = side_by_side(norm, norm);
    const Grid signs = layer.clear_rows(both, [&] {
      Grid row(1, shape.width);
      for (double& value : row.values) value = bench().random.below(2) == 0 ? 1 : -1;
      return row;
    });
    std::array<Grid, 2> halves{Grid(kTokens, half), Grid(kTokens, half)};
    for (int i = 0; i < 2 * kTokens; ++i) std::copy_n(signs[i / 2] + i % 2 * half, half, halves[i % 2][i / 2]);
    const float* weights = bench().upload(norm);
    const MtpInput join{bench().matrix(encoded_weights(F16, halves[0])), weights, weights, 0,
                        bench().operand(kMostRows, shape.width)};
    const Source source{.operand = join.out,
                        .values = normalised(signs, both, 0),
                        .make = [&] { bench().device.apply(join); },
                        .hidden = bench().upload(halves[1])};
    Experts op = layer.on(bench(), source);
    op.in = source.operand;
    op.out = bench().floats(kMostRows, shape.width);
    const Tolerance tolerance{.rms = 8e-3, .slope = 5e-4};
    check_rows(bench(), {.name = layer.describe(),
                         .source = source,
                         .operators = [&] { bench().device.apply(op); },
                         .outputs = {{"sum", op.out, layer.update(source.values, true), tolerance,
                                      layer.update(source.values, !bench().on_gpu())}},
                         .products_per_row = 3L * shape.width * shape.hidden * shape.active});
  }
}

TEST_P(ExpertsTest, TiesGoToTheLowerIndex) {
  check_experts(bench(), {64, 8, 64, 32, {F16, F16, F16}, F16, 32, F32, Routing::Tied});
}

// Layers of different sizes share the temporary slots, and the steps change what is kept.
TEST_P(ExpertsTest, ExpertsInHostMemoryGiveTheSameBits) {
  Device& device = bench().device;
  Offload* offload = device.offload();
  if (offload == nullptr) GTEST_SKIP() << "the device's memory is the host's";
  const Source source = embedded(bench(), 256);
  std::list<Layer> weights;
  std::array<std::vector<Experts>, 2> layers;  // on the device, and offloaded
  for (const Shape& shape : std::vector<Shape>{{64, 8, 256, 256, {Q4_K, Q4_K, Q5_K}},
                                               {64, 8, 256, 512, {Q5_K, Q6_K, Q4_K}},
                                               {300, 10, 256, 96, {Q8_0, BF16, Q8_0}},
                                               {16, 4, 256, 96, {IQ3_S, FP8, NVFP4}},
                                               {16, 4, 256, 256, {IQ4_XS, Q2_K, Q3_K}},
                                               {16, 4, 256, 96, {IQ2_XXS, IQ2_XS, MXFP4}},
                                               {16, 4, 256, 96, {IQ2_S, IQ3_XXS, IQ4_NL}},
                                               {16, 4, 256, 96, {Q4_0, Q4_1, Q5_0}},
                                               {16, 4, 256, 96, {Q5_1, F16, MXFP8}},
                                               {64, 3, 256, 256, {Q8_0, Q4_K, Q6_K}},
                                               {16, 3, 256, 1280, {Q6_K, Q5_K, Q8_0}},
                                               {16, 3, 256, 640, {IQ3_XXS, IQ3_XXS, IQ4_NL}}}) {
    const Layer& layer = weights.emplace_back(bench().random, shape);
    Experts& op = layers[1].emplace_back(layers[0].emplace_back(layer.on(bench(), source)));
    op.routed.gate.data = op.routed.up.data = op.routed.down.data = nullptr;
    const std::array stacks{&layer.routed.gate, &layer.routed.up, &layer.routed.down};
    const auto read = [stacks](int matrix) {
      const Weights& stack = *stacks[matrix];
      return StoredExperts{{stack.data(0, stack.rows), stack.data(stack.rows, stack.rows * (stack.count - 1))}};
    };
    offload->add_experts(
        {op.router, op.routed, read, {stacks[0]->bytes.data(), stacks[1]->bytes.data(), stacks[2]->bytes.data()}});
  }
  const std::array programs{bench().new_program(), bench().new_program()};
  const auto run = [&](const BoundStep& step, int place) {
    device.run(step, programs[place], [&] {
      source.make();
      for (const Experts& op : layers[place]) device.apply(op);
    });
    return bench().read(source.residual.values, static_cast<int>(step.rows.size()), 256);
  };
  constexpr std::size_t kMebibyte = 1 << 20;
  const ExpertSizes sizes = offload->expert_sizes();
  const std::size_t some = sizes.least + 24 * kMebibyte;
  const std::size_t pages = 12 * kMebibyte;
  for (const ExpertBudget& budget : std::vector<ExpertBudget>{
           {},
           {.cpu_threads = 1},
           {.block = some, .pages = pages, .cpu_threads = 3},
           {.block = sizes.most, .pages = sizes.most - some},
           {.block = some, .pages = pages, .ample_host = 0, .most_pinned = 64 * kMebibyte, .cpu_threads = 2},
           {.block = some, .pages = pages, .most_pinned = 0, .copy_threads = 3},
           {.block = some, .pages = pages, .most_host = 0, .cpu_threads = 2, .copy_threads = 2}}) {
    const KeptExperts kept = offload->keep_experts(budget);
    PageSpace& space = *offload->page_space();
    Findings findings(fmt::format("{} experts kept, {} for good, {} of {} MiB pinned, {} threads", kept.count,
                                  kept.for_good, kept.pinned >> 20, kept.copied >> 20, budget.cpu_threads));
    const auto compare = [&](std::initializer_list<int> steps) {
      for (const int rows : steps) {
        const BoundStep step = rows > 0 ? tree_step(bench().random, rows) : prefill_step(0, -rows);
        findings.add(
            fmt::format("{} {} with {}", rows > 0 ? "tree" : "prefill", step.rows.size(), offload->kept_experts()),
            bit_difference(run(step, 1), run(step, 0)));
      }
    };
    compare({1, 1, 2, -700, 3});
    space.give_way(budget.pages);
    EXPECT_EQ(offload->kept_experts(), kept.least);
    EXPECT_EQ(kept.least < kept.count, budget.pages > 0);
    // What the pages hold stays as it is, and is no expert's any more.
    const std::vector<std::byte> written(budget.pages, std::byte{0xff});
    device.upload(space.start(), written);
    compare({1, 4, -700, 8, 1, 16, 13, -5, 40, 256, 1});
    std::vector<std::byte> found(written.size());
    device.download(found, space.start());
    EXPECT_TRUE(found == written);
    while (space.room_after_taking_back()) space.take_back();
    EXPECT_EQ(offload->kept_experts(), kept.count);
    compare({1, 3, -700, 2});
    EXPECT_GT(offload->traffic().hits, 0);
    EXPECT_GT(offload->traffic().misses, 0);
    EXPECT_EQ(offload->traffic().on_cpu > 0, budget.cpu_threads > 0 && kept.cpu_layers > 0);
  }
}

// 32 weights, unpacked as the GGUF format describes them.
struct QuantBlock {
  std::array<int, kInputBlock> quants{};
  std::array<float, 2> scales{};
  std::array<float, 2> minima{};
  bool in_halves = false;
};

// The tests of the formats check these descriptions.
template <class Format>
QuantBlock unpack_generic(const std::uint8_t* bytes, int block) {
  const RowReader reader{reinterpret_cast<const std::byte*>(bytes)};
  QuantBlock out{.in_halves = Format::kParts == 2};
  for (int part = 0; part < Format::kParts; ++part) {
    out.scales[part] = Format::scale(reader, block, part);
    if constexpr (Format::kHasMinimum) out.minima[part] = -Format::negated_minimum(reader, block, part);
  }
  for (int i = 0; i < kInputBlock; ++i) {
    const auto codes = whole_codes<Format>(reader, block, i / 8);
    out.quants[i] = static_cast<int>(code_value<Format>((i % 8 < 4 ? codes.low : codes.high) >> (i % 4 * 8) & 255));
  }
  return out;
}

QuantBlock unpack(WeightType type, const std::uint8_t* row, int block) {
  const std::uint8_t* bytes = row + block * kInputBlock / block_size(type).values * block_size(type).bytes;
  const auto half = [&](int at) { return float_from_f16(bytes[at] | bytes[at + 1] << 8); };
  const int b = block % 8;
  QuantBlock out{.in_halves = type == Q6_K};
  if (is_generic(type)) {
    with_format(type, [&]<class Format>(Format) { out = unpack_generic<Format>(bytes, block % kBlocksOf<Format>); });
  } else if (type == Q8_0) {
    out.scales[0] = half(0);
    for (int i = 0; i < kInputBlock; ++i) out.quants[i] = (bytes[2 + i] ^ 128) - 128;
  } else if (type == Q6_K) {
    for (int i = 0; i < 2; ++i) out.scales[i] = half(208) * static_cast<float>((bytes[192 + 2 * b + i] ^ 128) - 128);
    for (int i = 0; i < kInputBlock; ++i) {
      const int low = bytes[b / 4 * 64 + b % 2 * 32 + i] >> (b % 4 / 2 * 4) & 15;
      out.quants[i] = (low | (bytes[128 + b / 4 * 32 + i] >> (b % 4 * 2) & 3) << 4) - 32;
    }
  } else {
    const std::uint8_t* six = bytes + 4;
    out.scales[0] = half(0) * static_cast<float>(b < 4 ? six[b] & 63 : (six[b + 4] & 15) | six[b - 4] >> 6 << 4);
    out.minima[0] = half(2) * static_cast<float>(b < 4 ? six[b + 4] & 63 : six[b + 4] >> 4 | six[b] >> 6 << 4);
    for (int i = 0; i < kInputBlock; ++i) {
      out.quants[i] = bytes[(type == Q4_K ? 16 : 48) + b / 2 * 32 + i] >> (b % 2 * 4) & 15;
      if (type == Q5_K) out.quants[i] |= (bytes[16 + i] >> b & 1) << 4;
    }
  }
  return out;
}

// expert_arithmetic.h, word for word.
std::vector<float> exact_product(const Weights& weights, int expert, const std::vector<float>& x, int lanes) {
  std::vector<int> quants(x.size());
  std::vector<float> steps;
  for (std::size_t first = 0; first < x.size(); first += kInputBlock) {
    float largest = 0;
    for (int i = 0; i < kInputBlock; ++i) largest = std::max(largest, std::abs(x[first + i]));
    for (int i = 0; i < kInputBlock; ++i) quants[first + i] = quantise_input(x[first + i], largest);
    steps.push_back(input_scale(largest));
  }
  std::vector<float> out(weights.rows);
  for (int row = 0; row < weights.rows; ++row) {
    const auto* bytes =
        reinterpret_cast<const std::uint8_t*>(weights.data(expert * weights.rows + row, 1).bytes.data());
    std::array<float, kExpertSplits> sums{};
    for (int block = 0; block < std::ssize(steps); ++block) {
      const QuantBlock w = unpack(weights.type, bytes, block);
      const int* in = &quants[block * kInputBlock];
      const auto first = static_cast<float>(std::inner_product(in, in + 16, w.quants.data(), 0));
      const auto second = static_cast<float>(std::inner_product(in + 16, in + 32, w.quants.data() + 16, 0));
      const auto total = [&](int from, int to) { return static_cast<float>(std::accumulate(in + from, in + to, 0)); };
      float term = w.in_halves ? std::fma(w.scales[1], second, w.scales[0] * first) : w.scales[0] * (first + second);
      term = std::fma(-w.minima[0], total(0, w.in_halves ? 16 : 32), term);
      term = std::fma(-w.minima[1], total(16, 32), term);
      float& partial = sums[block * kInputBlock / kExpertSplitColumns % lanes];
      partial = std::fma(term, steps[block], partial);
    }
    out[row] = std::accumulate(sums.begin() + 1, sums.end(), sums[0]);
  }
  return out;
}

// With one active expert, a shared expert of zeros and rows of +-1/64, all but the routed expert is exact.
TEST_P(ExpertsTest, QuantisedExpertHasTheStatedBits) {
  constexpr int kRows = 5;
  for (const Shape& shape : std::vector<Shape>{{8, 1, 1280, 256, {Q4_K, Q5_K, Q6_K}},
                                               {8, 1, 512, 512, {Q6_K, Q8_0, Q4_K}},
                                               {8, 1, 256, 1280, {Q5_K, Q4_K, Q5_K}},
                                               {8, 1, 1376, 96, {Q8_0, Q8_0, Q8_0}},
                                               {2, 1, 1376, 96, {Q4_0, Q5_1, IQ4_NL}},
                                               {2, 1, 1120, 288, {NVFP4, MXFP4, Q4_1}},
                                               {2, 1, 1280, 256, {Q2_K, IQ4_XS, Q3_K}},
                                               {2, 1, 512, 512, {IQ3_S, IQ2_XS, IQ3_XXS}},
                                               {2, 1, 512, 256, {IQ2_S, IQ2_XXS, Q5_0}},
                                               {2, 1, 512, 256, {IQ1_S, TQ1_0, IQ1_M}},
                                               {2, 1, 768, 384, {TQ2_0, Q2_0, Q1_0}},
                                               {2, 1, 1120, 160, {INT4_G128, INT4_G32, INT4_G128}},
                                               {2, 1, 256, 288, {Q4_K, Q3_K, NVFP4}}}) {
    Layer layer(bench().random, shape);
    layer.shared.down = encoded_weights(shape.shared, Grid(shape.width, shape.shared_hidden));
    const Grid norm = rounded_to_f16(bench().random.norm_weights(shape.width));
    const Grid table = layer.clear_rows(norm, [&] {
      Grid row(1, shape.width);
      for (double& value : row.values) value = bench().random.below(2) == 0 ? 0x1p-6 : -0x1p-6;
      return row;
    });
    const Source source = embedded(bench(), table, norm, 0);
    Experts op = layer.on(bench(), source);

    const Grid logits = layer.router.times(source.values);
    Grid expected(kRows, shape.width);
    for (int row = 0; row < kRows; ++row) {
      const int expert = ranked(logits, row)[0];
      const std::vector<float> x(source.values[row], source.values[row + 1]);
      const std::vector<float> gate = exact_product(layer.routed.gate, expert, x, kExpertSplits);
      std::vector<float> hidden = exact_product(layer.routed.up, expert, x, kExpertSplits);
      for (int i = 0; i < shape.hidden; ++i) hidden[i] *= expert_silu(gate[i]);
      const std::vector<float> out = exact_product(layer.routed.down, expert, hidden, 1);
      for (int c = 0; c < shape.width; ++c) expected[row][c] = static_cast<float>(table[row][c]) + out[c];
    }

    Findings findings(layer.describe());
    // Whole buckets: with no epsilon, a padding row would leave NaN in the scratch memory of the next shape.
    using Case = std::pair<int, Crossovers>;
    for (const auto& [rows, crossovers] :
         {Case{1, {}}, {1, {0, 0}}, {8, {0, 0}}, {8, {16, 16}}, {16, {16, 16}}, {64, {}}}) {
      op.crossovers = crossovers;
      BoundStep step = tree_step(bench().random, rows);
      std::vector<int> tokens(rows);
      for (int row = 0; row < rows; ++row) step.rows[row].token = tokens[row] = row % kRows;
      bench().device.run(step, Device::kUnrecorded, [&] {
        source.make();
        bench().device.apply(op);
      });
      findings.add(fmt::format("tree {}, half occupancy up to {}", rows, crossovers.down_rows),
                   bit_difference(bench().read(op.residual.values, rows, shape.width), expected.pick(tokens)));
    }
  }
}

}  // namespace
}  // namespace outrider::ops

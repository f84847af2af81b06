#include "ops/program.h"

#include <utility>

namespace outrider::ops {
namespace {

constexpr int kSequences = 6;
constexpr int kPages = 4;  // that a sequence adds to its context
constexpr int kKvHeads = 2;
constexpr int kExperts = 8;
constexpr int kExpertWidth = 256;
constexpr int kTopLogprobs = 3;

void extend(BoundStep& step, BoundSequence& sequence, int rows, Random& random) {
  const bool tree = step.kind == StepKind::Tree;
  const int first = static_cast<int>(step.rows.size());
  add_sequence(step, sequence, tree ? random.tree(rows) : chain(rows));
  for (int row = first; row < first + rows; ++row) {
    step.rows[row].token = random.below(Program::kVocabulary);
    if (row > first && random.below(4) == 0) continue;
    step.draws.push_back({.row = row,
                          .seed = random.bits(),
                          .temperature = row % 3 * 0.5F,
                          .top_k = row % 2 * 40,
                          .top_p = row % 5 == 0 ? 0.9F : 1,
                          .top_logprobs = kTopLogprobs});
  }
  // The first two rows of a tree are always a chain.
  if (tree) set_replay(sequence, rows > 1 ? std::vector{0, 1} : std::vector{0});
  sequence.start += tree ? sequence.replay_count : rows;
}

Grid as_grid(std::span<const Drawn> drawn) {
  Grid grid(static_cast<int>(drawn.size()), 3 + kTopLogprobs);
  for (int i = 0; i < grid.rows; ++i) {
    grid[i][0] = drawn[i].token;
    grid[i][1] = drawn[i].confidence;
    grid[i][2] = drawn[i].logprob;
    std::copy_n(drawn[i].top_logprobs.begin(), kTopLogprobs, grid[i] + 3);
  }
  return grid;
}

}  // namespace

// Random numbers are drawn only within braces or in statements of their own, where C++ fixes the order.
Program::Program(Workbench& bench, ProgramShape shape) : bench_(bench), shape_(std::move(shape)) {
  using enum WeightType;
  const int width = shape_.width;
  const int inner = shape_.inner_width;
  const int head_size = shape_.head_size;
  const AttentionShape attention{inner / head_size, kKvHeads, head_size, head_size / 2, false, true};
  const DeltaShape delta{1, inner / kDeltaHeadSize};
  const int channels = 2 * kDeltaHeadSize + inner;
  const Residual residual = bench.residual(kMaxStepRows, bench.random.norm_weights(width));
  const Operand mixed = bench.operand(kMaxStepRows, inner);
  float* projected = bench.floats(kMaxStepRows, 4 * inner);

  embed_ = {next_matrix(kVocabulary, width), residual};
  before_attention_ = {residual.normed,
                       {next_matrix(2 * inner, width), next_matrix(kKvHeads * head_size, width),
                        next_matrix(kKvHeads * head_size, width)},
                       projected};
  attention_ = {.shape = attention, .projected = projected, .out = mixed};
  attention_.query_norm = bench.upload(bench.random.norm_weights(head_size));
  attention_.key_norm = bench.upload(bench.random.norm_weights(head_size));
  attention_.epsilon = kEpsilon;
  attention_.frequencies = vector(head_size / 4, 0.2);
  attention_.cache_type = shape_.cache_type;
  attention_.page_bytes = layer_page_bytes(attention, shape_.cache_type);
  before_delta_ = {residual.normed,
                   {next_matrix(channels, width), next_matrix(inner, width), matrix(F32, delta.value_heads, width),
                    matrix(F32, delta.value_heads, width)},
                   projected};
  std::vector<float> decay(delta.value_heads, -0.01F);
  decay[0] = -0.1F;
  delta_ = {.shape = delta,
            .projected = projected,
            .convolution = vector(kConvolutionWidth * channels, 0.5),
            .decay = bench.upload(decay),
            .dt_bias = vector(delta.value_heads, 1),
            .norm = vector(kDeltaHeadSize, 1),
            .epsilon = kEpsilon,
            .out = mixed};
  const WeightType first = shape_.types[0];
  gated_ = {residual.normed, matrix(first, inner, width), matrix(first, inner, width), mixed};
  for (ProjectResidual& after : after_) after = {mixed, next_matrix(width, inner), residual};
  experts_ = {.in_norm = residual.norm,
              .router = matrix(F32, kExperts, width),
              .active = 2,
              .routed = {matrix(first, kExpertWidth, width, kExperts), matrix(first, kExpertWidth, width, kExperts),
                         matrix(shape_.types[1], width, kExpertWidth, kExperts)},
              .shared_gate = matrix(F32, 1, width),
              .shared = {matrix(Q8_0, kExpertWidth, width), matrix(Q8_0, kExpertWidth, width),
                         matrix(Q8_0, width, kExpertWidth)},
              .residual = residual};
  head_ = {residual.values, residual.norm, kEpsilon, embed_.table, bench.floats(kMaxStepRows, kVocabulary)};
}

std::vector<StepResult> Program::converse(int program) {
  Random random;
  const int context_pages = shape_.context / kPageTokens;
  const int pages = context_pages + kSequences * kPages;
  // Under this mask any two bytes are an FP16 number below 1 / 32, so they serve both types of KV cache.
  std::vector<std::uint64_t> old_values(attention_.page_bytes * pages / sizeof(std::uint64_t));
  for (std::uint64_t& word : old_values) word = random.bits() & 0xa7a7'a7a7'a7a7'a7a7;
  auto* cache = reinterpret_cast<std::byte*>(bench_.upload(old_values));
  const int* table = bench_.upload(random.shuffled(pages));
  const DeltaBytes bytes = bench_.device.delta_bytes(delta_.shape);
  std::vector<BoundSequence> sequences(kSequences);
  for (int i = 0; i < kSequences; ++i) {
    sequences[i] = {.start = i == 0 ? shape_.context : 0,
                    .pages = i == 0 ? table : table + context_pages + i * kPages,
                    .state = bench_.allocate(bytes.state),
                    .pending = bench_.allocate(bytes.pending)};
  }

  // Each step lists the rows that each sequence gives. More than a tree can hold are prefill.
  // clang-format off
  const std::vector<std::vector<int>> steps = {
      {1}, {1}, {4}, {0, 3}, {0, 0, 130}, {0, 0, 4}, {2, 1, 1}, {16, 16, 8, 3, 1, 16}, {9, 16, 16, 2, 2, 1}, {3},
      {1, 2}, {0, 0, 0, 1}, {13, 0, 0, 0, 2}};
  // clang-format on
  std::vector<StepResult> results;
  for (const std::vector<int>& sizes : steps) {
    BoundStep step{.kind = sizes.back() > kMaxTreeRows ? StepKind::Prefill : StepKind::Tree, .cache = cache};
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      if (sizes[i] > 0) extend(step, sequences[i], sizes[i], random);
    }
    bench_.device.run(step, program, [&] { forward(); });
    const Grid drawn = as_grid(bench_.device.wait());
    results.push_back({step.kind, side_by_side(bench_.read(head_.logits, drawn.rows, kVocabulary), drawn)});
  }
  return results;
}

BoundSequence Program::new_sequence() {
  if (cache_ == nullptr) cache_ = bench_.allocate(attention_.page_bytes * kMaxPrefillSequences * kPages);
  std::vector<int> pages(kPages);
  for (int& page : pages) page = pages_taken_++;
  const DeltaBytes bytes = bench_.device.delta_bytes(delta_.shape);
  return {
      .pages = bench_.upload(pages), .state = bench_.allocate(bytes.state), .pending = bench_.allocate(bytes.pending)};
}

StepId Program::queue(BoundStep step, int program) {
  step.cache = cache_;
  return bench_.device.run(step, program, [&] { forward(); });
}

Grid Program::logits(BoundStep step) {
  for (int row = 0; row < std::ssize(step.rows); ++row) step.draws.push_back({.row = row});
  queue(step);
  return bench_.read(head_.logits, static_cast<int>(step.rows.size()), kVocabulary);
}

const float* Program::embedding(int token) {
  const Embed op{embed_.table, bench_.residual(1, bench_.random.norm_weights(shape_.width))};
  bench_.device.run({.rows = {{.token = token}}, .sequences = {{.row_count = 1}}}, Device::kUnrecorded,
                    [&] { bench_.device.apply(op); });
  return op.residual.values;
}

Matrix Program::matrix(WeightType type, int rows, int columns, int count) {
  return bench_.matrix(random_weights(bench_.random, type, rows, columns, count));
}

Matrix Program::next_matrix(int rows, int columns) {
  return matrix(shape_.types[matrices_++ % shape_.types.size()], rows, columns);
}

const float* Program::vector(int count, double deviation) {
  return bench_.upload(bench_.random.grid(1, count, deviation));
}

void Program::forward() {
  const auto apply = [&](const auto&... ops) { (bench_.device.apply(ops), ...); };
  apply(embed_, before_attention_, attention_, after_[0], gated_, after_[1], before_delta_, delta_, after_[2], experts_,
        head_, Sample{head_.logits, kVocabulary, kVocabulary});
}

}  // namespace outrider::ops

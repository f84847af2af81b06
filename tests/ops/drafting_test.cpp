// The block drafters' operators at sizes that the model's tests do not reach.
#include "ops/drafting.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/half.h"
#include "ops/cpu/open.h"
#include "ops/faulty_device.h"
#include "ops/workbench.h"

namespace outrider::ops {
namespace {

class Blocks : public DeviceTest {
 protected:
  // Any sign and mantissa, with sizes from 1/8 to 2.
  std::vector<std::uint16_t> random_halves(std::size_t count) {
    std::vector<std::uint16_t> halves(count);
    for (std::uint16_t& half : halves) half = (bench().random.bits() & 0x8fff) | 0x3000;
    return halves;
  }

  void check_attention(const AttentionShape& shape, const BlockMask& mask, const std::vector<int>& starts);
  void check_select(int columns, int candidates, int rank, bool is_markov);
};
OUTRIDER_ON_EVERY_DEVICE(Blocks);

// `keys(key)` and `values(key)` point into the cache.
void add_attention(const double* query, int size, int first_key, int last_key, const auto& keys, const auto& values,
                   double* out) {
  double total = 0;
  for (int key = first_key; key <= last_key; ++key) {
    const std::uint16_t* own = keys(key);
    double score = 0;
    for (int d = 0; d < size; ++d) score += query[d] * float_from_f16(own[d]);
    const double weight = std::exp(score / std::sqrt(size));
    own = values(key);
    for (int d = 0; d < size; ++d) out[d] += weight * float_from_f16(own[d]);
    total += weight;
  }
  for (int d = 0; d < size; ++d) out[d] /= total;
}

// The blocks have 16, 13, 10... rows, and nothing is rotated.
void Blocks::check_attention(const AttentionShape& shape, const BlockMask& mask, const std::vector<int>& starts) {
  const int size = shape.head_size;
  const std::vector<int> pages =
      bench().random.shuffled(static_cast<int>(starts.size()) + starts.back() / kPageTokens * 2 + 8);
  std::vector<std::uint16_t> pool = random_halves(pages.size() * layer_page_bytes(shape) / 2);
  BoundStep step{.cache = reinterpret_cast<std::byte*>(bench().upload(pool))};
  const std::int32_t* table = bench().upload(pages);
  for (int first_page = 0, rows = kMaxTreeRows; const int start : starts) {
    add_sequence(step, {.start = start, .pages = table + first_page}, chain(rows));
    first_page += (start + rows) / kPageTokens + 1;
    rows -= 3;
  }
  const int rows = static_cast<int>(step.rows.size());
  const Grid in = bench().random.grid(padded_rows(rows), (shape.heads + 2 * shape.kv_heads) * size, 2);
  const Observer observer = bench().observer(rows, shape.heads * size);
  const Attention op{.shape = shape,
                     .projected = bench().upload(in),
                     .frequencies = bench().upload(std::vector<float>(size / 2)),
                     .page_bytes = layer_page_bytes(shape),
                     .out = observer.operand};
  bench().device.run(step, bench().new_program(), [&] {
    bench().device.drafting()->apply(BlockAttention{op, mask, kMaxTreeRows});
    bench().device.apply(observer.project);
  });
  bench().device.download(std::as_writable_bytes(std::span(pool)), step.cache);

  Grid expected(rows, shape.heads * size);
  for (const BoundSequence& block : step.sequences) {
    for (int i = 0; i < block.row_count * shape.heads; ++i) {
      const int row = i / shape.heads;
      const int head = i % shape.heads;
      const auto cached = [&](int part) {
        return [&, part](int key) {
          const std::size_t page = pages[block.pages - table + key / kPageTokens];
          const int kv_head = head / (shape.heads / shape.kv_heads);
          return &pool[(((page * 2 + part) * shape.kv_heads + kv_head) * kPageTokens + key % kPageTokens) * size];
        };
      };
      const int oldest = block.start - mask.window + (mask.window_from_start ? 0 : row + 1);
      const std::ptrdiff_t column = std::ptrdiff_t{head} * size;
      add_attention(in[block.first_row + row] + column, size, mask.window > 0 ? std::max(0, oldest) : 0,
                    block.start + (mask.causal ? row : block.row_count - 1), cached(0), cached(1),
                    expected[block.first_row + row] + column);
    }
  }
  EXPECT_EQ(difference(bench().read(observer.project.out, rows, observer.columns()), observer.seen(expected),
                       bench().tolerance(3)),
            "")
      << fmt::format("{} heads on {}, size {}, window {}", shape.heads, shape.kv_heads, size, mask.window);
}

TEST_P(Blocks, AttendWithinTheirMasks) {
  check_attention({4, 2, 64, 64}, {.causal = false}, {1, 55, 250, 2500});
  check_attention({8, 2, 128, 128}, {.causal = true, .window = 256}, {60, 250, 1015});
  check_attention({8, 2, 128, 128}, {.causal = false}, {3, 70, 120, 200, 600});
  check_attention({5, 1, 128, 128}, {.causal = false, .window = 16}, {120, 527});
  check_attention({8, 1, 256, 256}, {.causal = false, .window = 130, .window_from_start = true}, {636});
}

std::vector<int> best_columns(const double* logits, const Select& op) {
  std::vector<int> best(op.from.columns);
  std::iota(best.begin(), best.end(), 0);
  std::ranges::sort(best, [&](int a, int b) { return logits[a] > logits[b]; });
  std::array<int, kMaxClasses> taken{};
  std::erase_if(best, [&](int column) { return taken[column / kClassRun % op.classes]++ >= op.candidates; });
  return best;
}

// `confidence` replaces the winner's share.
void compare_draws(const Drawn& drawn, const Drawn& expected, float confidence) {
  EXPECT_EQ(drawn.token, expected.token);
  EXPECT_NEAR(drawn.confidence, confidence, 2e-3);
  for (int place = 0; place < kRunnersUp && expected.runners_up[place].confidence > 1e-2; ++place) {
    EXPECT_EQ(drawn.runners_up[place].token, expected.runners_up[place].token);
    EXPECT_NEAR(drawn.runners_up[place].confidence,
                expected.runners_up[place].confidence * (1 - confidence) / (1 - expected.confidence), 5e-3);
  }
}

// The expected draws are the CPU's Sample operator on candidates and scores that are worked out here.
void Blocks::check_select(int columns, int candidates, int rank, bool is_markov) {
  constexpr int kRows = 5;
  Random& random = bench().random;
  const std::vector<int> tokens = random.shuffled(columns);
  const std::vector<TokenPrior> priors(columns);
  const std::vector<BoundDraw> kinds = {{},
                                        {.seed = 1, .temperature = 1.5F},
                                        {.seed = 4, .temperature = 4, .top_p = 0.6F},
                                        {.seed = 2, .temperature = 3, .top_k = 9, .top_p = 0.9F},
                                        {.seed = 3, .temperature = 2, .min_p = 0.05F, .presence_penalty = 50}};
  BoundStep step;
  for (BoundDraw draw : kinds) {
    add_sequence(step, {}, chain(kRows));
    step.rows[step.rows.size() - kRows].token = random.below(columns);
    draw.runners_up = true;
    if (draw.presence_penalty > 0) draw.priors = bench().upload(priors);
    for (int i = is_markov ? 0 : 1; i < kRows; ++i) {
      draw.row = step.sequences.back().first_row + i;
      draw.position = 100 + i;
      step.draws.push_back(draw);
    }
  }
  const int draws = static_cast<int>(step.draws.size());
  Grid logits = random.grid(draws, columns + 3, 2);
  for (int i = 0; i < draws; ++i) logits[i][columns] = 30;
  // Only the penalty keeps this token from repeating.
  for (int i = 0; i < draws; ++i) logits[i][7] = step.draws[i].priors != nullptr ? 30 : 0;
  const Grid factors = random.grid(32, rank, 0.3);
  const Grid weights = random.grid(1, rank, 0.05);
  const Grid confidence_logits = random.grid(1, 32);
  const std::vector<std::uint16_t> codebook = random_halves(static_cast<std::size_t>(columns + 1) * rank);
  Select op{.from = {bench().upload(logits), logits.columns, columns, bench().upload(tokens)},
            .candidates = candidates,
            .classes = is_markov ? kMaxClasses : 1,
            .rank = rank,
            .predecessors = bench().upload(codebook),
            .successors_by_column = is_markov,
            .factors = is_markov ? nullptr : bench().upload(factors),
            .confidence_logits = is_markov ? bench().upload(confidence_logits) : nullptr,
            .confidence_weights = bench().upload(weights),
            .confidence_bias = 0.5F};
  op.successors = op.predecessors + rank;
  bench().device.run(step, bench().new_program(), [&] { bench().device.drafting()->apply(op); });
  const std::span<const Drawn> drawn = bench().device.wait();

  const auto cpu = open_cpu({.threads = 1});
  const auto code = [&](int index, int r) {
    return float_from_f16(codebook[static_cast<std::size_t>(index) * rank + r]);
  };
  for (int i = 0; i < draws; ++i) {
    SCOPED_TRACE(fmt::format("{} candidates of {}, draw {}", candidates, columns, i));
    BoundDraw draw = step.draws[i];
    const int depth = i % (draws / static_cast<int>(kinds.size()));
    const int previous = depth > 0 ? drawn[i - 1].token : step.rows[draw.row - draw.row % kRows].token;
    for (int before = i - depth; before < i; ++before) draw.recent[draw.recent_count++] = drawn[before].token;
    if (draw.priors != nullptr) draw.priors = priors.data();
    const std::vector<int> best = best_columns(logits[i], op);
    const int count = static_cast<int>(best.size());
    std::vector<float> scores;
    std::vector<int> own_tokens;
    for (const int column : best) {
      double score = logits[i][column];
      for (int r = 0; r < rank; ++r) {
        score += code(previous, r) * (is_markov ? 1 : factors[draw.row][r]) *
                 code(1 + (is_markov ? column : tokens[column]), r);
      }
      scores.push_back(static_cast<float>(score));
      own_tokens.push_back(tokens[column]);
    }
    const BoundStep one{.rows = {{}}, .draws = {draw}};
    cpu->run(one, Device::kUnrecorded, [&] { cpu->apply(Sample{scores.data(), count, count, own_tokens.data()}); });
    const Drawn expected = cpu->wait()[0];
    double logit = confidence_logits[0][draw.row] + 0.5;
    for (int r = 0; r < rank; ++r) logit += weights[0][r] * code(previous, r);
    const auto confidence = is_markov ? static_cast<float>(sigmoid(logit)) : expected.confidence;
    compare_draws(drawn[i], expected, confidence);
  }
}

TEST_P(Blocks, SelectEachTokenByTheOneBefore) {
  check_select(40'000, 16, 8, false);
  check_select(9000, kMaxCandidates, 264, true);
  check_select(100, kMaxCandidates, 24, true);
}

TEST_P(Blocks, AnErrorOfOnePercentInSelectIsNoticed) {
  for (const std::string fault : {"None", "Select"}) {
    bench_ = std::make_unique<Workbench>(std::make_unique<FaultyDevice>(open(), fault, 0.01F));
    EXPECT_EQ(finds_a_difference([&] { check_select(4000, 16, 8, false); }), fault != "None");
  }
}

}  // namespace
}  // namespace outrider::ops

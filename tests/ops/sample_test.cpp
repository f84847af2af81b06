#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "ops/workbench.h"

namespace outrider::ops {
namespace {

constexpr double kDropped = -std::numeric_limits<double>::infinity();

// The columns' tokens, and the tables by token that a draw may use.
struct Vocabulary {
  int columns = 0;
  int stride = 0;
  std::vector<int> tokens;
  std::vector<TokenPrior> priors;
  std::vector<std::uint32_t> allowed;

  Vocabulary(Random& random, int column_count, int padded, int token_count = 0)
      : columns(column_count), stride(padded) {
    priors.resize(std::max(columns, token_count));
    for (TokenPrior& prior : priors) {
      if (random.below(4) == 0) prior.bias = static_cast<float>(random.bell());
      if (random.below(3) == 0) prior.generated = random.below(4);
      prior.in_prompt = random.below(3) == 0;
    }
    allowed.resize(priors.size() / 32 + 1);
    for (std::uint32_t& word : allowed) word = random.bits() & random.bits();
    if (token_count == 0) return;
    tokens = random.shuffled(token_count);
    tokens.resize(columns);
    for (int& token : tokens) token = random.below(10) == 0 ? -1 : token;
  }

  [[nodiscard]] int token(int column) const { return tokens.empty() ? column : tokens[column]; }
};

std::vector<double> scores_of(const Vocabulary& vocabulary, const BoundDraw& draw, const double* logits) {
  std::vector<double> scores(vocabulary.columns, kDropped);
  for (int column = 0; column < vocabulary.columns; ++column) {
    const int token = vocabulary.token(column);
    if (token < 0 || (draw.allowed != nullptr && (vocabulary.allowed[token / 32] >> token % 32 & 1) == 0)) continue;
    double score = logits[column];
    if (draw.priors != nullptr) {
      const TokenPrior prior = vocabulary.priors[token];
      const auto uses =
          prior.generated + std::count(draw.recent.begin(), draw.recent.begin() + draw.recent_count, token);
      if (uses > 0 || prior.in_prompt != 0)
        score *= score > 0 ? 1.0 / draw.repetition_penalty : draw.repetition_penalty;
      if (uses > 0) score -= draw.presence_penalty + static_cast<double>(uses) * draw.frequency_penalty;
      score += prior.bias;
    }
    scores[column] = draw.temperature > 0 ? score / draw.temperature : score;
  }
  return scores;
}

double lowest_kept(std::vector<double> scores, const BoundDraw& draw) {
  if (draw.temperature == 0) return kDropped;
  const double best = std::ranges::max(scores);
  double lowest = best + std::log(draw.min_p);
  if (draw.top_k == 0 && draw.top_p == 1) return lowest;
  std::ranges::sort(scores, std::greater());
  if (draw.top_k > 0 && draw.top_k < std::ssize(scores)) {
    const double kth = scores[draw.top_k - 1];
    std::erase_if(scores, [&](double score) { return score < kth; });
  }
  double total = 0;
  for (const double score : scores) total += std::exp(score - best);
  double above = std::exp(scores[0] - best);
  std::size_t last = 0;
  while (last + 1 < scores.size() && (draw.top_p == 1 || above < draw.top_p * total))
    above += std::exp(scores[++last] - best);
  return std::max(lowest, scores[last]);
}

struct Choice {
  int column = 0;
  double confidence = 0;
  std::vector<RunnerUp> runners_up;
};

Choice choose(const Vocabulary& vocabulary, const BoundDraw& draw, const double* logits) {
  std::vector<double> scores = scores_of(vocabulary, draw, logits);
  const double lowest = lowest_kept(scores, draw);
  for (int column = 0; draw.temperature > 0 && column < vocabulary.columns; ++column) {
    double& score = scores[column];
    score = score < lowest ? kDropped : score + gumbel_noise(draw.seed, draw.position, vocabulary.token(column));
  }
  const auto winner = std::ranges::max_element(scores);
  double total = 0;
  for (const double score : scores) total += std::exp(score - *winner);
  const double best = *winner;
  Choice choice{static_cast<int>(winner - scores.begin()), 1 / total};
  for (auto last = winner; draw.runners_up && choice.runners_up.size() < kRunnersUp;) {
    *last = kDropped;
    last = std::ranges::max_element(scores);
    choice.runners_up.push_back({vocabulary.token(static_cast<int>(last - scores.begin())),
                                 static_cast<float>(std::exp(*last - best) / total)});
  }
  return choice;
}

std::string runner_up_problem(const Choice& choice, const Drawn& drawn) {
  constexpr float kNegligible = 1.1e-4F;
  for (std::size_t i = 0; i < choice.runners_up.size(); ++i) {
    const RunnerUp& expected = choice.runners_up[i];
    const RunnerUp& got = drawn.runners_up[i];
    if (expected.confidence < kNegligible && got.confidence >= 0 && got.confidence <= 1.01F * expected.confidence)
      continue;
    if (got.token == expected.token && std::abs(got.confidence / expected.confidence - 1) < 5e-3) continue;
    return fmt::format("runner-up {} is token {} with {}, not {} with {}", i, got.token, got.confidence, expected.token,
                       expected.confidence);
  }
  return "";
}

std::string logprob_problem(const Vocabulary& vocabulary, const BoundDraw& draw, const double* logits, int column,
                            const Drawn& drawn) {
  if (draw.top_logprobs < 0) return "";
  double total = 0;
  for (int i = 0; i < vocabulary.columns; ++i) total += std::exp(logits[i]);
  const auto near = [&](float logprob, int at) { return std::abs(logprob - (logits[at] - std::log(total))) < 1e-4; };
  if (!near(drawn.logprob, column))
    return fmt::format("logprob {}, not {}", drawn.logprob, logits[column] - std::log(total));
  std::vector<int> order(vocabulary.columns);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort(order, order.begin() + draw.top_logprobs,
                            [&](int a, int b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); });
  for (int i = 0; i < draw.top_logprobs; ++i) {
    if (drawn.top_tokens[i] == order[i] && near(drawn.top_logprobs[i], order[i])) continue;
    return fmt::format("place {} has token {} at {}, not {} at {}", i, drawn.top_tokens[i], drawn.top_logprobs[i],
                       order[i], logits[order[i]] - std::log(total));
  }
  return "";
}

class SampleTest : public DeviceTest {
 protected:
  std::vector<Drawn> run(const Sample& op, const std::vector<BoundDraw>& draws, int program = Device::kUnrecorded) {
    BoundStep step{.draws = draws};
    for (int left = static_cast<int>(draws.size()); left > 0; left -= kMaxTreeRows) {
      add_sequence(step, {}, chain(std::min(left, kMaxTreeRows)));
    }
    for (int row = 0; row < std::ssize(draws); ++row) step.draws[row].row = row;
    bench().device.run(step, program, [&] { bench().device.apply(op); });
    const std::span<const Drawn> drawn = bench().device.wait();
    return {drawn.begin(), drawn.end()};
  }

  Sample prepare(const Vocabulary& vocabulary, Grid logits) {
    for (int row = 0; row < logits.rows; ++row) std::fill(logits[row] + vocabulary.columns, logits[row + 1], 1000);
    float* on_device = bench().floats(logits.rows, logits.columns);
    bench().write(on_device, logits);
    return {on_device, vocabulary.stride, vocabulary.columns,
            vocabulary.tokens.empty() ? nullptr : bench().upload(vocabulary.tokens)};
  }

  void check(const Vocabulary& vocabulary, const Grid& logits, std::vector<BoundDraw> draws) {
    for (BoundDraw& draw : draws) {
      draw.seed = bench().random.bits();
      draw.position = bench().random.below(100'000);
      draw.runners_up = (&draw - draws.data()) % 7 != 6;
    }
    const Sample op = prepare(vocabulary, logits);
    const std::vector<Drawn> drawn = run(op, draws);
    ASSERT_EQ(drawn.size(), draws.size());
    Findings findings(fmt::format("Sample, {} draws of {} columns", draws.size(), vocabulary.columns));
    for (int i = 0; i < logits.rows; ++i) {
      const BoundDraw& draw = draws[i];
      const std::string where =
          fmt::format("draw {} (T {:.2}, k {}, p {:.2}, min {:.2}{}{})", i, draw.temperature, draw.top_k, draw.top_p,
                      draw.min_p, draw.priors != nullptr ? ", priors" : "", draw.allowed != nullptr ? ", mask" : "");
      const Choice choice = choose(vocabulary, draw, logits[i]);
      if (drawn[i].token != vocabulary.token(choice.column) ||
          !(std::abs(drawn[i].confidence / choice.confidence - 1) < 5e-3)) {
        findings.add(where, fmt::format("token {} with confidence {}, not {} with {}", drawn[i].token,
                                        drawn[i].confidence, vocabulary.token(choice.column), choice.confidence));
        continue;
      }
      findings.add(where, logprob_problem(vocabulary, draw, logits[i], choice.column, drawn[i]));
      findings.add(where, runner_up_problem(choice, drawn[i]));
      if (i % 5 != 0) continue;
      Sample one = op;
      one.logits += i * op.stride;
      const Drawn alone = run(one, {draw})[0];
      if (alone.token != drawn[i].token || alone.confidence != drawn[i].confidence ||
          (draw.top_logprobs >= 0 && alone.logprob != drawn[i].logprob)) {
        findings.add(where, "alone it gives other bits");
      }
    }
  }

  // Every mixture of the settings.
  std::vector<BoundDraw> random_draws(const Vocabulary& vocabulary, int count) {
    const TokenPrior* priors = bench().upload(vocabulary.priors);
    const std::uint32_t* allowed = bench().upload(vocabulary.allowed);
    Random& random = bench().random;
    const auto sometimes = [&](double low, double high, float otherwise) {
      return random.below(2) == 0 ? static_cast<float>(random.between(low, high)) : otherwise;
    };
    std::vector<BoundDraw> draws(count);
    for (BoundDraw& draw : draws) {
      draw = {
          .temperature = random.below(5) == 0 ? 0 : sometimes(0.3, 2, 1),
          .top_k = std::array{0, 0, 0, 1, 2, 20, 64, 300, 1'000'000}[random.below(9)],
          .top_p = sometimes(0.05, 0.99, 1),
          .min_p = random.below(2) == 0 ? sometimes(0.001, 0.5, 0) : 0,
          .presence_penalty = sometimes(-1, 2, 0),
          .frequency_penalty = sometimes(-0.5, 1, 0),
          .repetition_penalty = sometimes(0.8, 1.5, 1),
          .top_logprobs = vocabulary.tokens.empty() ? std::array{-1, -1, 0, 3, kMaxTopLogprobs}[random.below(5)] : -1,
          .priors = random.below(2) == 0 ? priors : nullptr,
          .allowed = random.below(3) == 0 ? allowed : nullptr,
          .recent_count = random.below(kMaxRecentTokens + 1)};
      for (int& token : draw.recent) token = random.below(vocabulary.columns);
    }
    return draws;
  }
};
OUTRIDER_ON_EVERY_DEVICE(SampleTest);

TEST_P(SampleTest, GreedyTakesTheLowestOfEqualColumns) {
  const Vocabulary vocabulary(bench().random, 9001, 9001);
  Grid logits = bench().random.grid(4, vocabulary.stride);
  for (const int column : {0, 1, 9000}) logits[0][column] = 7;
  for (const int column : {8999, 4100, 4097, 5000}) logits[1][column] = 7;
  logits[2][9000] = 7;
  std::fill(logits[3], logits[4], -3);
  check(vocabulary, logits, std::vector<BoundDraw>(4, {.top_logprobs = 5}));
}

TEST_P(SampleTest, EveryMixtureOfSettings) {
  for (const int columns : {41, 3001}) {
    const Vocabulary vocabulary(bench().random, columns, columns + 7);
    check(vocabulary, bench().random.grid(kMaxStepRows, vocabulary.stride, 3), random_draws(vocabulary, kMaxStepRows));
  }
}

TEST_P(SampleTest, FiltersKeepEqualScoresTogether) {
  const Vocabulary vocabulary(bench().random, 500, 512);
  Grid logits = bench().random.grid(100, vocabulary.stride, 2);
  for (double& logit : logits.values) logit = std::round(logit) + 0.0;
  std::vector<BoundDraw> draws = random_draws(vocabulary, logits.rows);
  for (BoundDraw& draw : draws) draw.priors = nullptr;
  check(vocabulary, logits, draws);
}

TEST_P(SampleTest, ColumnsMappedToTokens) {
  const Vocabulary vocabulary(bench().random, 2000, 2016, 50'000);
  check(vocabulary, bench().random.grid(60, vocabulary.stride, 3), random_draws(vocabulary, 60));
}

TEST_P(SampleTest, TheBestScoreIsNeverDropped) {
  Vocabulary vocabulary(bench().random, 1000, 1000);
  std::ranges::fill(vocabulary.allowed, 0);
  vocabulary.allowed.back() = 1U << 999 % 32;
  const std::uint32_t* only_last = bench().upload(vocabulary.allowed);
  check(vocabulary, bench().random.grid(6, vocabulary.stride, 3),
        {{.temperature = 1, .top_p = 0},
         {.temperature = 1, .min_p = 1},
         {.temperature = 1e-3F},
         {.allowed = only_last},
         {.temperature = 1, .top_k = 20, .top_p = 0.9F, .allowed = only_last},
         {.temperature = 2, .top_logprobs = 2, .allowed = only_last}});
}

TEST_P(SampleTest, WholeVocabulary) {
  const Vocabulary vocabulary(bench().random, 248'077, 248'320);
  const std::vector<BoundDraw> draws = {
      {.top_logprobs = kMaxTopLogprobs},
      {.temperature = 1},
      {.temperature = 0.7F,
       .top_k = 20,
       .top_p = 0.8F,
       .presence_penalty = 1.5F,
       .priors = bench().upload(vocabulary.priors)},
      {.temperature = 1.2F, .top_p = 0.95F, .top_logprobs = 0},
      {.temperature = 1, .min_p = 0.05F, .allowed = bench().upload(vocabulary.allowed)},
      {.temperature = 3, .top_k = 5000}};
  Grid logits = bench().random.grid(static_cast<int>(draws.size()), vocabulary.stride, 3);
  logits[0][vocabulary.columns - 1] = 13;
  check(vocabulary, logits, draws);
}

TEST_P(SampleTest, DrawsFollowTheDistribution) {
  constexpr int kSteps = 40;
  constexpr int kKept = 20;
  const Vocabulary vocabulary(bench().random, 32, 32);
  const Grid logits = bench().random.grid(1, 32);
  const Sample op = prepare(vocabulary, logits.pick(std::vector(kMaxStepRows, 0)));
  const int program = bench().new_program();
  for (const bool by_seed : {true, false}) {
    std::vector<BoundDraw> draws(kMaxStepRows, {.temperature = 0.8F, .top_k = kKept});
    std::vector<int> counts(32);
    for (int step = 0, next = 0; step < kSteps; ++step) {
      for (BoundDraw& draw : draws) {
        draw.seed = by_seed ? next : 7;
        draw.position = by_seed ? 7 : next;
        ++next;
      }
      for (const Drawn& drawn : run(op, draws, program)) ++counts.at(drawn.token);
    }
    std::vector<double> weights = scores_of(vocabulary, draws[0], logits[0]);
    const double lowest = lowest_kept(weights, draws[0]);
    for (double& weight : weights) weight = weight >= lowest ? std::exp(weight) : 0;
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    double chi_square = 0;
    for (int token = 0; token < 32; ++token) {
      const double expected = weights[token] / total * kSteps * kMaxStepRows;
      if (expected > 0 || counts[token] > 0) chi_square += std::pow(counts[token] - expected, 2) / expected;
    }
    // With 19 degrees of freedom, chance passes 43.8 once in a thousand.
    EXPECT_LT(chi_square, 43.8) << "varying the " << (by_seed ? "seed" : "position");
  }
}

}  // namespace
}  // namespace outrider::ops

// Sampling on the CPU. Top-k, top-p and min-p each become a lowest score, found in linear time without a sort.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "ops/cpu/operators.h"

namespace outrider::ops::cpu {
namespace {

constexpr float kDropped = -std::numeric_limits<float>::infinity();
constexpr int kRunColumns = 256;

// The k-th best score, or kDropped if there are fewer.
float kth_best(std::span<const float> scores, std::size_t k) {
  if (k > scores.size()) return kDropped;
  std::vector<float> best;
  float floor = kDropped;
  const auto keep_k = [&] {
    std::nth_element(best.begin(), best.begin() + static_cast<std::ptrdiff_t>(k - 1), best.end(), std::greater());
    best.resize(k);
    floor = best.back();
  };
  for (const float score : scores) {
    if (!(score > floor)) continue;
    best.push_back(score);
    if (best.size() == 2 * k + 64) keep_k();
  }
  if (best.size() >= k) keep_k();
  return floor;
}

struct Candidate {
  float score;
  float weight;  // exp(score - best score)
  int column;
};

// Finds by quickselect the lowest score that has less than `mass` above it.
float nucleus_floor(std::span<Candidate> candidates, double mass) {
  while (candidates.size() > 1) {
    const std::size_t half = candidates.size() / 2;
    std::ranges::nth_element(candidates, candidates.begin() + static_cast<std::ptrdiff_t>(half), std::greater(),
                             &Candidate::score);
    double above = 0;
    for (const Candidate& candidate : candidates.first(half)) above += candidate.weight;
    if (above < mass) {
      mass -= above;
      candidates = candidates.subspan(half);
    } else {
      candidates = candidates.first(half);
    }
  }
  return candidates[0].score;
}

// The best score and the runners-up. Of equal scores the lower column leads.
class Leaders {
 public:
  struct Entry {
    float score = kDropped;
    int column = 0;
  };

  [[nodiscard]] float last() const { return entries_.back().score; }
  [[nodiscard]] const Entry& operator[](int place) const { return entries_[place]; }

  void add(float score, int column) {
    Entry entry{score, column};
    for (Entry& held : entries_) {
      if (entry.score > held.score || (entry.score == held.score && entry.column < held.column)) std::swap(entry, held);
    }
  }

 private:
  std::array<Entry, 1 + kRunnersUp> entries_;
};

class Sampler {
 public:
  Sampler(const Kernels& kernels, const Sample& op, const BoundDraw& draw, const float* logits)
      : kernels_(kernels), op_(op), draw_(draw), logits_(logits), padded_(divide_up(op.columns, 16) * 16) {
    thread_local Scratch<float> scratch;
    scores_ = scratch.take(std::size_t{2} * padded_);
    weights_ = scores_ + padded_;
  }

  Drawn run() {
    std::fill(std::copy_n(logits_, op_.columns, scores_), weights_, kDropped);
    for (int column = 0; op_.tokens != nullptr && column < op_.columns; ++column) {
      if (op_.tokens[column] < 0) scores_[column] = kDropped;
    }
    Drawn drawn{.finite = all_finite()};
    const float log_total = draw_.top_logprobs >= 0 ? list_best(drawn) : 0;
    adjust_scores();

    const float best = kernels_.largest(scores_, padded_);
    const float total = kernels_.exponentials(scores_, best, padded_, weights_);
    int winner = column_of(best);
    drawn.confidence = total > 0 ? 1 / total : 1;
    if (draw_.temperature > 0 && std::isfinite(best)) winner = race(filter(best, total), winner, drawn.confidence);
    if (draw_.runners_up && std::isfinite(best)) list_runners_up(drawn);
    drawn.token = std::max(0, token_of(winner));
    if (draw_.token_out != nullptr) *draw_.token_out = drawn.token;
    if (draw_.top_logprobs >= 0) drawn.logprob = logits_[winner] - log_total;
    return drawn;
  }

 private:
  [[nodiscard]] bool all_finite() const {
    for (int column = 0; column < op_.columns; ++column) {
      if (!std::isfinite(logits_[column]) && token_of(column) >= 0) return false;
    }
    return true;
  }

  [[nodiscard]] int token_of(int column) const { return op_.tokens != nullptr ? op_.tokens[column] : column; }
  [[nodiscard]] std::span<float> scores() const { return {scores_, static_cast<std::size_t>(op_.columns)}; }

  // Most runs of columns are passed over by their best score, which vectors find quickly.
  [[nodiscard]] float best_of_run(int first) const {
    return kernels_.largest(scores_ + first, std::min(kRunColumns, padded_ - first));
  }

  [[nodiscard]] int column_of(float best) const {
    int first = 0;
    while (first + kRunColumns < op_.columns && best_of_run(first) < best) first += kRunColumns;
    return static_cast<int>(std::find(scores_ + first, scores_ + op_.columns, best) - scores_) % op_.columns;
  }

  // Fills in the best tokens, and gives the logarithm of the softmax's divisor.
  float list_best(Drawn& drawn) const {
    const float best = kernels_.largest(scores_, padded_);
    const float log_total = best + std::log(kernels_.exponentials(scores_, best, padded_, weights_));
    const int count = std::min({draw_.top_logprobs, kMaxTopLogprobs, op_.columns});
    if (count == 0) return log_total;
    const float floor = kth_best(scores(), count);
    std::vector<int> columns;
    for (int column = 0; column < op_.columns; ++column) {
      if (scores_[column] >= floor) columns.push_back(column);
    }
    const auto end = columns.begin() + std::min<std::ptrdiff_t>(count, std::ssize(columns));
    std::partial_sort(columns.begin(), end, columns.end(),
                      [&](int a, int b) { return scores_[a] > scores_[b] || (scores_[a] == scores_[b] && a < b); });
    for (int i = 0; i < end - columns.begin(); ++i) {
      drawn.top_tokens[i] = token_of(columns[i]);
      drawn.top_logprobs[i] = scores_[columns[i]] - log_total;
    }
    return log_total;
  }

  void list_runners_up(Drawn& drawn) {
    for (int first = 0; draw_.temperature == 0 && first < op_.columns; first += kRunColumns) {
      if (best_of_run(first) <= leaders_.last()) continue;
      for (int column = first; column < std::min(first + kRunColumns, op_.columns); ++column) {
        if (scores_[column] > leaders_.last()) leaders_.add(scores_[column], column);
      }
    }
    for (int place = 1; place <= kRunnersUp && leaders_[place].score > kDropped; ++place) {
      drawn.runners_up[place - 1] = {token_of(leaders_[place].column),
                                     drawn.confidence * std::exp(leaders_[place].score - leaders_[0].score)};
    }
  }

  void adjust_scores() const {
    for (int column = 0; (draw_.priors != nullptr || draw_.allowed != nullptr) && column < op_.columns; ++column) {
      const int token = token_of(column);
      if (token < 0) continue;
      const bool allowed = draw_.allowed == nullptr || (draw_.allowed[token / 32] >> (token % 32) & 1) != 0;
      scores_[column] = allowed ? adjusted_logit(draw_, token, scores_[column]) : kDropped;
    }
    const float temperature = draw_.temperature;
    if (temperature == 0 || temperature == 1) return;
    for (int first = 0; first < padded_; first += 16) {
      for (int i = 0; i < 16; ++i) scores_[first + i] /= temperature;  // a fixed count, which the compiler vectorises
    }
  }

  [[nodiscard]] std::vector<Candidate> filter(float best, double total) const {
    float floor = best - kNoiseRange;
    if (draw_.top_k > 0) floor = std::max(floor, kth_best(scores(), draw_.top_k));
    // All weights below this hold less than 1 - top_p together.
    const bool nucleus = draw_.top_p < 1;
    const auto too_light = static_cast<float>(nucleus && draw_.top_k == 0 ? 0.5 * (1 - draw_.top_p) / op_.columns : 0);

    std::vector<Candidate> candidates;
    for (int column = 0; column < op_.columns; ++column) {
      if (scores_[column] >= floor && weights_[column] >= too_light) {
        candidates.push_back({scores_[column], weights_[column], column});
      }
    }
    if (nucleus) {
      if (draw_.top_k > 0) {
        total = 0;
        for (const Candidate& candidate : candidates) total += candidate.weight;
      }
      floor = nucleus_floor(candidates, draw_.top_p * total);
    }
    if (draw_.min_p > 0) floor = std::max(floor, std::min(best, best + std::log(draw_.min_p)));
    std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.score < floor; });
    return candidates;
  }

  // Takes the argmax of score plus Gumbel noise. `winner` comes in as the column of the best score.
  int race(std::span<const Candidate> candidates, int winner, float& confidence) {
    const float best = scores_[winner];
    const auto noisy = [&](int column) {
      return scores_[column] + gumbel_noise(draw_.seed, draw_.position, token_of(column));
    };
    float lead = noisy(winner);
    float lead_weight = std::exp(lead - best);
    double total = 0;
    for (const Candidate& candidate : candidates) {
      // exp(noise) is at most 1 / tail, and the polynomial has the mean of their difference. That spares most of a
      // vocabulary its logarithms.
      const float tail = noise_tail(draw_.seed, draw_.position, token_of(candidate.column));
      if (candidate.weight < 1e-4F * lead_weight * tail) {
        total += candidate.weight * (1 / tail - 0.5F - tail * (1.0F / 12 + 0.1066F * tail));
        continue;
      }
      const float score = noisy(candidate.column);
      const float weight = std::exp(score - best);
      total += weight;
      if (draw_.runners_up) leaders_.add(score, candidate.column);
      if (score > lead || (score == lead && candidate.column < winner)) {
        lead = score;
        lead_weight = weight;
        winner = candidate.column;
      }
    }
    confidence = static_cast<float>(lead_weight / total);
    return winner;
  }

  const Kernels& kernels_;
  const Sample& op_;
  const BoundDraw& draw_;
  const float* logits_;
  int padded_;
  float* scores_ = nullptr;
  float* weights_ = nullptr;
  Leaders leaders_;
};

}  // namespace

Drawn make_draw(const Kernels& kernels, const Sample& op, const BoundDraw& draw, const float* logits) {
  return Sampler(kernels, op, draw, logits).run();
}

std::vector<Drawn> sample(Context& context, const Sample& op) {
  const std::vector<BoundDraw>& draws = context.step->draws;
  std::vector<Drawn> drawn(draws.size());
  context.for_each(static_cast<int>(draws.size()), op.columns, [&](int i) {
    drawn[i] = make_draw(context.kernels, op, draws[i], ConstRows{op.logits, op.stride}[i]);
  });
  return drawn;
}

}  // namespace outrider::ops::cpu

#include "cli/check/divergence.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace outrider::cli {
namespace {

// One file may count its padding tokens and the other not. They have next to no probability.
double kl_divergence(const Logprobs& reference, const Logprobs& model) {
  double sum = 0;
  for (std::size_t token = 0; token < std::min(reference.size(), model.size()); ++token) {
    const float probability = std::exp(reference[token]);
    if (probability > 0) sum += probability * (reference[token] - model[token]);
  }
  return std::max(sum, 0.0);
}

std::ptrdiff_t top_token(const Logprobs& logprobs) { return std::ranges::max_element(logprobs) - logprobs.begin(); }

}  // namespace

Estimate estimate(std::span<const double> samples) {
  const auto count = static_cast<double>(samples.size());
  const double mean = std::reduce(samples.begin(), samples.end()) / count;
  double squares = 0;
  for (const double sample : samples) squares += (sample - mean) * (sample - mean);
  return {.mean = mean, .error = std::sqrt(squares / (count - 1) / count)};
}

std::string Divergence::text() const {
  return fmt::format("KL {:.5f} +- {:.5f}, at most {:.3f}; the same top token at {:.1f}% of {} positions", kl.mean,
                     kl.error, largest, 100 * same_top_share, tokens);
}

Divergence diverge(std::span<const Logprobs> reference, Scorer& scorer, std::span<const TokenId> tokens,
                   ops::StepKind kind) {
  std::vector<double> each;
  double same_top = 0;
  scorer.losses(tokens, {.kind = kind, .visit = [&](std::size_t index, Logprobs&& prediction) {
                           each.push_back(kl_divergence(reference[index], prediction));
                           same_top += top_token(reference[index]) == top_token(prediction) ? 1 : 0;
                         }});
  return {.kl = estimate(each),
          .largest = std::ranges::max(each),
          .same_top_share = same_top / static_cast<double>(each.size()),
          .tokens = each.size()};
}

}  // namespace outrider::cli

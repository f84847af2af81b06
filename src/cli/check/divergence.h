// How far two readings of one text differ.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/check/scorer.h"

namespace outrider::cli {

struct Estimate {
  double mean = 0;
  double error = 0;  // the standard error of the mean
};

Estimate estimate(std::span<const double> samples);

struct Divergence {
  Estimate kl;  // KL(reference || model) over the whole vocabulary, in nats a token
  double largest = 0;
  double same_top_share = 0;
  std::size_t tokens = 0;

  [[nodiscard]] std::string text() const;
};

// Has the scorer read the tokens that the reference's predictions were made for.
Divergence diverge(std::span<const Logprobs> reference, Scorer& scorer, std::span<const TokenId> tokens,
                   ops::StepKind kind = ops::StepKind::Prefill);

}  // namespace outrider::cli

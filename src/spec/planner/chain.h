#pragma once

#include <array>

#include "text/token.h"

namespace outrider::spec {

inline constexpr int kMaxDepth = 15;
inline constexpr int kRunnersUp = 3;

struct RunnerUp {
  TokenId token = 0;
  float confidence = 0;  // on the scale of the best token's, so that they add up to at most 1; 0 ends the list
};

// Best first. They differ from each other and from the best token.
using RunnersUp = std::array<RunnerUp, kRunnersUp>;

// One drafter's guess at how a text goes on: its best token at each position, and what else it would put there.
struct Chain {
  int size = 0;
  std::array<TokenId, kMaxDepth> tokens{};
  std::array<float, kMaxDepth> confidence{};  // that a token is right if those before it are; need not be calibrated
  std::array<RunnersUp, kMaxDepth> runners_up{};

  void push(TokenId token, float token_confidence, const RunnersUp& others = {}) {
    tokens[size] = token;
    runners_up[size] = others;
    confidence[size++] = token_confidence;
  }
};

}  // namespace outrider::spec

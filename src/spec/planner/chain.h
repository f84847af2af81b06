#pragma once

#include <array>
#include <cstdint>

#include "text/token.h"

namespace outrider::spec {

inline constexpr int kMaxDepth = 15;
inline constexpr int kRunnersUp = 3;

// All that the planner knows of a drafter in advance. Where two drafts are equally good, the earlier kind wins.
enum class DrafterKind : std::uint8_t {
  Autoregressive,  // each step adds one position to its chains, as with MTP or EAGLE
  Block,           // one step gives the whole chains, as with DFlash
  ModelFree,       // it gives the whole chains, without runners-up, in no time worth counting, as with n-gram lookup
};

struct RunnerUp {
  TokenId token = 0;
  float confidence = 0;  // those of a position add up to at most 1 with the best token's; 0 ends the list
};

// A drafter's next best tokens at one position, best first. They differ from each other and from its best token.
using RunnersUp = std::array<RunnerUp, kRunnersUp>;

// A drafter's output for one request: its best token at each next position, and the runners-up there. A confidence is
// its estimate that a token is right if those before it are, which the planner calibrates.
struct Chain {
  int size = 0;
  std::array<TokenId, kMaxDepth> tokens{};
  std::array<float, kMaxDepth> confidence{};
  std::array<RunnersUp, kMaxDepth> runners_up{};

  void push(TokenId token, float token_confidence, const RunnersUp& others = {}) {
    tokens[size] = token;
    runners_up[size] = others;
    confidence[size++] = token_confidence;
  }
};

}  // namespace outrider::spec

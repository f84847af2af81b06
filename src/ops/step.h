// The one unit of work: a ragged batch in which each sequence gives a tree of tokens.
// Every pointer here is device memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/sample.h"

namespace outrider::ops {

inline constexpr int kMaxTreeRows = 16;
inline constexpr int kMaxStepRows = 256;  // of a tree step; also the most draws in any step
inline constexpr int kMaxStepSequences = 64;
inline constexpr int kMaxPrefillRows = 4096;
inline constexpr int kPageTokens = 64;

enum class StepKind : std::uint8_t {
  // A row's bits depend only on the tokens of its own path, never on the other rows of the step.
  Tree,
  // One sequence, one chain, starting at a multiple of kPageTokens with nothing to replay. It may round differently
  // from a tree step, but its bits do not depend on where the prompt was cut.
  Prefill,
};

struct Row {
  std::int32_t token = 0;
  std::int32_t parent = -1;  // an earlier row of the same sequence, counted from its first; -1 for the first row alone
  const float* hidden_in = nullptr;  // read by join()
  float* hidden_out = nullptr;       // written by score(), unless null
};

// Row i is at position start + its depth in the tree, and its keys and values go to cache index start + i.
struct StepSequence {
  std::int32_t first_row = 0;
  std::int32_t row_count = 0;
  std::int32_t start = 0;
  const std::int32_t* pages = nullptr;  // the cache page of each kPageTokens indices, up to start + row_count
  std::byte* state = nullptr;           // recurrent state; all zero at position 0
  std::byte* pending = nullptr;         // what the last tree step kept of each row; needs no initial value
  // The accepted path of this sequence's last tree step, root first, which delta_rule() adds to the state.
  std::int32_t replay_count = 0;
  std::array<std::uint8_t, kMaxTreeRows> replay{};
};

struct Step {
  StepKind kind = StepKind::Tree;
  std::byte* cache = nullptr;  // page 0 of the key-value pool; unused parts must hold finite numbers
  std::vector<Row> rows;       // sequence after sequence, without gaps
  std::vector<StepSequence> sequences;
  std::vector<Draw> draws;  // in order of their rows, at most one for a row
};

}  // namespace outrider::ops

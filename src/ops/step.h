// A step is one forward pass over a ragged batch, in which each sequence gives a tree of tokens or a chunk of a prompt.
// A Step is plain data, so it can be sent to another process. A BoundStep has that process's pointers for its handles.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/sample.h"

namespace outrider::ops {

inline constexpr int kMaxTreeRows = 16;
inline constexpr int kMaxStepRows = 512;    // of a tree step; also the most draws in any step
inline constexpr int kUsualStepRows = 256;  // every device takes so many; see DeviceTraits::max_tree_rows
inline constexpr int kMaxStepSequences = 256;
inline constexpr int kMaxPrefillSequences = 64;  // few enough to be passed as a kernel's arguments
inline constexpr int kMaxStepSnapshots = 64;
inline constexpr int kMaxPrefillRows = 4096;
inline constexpr int kPageTokens = 64;  // in a page of the KV cache
inline constexpr int kPrecedingTokens = 4;

enum class StepKind : std::uint8_t {
  // Decoding. A row's bits depend only on the tokens of its own path, never on the other rows of the step.
  Tree,
  // Each sequence is a chain that starts at a multiple of kPageTokens, with nothing to replay. Prefill may round
  // differently from decoding, but its bits depend neither on where a prompt was cut nor on the other prompts.
  Prefill,
};

template <template <class> class Ref>
struct BasicRow {
  std::int32_t token = 0;
  std::int32_t parent = -1;      // an earlier row of the same sequence, counted from its first; -1 for the first alone
  Ref<const float> hidden_in{};  // read by MtpInput
  Ref<float> hidden_out{};       // written by LmHead, unless null
  // Unless null, the token is the one that a draw of an earlier step stored here, so the host need not wait for it.
  Ref<const std::int32_t> token_in{};
  Ref<const float> embedding{};  // unless null, it stands in for the token's embedding, as an image's rows do
  // RoPE turns pair p as at position + rope_offsets[p % 3]. The KV cache and the causal mask ignore the offsets.
  std::array<std::int32_t, 3> rope_offsets{};
};

// Row i is at position start + its depth in the tree, and its keys and values go to KV cache index start + i.
template <template <class> class Ref>
struct BasicSequence {
  std::int32_t first_row = 0;
  std::int32_t row_count = 0;
  std::int32_t start = 0;
  Ref<const std::int32_t> pages{};  // the page of each kPageTokens indices, up to start + row_count
  Ref<std::byte> state{};           // recurrent state; all zero at position 0
  Ref<std::byte> pending{};         // what the last tree step kept of each row; needs no initial value
  // The accepted path of this sequence's last tree step, root first, which DeltaRule adds to the state.
  std::int32_t replay_count = 0;
  std::array<std::uint8_t, kMaxTreeRows> replay{};
  // This sequence begins with so many of the same pages as an earlier one, which has 0 here. A tree step may then read
  // them once for both. Leaving it at 0 changes only the speed.
  std::uint16_t shared_pages = 0;
  std::int16_t shared_with = 0;
  // The tokens before `start`, the nearest first, for an n-gram layer. Those before position 0 are ignored.
  std::array<std::int32_t, kPrecedingTokens> preceding{};
};

// Asks a prefill step for a copy of a sequence's recurrent state, as it is after some of the sequence's rows.
template <template <class> class Ref>
struct BasicSnapshot {
  std::int32_t sequence = 0;
  std::int32_t rows = 0;   // a multiple of kPageTokens, from one page up to the sequence's row_count
  Ref<std::byte> state{};  // may be in memory from Device::allocate_host()
};

template <template <class> class Ref>
struct BasicStep {
  StepKind kind = StepKind::Tree;
  Ref<std::byte> cache{};           // page 0 of the KV cache; unused parts must hold finite numbers
  std::vector<BasicRow<Ref>> rows;  // sequence after sequence, without gaps
  std::vector<BasicSequence<Ref>> sequences;
  std::vector<BasicDraw<Ref>> draws;          // in order of their rows, at most one for a row
  std::vector<BasicSnapshot<Ref>> snapshots;  // in order of their sequences and rows
};

using Row = BasicRow<ByHandle>;
using StepSequence = BasicSequence<ByHandle>;
using Step = BasicStep<ByHandle>;
using BoundRow = BasicRow<ByPointer>;
using BoundSequence = BasicSequence<ByPointer>;
using BoundSnapshot = BasicSnapshot<ByPointer>;
using BoundStep = BasicStep<ByPointer>;

// The row may also be a device's own copy of a BoundRow.
OUTRIDER_PORTABLE std::int32_t input_token(const auto& row) {
  return row.token_in != nullptr ? *row.token_in : row.token;
}

}  // namespace outrider::ops

// Sparse attention: an indexer chooses blocks of earlier tokens for each row, and all heads attend to those alone.
//
// With r = block_tokens, block b holds the r positions from first_key + r b on. For a row whose path fills n blocks:
//   query h     = RoPE(RMSNorm(its indexer query h)), at the row's position
//   block key b = RoPE(RMSNorm(the mean of the block's raw keys)), at the three-axis position of its first token
//   score b     = the sum over h of max(0, query h . block key b), for b < n
// Raw keys and block keys are rounded to FP16, whatever the cache's type. RoPE is that of the attention.
//
// The row attends to the min(n, budget) blocks with the highest scores, and to the positions after block n - 1 up to
// its own. Of equal scores the lower block wins, and -0 counts as 0. Keys are summed in the order of their positions.
// The choice depends on no head of the attention, so ranks that share out the heads all make the same one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/attention.h"
#include "ops/device.h"
#include "ops/keep_paths.h"
#include "ops/step.h"

namespace outrider::ops {

struct IndexerShape {
  int heads = 0;         // of queries; they share one key
  int head_size = 0;     // 32, 64, 128 or 256, and at least the attention's rotary_size
  int block_tokens = 0;  // 1, 2, 4, 8 or 16
  int budget = 0;        // in blocks

  [[nodiscard]] constexpr int columns() const { return (heads + 1) * head_size; }
};

// The indexer's part of a cache page has three arrays:
//   block keys  FP16 [kPageTokens / block_tokens][head_size]; a block is in the page of its last token
//   recent keys FP16 [ring_tokens()][head_size]; a row's raw key or, if the row ends a block, that block's key
//   positions   int32 [ring_tokens()][4]; a row's position on each of RoPE's three axes
// The last two are rings within the page, with room for the open block and a tree. So pages alone resume a sequence,
// and each branch of a tree has its own block keys. A step may start up to kMaxTreeRows indices before the end of what
// was written, or at any multiple of kPageTokens.
struct IndexerPage {
  static constexpr int kPositionBytes = 16;
  IndexerShape shape;

  [[nodiscard]] constexpr int key_bytes() const { return 2 * shape.head_size; }
  [[nodiscard]] constexpr int ring_tokens() const { return kMaxTreeRows + shape.block_tokens; }
  [[nodiscard]] constexpr int ring_place(int index) const { return index % kPageTokens % ring_tokens(); }

  // These give offsets in the page of that index.
  [[nodiscard]] constexpr int block_key(int last_index) const {
    return last_index % kPageTokens / shape.block_tokens * key_bytes();
  }
  [[nodiscard]] constexpr int recent_key(int index) const {
    return (kPageTokens / shape.block_tokens + ring_place(index)) * key_bytes();
  }
  [[nodiscard]] constexpr int position(int index) const {
    return recent_key(0) + ring_tokens() * key_bytes() + ring_place(index) * kPositionBytes;
  }
  // The padding keeps the next layer's keys aligned to a row of the largest head.
  [[nodiscard]] constexpr int bytes() const { return (position(0) + ring_tokens() * kPositionBytes + 511) / 512 * 512; }

  // Whether a row must leave the rings to a later row of its step, which ends before `end`.
  [[nodiscard]] constexpr bool is_overwritten(int index, int end) const {
    return index % kPageTokens + ring_tokens() < kPageTokens && index + ring_tokens() < end;
  }

  // What moves with an accepted row, where first_key is 0.
  void add_strips(std::size_t page_offset, KeepPaths& op) const {
    op.strips.at(op.strip_kinds++) = {.page_offset = page_offset + recent_key(0),
                                      .count = 1,
                                      .token_bytes = key_bytes(),
                                      .tokens = ring_tokens(),
                                      .block_tokens = shape.block_tokens,
                                      .to_blocks = -recent_key(0)};
    op.strips.at(op.strip_kinds++) = {
        .page_offset = page_offset + position(0), .count = 1, .token_bytes = kPositionBytes, .tokens = ring_tokens()};
  }
};

struct Indexer {
  IndexerShape shape;
  const float* query_norm = nullptr;  // [head_size]
  const float* key_norm = nullptr;
  std::size_t page_offset = 0;  // of its IndexerPage
  int max_context = 0;          // no row's cache index reaches it; a GPU's scratch grows with it
  // Unless null, [rows, budget]. A row with more blocks than the budget leaves its choice here, in rising order.
  std::int32_t* chosen = nullptr;
};

struct SparseAttention {
  // Each row of `projected` goes on with the indexer's queries and its raw key, also with cache_only.
  Attention attention;
  Indexer indexer;

  [[nodiscard]] constexpr IndexerPage page() const { return {indexer.shape}; }
  [[nodiscard]] constexpr int block_start(int block) const {
    return attention.first_key + block * indexer.shape.block_tokens;
  }
  // The blocks that end at or before this position.
  [[nodiscard]] constexpr int full_blocks(int position) const {
    return position < attention.first_key ? 0 : (position + 1 - attention.first_key) / indexer.shape.block_tokens;
  }
  [[nodiscard]] constexpr bool ends_block(int position) const {
    return position >= attention.first_key && block_start(full_blocks(position)) == position + 1;
  }
  // Rows before this position attend to every key.
  [[nodiscard]] constexpr int first_choosing() const { return block_start(indexer.shape.budget + 1) - 1; }
  [[nodiscard]] constexpr int seen_keys(int position) const {
    const int left_out = position < first_choosing() ? 0 : full_blocks(position) - indexer.shape.budget;
    return position + 1 - block_start(left_out);
  }
  // The position of the row's nth key, given its choice.
  [[nodiscard]] constexpr int seen_key(int position, const std::int32_t* chosen, int nth) const {
    const int tokens = indexer.shape.block_tokens;
    const bool listed = position >= first_choosing() && nth < indexer.shape.budget * tokens;
    return listed ? block_start(chosen[nth / tokens]) + nth % tokens : position + 1 - seen_keys(position) + nth;
  }
};

// To be called within Device::run(), like Device::apply().
class SparseMixer {
 public:
  SparseMixer() = default;
  SparseMixer(const SparseMixer&) = delete;
  SparseMixer& operator=(const SparseMixer&) = delete;
  virtual ~SparseMixer() = default;

  // Null if the device has no sparse attention.
  static SparseMixer* of(Device& device) { return dynamic_cast<SparseMixer*>(&device); }

  virtual void apply(const SparseAttention& op) = 0;
};

}  // namespace outrider::ops

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "ops/attention.h"
#include "ops/portable.h"
#include "ops/step.h"

namespace outrider::ops {

// `count` arrays in every cache page, `stride` bytes apart, each of which has `token_bytes` for each index.
struct Strips {
  std::size_t page_offset = 0;
  int count = 0;
  int stride = 0;
  int token_bytes = 0;
  int layers = 1;  // all the arrays recur so many times
  int layer_stride = 0;
  int tokens = kPageTokens;  // with fewer, an array is a ring: index i is at place i % kPageTokens % tokens
  // Unless 0, what moves to the last of so many indices also goes to their block's place in a second array.
  int block_tokens = 0;
  int to_blocks = 0;  // the bytes from the first array to that one

  [[nodiscard]] constexpr int bytes() const { return layers * count * token_bytes; }  // of one index
};

// The accepted rows of a sequence's last tree step, root first.
struct KeptPath {
  const std::int32_t* pages = nullptr;
  std::byte* ring = nullptr;  // row i of the step left its hidden state in row (start + i) % ring_rows
  std::int32_t start = 0;
  std::int32_t length = 0;
  std::array<std::uint8_t, kMaxTreeRows> rows{};
};

// Moves what row rows[d] left in the cache and the ring from index start + rows[d] to its position, start + d.
// It belongs to no step. All sizes are multiples of 4 bytes.
struct KeepPaths {
  static constexpr int kMaxPaths = 64;  // few enough to be passed as a kernel's arguments

  std::byte* cache = nullptr;
  std::size_t page_bytes = 0;
  std::array<Strips, 8> strips{};
  int strip_kinds = 0;
  int ring_rows = 1;
  int ring_row_bytes = 0;
  int path_count = 0;
  std::array<KeptPath, kMaxPaths> paths{};

  // For neighbouring heads of keys or values.
  void add_heads(std::size_t page_offset, int heads, int head_size, CacheType type) {
    const int stride = head_page_bytes(head_size, type);
    const int token_bytes = cached_bytes(head_size, type);
    const int first_step = kPageTokens * token_bytes;
    strips.at(strip_kinds++) = {page_offset, heads, stride, token_bytes};
    if (type == CacheType::F16) return;
    strips.at(strip_kinds++) = {page_offset + first_step, heads, stride, (stride - first_step) / kPageTokens};
  }

  // Of one row, in the strips and the ring together.
  [[nodiscard]] int words() const {
    int bytes = ring_row_bytes;
    for (const Strips& kind : strips) bytes += kind.bytes();
    return bytes / 4;
  }
};

// Moves one of the words() along a path. Rows only move down, and in rising order, so none is overwritten too soon.
OUTRIDER_PORTABLE void keep_word(const KeepPaths& op, const KeptPath& path, int word) {
  const auto copy = [](std::byte* to, const std::byte* from) {
    *reinterpret_cast<std::uint32_t*>(to) = *reinterpret_cast<const std::uint32_t*>(from);
  };
  const auto for_each_move = [&](auto&& move) {
    for (int depth = 1; depth < path.length; ++depth) {
      if (path.rows[depth] != depth) move(path.start + depth, path.start + path.rows[depth]);
    }
  };
  int byte = 4 * word;
  for (const Strips& kind : op.strips) {
    if (byte < kind.bytes()) {
      const int array = byte / kind.token_bytes;
      const int within =
          array / kind.count * kind.layer_stride + array % kind.count * kind.stride + byte % kind.token_bytes;
      const auto address = [&](int index, int place) {
        const int token = place * kind.token_bytes;
        return op.cache + path.pages[index / kPageTokens] * op.page_bytes + kind.page_offset + within + token;
      };
      return for_each_move([&](int to, int from) {
        const std::byte* source = address(from, from % kPageTokens % kind.tokens);
        copy(address(to, to % kPageTokens % kind.tokens), source);
        if (kind.block_tokens == 0 || (to + 1) % kind.block_tokens != 0) return;
        copy(address(to, to % kPageTokens / kind.block_tokens) + kind.to_blocks, source);
      });
    }
    byte -= kind.bytes();
  }
  if (byte >= op.ring_row_bytes) return;
  const auto address = [&](int index) {
    return path.ring + static_cast<std::size_t>(index % op.ring_rows) * op.ring_row_bytes + byte;
  };
  for_each_move([&](int to, int from) { copy(address(to), address(from)); });
}

}  // namespace outrider::ops

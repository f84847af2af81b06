// Software prefetch of experts' weights into the CPU's caches, paced so that it overlaps the arithmetic.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/tiles/layout.h"

namespace outrider::ops {

// Asks for ranges of memory in order, a little at a time. A core keeps many more lines in flight if it reads several
// pages side by side, so each range is cut into strips that advance together.
class Prefetcher {
 public:
  void clear() {
    ranges_.clear();
    next_ = 0;
    added_ = asked_ = 0;
    rows_left_ = pace_ = credit_ = 0;
  }

  void add(std::span<const std::byte> bytes) {
    constexpr int kStripBytes = 4096;
    constexpr int kMostStrips = 12;
    const int size = static_cast<int>(bytes.size());
    const int strips = std::min(ceil_div(size, kStripBytes), kMostStrips);
    const Range& range = ranges_.emplace_back(Range{bytes.data(), strips, ceil_div(size, strips * kLine) * kLine});
    added_ += range.strips * range.strip_bytes;
  }

  // These count bytes, with each range rounded up to whole cache lines of its strips.
  [[nodiscard]] std::int64_t added() const { return added_; }
  [[nodiscard]] std::int64_t asked() const { return asked_; }

  void ask_until(std::int64_t end) {
    while (asked_ < std::min(end, added_)) ask_for_row();
  }

  void set_pace(int bytes_per_advance) { pace_ = bytes_per_advance; }

  [[gnu::always_inline]] void advance() {
    for (credit_ += pace_; credit_ > 0; credit_ -= row_.strips * kLine) {
      if (asked_ == added_) {
        credit_ = 0;
        return;
      }
      ask_for_row();
    }
  }

 private:
  static constexpr int kLine = 64;

  struct Range {
    const std::byte* start;
    int strips;
    int strip_bytes;
  };

  [[gnu::always_inline]] void ask_for_row() {
    if (rows_left_ == 0) {
      row_ = ranges_[next_++];
      rows_left_ = row_.strip_bytes / kLine;
    }
    for (int i = 0; i < row_.strips; ++i) __builtin_prefetch(row_.start + i * row_.strip_bytes, 0, 2);
    row_.start += kLine;
    --rows_left_;
    asked_ += row_.strips * kLine;
  }

  std::vector<Range> ranges_;
  std::size_t next_ = 0;
  Range row_{};
  int rows_left_ = 0;
  std::int64_t added_ = 0;
  std::int64_t asked_ = 0;
  int pace_ = 0;
  int credit_ = 0;
};

}  // namespace outrider::ops

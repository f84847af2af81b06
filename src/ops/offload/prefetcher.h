// Software prefetch of experts' weights into the CPU's caches, paced so that it overlaps the arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/tiles/layout.h"

namespace outrider::ops {

// Asks for ranges of memory in order, a little at a time. A core keeps many more lines in flight if it reads several
// pages side by side, so each range is cut into strips that advance together. A row is one cache line of each strip.
class Prefetcher {
 public:
  void clear() {
    ranges_.clear();
    next_ = 0;
    added_ = asked_ = range_end_ = 0;
    pace_ = credit_ = 0;
  }

  void add(std::span<const std::byte> bytes) {
    const int rows = ceil_div(static_cast<int>(bytes.size()), kRowBytes);
    ranges_.push_back({bytes.data(), std::ptrdiff_t{rows} * kLine});
    added_ += std::int64_t{rows} * kRowBytes;
  }

  // These count bytes, with each range rounded up to whole rows.
  [[nodiscard]] std::int64_t added() const { return added_; }
  [[nodiscard]] std::int64_t asked() const { return asked_; }

  void ask_until(std::int64_t end) {
    while (asked_ < end && ask_for_row()) {
    }
  }

  void set_pace(int bytes_per_advance) { pace_ = bytes_per_advance; }

  [[gnu::always_inline]] void advance() {
    int credit = credit_ + pace_;
    while (credit > 0) credit = ask_for_row() ? credit - kRowBytes : 0;
    credit_ = credit;
  }

 private:
  static constexpr int kLine = 64;
  static constexpr int kStrips = 8;
  static constexpr int kRowBytes = kStrips * kLine;

  struct Range {
    const std::byte* start;
    std::ptrdiff_t strip_bytes;
  };

  // Returns false if there is none.
  [[gnu::always_inline]] bool ask_for_row() {
    if (asked_ == range_end_) [[unlikely]] {
      if (asked_ == added_) return false;
      row_ = ranges_[next_++];
      range_end_ += kStrips * row_.strip_bytes;
    }
    // The hint is for L1, since with one for L2 a Xeon takes a quarter longer over predicted experts.
#pragma GCC unroll 8
    for (int i = 0; i < kStrips; ++i) __builtin_prefetch(row_.start + i * row_.strip_bytes);
    row_.start += kLine;
    asked_ += kRowBytes;
    return true;
  }

  std::vector<Range> ranges_;
  std::size_t next_ = 0;
  Range row_{};
  std::int64_t added_ = 0;
  std::int64_t asked_ = 0;
  std::int64_t range_end_ = 0;  // what `asked_` will be after the range of `row_`
  int pace_ = 0;
  int credit_ = 0;
};

}  // namespace outrider::ops

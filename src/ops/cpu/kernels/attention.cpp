// Flash attention's inner loop for one page of FP16 keys and values. The keys are transposed once for all queries.
// Sparse attention's scores are here too.
#include <cstddef>
#include <utility>

#include "ops/cpu/kernels/entries.h"
#include "ops/cpu/kernels/tiles.h"
#include "ops/step.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {
namespace {

constexpr int kTileColumns = 2 * kLanes;

// Keys as [key / kTileColumns][dimension][key % kTileColumns], so that each lane scores one key.
struct TransposedKeys {
  Floats tiles[kPageTokens / kTileColumns][kLargestHead][2];
};

// Swaps the lanes of `a` whose number has the bit kDistance with the lanes of `b` whose number has not.
template <int kDistance, int... kLane>
OUTRIDER_INLINE void swap_lanes(Floats& a, Floats& b, std::integer_sequence<int, kLane...> /*lanes*/) {
  const Floats first =
      __builtin_shufflevector(a, b, ((kLane & kDistance) != 0 ? kLanes + kLane - kDistance : kLane)...);
  b = __builtin_shufflevector(a, b, ((kLane & kDistance) != 0 ? kLanes + kLane : kLane + kDistance)...);
  a = first;
}

template <int kDistance = kLanes / 2>
OUTRIDER_INLINE void transpose(Floats (&square)[kLanes]) {
  OUTRIDER_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kDistance) == 0) {
      swap_lanes<kDistance>(square[i], square[i | kDistance], std::make_integer_sequence<int, kLanes>{});
    }
  }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(square);
}

void transpose_keys(const PageAttention& page, int end, TransposedKeys& transposed) {
  const std::ptrdiff_t size = page.head_size;
  for (int key = 0; key < end; key += kLanes) {
    for (int dimension = 0; dimension < size; dimension += kLanes) {
      Floats square[kLanes];
      OUTRIDER_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = widen(load<Halves>(page.keys + (key + i) * size + dimension));
      // The values are read next, and one line for each two vectors of keys covers them.
      OUTRIDER_UNROLL
      for (int i = 0; i < kLanes * kLanes; i += 32) {
        __builtin_prefetch(page.values + key * size + std::ptrdiff_t{dimension} * kLanes + i, 0, 2);
      }
      transpose(square);
      OUTRIDER_UNROLL
      for (int i = 0; i < kLanes; ++i)
        transposed.tiles[key / kTileColumns][dimension + i][key / kLanes % 2] = square[i];
    }
  }
}

// Turns one query's scores into weights, and gives the factor by which its earlier sums shrink.
OUTRIDER_INLINE float weigh(const PageAttention& page, int query, float* scores) {
  constexpr int kVectors = kPageTokens / kLanes;
  constexpr float kUnseen = 2 * kNoScore;
  Floats seen[kVectors];
  Floats peaks = splat(page.peaks[query]);
  OUTRIDER_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const Ints key = lane_numbers() + i * kLanes;
    seen[i] = key >= page.first ? load(scores + i * kLanes) : splat(kUnseen);
    seen[i] = key < page.ends[query] ? seen[i] : splat(kUnseen);
    peaks = larger(seen[i], peaks);
  }
  peaks = largest_lane(peaks);
  Floats total{};
  OUTRIDER_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const Floats weights = exponential(seen[i] - peaks);
    store(scores + i * kLanes, weights);
    total += weights;
  }
  const float shrink = exponential(page.peaks[query] - peaks)[0];
  page.peaks[query] = peaks[0];
  page.totals[query] = page.totals[query] * shrink + sum_of_lanes(total)[0];
  return shrink;
}

template <int kRows>
OUTRIDER_INLINE void add_products(const float* factors, std::ptrdiff_t stride, Floats low, Floats high,
                                  Floats (&sums)[kRows][2]) {
  OUTRIDER_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats factor = splat(factors[r * stride]);
    sums[r][0] = multiply_add(low, factor, sums[r][0]);
    sums[r][1] = multiply_add(high, factor, sums[r][1]);
  }
}

template <int kRows>
void attend_tile(const PageAttention& page, const TransposedKeys& transposed, int end, int first_query) {
  const std::ptrdiff_t size = page.head_size;
  alignas(kVectorBytes) float scores[kRows][kPageTokens];
  for (int key = 0; key < kPageTokens; key += kTileColumns) {
    Floats sums[kRows][2] = {};
    const auto& tile = transposed.tiles[key / kTileColumns];
    for (int d = 0; key < end && d < size; ++d) {
      add_products(page.queries + first_query * size + d, size, tile[d][0], tile[d][1], sums);
    }
    OUTRIDER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      store(&scores[r][key], sums[r][0]);
      store(&scores[r][key + kLanes], sums[r][1]);
    }
  }

  float shrink[kRows];
#pragma GCC unroll 1
  for (int r = 0; r < kRows; ++r) shrink[r] = weigh(page, first_query + r, scores[r]);

  for (int d = 0; d < size; d += kTileColumns) {
    float* out = page.sums + first_query * size + d;
    Floats sums[kRows][2];
    OUTRIDER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      sums[r][0] = load(out + r * size) * shrink[r];
      sums[r][1] = load(out + r * size + kLanes) * shrink[r];
    }
    for (int key = page.first; key < end; ++key) {
      const Half* value = page.values + key * size + d;
      add_products(&scores[0][0] + key, kPageTokens, widen(load<Halves>(value)), widen(load<Halves>(value + kLanes)),
                   sums);
    }
    OUTRIDER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      // Adding zero makes -0 into 0, as the unseen keys of a longer neighbour might.
      store(out + r * size, sums[r][0] + 0.0F);
      store(out + r * size + kLanes, sums[r][1] + 0.0F);
    }
  }
}

}  // namespace

void attend_page(const PageAttention& page) {
  int end = 0;
  for (int i = 0; i < page.count; ++i) end = page.ends[i] > end ? page.ends[i] : end;
  end = smaller(end, kPageTokens);
  TransposedKeys transposed;
  transpose_keys(page, (end + kTileColumns - 1) / kTileColumns * kTileColumns, transposed);
  for_each_tile<kFloatTileRows>(page.count,
                                [&]<int kRows>(int first) { attend_tile<kRows>(page, transposed, end, first); });
}

void score_blocks(const float* queries, int heads, int head_size, const Half* keys, int count, float* scores) {
  for (int block = 0; block < count; ++block, keys += head_size) {
    Floats total{};
    const float* query = queries;
    for (int head = 0; head < heads; ++head, query += head_size) {
      Floats low{};
      Floats high{};
      for (int d = 0; d < head_size; d += kTileColumns) {
        low = multiply_add(widen(load<Halves>(keys + d)), load(query + d), low);
        high = multiply_add(widen(load<Halves>(keys + d + kLanes)), load(query + d + kLanes), high);
      }
      total += larger(sum_of_lanes(low + high), Floats{});
    }
    scores[block] = total[0];
  }
}

}  // namespace outrider::ops::cpu::OUTRIDER_ISA

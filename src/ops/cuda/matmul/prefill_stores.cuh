// The epilogues of Hopper's prefill GEMM. A warp holds its sums as [tile][group of 8 rows], and stores them by rows.
// A store costs the same whether it fills a line of 128 bytes or not, so warps join their columns in shared memory.
#pragma once

#include "ops/cuda/matmul/prefill_loads.cuh"
#include "ops/cuda/primitives/arithmetic.cuh"

namespace outrider::ops::cuda::prefill {

template <BlockShape Shape>
OUTRIDER_DEVICE std::byte* staging_of(int warp) {
  return dynamic_shared() + 1024 + warp * Shape.staging_bytes();
}

template <BlockShape Shape>
OUTRIDER_DEVICE void meet_warpgroup(int warp) {
  asm volatile("bar.sync %0, 128;" ::"r"(Shape.warpgroups == 1 ? 1 : 1 + warp / 4) : "memory");
}

template <BlockShape Shape, std::size_t Groups>
using WarpSums = std::array<std::array<Sums, Groups>, Shape.warp_tiles>;

// The warps that hold two tiles between them transpose 16 rows at a time. `out` is the first of those 32 columns.
template <BlockShape Shape, bool Adds, std::size_t Groups>
OUTRIDER_DEVICE void store_floats(const WarpSums<Shape, Groups>& sums, float* out, int stride, int rows, int columns,
                                  int warp) {
  constexpr int kTeam = 2 / Shape.warp_tiles;
  constexpr int kStride = 2 * kTileRows + 4;
  constexpr int kRowsAtOnce = 4 * kTeam;
  const auto meet = [&] { kTeam == 1 ? __syncwarp() : meet_warpgroup<Shape>(warp); };
  const int lane = lane_not_hoisted();
  const int member = warp & (kTeam - 1);
  auto* staging = reinterpret_cast<float*>(staging_of<Shape>(warp - member));
  float* own = staging + lane % 4 * 2 * kStride + member * kTileRows + lane / 4;
  const int own_row = 4 * member + lane / 8;
  const int column = lane % 8 * 4;
  const int rows_left = column < columns ? rows - own_row : 0;
  out += own_row * stride + column;
#pragma unroll
  for (int first = 0; first < 8 * Groups; first += 16) {
    if (first >= rows) break;
#pragma unroll
    for (int i = 0; i < 8 * Shape.warp_tiles; ++i) {
      own[(i / 4 % 2 * 8 + i % 2) * kStride + i / 8 * kTileRows + i / 2 % 2 * 8] =
          sums[i / 8][first / 8 + i / 4 % 2][i % 4];
    }
    meet();
    std::array<float4, 16 / kRowsAtOnce> values;
#pragma unroll
    for (int i = 0; i < 16 / kRowsAtOnce; ++i) {
      values[i] = at<float4>(staging + (i * kRowsAtOnce + own_row) * kStride + column);
    }
    meet();
#pragma unroll
    for (int i = 0; i < 16 / kRowsAtOnce; ++i, out += kRowsAtOnce * stride) {
      if (first + i * kRowsAtOnce >= rows_left) continue;
      const float4 v = values[i];
      if constexpr (Adds) {
        // Each float gets one addition, so there is no order to vary, and the warp does not wait for the old value.
        asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(out), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
      } else {
        at<float4>(out) = v;
      }
    }
  }
}

template <std::size_t Groups>
OUTRIDER_DEVICE void store_unaligned(const std::array<Sums, Groups>& sums, float* out, int stride, int rows,
                                     int columns) {
  const int lane = lane_not_hoisted();
  out += lane % 4 * 2 * stride + lane / 4;
#pragma unroll
  for (int n = 0; n < Groups; ++n, out += 8 * stride) {
    if (8 * n >= rows) break;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (8 * n + i % 2 < rows - lane % 4 * 2 && i / 2 * 8 < columns - lane / 4) {
        out[i % 2 * stride + i / 2 * 8] = sums[n][i];
      }
    }
  }
}

OUTRIDER_DEVICE uint2 to_halves(const Sums& sums) {
  return {pack_halves(sums[0], sums[1]), pack_halves(sums[2], sums[3])};
}

// Lane 4g + t gets columns 2t, 2t + 1 and 2t + 8, 2t + 9 of row g, which are neighbours in prefill_column()'s order.
OUTRIDER_DEVICE uint2 transposed(uint2 words) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(words.x));
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(words.y));
  return words;
}

OUTRIDER_DEVICE Sums gated(uint2 gate, const Sums& up) {
  const float2 low = __half22float2(as_halves(gate.x));
  const float2 high = __half22float2(as_halves(gate.y));
  return {up[0] * silu(low.x), up[1] * silu(low.y), up[2] * silu(high.x), up[3] * silu(high.y)};
}

// The warps that hold four tiles of results between them, `Tiles` each, join 16 rows at a time in two buffers by
// turns. result(tile, n) gives a group's sums, and `out` is the first of those 64 columns.
template <BlockShape Shape, int Tiles, int Groups>
OUTRIDER_DEVICE void store_halves(auto&& result, half* out, int stride, int rows, int columns, int warp) {
  constexpr int kTeam = 4 / Tiles;
  constexpr int kLine = 128;
  static_assert(kTeam * Shape.staging_bytes() >= 2 * 16 * kLine);
  const int lane = lane_not_hoisted();
  const int member = warp & (kTeam - 1);
  std::byte* staging = staging_of<Shape>(warp - member);
  // Odd rows have their halves swapped, which avoids bank conflicts.
  std::byte* own =
      staging + lane / 4 * kLine + (2 * prefill_column(member * Tiles * kTileRows + lane % 4 * 2) ^ lane / 4 % 2 * 64);
  const int own_row = 4 * member + lane / 8;
  const std::byte* joined = staging + own_row * kLine + (lane % 8 * 16 ^ own_row % 2 * 64);
  const int rows_left = lane % 8 * 8 < columns ? rows - own_row : 0;
  out += own_row * stride + lane % 8 * 8;
#pragma unroll
  for (int first = 0; first < 8 * Groups; first += 16) {
    if (first >= rows) break;
    const int buffer = first % 32 * kLine;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const uint2 words = transposed(to_halves(result(0, first / 8 + n)));
      if constexpr (Tiles == 1) {
        at<uint2>(own + buffer + 8 * n * kLine) = words;
      } else {
        const uint2 more = transposed(to_halves(result(1, first / 8 + n)));
        at<uint4>(own + buffer + 8 * n * kLine) = {words.x, words.y, more.x, more.y};
      }
    }
    meet_warpgroup<Shape>(warp);
#pragma unroll
    for (int row = 0; row < 16; row += 4 * kTeam, out += 4 * kTeam * stride) {
      if (first + row < rows_left) at<uint4>(out) = at<uint4>(joined + buffer + row * kLine);
    }
  }
  meet_warpgroup<Shape>(warp);
}

// The gates come from the previous launch, and are loaded some groups at a time.
template <std::size_t Groups>
OUTRIDER_DEVICE void store_times_gate(const std::array<Sums, Groups>& sums, half* out, int stride, int rows) {
  constexpr int kBatch = 4;
  const int rows_left = rows - lane_not_hoisted() / 4;
  pdl_wait();
#pragma unroll
  for (int first = 0; first < Groups; first += kBatch, out += 8 * kBatch * stride) {
    if (8 * first >= rows) break;
    std::array<uint2, kBatch> gates{};
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      if (8 * (first + n) < rows_left) gates[n] = at<uint2>(out + 8 * n * stride);
    }
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const uint2 words = transposed(to_halves(gated(transposed(gates[n]), sums[first + n])));
      if (8 * (first + n) < rows_left) at<uint2>(out + 8 * n * stride) = words;
    }
  }
}

// Where a warp has one tile, the gate's warp and the up's swap half of their sums.
template <BlockShape Shape, std::size_t Groups>
OUTRIDER_DEVICE void store_gated_pair(const std::array<Sums, Groups>& sums, half* out, int stride, int rows, bool real,
                                      int warp) {
  const int lane = lane_not_hoisted();
  const bool is_up = warp % 2 != 0;
  const int rows_left = real ? rows - lane / 4 - (is_up ? 8 : 0) : 0;
  const auto pick = [&](const Sums& if_up, const Sums& if_gate) {
    return Sums{is_up ? if_up[0] : if_gate[0], is_up ? if_up[1] : if_gate[1], is_up ? if_up[2] : if_gate[2],
                is_up ? if_up[3] : if_gate[3]};
  };
  out += is_up ? 8 * stride : 0;
#pragma unroll
  for (int n = 0; n < Groups; n += 2, out += 16 * stride) {
    if (8 * n >= rows) break;
    const int offset = (n / 2 % 2 * kWarp + lane) * 16;
    at<float4>(staging_of<Shape>(warp) + offset) = to_float4(pick(sums[n], sums[n + 1]));
    meet_warpgroup<Shape>(warp);
    const Sums other = to_sums(at<float4>(staging_of<Shape>(warp ^ 1) + offset));
    const uint2 words = transposed(to_halves(gated(to_halves(pick(other, sums[n])), pick(sums[n + 1], other))));
    if (8 * n < rows_left) at<uint2>(out) = words;
  }
  meet_warpgroup<Shape>(warp);
}

template <BlockShape Shape, bool AnyType, std::size_t Groups>
OUTRIDER_DEVICE void store_job(const WgmmaGemm& p, const Job& job, const WarpSums<Shape, Groups>& sums, int warp) {
  constexpr int kTiles = Shape.warp_tiles;
  const int stride = p.out_stride;
  const int rows = job.row_count;
  const TilePlace place = locate(p, job.part * Shape.tiles() + warp * kTiles);
  const WgmmaMatrix& matrix = p.matrices[place.matrix];
  const int column = place.tile * kTileRows;
  const int width = matrix.weights.rows;
  const std::size_t first = static_cast<std::size_t>(job.first_row) * stride;
  if (p.store <= Store::AddToFloats) {
    float* out = static_cast<float*>(matrix.out) + first;
    const int team = column & ~31;
    if (p.store == Store::AddToFloats)
      return store_floats<Shape, true>(sums, out + team, stride, rows, width - team, warp);
    // Every warp of a warpgroup must come to its barriers.
    store_floats<Shape, false>(sums, out + team, stride, rows, matrix.aligned ? width - team : 0, warp);
    if (kTiles == 1 && !matrix.aligned) store_unaligned(sums[0], out + column, stride, rows, width - column);
    return;
  }
  half* out = static_cast<half*>(matrix.out) + first;
  const int team = column & ~63;
  if (p.store == Store::Halves) {
    const auto result = [&](int tile, int n) { return sums[tile][n]; };
    return store_halves<Shape, kTiles, Groups>(result, out + team, stride, rows, width - team, warp);
  }
  if constexpr (kTiles == 2) {
    const auto result = [&](int /*tile*/, int n) { return gated(to_halves(sums[0][n]), sums[1][n]); };
    store_halves<Shape, 1, Groups>(result, out + team, stride, rows, width - team, warp);
  } else {
    const int lane = lane_not_hoisted();
    out += lane / 4 * stride + prefill_column(column + lane % 4 * 2);
    if constexpr (AnyType) {
      if (p.store == Store::TimesGate) return store_times_gate(sums[0], out, stride, column < width ? rows : 0);
    }
    store_gated_pair<Shape>(sums[0], out, stride, rows, column < width, warp);
  }
}

}  // namespace outrider::ops::cuda::prefill

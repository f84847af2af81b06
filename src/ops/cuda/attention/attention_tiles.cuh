// Brings tiles of keys and values from the paged KV cache into a pipeline in shared memory. A stage is FP16 [keys,
// values][kKeys][head_size], in swizzled 16-byte pieces. `nth` counts the tiles of a task.
#pragma once

#include "ops/cuda/attention/attention.cuh"

namespace outrider::ops::cuda {

inline constexpr int kKeys = kAttentionTileKeys;
inline constexpr int kPageTiles = kPageTokens / kKeys;
inline constexpr int kStages = 3;

// The queries of one block and the tiles they read.
struct Task {
  const std::int32_t* pages;
  const std::uint8_t* path;  // gives the KV cache index of each position from `start` on; null if the two are equal
  int start;
  int kv_head;
  int first_row;
  int first_position;  // of that row; the others follow it
  int first_query;
  int end_query;
  int last_position;
  int first_page;
  int page_stride;

  OUTRIDER_DEVICE int first_key(int nth) const {
    return (first_page + nth / kPageTiles * page_stride) * kPageTokens + nth % kPageTiles * kKeys;
  }
  // An old tile was written by earlier steps, so it may be loaded before pdl_wait().
  OUTRIDER_DEVICE bool is_old(int nth) const { return first_key(nth) + kKeys <= start; }
};

// Where this lane's key of a tile is cached. It is looked up a tile ahead, so that nothing waits for the page table.
struct KeyPlace {
  int page;
  int offset;
};

OUTRIDER_DEVICE KeyPlace locate(const Task& task, int nth) {
  const int position = min(task.first_key(nth) + lane_index(), task.last_position);
  const bool moved = task.path != nullptr && position >= task.start;
  const int index = moved ? task.start + task.path[position - task.start] : position;
  return {task.pages[index / kPageTokens], index & (kPageTokens - 1)};
}

// The swizzle puts eight keys' pieces of one column in different banks.
template <int Size>
OUTRIDER_DEVICE std::byte* tile_piece(int stage, int key, int piece) {
  return dynamic_shared() + ((stage * 2 * kKeys + key) * (Size / 8) + (piece & ~7) + ((piece ^ key) & 7)) * 16;
}

OUTRIDER_DEVICE const std::byte* from_lane(const std::byte* own, int lane) {
  return reinterpret_cast<const std::byte*>(__shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(own), lane));
}

OUTRIDER_DEVICE uint4 widen_quants(Word first, Word second, half scale) {
  // A byte b under the exponent byte 0x64 is the FP16 number 1024 + b.
  const auto pair = [&](Word quants, Word selector) {
    const half2 raised = as_halves(__byte_perm(quants ^ 0x80808080U, 0x64646464U, selector));
    return as_word(__hmul2(__hsub2(raised, __float2half2_rn(1024 + 128)), __half2half2(scale)));
  };
  return {pair(first, 0x4140), pair(first, 0x4342), pair(second, 0x4140), pair(second, 0x4342)};
}

// Gives as signed bytes the first 16 levels of a Q4 block, or the second.
OUTRIDER_DEVICE uint4 unpack_levels(uint4 block, int part) {
  const auto unpack = [&](Word word) { return ((word >> 4 * part & 0x0f0f0f0fU) + 0x78787878U) ^ 0x80808080U; };
  return {unpack(block.x), unpack(block.y), unpack(block.z), unpack(block.w)};
}

template <int Size>
OUTRIDER_DEVICE void widen_tile(const std::byte* own_page, int own_offset, int to_values, int stage, bool four_bits) {
  constexpr int kRuns = Size / 16;
  const int to_scales = four_bits ? kPageTokens * Size / 2 : kPageTokens * Size;
#pragma unroll 2
  for (int i = not_hoisted(thread_index()); i < kKeys * kRuns; i += thread_count()) {
    const std::byte* page = from_lane(own_page, i / kRuns);
    const int first = __shfl_sync(kAllLanes, own_offset, i / kRuns) * Size + i % kRuns * 16;
    std::array<uint4, 2> quants;
    std::array<half, 2> scales;
#pragma unroll
    for (int part = 0; part < 2; ++part, page += to_values) {
      quants[part] = __ldcg(reinterpret_cast<const uint4*>(page + (four_bits ? first / kCacheBlock * 16 : first)));
      scales[part] = __ldcg(reinterpret_cast<const half*>(page + to_scales) + first / kCacheBlock);
    }
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const int key = part * kKeys + i / kRuns;
      if (four_bits) quants[part] = unpack_levels(quants[part], i % 2);
      at<uint4>(tile_piece<Size>(stage, key, i % kRuns * 2)) =
          widen_quants(quants[part].x, quants[part].y, scales[part]);
      at<uint4>(tile_piece<Size>(stage, key, i % kRuns * 2 + 1)) =
          widen_quants(quants[part].z, quants[part].w, scales[part]);
    }
  }
}

// The whole block calls this.
template <int Size>
OUTRIDER_DEVICE void request_tile(const AttentionArguments& a, const auto& task, int nth, KeyPlace place) {
  constexpr int kPieces = Size / 8;
  constexpr int kRowBytes = Size * sizeof(half);
  if (task.first_key(nth) <= task.last_position) {
    const std::byte* page = a.cached(place.page, task.kv_head);
    const int to_values = a.op.shape.kv_heads * a.head_bytes;
    const int stage = nth % kStages;
    const auto copy_pieces = [&](auto&& source) {
#pragma unroll 4
      for (unsigned i = not_hoisted(thread_index()); i < kKeys * kPieces; i += thread_count()) {
        const std::byte* from = source(i);
        std::byte* to = tile_piece<Size>(stage, i / kPieces, i % kPieces);
        cp_async(to, from);
        cp_async(to + kKeys * kRowBytes, from + to_values);
      }
    };
    if (a.op.cache_type != CacheType::F16) {
      widen_tile<Size>(page, place.offset, to_values, stage, a.op.cache_type == CacheType::Q4);
    } else if (task.is_old(nth)) {
      const std::byte* tile = page + nth % kPageTiles * kKeys * kRowBytes;
      copy_pieces([&](unsigned i) { return tile + i * 16; });
    } else {
      const std::byte* own = page + place.offset * kRowBytes;
      copy_pieces([&](unsigned i) { return from_lane(own, i / kPieces) + i % kPieces * 16; });
    }
  }
  cp_async_commit();
}

// Prefetches the task's page `index` into L2, if it has so many. Warp 0 takes the keys and warp 1 the values.
OUTRIDER_DEVICE void prefetch_page(const AttentionArguments& a, const Task& task, int index) {
  const int warp = warp_index();
  const int first = task.first_key(index * kPageTiles);
  if (warp >= 2 || first > task.last_position) return;
  prefetch(a.cached(task.pages[first / kPageTokens], task.kv_head + warp * a.op.shape.kv_heads), a.head_bytes);
}

}  // namespace outrider::ops::cuda

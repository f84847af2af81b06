// The Hopper instructions of pipeline.cuh. Queries, keys and values lie in slabs of 64 dimensions, whose rows of 128
// bytes have the 128-byte swizzle. Other cards compile these to nothing, and never launch them.
#pragma once

#include "ops/cuda/attention/cache_map.h"
#include "ops/cuda/primitives/warpgroup.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define OUTRIDER_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define OUTRIDER_HOPPER_ASM(...) __trap()
#endif

namespace outrider::ops::cuda::pipeline {

inline constexpr int kHeadSize = 256;
inline constexpr int kGroupThreads = 4 * kWarp;
inline constexpr int kGroupQueries = 64;
inline constexpr int kSlabBytes = kPageTokens * 128;  // a slot is [4 slabs][64 tokens]
inline constexpr int kSlotBytes = 4 * kSlabBytes;
inline constexpr int kEightQueriesBytes = 4 * 8 * 128;  // queries are [any][4 slabs][8 queries]

using Scores = std::array<Sums, kPageTokens / 8>;
using Values = std::array<Sums, kHeadSize / 8>;

// Piece p of a head is its dimensions from 8p on.
OUTRIDER_DEVICE int token_offset(int token, int piece) {
  return piece / 8 * kSlabBytes + token * 128 + ((piece ^ token) & 7) * 16;
}

OUTRIDER_DEVICE int query_offset(int query, int piece) {
  return query / 8 * kEightQueriesBytes + piece / 8 * 1024 + query % 8 * 128 + ((piece ^ query) & 7) * 16;
}

OUTRIDER_DEVICE std::uint64_t describe(Word address, int offset, int eight_rows_bytes) {
  const std::uint64_t layout = std::uint64_t{1} << 62 | std::uint64_t(eight_rows_bytes / 16) << 32;
  return layout | (((address & 0x3ffff) >> 4) + (offset / 16 + (kSlabBytes / 16 << 16)));
}

OUTRIDER_DEVICE std::uint64_t describe_keys(Word slot, int step) {
  return describe(slot, step / 4 * kSlabBytes + step % 4 * 32, 1024);
}

// Step s takes 16 dimensions from 16s on, and step 0 overwrites the scores. The queries are in shared memory.
OUTRIDER_DEVICE void add_scores([[maybe_unused]] Scores& s, Word queries, Word slot, int step) {
  [[maybe_unused]] const std::uint64_t a = describe(queries, step / 4 * 1024 + step % 4 * 32, kEightQueriesBytes);
  [[maybe_unused]] const std::uint64_t b = describe_keys(slot, step);
  OUTRIDER_HOPPER_ASM(
      "{ .reg .pred p;\nsetp.ne.b32 p, %34, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" OUTRIDER_TO_31
      "}, %32, %33, p, 1, 1, 0, 0; }" : OUTRIDER_16(0),
      OUTRIDER_16(4) : "l"(a), "l"(b), "r"(step) : "memory");
}

// Likewise, with the queries in registers.
OUTRIDER_DEVICE void add_scores([[maybe_unused]] Scores& s, [[maybe_unused]] const Fragment& a, Word slot, int step) {
  [[maybe_unused]] const std::uint64_t b = describe_keys(slot, step);
  OUTRIDER_HOPPER_ASM(
      "{ .reg .pred p;\nsetp.ne.b32 p, %37, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" OUTRIDER_TO_31
      "}, {%32,%33,%34,%35}, %36, p, 1, 1, 0; }" : OUTRIDER_16(0),
      OUTRIDER_16(4) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(step) : "memory");
}

// Adds the product of 16 keys' weights and half the dimensions of their values, which the instruction transposes. The
// assembler refuses a wider instruction in a kernel that starts with few registers.
template <int Half>
OUTRIDER_DEVICE void add_values(Values& values, [[maybe_unused]] const Fragment& a, Word slot, int step) {
  [[maybe_unused]] const std::uint64_t b = describe(slot, 2 * Half * kSlabBytes + step * 16 * 128, 1024);
  [[maybe_unused]] Sums* s = &values[16 * Half];
  OUTRIDER_HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" OUTRIDER_TO_63
                      "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;" : OUTRIDER_16(0),
                      OUTRIDER_16(4), OUTRIDER_16(8), OUTRIDER_16(12) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                      "l"(b) : "memory");
}

// Loads a head of a page into a slot. With `once`, its bytes are the first to leave L2.
OUTRIDER_DEVICE void load_slot([[maybe_unused]] Word slot, [[maybe_unused]] const CUtensorMap& map,
                               const std::byte* from, Word barrier, bool once) {
  constexpr std::uint64_t kEvictNormal = 0x1000000000000000;
  constexpr std::uint64_t kEvictFirst = 0x12f0000000000000;
  [[maybe_unused]] const std::uint64_t policy = once ? kEvictFirst : kEvictNormal;
  [[maybe_unused]] const std::uint64_t place = reinterpret_cast<std::uintptr_t>(from) - kMapBase;
  expect_bytes(barrier, kSlotBytes);
  OUTRIDER_HOPPER_ASM(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %2, %2, %3, %4}], [%5], %6;" ::"r"(slot),
      "l"(&map), "r"(0), "r"(static_cast<Word>(place) / kMapUnit), "r"(static_cast<Word>(place >> 32)), "r"(barrier),
      "l"(policy) : "memory");
}

// Named barriers, of which 0 is the block's.
OUTRIDER_DEVICE void meet(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

OUTRIDER_DEVICE void signal(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

OUTRIDER_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace outrider::ops::cuda::pipeline

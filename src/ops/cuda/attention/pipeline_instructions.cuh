// The Hopper instructions of pipeline.cuh. Queries, keys and values lie in shared memory as [any][4 slabs][8 rows][64],
// with the 128-byte swizzle. Other cards compile the instructions to traps, and never launch them.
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
inline constexpr int kRowBytes = kHeadSize * sizeof(half);
inline constexpr int kSlabBytes = 8 * 128;
inline constexpr int kSlotBytes = kPageTokens * kRowBytes;

using Scores = std::array<Sums, kPageTokens / 8>;
using Values = std::array<Sums, kHeadSize / 8>;

// Piece p of a head is its dimensions from 8p on.
OUTRIDER_DEVICE int piece_offset(int row, int piece) {
  return row / 8 * 8 * kRowBytes + piece / 8 * kSlabBytes + row % 8 * 128 + ((piece ^ row) & 7) * 16;
}

OUTRIDER_DEVICE std::uint64_t describe(Word address, int offset) {
  constexpr std::uint64_t kLayout = std::uint64_t{1} << 62 | std::uint64_t{8 * kRowBytes / 16} << 32;
  return kLayout | (((address & 0x3ffff) >> 4) + (offset / 16 + (kSlabBytes / 16 << 16)));
}

OUTRIDER_DEVICE std::uint64_t describe_columns(Word address, int step) {
  return describe(address, step / 4 * kSlabBytes + step % 4 * 32);
}

// Step s takes 16 dimensions from 16s on, and step 0 overwrites the scores. The queries are in shared memory.
OUTRIDER_DEVICE void add_scores([[maybe_unused]] Scores& s, Word queries, Word slot, int step) {
  [[maybe_unused]] const std::uint64_t a = describe_columns(queries, step);
  [[maybe_unused]] const std::uint64_t b = describe_columns(slot, step);
  OUTRIDER_HOPPER_ASM(
      "{ .reg .pred p;\nsetp.ne.b32 p, %34, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" OUTRIDER_TO_31
      "}, %32, %33, p, 1, 1, 0, 0; }" : OUTRIDER_16(0),
      OUTRIDER_16(4) : "l"(a), "l"(b), "r"(step) : "memory");
}

// Likewise, with the queries in registers.
OUTRIDER_DEVICE void add_scores([[maybe_unused]] Scores& s, [[maybe_unused]] const Fragment& a, Word slot, int step) {
  [[maybe_unused]] const std::uint64_t b = describe_columns(slot, step);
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
  [[maybe_unused]] const std::uint64_t b = describe(slot, 2 * Half * kSlabBytes + step * 16 * kRowBytes);
  [[maybe_unused]] Sums* s = &values[16 * Half];
  OUTRIDER_HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" OUTRIDER_TO_63
                      "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;" : OUTRIDER_16(0),
                      OUTRIDER_16(4), OUTRIDER_16(8), OUTRIDER_16(12) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                      "l"(b) : "memory");
}

// Loads half a slot. With `once`, its bytes are the first to leave L2. With `Pair`, they go to both blocks of a
// cluster.
template <bool Pair>
OUTRIDER_DEVICE void load_half_slot([[maybe_unused]] Word to, [[maybe_unused]] const CUtensorMap& map,
                                    const std::byte* from, [[maybe_unused]] Word barrier, bool once) {
  constexpr std::uint64_t kEvictNormal = 0x1000000000000000;
  constexpr std::uint64_t kEvictFirst = 0x12f0000000000000;
  [[maybe_unused]] const std::uint64_t policy = once ? kEvictFirst : kEvictNormal;
  const std::uint64_t place = reinterpret_cast<std::uintptr_t>(from) - kMapBase;
  [[maybe_unused]] const Word low = static_cast<Word>(place) % 4096 / sizeof(half);
  [[maybe_unused]] const Word middle = static_cast<Word>(place) / 4096;
  [[maybe_unused]] const auto high = static_cast<Word>(place >> 32);
  // clang-format off
  if constexpr (Pair) {  // NOLINT(bugprone-branch-clone): they are alike only on other cards
    OUTRIDER_HOPPER_ASM(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3, %3, %4, %5}], [%6], %7;"
        :: "r"(to), "l"(&map), "r"(low), "r"(0), "r"(middle), "r"(high), "r"(barrier), "h"(std::uint16_t{3}) : "memory");
  } else {
    OUTRIDER_HOPPER_ASM(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, %3, %3, %4, %5}], [%6], %7;"
        :: "r"(to), "l"(&map), "r"(low), "r"(0), "r"(middle), "r"(high), "r"(barrier), "l"(policy) : "memory");
  }
  // clang-format on
}

// The shared address that is `address` in one block of the cluster.
OUTRIDER_DEVICE Word in_block(Word address, [[maybe_unused]] int rank) {
  OUTRIDER_HOPPER_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

OUTRIDER_DEVICE void arrive_in_cluster([[maybe_unused]] Word barrier) {
  OUTRIDER_HOPPER_ASM("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Stores a word in another block, whose barrier counts it as four bytes that have arrived.
OUTRIDER_DEVICE void send_word([[maybe_unused]] Word to, [[maybe_unused]] int word, [[maybe_unused]] Word barrier) {
  OUTRIDER_HOPPER_ASM("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to),
                      "r"(word), "r"(barrier) : "memory");
}

OUTRIDER_DEVICE void meet_cluster() {
  OUTRIDER_HOPPER_ASM(
      "fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive;\nbarrier.cluster.wait;" :: : "memory");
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

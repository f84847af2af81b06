// Hopper's asynchronous product of four warps: 64 weight rows from registers with 32 to 128 rows in shared memory.
#pragma once

#include "ops/cuda/primitives/instructions.cuh"

namespace outrider::ops::cuda {

// For 16 columns of rows that are 128 bytes long and swizzled in eights, `offset` bytes past the shared address.
OUTRIDER_DEVICE std::uint64_t describe_rows(Word address, int offset) {
  constexpr std::uint64_t kLayout = std::uint64_t{1} << 62 | std::uint64_t{1024 / 16} << 32;
  return kLayout | (((address & 0x3ffff) >> 4) + (offset / 16 + (1U << 16)));
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

OUTRIDER_DEVICE void begin_warpgroup() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

OUTRIDER_DEVICE void commit_warpgroup() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Unfinished>
OUTRIDER_DEVICE void wait_for_warpgroup() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Unfinished) : "memory");
}

#define OUTRIDER_SUMS(n) "+f"(s[n][0]), "+f"(s[n][1]), "+f"(s[n][2]), "+f"(s[n][3])

OUTRIDER_DEVICE void multiply_warpgroup(std::array<Sums, 4>& s, const Fragment& a, std::uint64_t rows) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, 1, 1, 1, 0;"
      : OUTRIDER_SUMS(0), OUTRIDER_SUMS(1), OUTRIDER_SUMS(2), OUTRIDER_SUMS(3)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(rows)
      : "memory");
}

OUTRIDER_DEVICE void multiply_warpgroup(std::array<Sums, 8>& s, const Fragment& a, std::uint64_t rows) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,"
      "%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
      : OUTRIDER_SUMS(0), OUTRIDER_SUMS(1), OUTRIDER_SUMS(2), OUTRIDER_SUMS(3), OUTRIDER_SUMS(4), OUTRIDER_SUMS(5),
        OUTRIDER_SUMS(6), OUTRIDER_SUMS(7)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(rows)
      : "memory");
}

OUTRIDER_DEVICE void multiply_warpgroup(std::array<Sums, 16>& s, const Fragment& a, std::uint64_t rows) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,"
      "%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,"
      "%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, 1, 1, 1, 0;"
      : OUTRIDER_SUMS(0), OUTRIDER_SUMS(1), OUTRIDER_SUMS(2), OUTRIDER_SUMS(3), OUTRIDER_SUMS(4), OUTRIDER_SUMS(5),
        OUTRIDER_SUMS(6), OUTRIDER_SUMS(7), OUTRIDER_SUMS(8), OUTRIDER_SUMS(9), OUTRIDER_SUMS(10), OUTRIDER_SUMS(11),
        OUTRIDER_SUMS(12), OUTRIDER_SUMS(13), OUTRIDER_SUMS(14), OUTRIDER_SUMS(15)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(rows)
      : "memory");
}

#undef OUTRIDER_SUMS

#else  // never launched on other cards

OUTRIDER_DEVICE void begin_warpgroup() {}
OUTRIDER_DEVICE void commit_warpgroup() {}
template <int Unfinished>
OUTRIDER_DEVICE void wait_for_warpgroup() {}
OUTRIDER_DEVICE void multiply_warpgroup(auto& /*s*/, const Fragment& /*a*/, std::uint64_t /*rows*/) { __trap(); }

#endif

// Multiplies with block `block` of 32 columns, from slabs of rows in that layout. With `Warpgroups` it only starts to.
template <bool Warpgroups, std::size_t Groups>
OUTRIDER_DEVICE void multiply_block(std::array<Sums, Groups>& sums, const std::array<Fragment, 2>& weights,
                                    const std::byte* slabs, int block) {
  constexpr int kRowBytes = kSlab * sizeof(half);
  const int slab_offset = block / 2 * static_cast<int>(Groups) * kGroupRows * kRowBytes;
  if constexpr (Warpgroups) {
    const int offset = slab_offset + block % 2 * kRowBytes / 2;
    multiply_warpgroup(sums, weights[0], describe_rows(shared_address(slabs), offset));
    multiply_warpgroup(sums, weights[1], describe_rows(shared_address(slabs), offset + 32));
  } else {
    const int lane = lane_index();
    const std::byte* own = slabs + slab_offset + lane % 8 * kRowBytes + ((block % 2 * 4 + lane / 8) ^ (lane % 8)) * 16;
#pragma unroll
    for (std::size_t n = 0; n < Groups; ++n) {
      const Fragment x = load_matrices(own + n * kGroupRows * kRowBytes);
      multiply(sums[n], weights[0], x[0], x[1]);
      multiply(sums[n], weights[1], x[2], x[3]);
    }
  }
}

// Keeps the compiler from moving a use of the sums across wait_for_warpgroup().
template <std::size_t Groups>
OUTRIDER_DEVICE void pin(std::array<Sums, Groups>& sums) {
#pragma unroll
  for (std::size_t i = 0; i < 4 * Groups; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

}  // namespace outrider::ops::cuda

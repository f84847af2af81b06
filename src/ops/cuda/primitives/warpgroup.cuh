// Hopper's WGMMA, m64nNk16: four warps multiply 64 weight rows from registers with 32 to 128 input rows in shared
// memory. Those rows are K-major slabs of 128 bytes with the 128-byte swizzle, and start at a multiple of 1,024 bytes.
#pragma once

#include "ops/cuda/primitives/instructions.cuh"

namespace outrider::ops::cuda {

// The matrix descriptor of 16 columns of such rows, `offset` bytes past the shared address.
OUTRIDER_DEVICE std::uint64_t describe_rows(Word address, int offset) {
  constexpr std::uint64_t kLayout = std::uint64_t{1} << 62 | std::uint64_t{1024 / 16} << 32;
  return kLayout | (((address & 0x3ffff) >> 4) + (offset / 16 + (1U << 16)));
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

OUTRIDER_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

OUTRIDER_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Unfinished>
OUTRIDER_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Unfinished) : "memory");
}

// A whole warpgroup calls these two. The first waits for registers that other warpgroups of its block have given up.
template <int Registers>
OUTRIDER_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
OUTRIDER_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

// clang-format off
#define OUTRIDER_4(n) "+f"(s[n][0]), "+f"(s[n][1]), "+f"(s[n][2]), "+f"(s[n][3])
#define OUTRIDER_16(n) OUTRIDER_4(n), OUTRIDER_4((n) + 1), OUTRIDER_4((n) + 2), OUTRIDER_4((n) + 3)
#define OUTRIDER_TO_15 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define OUTRIDER_TO_31 OUTRIDER_TO_15 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define OUTRIDER_TO_63 OUTRIDER_TO_31 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                                      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define OUTRIDER_WGMMA(N, operands, ...)                                                                  \
  OUTRIDER_DEVICE void wgmma(std::array<Sums, (N) / 8>& s, const Fragment& a, std::uint64_t rows) {       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" operands ", 1, 1, 1, 0;"      \
                 : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(rows) : "memory");       \
  }
OUTRIDER_WGMMA(32, OUTRIDER_TO_15 "}, {%16,%17,%18,%19}, %20", OUTRIDER_16(0))
OUTRIDER_WGMMA(64, OUTRIDER_TO_31 "}, {%32,%33,%34,%35}, %36", OUTRIDER_16(0), OUTRIDER_16(4))
OUTRIDER_WGMMA(128, OUTRIDER_TO_63 "}, {%64,%65,%66,%67}, %68",
               OUTRIDER_16(0), OUTRIDER_16(4), OUTRIDER_16(8), OUTRIDER_16(12))
// clang-format on

#else  // never launched on other cards

OUTRIDER_DEVICE void wgmma_fence() {}
OUTRIDER_DEVICE void wgmma_commit() {}
template <int Unfinished>
OUTRIDER_DEVICE void wgmma_wait() {}
template <int Registers>
OUTRIDER_DEVICE void take_registers() {}
template <int Registers>
OUTRIDER_DEVICE void give_up_registers() {}
OUTRIDER_DEVICE void wgmma(auto& /*s*/, const Fragment& /*a*/, std::uint64_t /*rows*/) { __trap(); }

#endif

// Multiplies with columns 32 * `block` onwards of the slabs. With `Wgmma` it only issues the instructions.
template <bool Wgmma, std::size_t Groups>
OUTRIDER_DEVICE void multiply_block(std::array<Sums, Groups>& sums, const std::array<Fragment, 2>& weights,
                                    const std::byte* slabs, int block) {
  constexpr int kRowBytes = kSlab * sizeof(half);
  const int slab_offset = block / 2 * static_cast<int>(Groups) * kGroupRows * kRowBytes;
  if constexpr (Wgmma) {
    const int offset = slab_offset + block % 2 * kRowBytes / 2;
    wgmma(sums, weights[0], describe_rows(shared_address(slabs), offset));
    wgmma(sums, weights[1], describe_rows(shared_address(slabs), offset + 32));
  } else {
    const int lane = lane_index();
    const std::byte* own = slabs + slab_offset + lane % 8 * kRowBytes + ((block % 2 * 4 + lane / 8) ^ (lane % 8)) * 16;
#pragma unroll
    for (std::size_t n = 0; n < Groups; ++n) {
      const Fragment x = ldmatrix(own + n * kGroupRows * kRowBytes);
      mma(sums[n], weights[0], x[0], x[1]);
      mma(sums[n], weights[1], x[2], x[3]);
    }
  }
}

// Keeps the compiler from moving a use of the accumulators across wgmma_wait().
template <std::size_t Groups>
OUTRIDER_DEVICE void pin(std::array<Sums, Groups>& sums) {
#pragma unroll
  for (std::size_t i = 0; i < 4 * Groups; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

}  // namespace outrider::ops::cuda

// Thin wrappers of the PTX instructions that the kernels use: PDL, cp.async, mbarriers, TMA and MMA. They go through
// cuda::ptx where CUDA 12.8 has the instruction. Asynchronous copies need addresses aligned to 16 bytes, or to a word.
#pragma once

#include <cuda_fp16.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cuda/ptx>

#include "ops/sum_order.h"
#include "ops/tiles/layout.h"

#define OUTRIDER_DEVICE __device__ __forceinline__
#define OUTRIDER_FROM_SM90(...) NV_IF_TARGET(NV_PROVIDES_SM_90, (__VA_ARGS__))

namespace outrider::ops::cuda {

namespace ptx = ::cuda::ptx;

using Word = std::uint32_t;
using Fragment = std::array<Word, 4>;  // a lane's part of an MMA's A operand: 16 x 16 FP16 or 16 x 32 INT8
using Sums = std::array<float, 4>;     // lane 4g + t's accumulators: rows g, g + 8 by columns 2t, 2t + 1

inline constexpr Word kAllLanes = 0xffffffffU;

OUTRIDER_DEVICE Sums to_sums(const float4& x) { return {x.x, x.y, x.z, x.w}; }
OUTRIDER_DEVICE float4 to_float4(const Sums& s) { return {s[0], s[1], s[2], s[3]}; }

OUTRIDER_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
OUTRIDER_DEVICE int thread_count() { return static_cast<int>(blockDim.x); }
OUTRIDER_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
OUTRIDER_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }
// Only whole warps may call this. The shuffle tells the compiler that all lanes agree, so it uses uniform registers.
OUTRIDER_DEVICE int warp_index() { return __shfl_sync(kAllLanes, thread_index() / kWarp, 0); }
OUTRIDER_DEVICE int warp_count() { return thread_count() / kWarp; }

// Stops the compiler from working out early what follows from `value`, and holding it in registers through a hot loop.
OUTRIDER_DEVICE int not_hoisted(int value) {
  asm volatile("mov.b32 %0, %0;" : "+r"(value));
  return value;
}

OUTRIDER_DEVICE int lane_not_hoisted() { return not_hoisted(thread_index()) & (kWarp - 1); }

OUTRIDER_DEVICE std::byte* dynamic_shared() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

template <class T>
OUTRIDER_DEVICE T& at(void* address) {
  return *static_cast<T*>(address);
}

template <class T>
OUTRIDER_DEVICE const T& at(const void* address) {
  return *static_cast<const T*>(address);
}

// Unlike __syncthreads(), the block's warps may reach it in different branches.
OUTRIDER_DEVICE void meet_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

// With PDL, the next kernel may start once all blocks have called this. It then fetches its weights.
OUTRIDER_DEVICE void pdl_trigger() {
  OUTRIDER_FROM_SM90(asm volatile("griddepcontrol.launch_dependents;" : : : "memory");)
}

// With PDL, this returns once the previous kernel has ended and its writes are visible.
OUTRIDER_DEVICE void pdl_wait() { OUTRIDER_FROM_SM90(asm volatile("griddepcontrol.wait;" : : : "memory");) }

// A kernel's arguments arrive in the constant cache a line at a time, on first use. Touching them all at the start
// takes those misses off the path that follows pdl_wait().
template <class Arguments>
OUTRIDER_DEVICE void touch_arguments(const Arguments& arguments) {
  constexpr int kLine = 64;
  constexpr int kLines = ceil_div(sizeof(Arguments), kLine);
  const Word word = reinterpret_cast<const Word*>(&arguments)[thread_index() / kWarp % kLines * (kLine / 4)];
  if (word == 0x7fedcba9U) __nanosleep(0);  // any use will do
}

OUTRIDER_DEVICE Word cycle_count() { return static_cast<Word>(clock()); }

OUTRIDER_DEVICE void sleep_until(Word cycle) {
  constexpr int kNapNanoseconds = 32;
  while (static_cast<int>(cycle - cycle_count()) > 0) __nanosleep(kNapNanoseconds);
}

// A whole warp prefetches a range into L2. The range is aligned to 16 bytes.
OUTRIDER_DEVICE void prefetch(const std::byte* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (lane_index() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#else
  for (int offset = lane_index() * 128; offset < bytes; offset += kWarp * 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(from + offset));
  }
#endif
}

OUTRIDER_DEVICE Word shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

OUTRIDER_DEVICE void cp_async(void* to_shared, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to_shared)), "l"(from) : "memory");
}

OUTRIDER_DEVICE void cp_async_word(void* to_shared, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to_shared)), "l"(from) : "memory");
}

OUTRIDER_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Unfinished>
OUTRIDER_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Unfinished) : "memory");
}

// Kernels name an mbarrier by its 32-bit shared address.
OUTRIDER_DEVICE auto barrier_at(Word address) { return static_cast<std::uint64_t*>(__cvta_shared_to_generic(address)); }

// Makes this thread's writes to shared memory visible to TMA and WGMMA.
OUTRIDER_DEVICE void fence_async_proxy() { OUTRIDER_FROM_SM90(ptx::fence_proxy_async(ptx::space_shared);) }

OUTRIDER_DEVICE void init_barrier(Word barrier, int arrivals) {
  ptx::mbarrier_init(barrier_at(barrier), arrivals);
  fence_async_proxy();
}

OUTRIDER_DEVICE void arrive(Word barrier) { ptx::mbarrier_arrive(barrier_at(barrier)); }

OUTRIDER_DEVICE void discard_barrier(Word barrier) {
  asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier once this thread's earlier cp.async copies have ended.
OUTRIDER_DEVICE void cp_async_arrive(Word barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// With the loop in C++, around ptx::mbarrier_try_wait_parity(), the half-occupancy kernels spill more registers.
OUTRIDER_DEVICE void wait_for_phase(Word barrier, Word parity) {
#if __CUDA_ARCH__ >= 900
#define OUTRIDER_POLL "mbarrier.try_wait"
#else
#define OUTRIDER_POLL "mbarrier.test_wait"
#endif
  asm volatile("{ .reg .pred done;\nagain: " OUTRIDER_POLL
               ".parity.shared.b64 done, [%0], %1;\n@!done bra again; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
#undef OUTRIDER_POLL
}

// The next four serve TMA, and no plan reaches them before compute capability 9.
OUTRIDER_DEVICE bool elect_lane() {
  int elected = 0;
  OUTRIDER_FROM_SM90(asm volatile("{ .reg .pred p;\nelect.sync _|p, -1;\nselp.b32 %0, 1, 0, p; }" : "=r"(elected));)
  return elected != 0;
}

OUTRIDER_DEVICE void expect_bytes([[maybe_unused]] Word barrier, [[maybe_unused]] int bytes) {
  OUTRIDER_FROM_SM90(
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier_at(barrier), bytes);)
}

OUTRIDER_DEVICE void tma_load([[maybe_unused]] void* to_shared, [[maybe_unused]] const void* from,
                              [[maybe_unused]] int bytes, [[maybe_unused]] Word barrier) {
  OUTRIDER_FROM_SM90(
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to_shared, from, bytes, barrier_at(barrier));)
}

// The bytes are the first to leave L2, since a step uses a weight once.
OUTRIDER_DEVICE void tma_load_evict_first([[maybe_unused]] void* to_shared, [[maybe_unused]] const void* from,
                                          [[maybe_unused]] int bytes, [[maybe_unused]] Word barrier) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy; }" ::
          "r"(shared_address(to_shared)),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
#endif
}

OUTRIDER_DEVICE void mma(Sums& sums, const Fragment& a, Word b0, Word b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

OUTRIDER_DEVICE std::array<int, 4> mma_int8(const Fragment& a, Word b0, Word b1, std::array<int, 4> dots = {}) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  return dots;
}

// Loads four 8 x 8 FP16 matrices from shared memory. Lane 8m + r points at row r of matrix m.
OUTRIDER_DEVICE Fragment ldmatrix(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}

OUTRIDER_DEVICE Fragment ldmatrix_transposed(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}

OUTRIDER_DEVICE half2 as_halves(Word word) { return at<half2>(&word); }
OUTRIDER_DEVICE Word as_word(half2 halves) { return at<Word>(&halves); }

// The conversion saturates, since one infinity in a KV cache page would spoil the requests that use the page later.
OUTRIDER_DEVICE Word pack_halves(float low, float high) {
  Word word = 0;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

OUTRIDER_DEVICE half to_half(float value) { return __low2half(as_halves(pack_halves(value, 0))); }

// Makes two neighbouring accumulators into the A operand of the next MMA.
OUTRIDER_DEVICE Fragment to_fragment(const Sums& left, const Sums& right) {
  return {pack_halves(left[0], left[1]), pack_halves(left[2], left[3]), pack_halves(right[0], right[1]),
          pack_halves(right[2], right[3])};
}

}  // namespace outrider::ops::cuda

// What the launch plans know of a GPU. None of it may change a bit of a result (see ops/sum_order.h).
#pragma once

namespace outrider::ops::cuda {

struct Card {
  int sm_count = 0;
  int reserved_sms = 0;  // further SMs, which run the prefetch kernel of offloaded experts
  int l2_bytes = 0;
  int shared_bytes = 0;         // the most shared memory that one block may have
  int cycles_per_kilobyte = 0;  // SMs that load no faster than this leave DRAM room to answer other loads quickly
  bool has_pdl = false;         // programmatic dependent launch: a kernel may start before the previous one ends
  bool has_wgmma = false;
  bool has_tma = false;
  bool always_large_m = false;  // see CudaOptions
  bool pairs_kernels = true;    // half-occupancy kernels keep to half the shared memory, however short their rings
  bool serial_streams = false;  // streams may take turns, so a kernel that waits for work would hold up the steps

  // This is a little under half of an SM's shared memory; Context::spread() says why.
  [[nodiscard]] int half_shared_bytes() const { return (shared_bytes - (3 << 10)) / 2; }
};

}  // namespace outrider::ops::cuda

// A CPU expert job: how the GPU hands some of a layer's missing experts to the CPU, in the middle of a step.
//
// The planning kernel writes the job to pinned host memory. A fence would queue behind all the weights that are
// crossing the bus, so instead each aligned 8-byte word carries the job's sequence number (`seqno`), and the reader
// polls it. The CPU writes the results and then that number. The down kernel waits for it once it has done all else.
// One job is under way at a time. Fields with different writers are 128 bytes apart.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "ops/offload/cache_policy.h"

namespace outrider::ops {

// In a larger step each expert has so many rows that fetching it is quicker than the CPU's product.
inline constexpr int kMostCpuJobRows = 64;
inline constexpr int kMostCpuJobItems = kMostCpuJobRows * kMaxActiveExperts;
// The best share for the CPU changes with a step's rows, so each power of two has its own.
inline constexpr int kCpuShares = std::bit_width(unsigned{kMostCpuJobRows});

// One row's choice of one expert.
struct CpuJobItem {
  std::int16_t expert;
  std::int8_t row;
  std::int8_t warm_index;  // the expert's place in Prediction::warmed, or kMostWarmed
};

// The CPU's part of a layer's Prediction, in one word so that it needs no seqno.
class WarmHint {
 public:
  WarmHint() = default;
  constexpr explicit WarmHint(const Prediction& prediction)
      : bits_(prediction.layer << kCountBits | prediction.warmed_count) {
    for (int i = 0; i < Prediction::kMostWarmed; ++i) {
      bits_ = bits_ << kExpertBits | (i < prediction.warmed_count ? prediction.warmed[i] : 0);
    }
  }

  [[nodiscard]] int layer() const { return static_cast<int>(bits_ >> (kListBits + kCountBits)); }
  [[nodiscard]] int count() const { return static_cast<int>(bits_ >> kListBits & ((1 << kCountBits) - 1)); }
  [[nodiscard]] int expert(int i) const {
    return static_cast<int>(bits_ >> (kListBits - (i + 1) * kExpertBits) & (kMaxExperts - 1));
  }
  bool operator==(const WarmHint&) const = default;

 private:
  static constexpr int kExpertBits = std::countr_zero(unsigned{kMaxExperts});
  static constexpr int kListBits = Prediction::kMostWarmed * kExpertBits;
  static constexpr int kCountBits = 3;

  std::uint64_t bits_ = 0;
};

// A value and its job's sequence number, which cross the bus in one piece.
template <class Value>
struct alignas(8) Sequenced {
  Value value;
  std::uint32_t seqno;
};

struct CpuJobHeader {
  std::int16_t layer;
  std::int16_t count;
};

// The mailbox, in host memory.
struct CpuJob {
  alignas(128) Sequenced<CpuJobHeader> header;
  std::array<Sequenced<CpuJobItem>, kMostCpuJobItems> items;
  alignas(128) std::uint32_t done_seqno;
  alignas(128) WarmHint hint;
};

// What the GPU remembers of the job, in its own memory.
struct CpuJobRecord {
  std::uint32_t seqno;                        // it rises with every layer that might send a CPU job
  int count;                                  // 0 if this layer sent none
  std::array<int, kMostCpuJobItems> choices;  // each item's index in the step's Routing
  alignas(128) std::uint32_t watched_seqno;   // the last job for which a thread block has begun to poll the host
  alignas(128) std::uint32_t done_seqno;
};

// What kernels are given; `record` is null where the CPU takes no part.
struct CpuJobLink {
  CpuJobRecord* record = nullptr;
  float* cpu_share = nullptr;  // for steps of about this size
  CpuJob* cpu_job = nullptr;
  Sequenced<std::uint32_t>* inputs = nullptr;  // the step's 8-bit activations, on the host
  const float* results = nullptr;              // [items, width], on the host
};

}  // namespace outrider::ops

// How a GPU hands some of a layer's missing experts to the CPU, in the middle of a step.
//
// The planning kernel writes a CPU job to host memory. A fence would queue behind all that is crossing the bus, so each
// word carries the CPU job's seqno instead. The CPU writes the results and then the seqno. The down kernel waits for
// that when it has done all else. One CPU job is under way at a time.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "ops/offload/cache_policy.h"

namespace outrider::ops {

// With more rows each expert has so many that the CPU is no help.
inline constexpr int kMostCpuJobRows = 64;
inline constexpr int kMostCpuJobItems = kMostCpuJobRows * kMaxActiveExperts;

struct CpuJobItem {
  std::int16_t expert;
  std::int8_t row;
  std::int8_t guess;  // the expert's place in Prediction::warmed, or kMostWarmed
};

// The CPU's part of a layer's Prediction, in one word so that it needs no seqno.
class WarmHint {
 public:
  WarmHint() = default;
  constexpr explicit WarmHint(const Prediction& guesses) : bits_(guesses.layer << kCountBits | guesses.warmed_count) {
    for (int i = 0; i < Prediction::kMostWarmed; ++i) {
      bits_ = bits_ << kExpertBits | (i < guesses.warmed_count ? guesses.warmed[i] : 0);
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

// It crosses the bus in one piece.
template <class Value>
struct alignas(8) Sequenced {
  Value value;
  std::uint32_t seqno;
};

struct CpuJobHeader {
  std::int16_t layer;
  std::int16_t count;
};

// In host memory.
struct CpuJob {
  alignas(128) Sequenced<CpuJobHeader> header;
  std::array<Sequenced<CpuJobItem>, kMostCpuJobItems> items;
  alignas(128) std::uint32_t done_seqno;
  alignas(128) WarmHint warning;
};

// On the device.
struct CpuJobRecord {
  std::uint32_t seqno;                        // it rises with every layer that might send a CPU job
  int count;                                  // 0 if this layer sent none
  std::array<int, kMostCpuJobItems> choices;  // of the items, as Routing numbers them
  alignas(128) std::uint32_t watched_seqno;   // the last for which a block has begun to watch the host
  alignas(128) std::uint32_t done_seqno;
};

// For the kernels; `record` is null where the CPU takes no part.
struct CpuJobLink {
  CpuJobRecord* record = nullptr;
  float* cpu_share = nullptr;  // for steps of about this size
  CpuJob* cpu_job = nullptr;
  Sequenced<std::uint32_t>* inputs = nullptr;  // the step's rounded rows, on the host
  const float* results = nullptr;              // [items, width], on the host
};

}  // namespace outrider::ops

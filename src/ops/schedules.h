// Choices that change only an operator's speed.
#pragma once

#include "formats/weight_type.h"

namespace outrider::ops {

// The routed experts' two GPU kernels each have a half-occupancy variant, which runs in steps of up to this many rows.
struct Crossovers {
  int gate_up_rows = 4;
  int down_rows = 8;

  bool operator==(const Crossovers&) const = default;
};

// What was measured for routed matrices of one type.
struct TunedCodec {
  WeightType type = WeightType::F32;
  Crossovers crossovers;

  bool operator==(const TunedCodec&) const = default;
};

}  // namespace outrider::ops

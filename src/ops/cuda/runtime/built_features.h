// Finds out which of Hopper's instructions the kernels may use.
#pragma once

#include <optional>

namespace outrider::ops::cuda {

// What the code that the driver chose for the current card was compiled with. That may be less than the card has, since
// a newer card also runs the PTX of an older one.
struct BuiltFeatures {
  bool capability_9 = false;  // PDL and TMA
  bool warpgroups = false;
};

// The result is empty if this build has no code that the card can run.
std::optional<BuiltFeatures> built_features();

}  // namespace outrider::ops::cuda

#pragma once

#include <optional>

namespace outrider::ops::cuda {

// What the code that the driver chose for the current card was compiled with. That may be less than the card has,
// since a newer card also runs the PTX of an older one.
struct BuiltFeatures {
  bool capability_9 = false;  // dependent launch and bulk copies
  bool warpgroups = false;
};

// Empty if this build has no code that the card can run.
std::optional<BuiltFeatures> built_features();

}  // namespace outrider::ops::cuda

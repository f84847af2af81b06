// Times the expert operator on one layer's weights, under routings of its own making.
#pragma once

#include <vector>

#include "cli/tune/crossovers.h"
#include "model/checkpoint/checkpoint.h"
#include "ops/device.h"

namespace outrider::cli {

inline constexpr int kMostTimedRows = 128;

// Times 1, 2, 4... kMostTimedRows rows under every routing. The device must have no CUDA graph yet.
std::vector<ExpertTiming> time_experts(ops::Device& device, const Checkpoint& checkpoint, int layer, int repeat);

}  // namespace outrider::cli

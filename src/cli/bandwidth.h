// How fast a device moves bytes, each the best of a few passes, in bytes a second.
#pragma once

#include "ops/device.h"

namespace outrider::cli {

// Of a large copy in its own memory, counting reads and writes.
double copy_bandwidth(ops::Device& device);

// From locked host memory to a GPU.
double bus_bandwidth(ops::Device& gpu);

}  // namespace outrider::cli

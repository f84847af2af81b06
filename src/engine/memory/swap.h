#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "engine/memory/request_memory.h"
#include "ops/device.h"

namespace outrider {

// A paused request in host memory. The copies that fill or read it share it with the request.
struct Swap {
  ops::Buffer data;  // the state, and then the pages
  std::size_t pages = 0;
  int tree_rows = 0;                    // of the state that it left
  int jobs = 0;                         // under way, in either direction
  std::string error;                    // of any of them
  std::optional<StateBlock> abandoned;  // by a request that ended on its way back
};

}  // namespace outrider

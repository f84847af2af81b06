#pragma once

#include <cstddef>

#include "engine/memory/request_memory.h"
#include "engine/speculator.h"
#include "model/model.h"

namespace outrider {

// Runs the largest steps, after which a GPU needs no more scratch memory.
void settle_scratch(Model& model, ops::Device& device, const RequestStateLayout& layout);

// Runs made-up steps in at most about `room` bytes, which it gives back. The planner gets its first costs, and the
// common steps get their CUDA graphs.
void warm_up(Model& model, ops::Device& device, const RequestStateLayout& layout, std::size_t room, int max_requests,
             Speculator& speculator);

}  // namespace outrider

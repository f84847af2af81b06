// The memory plan of a dense model that shares the GPU with its KV cache. See model/streamed_weights.h.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "engine/startup/memory_plan.h"
#include "model/model.h"
#include "ops/page_space.h"

namespace outrider {

// Every byte that a request's state or a prompt's scratch takes from the matrices crosses the bus in every step.
inline constexpr int kRequestsBesideStreaming = 2;
inline constexpr int kStreamedPrefillRows = 512;

// What a model that could be streamed must have beside its weights, for them to stay on the GPU for good.
std::size_t unstreamed_memory(const MemoryFacts& facts, const EngineOptions& options);

// Settles the context and the KV cache's size in `options`, and gives the bytes of the block that matrices and pages
// share. Throws ops::OutOfMemory if the GPU or the host cannot hold its part.
std::size_t plan_streaming(const MemoryFacts& facts, const StreamPlan& matrices, EngineOptions& options,
                           std::vector<std::string>& notes);

// Reads the large matrices, and records in `facts` and `options` what they have left.
ops::PageSpace& load_streamed(Model& model, ops::Device& device, const StreamPlan& matrices, MemoryFacts& facts,
                              EngineOptions& options, std::vector<std::string>& notes);

}  // namespace outrider

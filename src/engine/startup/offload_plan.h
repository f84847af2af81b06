// The memory plan of a mixture of experts that shares the GPU with its KV cache. See ops/offload.h.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "engine/startup/memory_plan.h"
#include "ops/offload.h"

namespace outrider {

// Experts are offloaded rather than leave a default context shorter than this, and they give way for it.
inline constexpr int kAmpleContext = 131'072;
inline constexpr int kRequestsBesideExperts = 4;  // by default

// What a model whose experts could be offloaded must have beside its weights, for them to stay on the GPU.
std::size_t resident_memory(const MemoryFacts& facts, const EngineOptions& options);

// Settles the context and the KV cache's size in `options`, and gives experts all that requests' states leave. With
// `fixed_cache`, the KV cache lies outside their block.
ops::ExpertBudget plan_experts(const MemoryFacts& facts, const ops::ExpertSizes& sizes, bool fixed_cache,
                               EngineOptions& options, std::vector<std::string>& notes);

// Reads the experts, and records in `facts` and `options` what they have left. Adds a note for whatever makes them
// slower. Returns the bytes of their block that are planned for pages.
std::size_t load_experts(ops::Device& device, int experts_in_a_layer, bool fixed_cache, MemoryFacts& facts,
                         EngineOptions& options, std::vector<std::string>& notes);

}  // namespace outrider

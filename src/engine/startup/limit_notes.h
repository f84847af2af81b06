// The start-up notes that state a limit. Each rank notes its own, and only the tightest holds.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "engine/startup/memory_plan.h"

namespace outrider {

std::string shorter_context(const MemoryFacts& facts, int context);
std::string shorter_chunks(int prefill_rows);
std::string fewer_requests(const MemoryFacts& facts, const EngineOptions& options, int requests);
std::string sparing_requests(std::string_view weights, int requests);

// Removes the notes of the limits of `own` that `common` lowers. The rank that set such a limit keeps its note.
void withdraw_looser_limits(const MemoryFacts& facts, const EngineOptions& options, const MemoryPlan& own,
                            const MemoryPlan& common, std::vector<std::string>& notes);

}  // namespace outrider

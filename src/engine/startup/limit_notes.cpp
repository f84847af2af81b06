#include "engine/startup/limit_notes.h"

#include <fmt/format.h>

#include "engine/memory/request_memory.h"

namespace outrider {

std::string shorter_context(const MemoryFacts& facts, int context) {
  return fmt::format("the context is {} tokens, not the model's {}, to fit in memory; --ctx sets it", context,
                     facts.model_context);
}

std::string shorter_chunks(int prefill_rows) {
  return fmt::format("prompts are read {} tokens at a time, to fit in memory", prefill_rows);
}

std::string fewer_requests(const MemoryFacts& facts, const EngineOptions& options, int requests) {
  return fmt::format("at most {} requests run at once, not {}: each needs {} of its own", requests,
                     options.max_requests.value_or(kUsualRequests), format_bytes(facts.state));
}

std::string sparing_requests(std::string_view weights, int requests) {
  return fmt::format("to leave room for {}, requests run {} at a time (--max-requests)", weights, requests);
}

void withdraw_looser_limits(const MemoryFacts& facts, const EngineOptions& options, const MemoryPlan& own,
                            const MemoryPlan& common, std::vector<std::string>& notes) {
  if (common.context_tokens < own.context_tokens) std::erase(notes, shorter_context(facts, own.context_tokens));
  if (common.max_requests < own.max_requests) {
    std::erase(notes, fewer_requests(facts, options, own.max_requests));
    std::erase(notes, sparing_requests("experts", options.requests_at_once()));
  }
}

}  // namespace outrider

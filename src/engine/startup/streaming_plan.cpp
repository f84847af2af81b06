#include "engine/startup/streaming_plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "engine/memory/request_memory.h"
#include "engine/startup/limit_notes.h"
#include "engine/startup/shared_block.h"
#include "model/streamed_weights.h"
#include "ops/cpu/machine.h"

namespace outrider {
namespace {

// Matrices give way rather than leave a shorter default context, which a coding agent's prompt would nearly fill.
constexpr int kLeastResidentContext = 32'768;
// A longer one would move nearly the whole model to the host.
constexpr int kStreamedContext = 65'536;
constexpr std::size_t kBlockAlignment = 256;

// The fewest bytes of the block that the matrices hold, if the host keeps copies of at most `host`.
std::size_t least_held(const StreamPlan& matrices, std::size_t host) {
  const auto fits = [&](const StreamPlan::Level& level) { return level.streamed_bytes <= host; };
  return std::prev(std::ranges::partition_point(matrices.levels(), fits))->held;
}

}  // namespace

std::size_t unstreamed_memory(const MemoryFacts& facts, const EngineOptions& options) {
  if (options.context_tokens || options.cache_tokens) return least_memory(facts, options);
  const std::size_t pages = pages_for(std::min(facts.model_context, kLeastResidentContext)) * facts.page;
  return facts.state + pages / kContextShare.parts * kContextShare.in;
}

std::size_t plan_streaming(const MemoryFacts& facts, const StreamPlan& matrices, EngineOptions& options,
                           std::vector<std::string>& notes) {
  const std::size_t all = facts.available + matrices.largest_matrix();  // see StreamedWeights::stand_in()
  const std::size_t on_gpu = matrices.levels().back().held;
  const std::size_t host = less(std::min(facts.host_free, facts.host_total), kHostHeadroom);
  const std::size_t pinned = std::min(host, matrices.levels().back().streamed_bytes);
  const std::size_t block = block_bytes(facts, options, all, on_gpu, pinned) / kBlockAlignment * kBlockAlignment;
  const std::size_t spare = less(block, least_held(matrices, host));
  if (!options.context_tokens) {
    const int fits = std::clamp(tokens_in(spare, facts), kShortContext, kStreamedContext);
    options.context_tokens = std::min(facts.model_context, options.cache_tokens.value_or(fits));
    if (options.context_tokens < facts.model_context) notes.push_back(shorter_context(facts, *options.context_tokens));
  }
  options.cache_tokens = options.cache_tokens.value_or(*options.context_tokens);
  const std::size_t pages = pages_for(*options.cache_tokens) * facts.page;
  const std::size_t bytes = std::max(block, on_gpu + pages);
  if (const std::size_t copies = matrices.levels()[matrices.first_within(bytes - pages)].streamed_bytes;
      copies > host) {
    throw ops::OutOfMemory(fmt::format(
        "{} of the model do not fit on {}, and the host has only {} for them; take a smaller file or a shorter --ctx",
        format_bytes(copies), facts.device, format_bytes(host)));
  }
  return bytes;
}

ops::PageSpace& load_streamed(Model& model, ops::Device& device, const StreamPlan& matrices, MemoryFacts& facts,
                              EngineOptions& options, std::vector<std::string>& notes) {
  const ops::Buffer rooms = hold_rooms(device, facts, options, notes);
  facts.host_free = ops::cpu::usable_memory().free;
  const std::size_t block = plan_streaming(facts, matrices, options, notes);
  const std::size_t pages = pages_for(options.cache_tokens.value()) * facts.page;
  StreamedWeights& weights =
      model.load_streamed(block, pages, dynamic_cast<ops::CopyStreams&>(device).open_copy_stream());
  const std::size_t embedding = facts.streaming.on_host;
  facts.streaming = {.block = block,
                     .least = weights.streamed_bytes(),
                     .most = weights.host_bytes(),
                     .on_host = embedding + weights.host_bytes(),
                     .pinned = embedding + weights.pinned_bytes()};
  share_host_memory(facts, weights.host_bytes(), options);
  if (weights.streamed_bytes() > 0) {
    notes.push_back(fmt::format("{} of the model cross the bus in every step; a file that much smaller is far quicker",
                                format_bytes(weights.streamed_bytes())));
  }
  if (weights.pinned_bytes() < weights.host_bytes()) {
    notes.push_back(fmt::format("only {} of the {} that may cross the bus could be pinned, so the rest is slower",
                                format_bytes(weights.pinned_bytes()), format_bytes(weights.host_bytes())));
  }
  return weights;
}

}  // namespace outrider

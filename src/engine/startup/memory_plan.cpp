#include "engine/startup/memory_plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "engine/memory/request_memory.h"
#include "engine/startup/limit_notes.h"

namespace outrider {
namespace {

constexpr std::size_t kMostDeviceSnapshots = 32;  // by default
constexpr std::size_t kMostHostSnapshots = 96;
constexpr std::size_t kMostSnapshots = 1024;  // the prefix cache searches them one by one
constexpr std::size_t kMostPages = std::numeric_limits<int>::max() / ops::kPageTokens - 1;

// The defaults take these shares of the memory that is still unplanned at their turn.
constexpr Share kDeviceSnapshotShare{1, 8};
constexpr Share kHostPrefixShare{1, 4};    // of all the host's memory
constexpr Share kSharedMemoryShare{1, 4};  // for each optional use of memory that the rest of the machine needs too
// By default, requests beyond kUsualRequests take a share of what the KV cache has beyond an ample size, or a trifle of
// all of it.
constexpr std::size_t kAmpleCacheBytes = std::size_t{16} << 30;
constexpr Share kCrowdShare{1, 2};
constexpr Share kTrifle{1, 32};

std::size_t state_bytes(const MemoryFacts& facts, int requests) {
  const int crowd = std::max(0, requests - kUsualRequests);
  return requests * facts.state - (crowd - (crowd + kCrowdSharing - 1) / kCrowdSharing) * facts.pending;
}

int least_context(const MemoryFacts& facts, const EngineOptions& options) {
  return options.context_tokens.value_or(std::min(facts.model_context, kShortContext));
}

int plan_context(const MemoryFacts& facts, const EngineOptions& options, std::vector<std::string>& notes) {
  if (options.context_tokens) return *options.context_tokens;
  const std::size_t pages = std::min(kContextShare.of(facts.available - facts.state) / facts.page, kMostPages);
  const int fits = std::max(static_cast<int>(pages) * ops::kPageTokens, least_context(facts, options));
  const int context = std::min({facts.model_context, fits, options.cache_tokens.value_or(fits)});
  if (context < facts.model_context) notes.push_back(shorter_context(facts, context));
  return context;
}

// On a CPU or a GB10 both kinds of snapshot would be in one memory, so there is only the host's kind. For the same
// reason, pages get a share of it only if its size is given.
void plan_snapshots(const MemoryFacts& facts, const EngineOptions& options, std::size_t room, MemoryPlan& plan) {
  const auto grant = [](std::optional<std::size_t> asked, std::size_t usual, std::size_t limit) {
    if (asked > limit) {
      throw ops::OutOfMemory(fmt::format("the prefix cache cannot have {}: only {} is left for it",
                                         format_bytes(*asked), format_bytes(limit)));
    }
    return asked.value_or(usual);
  };
  const std::size_t usual = facts.own_memory ? kHostPrefixShare.of(facts.host_total) : kSharedMemoryShare.of(room);
  const std::size_t host =
      grant(options.prefix_host_bytes, std::min(usual, kMostHostBytes), facts.own_memory ? facts.host_total : room);
  if (facts.snapshot == 0) {
    const bool off = options.prefix_host_bytes == 0 && (options.prefix_device_bytes == 0 || !facts.own_memory);
    plan.host_snapshots = off ? 0 : kMostHostSnapshots;
  } else {
    const auto count = [&](std::size_t bytes, bool asked, std::size_t most) {
      return static_cast<int>(std::min(bytes / facts.snapshot, asked ? kMostSnapshots : most));
    };
    if (facts.own_memory) {
      const std::size_t most = std::min(std::size_t{2} * options.requests_at_once(), kMostDeviceSnapshots);
      plan.device_snapshots = count(grant(options.prefix_device_bytes, kDeviceSnapshotShare.of(room), room),
                                    options.prefix_device_bytes.has_value(), most);
    }
    plan.host_snapshots = count(host, options.prefix_host_bytes.has_value(), kMostHostSnapshots);
  }
  plan.prefix_device = plan.device_snapshots * facts.snapshot;
  const bool takes_pages =
      plan.device_snapshots + plan.host_snapshots > 0 && (facts.own_memory || options.prefix_host_bytes);
  plan.prefix_host = takes_pages ? host : plan.host_snapshots * facts.snapshot;
}

std::string describe_experts(const ExpertPlan& experts) {
  std::string text = fmt::format(" and {} in host memory", format_bytes(experts.on_host));
  if (experts.pinned < experts.on_host) text += fmt::format(" ({} pinned)", format_bytes(experts.pinned));
  if (experts.mapped > 0) text += fmt::format(" and {} mapped from a file", format_bytes(experts.mapped));
  text +=
      fmt::format(", expert cache {} ({:.0f}% of the experts", format_bytes(experts.cache), 100 * experts.kept_share());
  if (experts.least_kept < experts.kept) {
    text +=
        fmt::format(", and {:.0f}% once the KV cache has grown into it", 100.0 * experts.least_kept / experts.count);
  }
  if (experts.cpu_threads > 0) text += fmt::format("; CPU threads for the others: {}", experts.cpu_threads);
  return text + ")";
}

std::string describe_streaming(const StreamingPlan& plan) {
  return fmt::format(
      " and {} in host memory, {} for the large matrices and the cache ({} cross the bus in each step, "
      "and {} once the cache is full)",
      format_bytes(plan.on_host), format_bytes(plan.block), format_bytes(plan.least), format_bytes(plan.most));
}

}  // namespace

std::string format_bytes(std::size_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1000 ? fmt::format("{:.0f} MiB", mebibytes) : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

std::size_t least_memory(const MemoryFacts& facts, const EngineOptions& options) {
  return facts.state + pages_for(options.cache_tokens.value_or(least_context(facts, options))) * facts.page;
}

std::size_t memory_beside_cache(const MemoryFacts& facts, const EngineOptions& options) {
  return options.prefix_device_bytes.value_or(0) +
         state_bytes(facts, std::min(options.requests_at_once(), facts.most_requests));
}

std::size_t asked_memory(const MemoryFacts& facts, const EngineOptions& options) {
  return least_memory(facts, options) - facts.state + memory_beside_cache(facts, options);
}

int requests_within(const MemoryFacts& facts, const EngineOptions& options, std::size_t room) {
  // Beside weights that give way, the room was set aside for just these states.
  std::size_t bytes = facts.experts.count > 0 || facts.streaming.block > 0 ? room : kStateShare.of(room);
  if (const std::size_t usual = (kUsualRequests - 1) * facts.state; !options.max_requests && bytes > usual) {
    const std::size_t cache = room - usual;
    const std::size_t spare = std::max(kCrowdShare.of(cache - std::min(cache, kAmpleCacheBytes)), kTrifle.of(cache));
    bytes = std::min(bytes, usual + spare);
  }
  int requests = std::min(options.requests_at_once(), facts.most_requests);
  while (state_bytes(facts, requests) - facts.state > bytes) --requests;
  return requests;
}

std::string explain_refusal(const MemoryFacts& facts, const EngineOptions& options) {
  const std::size_t model = facts.weights + facts.scratch;
  const std::size_t least = least_memory(facts, options);
  const std::size_t lacking = model + least - facts.available;
  std::vector<std::string> ways{format_bytes(lacking) + " more memory"};
  if (lacking < facts.weights) ways.push_back(fmt::format("a file that is {} smaller", format_bytes(lacking)));
  if (model + facts.state + pages_for(kShortContext) * facts.page <= facts.available) {
    ways.push_back(fmt::format("{} {}", options.cache_tokens ? "--cache-tokens" : "--ctx",
                               (facts.available - model - facts.state) / facts.page * ops::kPageTokens));
  }
  const std::size_t elsewhere = facts.weights_on_host() + facts.experts.mapped + facts.streaming.most;
  if (facts.own_memory && model + least + elsewhere < facts.host_total) {
    ways.emplace_back("--device cpu");
  }
  const char* kind = facts.experts.count > 0 ? "experts" : "large matrices";
  return fmt::format(
      "the model needs {}{} and one request {} more, but {} has only {} {}; it would fit with {}", format_bytes(model),
      facts.experts.count > 0 || facts.streaming.most > 0 ? fmt::format(" with its {} in host memory", kind) : "",
      format_bytes(least), facts.device, format_bytes(facts.available),
      (facts.own_memory || facts.driver > 0) && options.gpu_memory_bytes ? "within the limit given" : "free",
      fmt::join(ways, ", or with "));
}

MemoryPlan plan_memory(const MemoryFacts& facts, const EngineOptions& options, std::vector<std::string>& notes) {
  if (least_memory(facts, options) > facts.available) {
    throw ops::OutOfMemory(fmt::format("a cache of {} tokens needs {} beside the model, but {} has only {} left",
                                       options.cache_tokens.value_or(least_context(facts, options)),
                                       format_bytes(least_memory(facts, options)), facts.device,
                                       format_bytes(facts.available)));
  }
  MemoryPlan plan{.context_tokens = plan_context(facts, options, notes),
                  .driver = facts.driver,
                  .weights = facts.weights,
                  .scratch = facts.scratch,
                  .experts = facts.experts,
                  .streaming = facts.streaming,
                  .token_reads = facts.token_reads,
                  .tower = facts.tower};
  std::size_t pages = pages_for(options.cache_tokens.value_or(plan.context_tokens));
  std::size_t room = facts.available - facts.state - pages * facts.page;

  plan_snapshots(facts, options, room, plan);
  room -= facts.own_memory ? plan.prefix_device : plan.prefix_host;
  if (plan.device_snapshots + plan.host_snapshots == 0) {
    notes.emplace_back("the prefix cache is off: it has no memory for a snapshot");
  }

  plan.max_requests = requests_within(facts, options, room);
  const std::size_t more_requests = plan.max_requests - 1;
  plan.request_states = state_bytes(facts, plan.max_requests);
  room -= plan.request_states - facts.state;
  if (plan.max_requests < options.max_requests.value_or(kUsualRequests)) {
    notes.push_back(fewer_requests(facts, options, plan.max_requests));
  }

  if (!options.cache_tokens)
    pages += std::min(more_requests * pages, (facts.own_memory ? room : kSharedMemoryShare.of(room)) / facts.page);
  pages = std::min(pages, kMostPages);
  plan.cache_tokens = static_cast<int>(pages) * ops::kPageTokens;
  plan.cache = pages * facts.page;
  return plan;
}

std::string describe(const MemoryPlan& plan) {
  const ExpertPlan& experts = plan.experts;
  std::string fixed = plan.driver > 0 ? fmt::format("driver {}, ", format_bytes(plan.driver)) : "";
  fixed += "weights " + format_bytes(plan.weights);
  if (experts.count > 0) fixed += describe_experts(experts);
  if (plan.streaming.block > 0) fixed += describe_streaming(plan.streaming);
  if (const TowerPlan& tower = plan.tower; tower.held + tower.on_host > 0) {
    fixed += fmt::format(", vision tower {}{}", format_bytes(tower.held + tower.on_host),
                         tower.on_host > 0 ? " in host memory" : "");
    if (tower.while_running > 0) fixed += fmt::format(" and {} while it runs", format_bytes(tower.while_running));
  }
  const bool stateless = plan.host_snapshots > 0 && plan.prefix_host == 0;
  const std::string prefixes = stateless
                                   ? "prefixes kept in the cache"
                                   : fmt::format("prefix cache up to {} on the device and {} on the host",
                                                 format_bytes(plan.prefix_device), format_bytes(plan.prefix_host));
  return fmt::format("{}, scratch {}, cache {} ({} tokens; context {}), up to {} for {} request{}, {}", fixed,
                     format_bytes(plan.scratch), format_bytes(plan.cache), plan.cache_tokens, plan.context_tokens,
                     format_bytes(plan.request_states), plan.max_requests, plan.max_requests == 1 ? "" : "s", prefixes);
}

}  // namespace outrider

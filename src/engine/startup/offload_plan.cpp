#include "engine/startup/offload_plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "engine/memory/request_memory.h"
#include "engine/startup/limit_notes.h"
#include "engine/startup/shared_block.h"
#include "ops/cpu/machine.h"

namespace outrider {
namespace {

constexpr Share kFixedContextShare{1, 3};
constexpr Share kAmpleHostShare{3, 4};  // of what is free, for copies of experts

int default_context(const MemoryFacts& facts, std::size_t spare, bool fixed_cache) {
  const int usual = fixed_cache ? std::min(tokens_in(kFixedContextShare.of(spare), facts), kAmpleContext)
                                : std::max(tokens_in(kContextShare.of(spare), facts),
                                           std::min(tokens_in(spare, facts), kAmpleContext));
  return std::max(usual, kShortContext);
}

// Pages may push any expert but those that stay for good to the host. So where the host could not take them, a context
// that is merely ample is better than the longest, with which they would be read from the disk.
int context_for_host(const MemoryFacts& facts, const ops::ExpertSizes& sizes, const ops::ExpertBudget& budget) {
  constexpr Share kAlignedShare{49, 50};  // of the block
  const auto fitting = [&](std::size_t host) {
    return tokens_in(less(kAlignedShare.of(budget.block) + host, sizes.most + sizes.least), facts);
  };
  if (fitting(budget.most_host) < kAmpleContext) return facts.model_context;
  return std::max(fitting(std::min(budget.ample_host, budget.most_host)), kAmpleContext);
}

// One hardware thread is left for the engine, which spins while it waits for the GPU.
void plan_threads(const EngineOptions& options, ops::ExpertBudget& budget, std::vector<std::string>& notes) {
  const int usable = ops::cpu::usable_threads();
  budget.copy_threads = std::min(options.threads > 0 ? options.threads : ops::cpu::usable_cores(), usable);
  if (!options.cpu_experts || usable == 1) {
    notes.push_back(fmt::format("every missing expert crosses the bus{}",
                                options.cpu_experts ? ": no CPU thread is spare" : ", as asked"));
    return;
  }
  budget.cpu_threads = std::min(options.threads > 0 ? options.threads : ops::cpu::default_threads(), usable - 1);
}

void note_host_memory(const ops::KeptExperts& kept, const ops::ExpertBudget& budget, int count,
                      std::vector<std::string>& notes) {
  if (kept.spilled) {
    notes.push_back(fmt::format("{} of experts do not fit in host memory, and are read from a temporary file in {}",
                                format_bytes(kept.mapped), budget.spill_folder.string()));
  } else if (kept.mapped > 0) {
    notes.emplace_back("the experts do not fit in host memory, and are read from the model's file as they are needed");
  }
  if (kept.for_good > 0 && kept.least < count) {
    notes.push_back(
        fmt::format("to save host memory, {:.0f}% of the experts stay on the GPU however seldom they are used",
                    100.0 * kept.for_good / count));
  }
  if (kept.pinned < kept.copied) {
    notes.push_back(fmt::format("only {} of the experts' {} could be pinned, so they are slower",
                                format_bytes(kept.pinned), format_bytes(kept.copied)));
  }
}

}  // namespace

std::size_t resident_memory(const MemoryFacts& facts, const EngineOptions& options) {
  if (options.context_tokens || options.cache_tokens) return least_memory(facts, options);
  const std::size_t pages = pages_for(std::min(facts.model_context, kAmpleContext)) * facts.page;
  return facts.state + pages / kContextShare.parts * kContextShare.in;
}

ops::ExpertBudget plan_experts(const MemoryFacts& facts, const ops::ExpertSizes& sizes, bool fixed_cache,
                               EngineOptions& options, std::vector<std::string>& notes) {
  ops::ExpertBudget budget{.cached = options.expert_cache_bytes.value_or(ops::ExpertBudget::kAny)};
  const std::size_t host = std::min(facts.host_free, facts.host_total);
  budget.file_cache = less(host, kHostHeadroom);
  budget.most_host = std::min(budget.file_cache, options.expert_host_bytes.value_or(host));
  budget.ample_host = options.expert_host_bytes.value_or(kAmpleHostShare.of(host));
  budget.most_pinned = options.pinned_memory_bytes.value_or(host);
  budget.spill_folder = options.cache_dir.empty() ? "/var/tmp" : options.cache_dir;  // /tmp may be in memory
  budget.block = block_bytes(facts, options, facts.available + sizes.held, sizes.least,
                             std::min({sizes.most, budget.most_host, budget.most_pinned}));
  if (!options.context_tokens) {
    const int fits = std::min(default_context(facts, less(budget.block, sizes.least), fixed_cache),
                              context_for_host(facts, sizes, budget));
    options.context_tokens = std::min(facts.model_context, options.cache_tokens.value_or(fits));
    if (options.context_tokens < facts.model_context) notes.push_back(shorter_context(facts, *options.context_tokens));
  }
  // Further requests get pages of their own only where no expert wants the room.
  const std::size_t one_request = pages_for(*options.context_tokens) * facts.page;
  const std::size_t unwanted =
      less(budget.block, std::clamp(budget.cached, sizes.least, std::max(sizes.least, sizes.most)));
  options.cache_tokens = options.cache_tokens.value_or(
      tokens_in(std::clamp(unwanted, one_request, options.requests_at_once() * one_request), facts));
  const std::size_t pages = pages_for(*options.cache_tokens) * facts.page;
  if (fixed_cache) {
    budget.block = less(budget.block, pages);
  } else {
    budget.pages = pages;
  }
  return budget;
}

std::size_t load_experts(ops::Device& device, int experts_in_a_layer, bool fixed_cache, MemoryFacts& facts,
                         EngineOptions& options, std::vector<std::string>& notes) {
  ops::Offload& offload = *device.offload();
  const ops::Buffer rooms = hold_rooms(device, facts, options, notes);
  facts.host_free = ops::cpu::usable_memory().free;
  ops::ExpertBudget budget = plan_experts(facts, offload.expert_sizes(), fixed_cache, options, notes);
  plan_threads(options, budget, notes);
  const ops::KeptExperts kept = offload.keep_experts(budget);

  ExpertPlan& experts = facts.experts;
  experts.kept = kept.count;
  experts.least_kept = kept.least;
  experts.cache = kept.block;
  experts.pinned = experts.on_host + kept.pinned;
  experts.on_host += kept.copied;
  experts.mapped = kept.mapped;
  experts.cpu_threads = kept.cpu_layers > 0 ? budget.cpu_threads : 0;
  share_host_memory(facts, kept.copied + kept.mapped, options);
  note_host_memory(kept, budget, experts.count, notes);
  if (const int layers = experts.count / experts_in_a_layer; budget.cpu_threads > 0 && kept.cpu_layers < layers) {
    notes.push_back(
        fmt::format("in {} of {} layers every missing expert crosses the bus: the CPU takes only whole, "
                    "quantised experts",
                    layers - kept.cpu_layers, layers));
  }
  return budget.pages;
}

}  // namespace outrider

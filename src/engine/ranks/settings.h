// Which ranks there are, and which options each one runs with.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "engine/options.h"
#include "model/shard.h"

namespace outrider::ranks {

inline constexpr int kMaxRanks = 64;

// Fills in RankOptions::devices if there is more than one rank, or says by name what cannot be done. Unless told
// otherwise, a model that does not fit one card gets the cards of that kind that have room.
EngineOptions choose_ranks(const std::filesystem::path& model, EngineOptions options, std::vector<std::string>& notes);

// These take the result.
int rank_count(const RankOptions& options);
Split split_of(const RankOptions& options);
// Whether the ranks are threads. NCCL refuses two ranks on one card.
bool in_one_process(const EngineOptions& options);
// Gives one rank of this machine its device and its share of the threads.
EngineOptions for_rank(EngineOptions options, int rank);

// What every rank takes from the leader.
void shared_fields(auto& options, auto&& visit) {
  visit(options.context_tokens, options.max_requests, options.token_count, options.speculation.drafters,
        options.cache_tokens, options.prefix_device_bytes, options.prefix_host_bytes, options.cache_type,
        options.rope_scale, options.ranks.tensor_parallel, options.ranks.expert_parallel);
}

// What a rank takes from its own machine's command line.
void machine_fields(auto& options, auto&& visit) {
  visit(options.device, options.gpu_index, options.threads, options.gpu_memory_bytes, options.expert_cache_bytes,
        options.expert_host_bytes, options.pinned_memory_bytes, options.shared_block_bytes, options.cpu_experts,
        options.draft, options.tuning_file, options.ranks.devices, options.ranks.nodes, options.ranks.timeout_seconds);
}

}  // namespace outrider::ranks

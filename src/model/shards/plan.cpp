// Decides each rank's share of a model, and describes it.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include "model/checkpoint/draft_checkpoint.h"
#include "model/loader.h"
#include "model/shard.h"
#include "model/shards/cutter.h"

namespace outrider {
namespace {

std::string why_not_shared(const Checkpoint& checkpoint, const ModelOptions& options, Split split, int ranks) {
  std::string why = why_not_cut(checkpoint.config(), checkpoint.layout(), split, ranks);
  if (!why.empty() || options.draft == nullptr) return why;
  why = why_not_cut(options.draft->config(), options.draft->layout(), split, ranks);
  return why.empty() ? why : "as for the draft, " + why;
}

void check_tensors(const Checkpoint& checkpoint, const ModelOptions& options, Split split, int ranks) {
  if (split == Split::Experts && checkpoint.config().experts == 0) {
    throw std::invalid_argument("--expert-parallel needs a mixture of experts, and this model is dense");
  }
  const std::string why = why_not_shared(checkpoint, options, split, ranks);
  if (why.empty()) return;
  std::vector<int> counts;
  for (int count = 2; count <= checkpoint.config().attention.heads; ++count) {
    if (why_not_shared(checkpoint, options, split, count).empty()) counts.push_back(count);
  }
  throw std::invalid_argument(
      fmt::format("{} cannot split this model over {} ranks: {}; {}a split by layers would work",
                  split == Split::Experts ? "--expert-parallel" : "--tensor-parallel", ranks, why,
                  counts.empty() ? "only " : fmt::format("{} ranks or ", fmt::join(counts, ", "))));
}

// Entry i is the bytes of the layers before layer i.
std::vector<double> bytes_before_layers(const Checkpoint& checkpoint, ops::Device& device,
                                        const ModelOptions& options) {
  Arena arena(device, nullptr);
  StateLayout state;
  Loader loader(checkpoint, checkpoint.config(), options, state, arena, arena,
                [](Tensor /*tensor*/, int /*layer*/) { return Placement::Device; });
  std::vector<double> bytes{static_cast<double>(arena.used())};
  for (int layer = 0; layer < std::ssize(checkpoint.config().layers); ++layer) {
    loader.layer(layer);
    bytes.push_back(static_cast<double>(arena.used()));
  }
  return bytes;
}

// Gives the first layer of each stage, and the end, such that the fullest rank is as empty as it can be.
std::vector<int> deal_layers(const Checkpoint& checkpoint, ops::Device& device, ModelOptions options,
                             std::span<const std::size_t> free_bytes) {
  const int layers = static_cast<int>(checkpoint.config().layers.size());
  const int ranks = static_cast<int>(free_bytes.size());
  if (ranks > layers) {
    throw std::invalid_argument(
        fmt::format("a split by layers takes at most one rank for each of the model's {}, not {}", layers, ranks));
  }
  options.offload = options.stream = false;
  options.shard = {};
  const std::vector<double> before = bytes_before_layers(checkpoint, device, options);
  // What a stage holds besides its layers is measured on a stage of one layer.
  const auto besides = [&](int rank, int layer) {
    options.shard = {.rank = rank, .ranks = ranks, .first_layer = layer, .end_layer = layer + 1};
    return static_cast<double>(Model::sizes(checkpoint, device, options).loaded) - (before[layer + 1] - before[layer]);
  };
  std::vector<double> extra(ranks, ranks > 2 ? besides(2, 1) : 0);
  extra.front() = besides(1, 0);
  extra.back() = besides(0, layers - 1);

  // fullest[stage][end] is the least that the stages before `stage` can do with the layers before `end`.
  std::vector fullest(ranks + 1, std::vector(layers + 1, HUGE_VAL));
  std::vector firsts(ranks + 1, std::vector(layers + 1, 0));
  fullest[0][0] = 0;
  for (int stage = 0; stage < ranks; ++stage) {
    const double free = std::max(1.0, static_cast<double>(free_bytes[(stage + 1) % ranks]));
    for (int end = 1; end <= layers; ++end) {
      for (int first = 0; first < end; ++first) {
        const double share = std::max(fullest[stage][first], (extra[stage] + before[end] - before[first]) / free);
        if (share >= fullest[stage + 1][end]) continue;
        fullest[stage + 1][end] = share;
        firsts[stage + 1][end] = first;
      }
    }
  }
  std::vector<int> cuts(ranks + 1, layers);
  for (int stage = ranks; stage > 0; --stage) cuts[stage - 1] = firsts[stage][cuts[stage]];
  return cuts;
}

std::string holdings(const Shard& shard, const ModelConfig& config) {
  const int layers = static_cast<int>(config.layers.size());
  if (!shard.cuts_tensors()) {
    return fmt::format("layers {} to {} of {}{}", shard.first_layer + 1, std::min(shard.end_layer, layers), layers,
                       shard.draws() ? ", the LM head and any drafters" : "");
  }
  const ops::AttentionShape own = Cutter(config, tensor_layout(config), shard).attention();
  return fmt::format("{} of {} query heads, {} of {} KV heads{} and 1/{} of the other large matrices", own.heads,
                     config.attention.heads, own.kv_heads, config.attention.kv_heads,
                     shard.split == Split::Experts
                         ? fmt::format(", {} of {} experts", config.experts / shard.ranks, config.experts)
                         : "",
                     shard.ranks);
}

}  // namespace

Shard plan_shard(const Checkpoint& checkpoint, ops::Device& device, const ModelOptions& options, Split split, int rank,
                 std::span<const std::size_t> free_bytes) {
  Shard shard{.split = split, .rank = rank, .ranks = static_cast<int>(free_bytes.size())};
  if (shard.cuts_tensors()) check_tensors(checkpoint, options, split, shard.ranks);
  if (!shard.cuts_layers()) return shard;
  const std::vector<int> cuts = deal_layers(checkpoint, device, options, free_bytes);
  const int stage = (rank + shard.ranks - 1) % shard.ranks;
  shard.first_layer = cuts[stage];
  shard.end_layer = cuts[stage + 1];
  return shard;
}

std::string describe(const Shard& shard, const ModelConfig& config, const ModelSizes& sizes) {
  constexpr double kMebibyte = 1 << 20;
  std::vector<std::string> duplicated;
  for (const auto& [what, bytes] : sizes.duplicated) {
    const bool with_cache = what == kDuplicatedKvHeads;
    duplicated.push_back(fmt::format("{} ({:.0f} MiB{})", what, std::ceil(static_cast<double>(bytes) / kMebibyte),
                                     with_cache ? ", and their cache" : ""));
  }
  return fmt::format("rank {} of {} has {}; duplicated: {}", shard.rank, shard.ranks, holdings(shard, config),
                     fmt::join(duplicated, ", "));
}

}  // namespace outrider

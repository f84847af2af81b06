#include "engine/ranks/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <stdexcept>

#include "engine/ranks/card_sharing.h"
#include "engine/startup/loaded_model.h"
#include "ops/cpu/machine.h"
#include "ops/cuda/cards.h"
#include "ops/ranks/open.h"

namespace outrider::ranks {
namespace {

constexpr std::size_t kShortestSecret = 16;

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// Whatever keeps a GPU from being used is said when the one device is opened.
std::vector<ops::CardInfo> cards_if_any(const EngineOptions& options) {
  if (options.device == DeviceChoice::Cpu) return {};
  try {
    return cards_of_one_kind(ops::list_cards(), options.gpu_index);
  } catch (const std::runtime_error&) {
    return {};
  }
}

LoadedModel::Fit fit_on_one_card(const std::filesystem::path& model, const EngineOptions& options) {
  try {
    return LoadedModel::check(model, options);
  } catch (const ops::OutOfMemory&) {
    return {};
  }
}

void split_if_too_large(const std::filesystem::path& model, EngineOptions& options, std::vector<std::string>& notes) {
  if (options.gpu_index || options.expert_cache_bytes) return;
  const std::vector<ops::CardInfo> alike = cards_if_any(options);
  if (alike.size() < 2) return;
  const LoadedModel::Fit fit = fit_on_one_card(model, options);
  if (fit.whole) return;
  const std::vector<int> cards = cards_to_share(alike, fit.to_end_streaming, options.gpu_memory_bytes, notes);
  if (cards.empty()) return;
  try {
    require(options.cache_dir.empty(), "--cache-dir needs a single rank");
    if (!options.ranks.program.empty()) ops::nccl_version();
  } catch (const std::exception& error) {
    return notes.push_back(fmt::format("only one of {} GPUs is used: {}", cards.size(), error.what()));
  }
  notes.push_back(fmt::format("the model does not fit one GPU, so GPUs {} share it; --device cuda:N takes one alone",
                              fmt::join(cards, ", ")));
  options.ranks.devices = cards;
  options.device = DeviceChoice::Cuda;
}

// Without a count, --expert-parallel takes every card, and anything else one on each machine.
void choose_devices(EngineOptions& options, std::vector<std::string>& notes) {
  RankOptions& ranks = options.ranks;
  if (options.device == DeviceChoice::Auto && cards_if_any(options).empty()) {
    options.device = DeviceChoice::Cpu;
    notes.emplace_back("the ranks run on the CPU: no GPU can be used, and outrider doctor says why");
  }
  const bool on_cpu = options.device == DeviceChoice::Cpu;
  const bool all_cards = !on_cpu && ranks.expert_parallel && ranks.tensor_parallel == 1 && !options.gpu_index;
  const int count = std::max(1, ranks.tensor_parallel / ranks.nodes);
  require(count == 1 || !options.gpu_index, "--device cuda:N names one card; name several with --devices");
  ranks.devices.resize(on_cpu ? count : 0);
  if (!on_cpu) {
    for (const ops::CardInfo& card : cards_of_one_kind(ops::list_cards(), options.gpu_index)) {
      ranks.devices.push_back(card.index);
    }
  }
  require(std::ssize(ranks.devices) >= count,
          fmt::format("--tensor-parallel {} needs {} GPUs of one kind here, but there are {}", ranks.tensor_parallel,
                      count, ranks.devices.size()));
  if (!all_cards) ranks.devices.resize(count);
}

void check_ranks(const EngineOptions& options) {
  const RankOptions& ranks = options.ranks;
  const int count = rank_count(ranks);
  require(count <= kMaxRanks, fmt::format("there are {} ranks, and at most {} can work together", count, kMaxRanks));
  require(ranks.tensor_parallel == 1 || ranks.tensor_parallel == count,
          fmt::format("--tensor-parallel is {}, but --nodes and --devices make {} rank{}", ranks.tensor_parallel, count,
                      count == 1 ? "" : "s"));
  require(count > 1 || !ranks.expert_parallel, "--expert-parallel needs several ranks; see --devices");
  if (count == 1) return;
  require(options.cache_dir.empty(), "--cache-dir cannot be used with several ranks");
  if (ranks.nodes == 1) return;
  require(ranks.secret.size() >= kShortestSecret,
          fmt::format("--nodes needs --rank-secret-file, with the same secret of at least {} bytes on every node",
                      kShortestSecret));
  require(ranks.devices.size() == 1 || !in_one_process(options), "with --nodes, --devices may name a card only once");
}

}  // namespace

EngineOptions choose_ranks(const std::filesystem::path& model, EngineOptions options, std::vector<std::string>& notes) {
  RankOptions& ranks = options.ranks;
  require(ranks.node_rank < ranks.nodes, fmt::format("--node-rank must be below --nodes, which is {}", ranks.nodes));
  if (!ranks.devices.empty()) {
    require(!options.gpu_index, "--device cuda:N and --devices exclude each other");
    if (options.device == DeviceChoice::Auto) options.device = DeviceChoice::Cuda;
  } else if (ranks.nodes > 1 || ranks.tensor_parallel > 1 || ranks.expert_parallel) {
    choose_devices(options, notes);
  } else {
    split_if_too_large(model, options, notes);
  }
  check_ranks(options);
  if (options.device == DeviceChoice::Cpu || ranks.devices.empty()) return options;
  if (options.device == DeviceChoice::Auto) options.device = DeviceChoice::Cuda;
  // Both throw now, before a download or another process has begun.
  const std::vector<ops::CardInfo> cards = ops::list_cards();
  for (const int index : ranks.devices) ops::choose_card(cards, index);
  if (rank_count(ranks) > 1 && !in_one_process(options)) ops::nccl_version();
  return options;
}

int rank_count(const RankOptions& options) {
  return std::max(1, static_cast<int>(options.devices.size())) * options.nodes;
}

Split split_of(const RankOptions& options) {
  if (options.expert_parallel) return Split::Experts;
  return options.tensor_parallel > 1 ? Split::Tensors : Split::Layers;
}

bool in_one_process(const EngineOptions& options) {
  const std::vector<int>& devices = options.ranks.devices;
  const bool repeats = std::set(devices.begin(), devices.end()).size() < devices.size();
  return devices.size() > 1 && (options.ranks.program.empty() || (options.device != DeviceChoice::Cpu && repeats));
}

EngineOptions for_rank(EngineOptions options, int rank) {
  const std::vector<int>& devices = options.ranks.devices;
  if (devices.empty()) return options;
  const auto here = static_cast<int>(devices.size());
  if (options.device != DeviceChoice::Cpu) options.gpu_index = devices[rank % here];
  if (options.threads == 0 && here > 1) options.threads = std::max(1, ops::cpu::default_threads() / here);
  return options;
}

}  // namespace outrider::ranks

#include "model/shards/cutter.h"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "ops/shards.h"

namespace outrider {
namespace {

using enum Tensor;

bool is_routed(Tensor tensor) { return tensor == ExpertGate || tensor == ExpertUp || tensor == ExpertDown; }

// These give every rank their whole result.
bool is_gathered(Tensor tensor) {
  return tensor == AttentionOut || tensor == DeltaOut || tensor == Down || tensor == ContextInput ||
         tensor == Embedding || tensor == LmHead;
}

}  // namespace

std::string why_not_cut(const DecoderConfig& config, const TensorLayout& layout, Split split, int ranks) {
  const auto leaves_none = [&](int rows) { return ops::own_size(rows, ranks - 1, ranks) == 0; };
  const auto divides = [&](int rows) { return rows % (ranks * ops::kShardUnit) == 0; };
  const auto uneven = [](std::string_view what, int rows) {
    return fmt::format("its {} of {} does not divide into equal multiples of {}", what, rows, ops::kShardUnit);
  };
  const int kv_heads = config.attention.kv_heads;
  if (config.attention.heads % ranks != 0) return fmt::format("it has {} attention heads", config.attention.heads);
  if (kv_heads % ranks != 0 && ranks % kv_heads != 0) return fmt::format("it has {} KV heads", kv_heads);
  if (config.delta.key_heads % ranks != 0) return fmt::format("it has {} DeltaNet key heads", config.delta.key_heads);
  if (!divides(config.width)) return uneven("width", config.width);
  if (config.experts == 0 && leaves_none(config.feed_forward)) {
    return fmt::format("its feed-forward width of {} is too small", config.feed_forward);
  }
  if (layout.sizes.head_rows > 0 && leaves_none(layout.sizes.head_rows)) {
    return fmt::format("its vocabulary of {} is too small", layout.sizes.head_rows);
  }
  if (split == Split::Experts && config.experts % ranks != 0) return fmt::format("it has {} experts", config.experts);
  if (split == Split::Tensors && config.experts > 0 && !divides(config.expert_width)) {
    return uneven("experts' width", config.expert_width);
  }
  return {};
}

Cutter::Cutter(const DecoderConfig& config, const TensorLayout& layout, const Shard& shard)
    : config_(config), sizes_(layout.sizes), shard_(shard) {
  if (!shard.cuts_tensors()) return;
  if (const std::string why = why_not_cut(config, layout, shard.split, shard.ranks); !why.empty()) {
    throw std::invalid_argument(fmt::format("{} ranks cannot share the model's tensors: {}", shard.ranks, why));
  }
}

ops::AttentionShape Cutter::attention() const {
  ops::AttentionShape shape = config_.attention;
  if (!shard_.cuts_tensors()) return shape;
  shape.whole_group = shape.heads / shape.kv_heads;
  shape.heads /= shard_.ranks;
  shape.kv_heads = std::max(1, shape.kv_heads / shard_.ranks);
  return shape;
}

ops::DeltaShape Cutter::delta() const {
  ops::DeltaShape shape = config_.delta;
  if (!shard_.cuts_tensors()) return shape;
  shape.key_heads /= shard_.ranks;
  shape.value_heads /= shard_.ranks;
  return shape;
}

// A value head goes with its key head. Tiled value heads therefore come as a run from each tile, and stay tiled.
std::vector<IndexRun> Cutter::value_heads(int first, int head_rows) const {
  const ops::DeltaShape& shape = config_.delta;
  const int tile = shape.tiled_heads ? shape.key_heads : shape.value_heads;
  const int own = tile / shard_.ranks;
  std::vector<IndexRun> runs;
  for (int head = shard_.rank * own; head < shape.value_heads; head += tile) {
    runs.push_back({first + head * head_rows, own * head_rows});
  }
  return runs;
}

// It is 0 for a tensor that is not cut by rows.
int Cutter::whole_rows(Tensor tensor) const {
  if (!shard_.cuts_tensors()) return 0;
  const bool cuts_experts = shard_.split == Split::Tensors;
  // clang-format off
  switch (tensor) {
    case Embedding:                   return sizes_.vocabulary;
    case LmHead:                      return sizes_.head_rows;
    case Query:                       return sizes_.queries;
    case Key: case Value:             return sizes_.keys;
    case DeltaQkv: case Convolution:  return sizes_.channels;
    case DeltaZ:                      return sizes_.delta_values;
    case DeltaA: case DeltaB:
    case Decay: case DtBias:          return sizes_.value_heads;
    case Gate: case Up:               return sizes_.inner;
    case AttentionOut: case DeltaOut:
    case Down: case ContextInput:     return sizes_.width;
    case ExpertGate: case ExpertUp:   return cuts_experts ? sizes_.expert_inner : 0;
    case ExpertDown: case SharedDown: return cuts_experts ? sizes_.width : 0;
    default:                          return 0;
  }
  // clang-format on
}

TensorPart Cutter::part(Tensor tensor) const {
  const int rank = shard_.rank;
  const int ranks = shard_.ranks;
  if (shard_.cuts_tensors() && shard_.split == Split::Experts && is_routed(tensor)) {
    return {.matrices = {rank * config_.experts / ranks, config_.experts / ranks}};
  }
  const int rows = whole_rows(tensor);
  if (rows == 0) return {};
  switch (tensor) {
    case Key:
    case Value: {
      const int head = config_.attention.head_size;
      return {{{rank * config_.attention.kv_heads / ranks * head, attention().kv_heads * head}}};
    }
    case DeltaQkv:
    case Convolution: {
      const int keys = config_.delta.key_heads * ops::kDeltaHeadSize;
      const int own = keys / ranks;
      std::vector<IndexRun> runs = value_heads(2 * keys, ops::kDeltaHeadSize);
      runs.insert(runs.begin(), {{rank * own, own}, {keys + rank * own, own}});
      return {runs};
    }
    case DeltaZ:
    case DeltaA:
    case DeltaB:
    case Decay:
    case DtBias:
      return {value_heads(0, rows / config_.delta.value_heads)};
    default:
      return {{{rank * ops::part_size(rows, ranks), ops::own_size(rows, rank, ranks)}}};
  }
}

ops::MatrixShard Cutter::shard(Tensor tensor) const {
  ops::MatrixShard shard{.whole_rows = whole_rows(tensor)};
  if (shard.whole_rows == 0 || !is_gathered(tensor)) return shard;
  shard.ranks = shard_.collectives;
  if (tensor == AttentionOut) shard.input_width = sizes_.attended / shard_.ranks;
  if (tensor == Down) shard.input_width = ops::part_size(sizes_.inner, shard_.ranks);
  if (tensor == DeltaOut) {
    shard.input_width = sizes_.delta_values / shard_.ranks;
    shard.input_runs = static_cast<int>(value_heads(0, 1).size());
  }
  return shard;
}

std::vector<float> Cutter::part_of(Tensor tensor, std::vector<float> values) const {
  const int rows = whole_rows(tensor);
  if (rows == 0) return values;
  const std::ptrdiff_t row = std::ssize(values) / rows;
  std::vector<float> own;
  for (const IndexRun& run : part(tensor).rows) {
    own.insert(own.end(), values.begin() + run.first * row, values.begin() + (run.first + run.count) * row);
  }
  return own;
}

std::string_view Cutter::duplicate(Tensor tensor) const {
  if (shard_.cuts_layers()) return tensor == Embedding && !shard_.embeds() ? "the embedding" : "";
  if (!shard_.cuts_tensors() || is_routed(tensor)) return {};
  if (tensor == Key || tensor == Value) return config_.attention.kv_heads < shard_.ranks ? kDuplicatedKvHeads : "";
  if (whole_rows(tensor) > 0) return {};
  // clang-format off
  switch (tensor) {
    case Router: case SharedWeight: case SharedGate: case SharedUp: case SharedDown:
      return "routers and shared experts";
    case MixerStreamDown: case MixerStreamUp: case MixerStreamInject:
    case FeedForwardStreamDown: case FeedForwardStreamUp: case FeedForwardStreamInject:
    case FinalStreamDown: case FinalStreamUp: case MtpFinalStreamDown: case MtpFinalStreamUp:
      return "the streams' mixers";
    case IndexQuery: case IndexKey:  return "indexers";
    case NgramKey: case NgramValue:  return "the n-gram layer";
    default:                         return "drafters' small matrices";
  }
  // clang-format on
}

}  // namespace outrider

#include "model/checkpoint/tensor_table.h"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <string_view>

#include "formats/codecs.h"

namespace outrider {
namespace {

// Where a tensor is found.
enum Part : std::uint8_t { Trunk, Head, Layer, Attention, HybridAttention, Delta, Dense, Moe, Experts, Mtp };

enum Size : std::uint8_t {
  One,
  Width,
  TwoWidths,
  Vocabulary,
  HeadSize,
  Queries,  // with their gates
  Keys,
  Attended,
  Channels,
  DeltaValues,
  ValueHeads,
  DeltaHead,
  Taps,
  Inner,
  ExpertCount,
  ExpertInner,
};

// How safetensors differs from GGUF, which stores what the operators take.
enum Storage : std::uint8_t { Plain, LessOne, Logarithm };

struct Entry {
  Tensor tensor;
  Part part;
  std::string_view gguf;
  std::string_view safetensors;
  Size rows;
  Size columns;
  Storage storage = Plain;
};

// clang-format off
constexpr auto kEntries = std::to_array<Entry>({
  {Tensor::Embedding,       Trunk,           "token_embd.weight",             "embed_tokens.weight",                Vocabulary,  Width},
  {Tensor::FinalNorm,       Trunk,           "output_norm.weight",            "norm.weight",                        One,         Width, LessOne},
  {Tensor::Head,            Head,            "output.weight",                 "lm_head.weight",                     Vocabulary,  Width},
  {Tensor::MixerNorm,       Layer,           "attn_norm.weight",              "input_layernorm.weight",             One,         Width, LessOne},
  {Tensor::FeedForwardNorm, Layer,           "post_attention_norm.weight",    "post_attention_layernorm.weight",    One,         Width, LessOne},
  {Tensor::Query,           Attention,       "attn_q.weight",                 "self_attn.q_proj.weight",            Queries,     Width},
  {Tensor::Key,             Attention,       "attn_k.weight",                 "self_attn.k_proj.weight",            Keys,        Width},
  {Tensor::Value,           Attention,       "attn_v.weight",                 "self_attn.v_proj.weight",            Keys,        Width},
  {Tensor::AttentionOut,    Attention,       "attn_output.weight",            "self_attn.o_proj.weight",            Width,       Attended},
  {Tensor::QueryNorm,       HybridAttention, "attn_q_norm.weight",            "self_attn.q_norm.weight",            One,         HeadSize, LessOne},
  {Tensor::KeyNorm,         HybridAttention, "attn_k_norm.weight",            "self_attn.k_norm.weight",            One,         HeadSize, LessOne},
  {Tensor::DeltaQkv,        Delta,           "attn_qkv.weight",               "linear_attn.in_proj_qkv.weight",     Channels,    Width},
  {Tensor::DeltaZ,          Delta,           "attn_gate.weight",              "linear_attn.in_proj_z.weight",       DeltaValues, Width},
  {Tensor::DeltaA,          Delta,           "ssm_alpha.weight",              "linear_attn.in_proj_a.weight",       ValueHeads,  Width},
  {Tensor::DeltaB,          Delta,           "ssm_beta.weight",               "linear_attn.in_proj_b.weight",       ValueHeads,  Width},
  {Tensor::Convolution,     Delta,           "ssm_conv1d.weight",             "linear_attn.conv1d.weight",          Channels,    Taps},
  {Tensor::Decay,           Delta,           "ssm_a",                         "linear_attn.A_log",                  One,         ValueHeads, Logarithm},
  {Tensor::DtBias,        Delta,           "ssm_dt.bias",                   "linear_attn.dt_bias",                One,         ValueHeads},
  {Tensor::DeltaNorm,       Delta,           "ssm_norm.weight",               "linear_attn.norm.weight",            One,         DeltaHead},
  {Tensor::DeltaOut,        Delta,           "ssm_out.weight",                "linear_attn.out_proj.weight",        Width,       DeltaValues},
  {Tensor::Gate,            Dense,           "ffn_gate.weight",               "mlp.gate_proj.weight",               Inner,       Width},
  {Tensor::Up,              Dense,           "ffn_up.weight",                 "mlp.up_proj.weight",                 Inner,       Width},
  {Tensor::Down,            Dense,           "ffn_down.weight",               "mlp.down_proj.weight",               Width,       Inner},
  {Tensor::Router,          Moe,             "ffn_gate_inp.weight",           "mlp.gate.weight",                    ExpertCount, Width},
  {Tensor::ExpertGate,      Experts,         "ffn_gate_exps.weight",          "mlp.experts.gate_proj",              ExpertInner, Width},
  {Tensor::ExpertUp,        Experts,         "ffn_up_exps.weight",            "mlp.experts.up_proj",                ExpertInner, Width},
  {Tensor::ExpertDown,      Experts,         "ffn_down_exps.weight",          "mlp.experts.down_proj",              Width,       ExpertInner},
  {Tensor::SharedWeight,    Moe,             "ffn_gate_inp_shexp.weight",     "mlp.shared_expert_gate.weight",      One,         Width},
  {Tensor::SharedGate,      Moe,             "ffn_gate_shexp.weight",         "mlp.shared_expert.gate_proj.weight", Inner,       Width},
  {Tensor::SharedUp,        Moe,             "ffn_up_shexp.weight",           "mlp.shared_expert.up_proj.weight",   Inner,       Width},
  {Tensor::SharedDown,      Moe,             "ffn_down_shexp.weight",         "mlp.shared_expert.down_proj.weight", Width,       Inner},
  {Tensor::MtpJoin,         Mtp,             "nextn.eh_proj.weight",          "mtp.fc.weight",                      Width,       TwoWidths},
  {Tensor::MtpTokenNorm,    Mtp,             "nextn.enorm.weight",            "mtp.pre_fc_norm_embedding.weight",   One,         Width, LessOne},
  {Tensor::MtpHiddenNorm,   Mtp,             "nextn.hnorm.weight",            "mtp.pre_fc_norm_hidden.weight",      One,         Width, LessOne},
  {Tensor::MtpFinalNorm,    Mtp,             "nextn.shared_head_norm.weight", "mtp.norm.weight",                    One,         Width, LessOne},
});
// clang-format on

const Entry& entry_of(Tensor tensor) { return *std::ranges::find(kEntries, tensor, &Entry::tensor); }

int size_of(Size size, const ModelConfig& config) {
  const ops::AttentionShape& attention = config.attention;
  switch (size) {
    case One:
      return 1;
    case Width:
      return config.width;
    case TwoWidths:
      return 2 * config.width;
    case Vocabulary:
      return config.vocabulary;
    case HeadSize:
      return attention.head_size;
    case Queries:
      return attention.heads * attention.head_size * (attention.gated ? 2 : 1);
    case Keys:
      return attention.kv_heads * attention.head_size;
    case Attended:
      return attention.heads * attention.head_size;
    case Channels:
      return ((2 * config.delta.key_heads) + config.delta.value_heads) * ops::kDeltaHeadSize;
    case DeltaValues:
      return config.delta.value_heads * ops::kDeltaHeadSize;
    case ValueHeads:
      return config.delta.value_heads;
    case DeltaHead:
      return ops::kDeltaHeadSize;
    case Taps:
      return ops::kConvolutionWidth;
    case Inner:
      return config.feed_forward;
    case ExpertCount:
      return config.experts;
    case ExpertInner:
      return config.expert_width;
  }
  return 0;
}

bool is_in_layer(Part part, int layer, const ModelConfig& config) {
  const bool is_mtp = layer == std::ssize(config.layers);
  const bool attends = is_mtp || config.layers[layer] == Mixer::Attention;
  switch (part) {
    case Trunk:
      return layer == 0;
    case Head:
      return layer == 0 && !config.tied_head;
    case Layer:
      return true;
    case Attention:
      return attends;
    case HybridAttention:
      return attends && config.is_hybrid();
    case Delta:
      return !attends;
    case Dense:
      return config.experts == 0;
    case Moe:
    case Experts:
      return config.experts > 0;
    case Mtp:
      return is_mtp;
  }
  return false;
}

// The formats disagree on dimensions of size 1.
std::vector<std::int64_t> squeezed(std::vector<std::int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

// Rows of a tensor that has `all_rows`.
std::span<const std::byte> row_span(const StoredTensor& tensor, std::size_t all_rows, int first_row, int rows) {
  const std::size_t stride = tensor.bytes.size() / all_rows;
  return tensor.bytes.subspan(first_row * stride, rows * stride);
}

std::size_t row_count(const std::vector<std::int64_t>& shape) {
  return std::reduce(shape.begin(), shape.end() - 1, std::size_t{1}, std::multiplies{});
}

std::string supported_types(bool is_gguf) {
  if (!is_gguf) return "F32, F16, BF16, and NVFP4, FP8 or MXFP8 matrices with their scales";
  std::vector<std::string_view> names;
  for (const WeightType type : kWeightTypes) {
    if (type <= WeightType::NVFP4) names.push_back(type_name(type));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

// The vision tower, tables that are computed anyway, and MTP's copies of the embedding and the head.
bool is_skipped(std::string_view name) {
  return name.starts_with("model.visual.") || name.starts_with("model.language_model.visual.") ||
         name.ends_with(".rotary_emb.inv_freq") || name.ends_with(".nextn.embed_tokens.weight") ||
         name.ends_with(".nextn.shared_head_head.weight") || is_activation_scale(name);
}

}  // namespace

TensorTable::TensorTable(const Checkpoint& checkpoint)
    : checkpoint_(checkpoint), config_(checkpoint.config()), is_gguf_(checkpoint.gguf() != nullptr) {
  if (is_gguf_) return;
  model_prefix_ = checkpoint.tensors().contains("model.embed_tokens.weight") || !config_.is_hybrid()
                      ? "model."
                      : "model.language_model.";
}

std::string TensorTable::layer_prefix(int layer) const {
  if (is_gguf_) return fmt::format("blk.{}.", layer);
  return layer == std::ssize(config_.layers) ? "mtp.layers.0." : fmt::format("{}layers.{}.", model_prefix_, layer);
}

std::string TensorTable::name(Tensor tensor, int layer) const {
  const Entry& entry = entry_of(tensor);
  std::string own(is_gguf_ ? entry.gguf : entry.safetensors);
  if (is_gguf_ && tensor == Tensor::FeedForwardNorm && !config_.is_hybrid()) own = "ffn_norm.weight";
  if (entry.part == Trunk) return model_prefix_ + own;
  if (entry.part == Head || (entry.part == Mtp && !is_gguf_)) return own;
  return layer_prefix(layer) + own;
}

bool TensorTable::contains(const std::string& name) const {
  return checkpoint_.tensors().contains(name) || checkpoint_.tensors().contains(name + "_packed");
}

TensorTable::Slice TensorTable::find(const std::string& name, const std::vector<std::int64_t>& shape, int first_row,
                                     int rows) {
  const auto columns = static_cast<int>(shape.back());
  const auto check_shape = [&](const std::vector<std::int64_t>& own, WeightType type) {
    if (squeezed(own) != squeezed(shape) || (has_external_scales(type) && own.back() != columns)) {
      throw FileError(checkpoint_.path(), fmt::format("tensor {} has the shape {}, but the configuration calls for {}",
                                                      name, own, squeezed(shape)));
    }
    if (columns % column_unit(type) != 0) {
      throw FileError(checkpoint_.path(), fmt::format("tensor {} has {} columns, but {} needs a multiple of {}", name,
                                                      columns, type_name(type), column_unit(type)));
    }
  };
  if (const auto scaled = find_scaled(checkpoint_.path(), checkpoint_.tensors(), name)) {
    check_shape(scaled->shape, scaled->type);
    used_.insert({scaled->codes, scaled->scales, scaled->factors});
    return {{scaled->type, rows, columns}, ScaledRows{*scaled, first_row, rows}};
  }
  const auto found = checkpoint_.tensors().find(name);
  if (found == checkpoint_.tensors().end())
    throw FileError(checkpoint_.path(), fmt::format("tensor {} is missing", name));
  const StoredTensor& tensor = found->second;
  if (!tensor.type) {
    throw FileError(checkpoint_.path(), fmt::format("tensor {} has type {}, which is not supported ({} are)", name,
                                                    tensor.type_name, supported_types(is_gguf_)));
  }
  check_shape(tensor.shape, *tensor.type);
  used_.insert(&tensor);
  return {{*tensor.type, rows, columns, row_span(tensor, row_count(shape), first_row, rows)}};
}

// Experts come stacked, stacked with each one's gate rows before its up rows, or singly.
std::vector<TensorTable::Slice> TensorTable::experts(Tensor tensor, int layer, int rows, int columns) {
  const int count = config_.experts;
  const std::string stacked = name(tensor, layer);
  const std::string fused = layer_prefix(layer) + (is_gguf_ ? "ffn_gate_up_exps.weight" : "mlp.experts.gate_up_proj");
  const auto single = [&](int expert) {
    const std::size_t dot = stacked.rfind('.');
    return fmt::format("{}.{}{}.weight", stacked.substr(0, dot), expert, stacked.substr(dot));
  };
  std::vector<Slice> slices;
  if (tensor != Tensor::ExpertDown && contains(fused)) {
    for (int expert = 0; expert < count; ++expert) {
      const int first_row = ((2 * expert) + (tensor == Tensor::ExpertUp ? 1 : 0)) * rows;
      slices.push_back(find(fused, {count, std::int64_t{2} * rows, columns}, first_row, rows));
    }
  } else if (contains(single(0))) {
    for (int expert = 0; expert < count; ++expert) {
      slices.push_back(find(single(expert), {rows, columns}, 0, rows));
      if (slices.back().data.type != slices.front().data.type) {
        throw FileError(checkpoint_.path(), fmt::format("tensors {} and {} differ in type", single(0), single(expert)));
      }
    }
  } else {
    slices.push_back(find(stacked, {count, rows, columns}, 0, count * rows));
  }
  return slices;
}

StoredMatrices TensorTable::gather(Tensor tensor, int layer, std::vector<ScaledRows>& scaled) {
  if (tensor == Tensor::Head && config_.tied_head) tensor = Tensor::Embedding;
  const Entry& entry = entry_of(tensor);
  const int rows = size_of(entry.rows, config_);
  const int columns = size_of(entry.columns, config_);
  const bool is_stack = entry.part == Experts;
  StoredMatrices result{.rows = rows, .count = is_stack ? config_.experts : 1};
  for (Slice& slice : is_stack ? experts(tensor, layer, rows, columns)
                               : std::vector{find(name(tensor, layer), {rows, columns}, 0, rows)}) {
    if (!slice.scaled) {
      result.pieces.push_back(slice.data);
      result.mapped.push_back(slice.data.bytes);
      continue;
    }
    result.pieces = {{slice.data.type, rows * result.count, columns}};
    const ScaledRows& part = scaled.emplace_back(std::move(*slice.scaled));
    for (const StoredTensor* stored : {part.tensor.codes, part.tensor.scales}) {
      if (stored == nullptr) continue;
      result.mapped.push_back(row_span(*stored, row_count(part.tensor.shape), part.first, part.count));
    }
  }
  return result;
}

StoredMatrices TensorTable::shapes(Tensor tensor, int layer) {
  std::vector<ScaledRows> scaled;
  return gather(tensor, layer, scaled);
}

StoredMatrices TensorTable::matrices(Tensor tensor, int layer) {
  std::vector<ScaledRows> scaled;
  StoredMatrices result = gather(tensor, layer, scaled);
  if (scaled.empty()) return result;
  MatrixData& whole = result.pieces.front();
  const std::size_t bytes = row_bytes(whole.type, whole.columns) * whole.rows;
  if (room_.use_count() != 1 || room_bytes_ < bytes) {
    room_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
    room_bytes_ = bytes;
  }
  result.assembled = room_;
  assemble(checkpoint_.path(), scaled, result.assembled.get());
  whole.bytes = {result.assembled.get(), bytes};
  return result;
}

std::vector<float> TensorTable::values(Tensor tensor, int layer) {
  const StoredMatrices stored = matrices(tensor, layer);
  const MatrixData& data = stored.pieces.front();
  std::vector<float> result(static_cast<std::size_t>(data.rows) * data.columns);
  const std::size_t stride = row_bytes(data.type, data.columns);
  for (std::size_t row = 0; row < result.size() / data.columns; ++row) {
    decode_weights(data.type, data.bytes.subspan(row * stride, stride),
                   std::span(result).subspan(row * data.columns, data.columns));
  }
  const Storage storage = !is_gguf_ && config_.is_hybrid() ? entry_of(tensor).storage : Plain;
  for (float& value : result) {
    if (storage == LessOne) value += 1;
    if (storage == Logarithm) value = -std::exp(value);
    if (!std::isfinite(value)) {
      throw FileError(checkpoint_.path(), fmt::format("corrupt weights: tensor {} is not finite", name(tensor, layer)));
    }
  }
  return result;
}

void TensorTable::check() {
  const int layers = static_cast<int>(config_.layers.size()) + (config_.has_mtp ? 1 : 0);
  for (int layer = 0; layer < layers; ++layer) {
    for (const Entry& entry : kEntries) {
      if (is_in_layer(entry.part, layer, config_)) static_cast<void>(shapes(entry.tensor, layer));
    }
  }
  refuse_unused();
}

void TensorTable::refuse_unused() const {
  for (const auto& [name, tensor] : checkpoint_.tensors()) {
    if (used_.contains(&tensor) || is_skipped(name)) continue;
    throw FileError(checkpoint_.path(), name.ends_with(".bias")
                                            ? fmt::format("biases are not supported (tensor {})", name)
                                            : fmt::format("tensor {} has no place in a {} model of this configuration",
                                                          name, config_.architecture));
  }
}

}  // namespace outrider

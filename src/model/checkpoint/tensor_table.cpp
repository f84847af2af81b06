#include "model/checkpoint/tensor_table.h"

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

using D = Dimensions;
using P = Part;
using T = Tensor;

// How safetensors differs from GGUF, which stores what the operators take.
enum Storage : std::uint8_t { Plain, Norm, Logarithm };

struct Entry {
  Tensor tensor;
  Part part;
  std::string_view gguf;
  std::string_view safetensors;
  int D::* rows;
  int D::* columns;
  Storage storage = Plain;
  int D::* count = &D::one;
};

// A tensor with several entries may have the names of any.
// clang-format off
constexpr auto kEntries = std::to_array<Entry>({
  {T::Embedding,             P::Embedding,  "token_embd.weight",             "embed_tokens.weight",                         &D::vocabulary,   &D::width},
  {T::FinalNorm,             P::FinalNorm,  "output_norm.weight",            "norm.weight",                                 &D::one,          &D::width, Norm},
  {T::LmHead,                P::LmHead,     "output.weight",                 "lm_head.weight",                              &D::head_rows,    &D::width},
  {T::MixerNorm,             P::Norms,      "attn_norm.weight",              "input_layernorm.weight",                      &D::one,          &D::width, Norm},
  {T::FeedForwardNorm,       P::Norms,      "post_attention_norm.weight",    "post_attention_layernorm.weight",             &D::one,          &D::width, Norm},
  {T::FeedForwardNorm,       P::Norms,      "ffn_norm.weight",               "post_attention_layernorm.weight",             &D::one,          &D::width, Norm},
  {T::Query,                 P::Attention,  "attn_q.weight",                 "self_attn.q_proj.weight",                     &D::queries,      &D::width},
  {T::Key,                   P::Attention,  "attn_k.weight",                 "self_attn.k_proj.weight",                     &D::keys,         &D::width},
  {T::Value,                 P::Attention,  "attn_v.weight",                 "self_attn.v_proj.weight",                     &D::keys,         &D::width},
  {T::AttentionOut,          P::Attention,  "attn_output.weight",            "self_attn.o_proj.weight",                     &D::width,        &D::attended},
  {T::QueryNorm,             P::QkNorms,    "attn_q_norm.weight",            "self_attn.q_norm.weight",                     &D::one,          &D::head_size, Norm},
  {T::KeyNorm,               P::QkNorms,    "attn_k_norm.weight",            "self_attn.k_norm.weight",                     &D::one,          &D::head_size, Norm},
  {T::DeltaQkv,              P::DeltaNet,   "attn_qkv.weight",               "linear_attn.in_proj_qkv.weight",              &D::channels,     &D::width},
  {T::DeltaZ,                P::DeltaNet,   "attn_gate.weight",              "linear_attn.in_proj_z.weight",                &D::delta_values, &D::width},
  {T::DeltaA,                P::DeltaNet,   "ssm_alpha.weight",              "linear_attn.in_proj_a.weight",                &D::value_heads,  &D::width},
  {T::DeltaB,                P::DeltaNet,   "ssm_beta.weight",               "linear_attn.in_proj_b.weight",                &D::value_heads,  &D::width},
  {T::Convolution,           P::DeltaNet,   "ssm_conv1d.weight",             "linear_attn.conv1d.weight",                   &D::channels,     &D::kernel},
  {T::Decay,                 P::DeltaNet,   "ssm_a",                         "linear_attn.A_log",                           &D::one,          &D::value_heads, Logarithm},
  {T::DtBias,                P::DeltaNet,   "ssm_dt.bias",                   "linear_attn.dt_bias",                         &D::one,          &D::value_heads},
  {T::DtBias,                P::DeltaNet,   "ssm_dt",                        "linear_attn.dt_bias",                         &D::one,          &D::value_heads},
  {T::DeltaNorm,             P::DeltaNet,   "ssm_norm.weight",               "linear_attn.norm.weight",                     &D::one,          &D::delta_head},
  {T::DeltaOut,              P::DeltaNet,   "ssm_out.weight",                "linear_attn.out_proj.weight",                 &D::width,        &D::delta_values},
  {T::Gate,                  P::Dense,      "ffn_gate.weight",               "mlp.gate_proj.weight",                        &D::inner,        &D::width},
  {T::Up,                    P::Dense,      "ffn_up.weight",                 "mlp.up_proj.weight",                          &D::inner,        &D::width},
  {T::Down,                  P::Dense,      "ffn_down.weight",               "mlp.down_proj.weight",                        &D::width,        &D::inner},
  {T::Router,                P::Moe,        "ffn_gate_inp.weight",           "mlp.gate.weight",                             &D::experts,      &D::width},
  {T::ExpertGate,            P::Experts,    "ffn_gate_exps.weight",          "mlp.experts.gate_proj",                       &D::expert_inner, &D::width, Plain, &D::experts},
  {T::ExpertUp,              P::Experts,    "ffn_up_exps.weight",            "mlp.experts.up_proj",                         &D::expert_inner, &D::width, Plain, &D::experts},
  {T::ExpertDown,            P::Experts,    "ffn_down_exps.weight",          "mlp.experts.down_proj",                       &D::width,        &D::expert_inner, Plain, &D::experts},
  {T::SharedWeight,          P::Moe,        "ffn_gate_inp_shexp.weight",     "mlp.shared_expert_gate.weight",               &D::one,          &D::width},
  {T::SharedGate,            P::Moe,        "ffn_gate_shexp.weight",         "mlp.shared_expert.gate_proj.weight",          &D::inner,        &D::width},
  {T::SharedUp,              P::Moe,        "ffn_up_shexp.weight",           "mlp.shared_expert.up_proj.weight",            &D::inner,        &D::width},
  {T::SharedDown,            P::Moe,        "ffn_down_shexp.weight",         "mlp.shared_expert.down_proj.weight",          &D::width,        &D::inner},
  {T::MtpInput,              P::Mtp,        "nextn.eh_proj.weight",          "mtp.fc.weight",                               &D::width,        &D::inputs},
  {T::MtpTokenNorm,          P::Mtp,        "nextn.enorm.weight",            "mtp.pre_fc_norm_embedding.weight",            &D::one,          &D::width, Norm},
  {T::MtpHiddenNorm,         P::Mtp,        "nextn.hnorm.weight",            "mtp.pre_fc_norm_hidden.weight",               &D::one,          &D::width, Norm},
  {T::MtpFinalNorm,          P::Mtp,        "nextn.shared_head_norm.weight", "mtp.norm.weight",                             &D::one,          &D::width, Norm},
  {T::MtpFinalNorm,          P::Mtp,        "nextn.shared_head_norm.weight", "mtp.shared_head.norm.weight",                 &D::one,          &D::width, Norm},
  {T::ContextInput,          P::Context,    "fc.weight",                     "fc.weight",                                   &D::width,        &D::inputs},
  {T::ContextNorm,           P::Context,    "enc.output_norm.weight",        "hidden_norm.weight",                          &D::one,          &D::width, Norm},
  {T::Predecessors,          P::Selector,   "selector_predecessor.weight",   "candidate_selector.predecessor_codebook",     &D::vocabulary,   &D::rank},
  {T::Successors,            P::Selector,   "selector_successor.weight",     "candidate_selector.successor_codebook",       &D::vocabulary,   &D::rank},
  {T::Factors,               P::Selector,   "selector_hidden.weight",        "candidate_selector.hidden_projection.weight", &D::rank,         &D::width},
  {T::Predecessors,          P::Markov,     "markov_w1.weight",              "markov_head.markov_w1.weight",                &D::vocabulary,   &D::rank},
  {T::Successors,            P::Markov,     "markov_w2.weight",              "markov_head.markov_w2.weight",                &D::head_rows,    &D::rank},
  {T::Confidence,            P::Confidence, "conf_proj.weight",              "confidence_head.proj.weight",                 &D::one,          &D::confidence_inputs},
  {T::ConfidenceBias,        P::Confidence, "conf_proj.bias",                "confidence_head.proj.bias",                   &D::one,          &D::one},
  {T::MixerConvBase,         P::BlockConv,  "attn_conv_base",                "attention_conv.base_kernel",                  &D::kernel,       &D::width, Plain, &D::two},
  {T::MixerConvDeltas,       P::BlockConv,  "attn_conv_proj.weight",         "attention_conv.kernel_projection.weight",     &D::conv_deltas,  &D::width},
  {T::FeedForwardConvBase,   P::BlockConv,  "ffn_conv_base",                 "mlp_conv.base_kernel",                        &D::kernel,       &D::width, Plain, &D::two},
  {T::FeedForwardConvDeltas, P::BlockConv,  "ffn_conv_proj.weight",          "mlp_conv.kernel_projection.weight",           &D::conv_deltas,  &D::width},
});
// clang-format on

// A tensor that holds the rows of several others in turn. For experts, each one's rows stand together.
struct Merge {
  std::string_view name;
  std::vector<Tensor> parts;
};

const std::vector<Merge>& merges() {
  static const std::vector<Merge> kMerges = {{"attn_qkv.weight", {T::Query, T::Key, T::Value}},
                                             {"attn_qkv_gate.weight", {T::DeltaQkv, T::DeltaZ}},
                                             {"ssm_beta_alpha.weight", {T::DeltaB, T::DeltaA}},
                                             {"ffn_gate_up_exps.weight", {T::ExpertGate, T::ExpertUp}},
                                             {"mlp.experts.gate_up_proj", {T::ExpertGate, T::ExpertUp}},
                                             {"mlp.experts.gate_up_proj.weight", {T::ExpertGate, T::ExpertUp}}};
  return kMerges;
}

// A matrix with a scale beside it is widened to F32, which is bearable only for a few.
constexpr std::size_t kMaxWidenedBytes = std::size_t{1} << 30;

bool is_called_for(const Entry& entry, int layer, const TensorLayout& layout) {
  return layout.parts.contains(entry.part) || layout.layers.at(layer).contains(entry.part);
}

// Null if the layout does not call for the tensor.
const Entry* entry_of(Tensor tensor, int layer, const TensorLayout& layout) {
  const auto* found = std::ranges::find_if(
      kEntries, [&](const Entry& entry) { return entry.tensor == tensor && is_called_for(entry, layer, layout); });
  return found != kEntries.end() ? found : nullptr;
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

void decode_all(const StoredMatrices& from, std::span<float> out) {
  for (const MatrixData& piece : from.pieces) {
    const std::size_t stride = row_bytes(piece.type, piece.columns);
    for (int row = 0; row < piece.rows; ++row, out = out.subspan(piece.columns)) {
      decode_weights(piece.type, piece.bytes.subspan(row * stride, stride), out.first(piece.columns));
    }
  }
}

// Writes each matrix times its factor, and tells whether the factors are finite.
bool widen(const StoredMatrices& from, const StoredTensor& stored_factors, std::span<float> out) {
  std::vector<float> factors(from.count);
  decode_weights(WeightType::F32, stored_factors.bytes, factors);
  decode_all(from, out);
  const std::size_t size = out.size() / from.count;
  for (std::size_t i = 0; i < out.size(); ++i) out[i] *= factors[i / size];
  return std::ranges::all_of(factors, [](float factor) { return std::isfinite(factor); });
}

std::string supported_types(bool is_gguf) {
  if (!is_gguf) return "F32, F16, BF16, and NVFP4, FP8, MXFP8 or packed integer matrices with their scales";
  std::vector<std::string_view> names;
  for (const WeightType type : kWeightTypes) {
    if (type <= WeightType::NVFP4 || type == WeightType::FP8) names.push_back(type_name(type));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

}  // namespace

bool TensorTable::has(Tensor tensor, int layer) const { return entry_of(tensor, layer, layout_) != nullptr; }

// Ollama's GGUFs keep the MTP block nearly as safetensors have it.
bool TensorTable::is_under_mtp(int layer) const {
  return layout_.layers[layer].contains(Part::Mtp) && files_.holds("mtp.fc.weight");
}

std::string TensorTable::layer_prefix(int layer) const {
  if (is_under_mtp(layer)) return "mtp.layers.0.";
  return fmt::format("{}.{}.", files_.gguf() != nullptr ? "blk" : "layers", layer);
}

// A tied LM head is the embedding, and a GGUF's MTP block may share the final norm.
Tensor TensorTable::stand_in(Tensor tensor, int layer) const {
  if (tensor == T::LmHead && !has(tensor)) return T::Embedding;
  const bool is_shared = tensor == T::MtpFinalNorm && files_.gguf() != nullptr && !files_.holds(name(tensor, layer));
  return is_shared ? T::FinalNorm : tensor;
}

// Gives the name that the files use, or else the usual one.
std::string TensorTable::name(Tensor tensor, int layer) const {
  const bool is_gguf = files_.gguf() != nullptr;
  std::string usual;
  for (const Entry& entry : kEntries) {
    if (entry.tensor != tensor || !is_called_for(entry, layer, layout_)) continue;
    std::string own(is_gguf && !(entry.part == P::Mtp && is_under_mtp(layer)) ? entry.gguf : entry.safetensors);
    if (!layout_.parts.contains(entry.part) && !own.starts_with("mtp.")) own.insert(0, layer_prefix(layer));
    // Writers disagree on whether a bare parameter, such as a codebook, gets the suffix.
    for (const char* suffix : {"", ".weight"}) {
      if (files_.holds(own + suffix)) return own + suffix;
    }
    if (usual.empty()) usual = own;
  }
  return usual;
}

TensorTable::Slice TensorTable::find(const std::string& name, const std::vector<std::int64_t>& shape, int first_row,
                                     int rows) {
  const auto columns = static_cast<int>(shape.back());
  const auto fail = [&](const std::string& problem) { throw FileError(files_.path(), "tensor " + name + problem); };
  const auto check_shape = [&](const std::vector<std::int64_t>& own, WeightType type) {
    if (squeezed(own) != squeezed(shape) || (has_external_scales(type) && own.back() != columns)) {
      fail(fmt::format(" has the shape {}, but the configuration calls for {}", own, squeezed(shape)));
    }
    if (columns % column_unit(type) != 0) {
      fail(fmt::format(" has {} columns, but {} needs a multiple of {}", columns, type_name(type), column_unit(type)));
    }
  };
  if (const auto scaled = find_scaled(files_.path(), files_.tensors(), name, layout_.zero_points)) {
    check_shape(scaled->shape, scaled->type);
    for (const StoredTensor* part : scaled->parts()) used_.insert(part);
    return {{scaled->type, rows, columns}, ScaledRows{*scaled, first_row, rows}};
  }
  const auto found = files_.tensors().find(name);
  if (found == files_.tensors().end()) fail(" is missing");
  const StoredTensor& tensor = found->second;
  if (!tensor.type) {
    fail(fmt::format(" has type {}, which is not supported ({} are)", tensor.type_name,
                     supported_types(files_.gguf() != nullptr)));
  }
  check_shape(tensor.shape, *tensor.type);
  used_.insert(&tensor);
  return {.data = {*tensor.type, rows, columns, row_span(tensor, row_count(shape), first_row, rows)},
          .factors = shape.size() == 3 ? find_factors(name, shape[0]) : nullptr};
}

// llama.cpp multiplies each matrix's product by NAME.scale. Quantising an FP8 or NVFP4 GGUF leaves these behind.
const StoredTensor* TensorTable::find_factors(const std::string& name, std::int64_t count) {
  if (files_.gguf() == nullptr || !name.ends_with(".weight")) return nullptr;
  const auto found = files_.tensors().find(name.substr(0, name.rfind('.')) + ".scale");
  if (found == files_.tensors().end()) return nullptr;
  if (found->second.type != WeightType::F32 || squeezed(found->second.shape) != squeezed({count})) {
    throw FileError(files_.path(), fmt::format("tensor {} is not one F32 number for each matrix", found->first));
  }
  return *used_.insert(&found->second).first;
}

// A tensor stands alone or is merged with others. Experts may also come singly.
std::vector<TensorTable::Slice> TensorTable::slices(Tensor tensor, int layer) {
  const Entry& entry = *entry_of(tensor, layer, layout_);
  const int count = layout_.sizes.*entry.count;
  const int rows = layout_.sizes.*entry.rows;
  const int columns = layout_.sizes.*entry.columns;
  const auto single = [&](int expert) {
    const std::size_t dot = entry.safetensors.rfind('.');
    return fmt::format("{}mlp.experts.{}{}.weight", layer_prefix(layer), expert, entry.safetensors.substr(dot));
  };
  std::vector<Slice> result;
  for (const Merge& merge : merges()) {
    const std::string merged = layer_prefix(layer).append(merge.name);
    if (std::ranges::count(merge.parts, tensor) == 0 || !files_.holds(merged)) continue;
    int all_rows = 0;
    int first_row = 0;
    for (const Tensor part : merge.parts) {
      if (part == tensor) first_row = all_rows;
      all_rows += layout_.sizes.*entry_of(part, layer, layout_)->rows;
    }
    for (int i = 0; i < count; ++i) {
      result.push_back(find(merged, {count, all_rows, columns}, i * all_rows + first_row, rows));
    }
    return result;
  }
  if (entry.part == Part::Experts && files_.holds(single(0))) {
    for (int expert = 0; expert < count; ++expert) {
      result.push_back(find(single(expert), {rows, columns}, 0, rows));
      if (result.back().data.type != result.front().data.type) {
        throw FileError(files_.path(), fmt::format("tensors {} and {} differ in type", single(0), single(expert)));
      }
    }
  } else {
    result.push_back(find(name(tensor, layer), {count, rows, columns}, 0, count * rows));
  }
  return result;
}

StoredMatrices TensorTable::gather(Tensor tensor, int layer, bool reads) {
  tensor = stand_in(tensor, layer);
  const Entry& entry = *entry_of(tensor, layer, layout_);
  const std::vector<Slice> parts = slices(tensor, layer);
  StoredMatrices result{.rows = layout_.sizes.*entry.rows, .count = layout_.sizes.*entry.count};
  std::vector<ScaledRows> scaled;
  for (const Slice& slice : parts) {
    result.pieces.push_back(slice.data);
    if (!slice.scaled) {
      result.mapped.push_back(slice.data.bytes);
      continue;
    }
    const ScaledRows& part = scaled.emplace_back(*slice.scaled);
    for (const StoredTensor* stored : {part.tensor.codes, part.tensor.scales}) {
      if (stored == nullptr) continue;
      result.mapped.push_back(row_span(*stored, row_count(part.tensor.shape), part.first, part.count));
    }
  }
  const StoredTensor* factors = parts.front().factors;
  if (scaled.empty() && factors == nullptr) return result;

  const MatrixData& first = parts.front().data;
  MatrixData whole{factors != nullptr ? WeightType::F32 : first.type, result.rows * result.count, first.columns};
  const std::size_t bytes = row_bytes(whole.type, whole.columns) * whole.rows;
  if (factors != nullptr) widened_bytes_ += bytes;
  if (reads) {
    if (room_.use_count() != 1 || room_bytes_ < bytes) {
      room_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
      room_bytes_ = bytes;
    }
    result.assembled = room_;
    whole.bytes = {room_.get(), bytes};
    if (factors == nullptr) {
      assemble(files_.path(), scaled, room_.get());
    } else if (!widen(result, *factors, {reinterpret_cast<float*>(room_.get()), bytes / sizeof(float)})) {
      throw FileError(files_.path(),
                      fmt::format("corrupt weights: the scale of {} is not finite", name(tensor, layer)));
    }
  }
  result.pieces = {whole};
  return result;
}

std::vector<float> TensorTable::values(Tensor tensor, int layer) {
  tensor = stand_in(tensor, layer);
  const StoredMatrices stored = matrices(tensor, layer);
  std::vector<float> result(static_cast<std::size_t>(stored.count) * stored.rows * stored.pieces.front().columns);
  decode_all(stored, result);
  const Storage storage = files_.gguf() == nullptr || name(tensor, layer).starts_with("mtp.")
                              ? entry_of(tensor, layer, layout_)->storage
                              : Plain;
  for (float& value : result) {
    if (storage == Norm && layout_.norms_less_one) value += 1;
    if (storage == Logarithm) value = -std::exp(value);
    if (!std::isfinite(value)) {
      throw FileError(files_.path(), fmt::format("corrupt weights: tensor {} is not finite", name(tensor, layer)));
    }
  }
  return result;
}

void TensorTable::check() {
  for (int layer = 0; layer < std::ssize(layout_.layers); ++layer) {
    for (const Entry& entry : kEntries) {
      if (is_called_for(entry, layer, layout_)) static_cast<void>(shapes(entry.tensor, layer));
    }
  }
  if (widened_bytes_ > kMaxWidenedBytes) {
    throw FileError(
        files_.path(),
        "its .scale tensors stand beside weights that were quantised again, which is not supported; use the "
        "FP8 or NVFP4 GGUF, or quantise a file that was converted with --fp8-as-q8");
  }
  for (const auto& [stored_name, tensor] : files_.tensors()) {
    const std::string_view own = stored_name;
    const auto skips = [&](std::string_view part) { return own.starts_with(part) || own.ends_with(part); };
    if (used_.contains(&tensor) || is_activation_scale(own) || std::ranges::any_of(layout_.skipped, skips)) continue;
    const bool is_bias = own.ends_with(".bias") && !layout_.parts.contains(Part::Context);
    throw FileError(files_.path(), is_bias ? fmt::format("biases are not supported (tensor {})", own)
                                           : fmt::format("tensor {} {}", own, layout_.refusal));
  }
}

}  // namespace outrider

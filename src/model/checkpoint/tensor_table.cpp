#include "model/checkpoint/tensor_table.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <string_view>
#include <utility>

#include "formats/codecs.h"
#include "model/checkpoint/tensor_names.h"

namespace outrider {
namespace {

using P = Part;
using T = Tensor;
using Entry = TensorEntry;

// A matrix with a scale beside it is widened to F32, which is bearable only for a few.
constexpr std::size_t kMaxWidenedBytes = std::size_t{1} << 30;

bool is_called_for(const Entry& entry, int layer, const TensorLayout& layout) {
  return layout.parts.contains(entry.part) || layout.layers.at(layer).contains(entry.part);
}

// Null if the layout does not call for the tensor.
const Entry* entry_of(Tensor tensor, int layer, const TensorLayout& layout) {
  const auto found = std::ranges::find_if(tensor_entries(), [&](const Entry& entry) {
    return entry.tensor == tensor && is_called_for(entry, layer, layout);
  });
  return found != tensor_entries().end() ? &*found : nullptr;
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
bool widen(const StoredMatrices& from, const StoredTensor& stored_factors, int first, std::span<float> out) {
  std::vector<float> factors(from.count);
  decode_weights(WeightType::F32, stored_factors.bytes.subspan(first * sizeof(float), from.count * sizeof(float)),
                 factors);
  decode_all(from, out);
  const std::size_t size = out.size() / from.count;
  for (std::size_t i = 0; i < out.size(); ++i) out[i] *= factors[i / size];
  return std::ranges::all_of(factors, [](float factor) { return std::isfinite(factor); });
}

std::string single_expert(const Entry& entry, const std::string& prefix, int expert) {
  return fmt::format("{}mlp.experts.{}{}.weight", prefix, expert,
                     entry.safetensors.substr(entry.safetensors.rfind('.')));
}

// The runs of rows that a part of a merged tensor has for each key head.
std::vector<int> runs_of_a_key_head(Tensor tensor, const Dimensions& sizes) {
  const int values = sizes.delta_values / sizes.key_heads;
  if (tensor == T::DeltaQkv) return {sizes.delta_head, sizes.delta_head, values};
  return {tensor == T::DeltaZ ? values : sizes.value_heads / sizes.key_heads};
}

// Writes `from` as the columns of `to` from `first` on. `to` has the same type, or F32.
void copy_columns(const MatrixData& from, const MatrixData& to, int first, std::byte* out) {
  const std::size_t stride = row_bytes(from.type, from.columns);
  std::vector<float> values(from.columns);
  for (std::size_t row = 0; std::cmp_less(row, from.rows); ++row) {
    auto bytes = from.bytes.subspan(row * stride, stride);
    if (to.type != from.type) {
      decode_weights(from.type, bytes, values);
      bytes = std::as_bytes(std::span(values));
    }
    std::ranges::copy(bytes, out + (row * row_bytes(to.type, to.columns)) + row_bytes(to.type, first));
  }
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
  return layout_.layers[layer].contains(Part::Mtp) && (files_.gguf() == nullptr || files_.holds("mtp.fc.weight"));
}

std::string TensorTable::layer_prefix(int layer) const {
  if (is_under_mtp(layer)) return "mtp.layers.0.";
  return fmt::format("{}.{}.", files_.gguf() != nullptr ? "blk" : "layers", layer);
}

// A tied LM head is the embedding, and a GGUF's MTP block may share the final norm.
Tensor TensorTable::stand_in(Tensor tensor, int layer) const {
  if (tensor == T::LmHead && !has(tensor)) return T::Embedding;
  const bool is_shared = tensor == T::MtpFinalNorm && layout_.parts.contains(P::FinalNorm) &&
                         files_.gguf() != nullptr && !files_.holds(name(tensor, layer));
  return is_shared ? T::FinalNorm : tensor;
}

// Gives the name that the files use, or else the usual one.
std::string TensorTable::name(Tensor tensor, int layer) const {
  const bool is_gguf = files_.gguf() != nullptr;
  std::string usual;
  for (const Entry& entry : tensor_entries()) {
    if (entry.tensor != tensor || !is_called_for(entry, layer, layout_)) continue;
    const bool is_ollamas = entry.safetensors.starts_with("mtp.") && is_under_mtp(layer);
    std::string own(is_gguf && !is_ollamas ? entry.gguf : entry.safetensors);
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
  if (const auto scaled = find_scaled(files_.path(), files_.tensors(), name, layout_.zero_points, columns)) {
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
  const auto single = [&](int expert) { return single_expert(entry, layer_prefix(layer), expert); };
  std::vector<Slice> result;
  for (const MergedTensor& merge : merged_tensors()) {
    const std::string merged = layer_prefix(layer).append(merge.name);
    if (std::ranges::count(merge.parts, tensor) == 0 || !files_.holds(merged)) continue;
    int all_rows = 0;
    int first_row = 0;
    for (const Tensor part : merge.parts) {
      if (part == tensor) first_row = all_rows;
      all_rows += layout_.sizes.*entry_of(part, layer, layout_)->rows;
    }
    if (merge.by_key_head) {
      const int heads = layout_.sizes.key_heads;
      first_row /= heads;
      for (const int run : runs_of_a_key_head(tensor, layout_.sizes)) {
        for (int head = 0; head < heads; ++head) {
          result.push_back(find(merged, {1, all_rows, columns}, (head * all_rows / heads) + first_row, run));
        }
        first_row += run;
      }
      return result;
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

// Safetensors have the MTP input of a model with streams as its left and right halves.
StoredMatrices TensorTable::joined_mtp_input(int layer, bool reads) {
  const int width = layout_.sizes.width;
  const StoredMatrices left = gather(T::MtpTokenInput, layer, reads);
  const StoredMatrices right = gather(T::MtpHiddenInput, layer, reads);
  const WeightType type = left.pieces[0].type;
  const bool keeps_type = type == right.pieces[0].type && width % block_size(type).values == 0 &&
                          type != WeightType::NVFP4;  // whose rows have one factor
  MatrixData whole{keeps_type ? type : WeightType::F32, width, 2 * width};
  StoredMatrices result{.rows = width, .mapped = left.mapped};
  result.mapped.insert(result.mapped.end(), right.mapped.begin(), right.mapped.end());
  if (reads) {
    std::byte* out = take_room(whole, result);
    copy_columns(left.pieces[0], whole, 0, out);
    copy_columns(right.pieces[0], whole, width, out);
  }
  result.pieces = {whole};
  return result;
}

std::byte* TensorTable::take_room(MatrixData& matrix, StoredMatrices& owner) {
  const std::size_t bytes = row_bytes(matrix.type, matrix.columns) * matrix.rows;
  if (room_.use_count() != 1 || room_bytes_ < bytes) {
    room_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
    room_bytes_ = bytes;
  }
  owner.assembled = room_;
  matrix.bytes = {room_.get(), bytes};
  return room_.get();
}

StoredMatrices TensorTable::gather(Tensor tensor, int layer, bool reads, const TensorPart& wanted) {
  tensor = stand_in(tensor, layer);
  const Entry& entry = *entry_of(tensor, layer, layout_);
  if (files_.gguf() == nullptr && entry.safetensors.empty()) return joined_mtp_input(layer, reads);
  StoredMatrices result{.rows = layout_.sizes.*entry.rows, .count = layout_.sizes.*entry.count};
  // Planning asks for the shapes many times, and check() has seen that the single experts are all like the first.
  const std::string expert = !reads && entry.part == P::Experts ? single_expert(entry, layer_prefix(layer), 0) : "";
  std::vector<Slice> parts =
      !expert.empty() && files_.holds(expert)
          ? std::vector(result.count, find(expert, {result.rows, layout_.sizes.*entry.columns}, 0, result.rows))
          : slices(tensor, layer);
  narrow(wanted, parts, result);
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
  if (scaled.empty() && factors == nullptr && std::ssize(parts) <= result.count) return result;

  const MatrixData& first = parts.front().data;
  MatrixData whole{factors != nullptr ? WeightType::F32 : first.type, result.rows * result.count, first.columns};
  const std::size_t bytes = row_bytes(whole.type, whole.columns) * whole.rows;
  if (factors != nullptr) widened_bytes_ += bytes;
  if (reads) {
    std::byte* out = take_room(whole, result);
    if (!scaled.empty()) {
      assemble(files_.path(), scaled, out);
    } else if (factors == nullptr) {
      for (const MatrixData& piece : result.pieces) out = std::ranges::copy(piece.bytes, out).out;
    } else if (!widen(result, *factors, wanted.matrices.first,
                      {reinterpret_cast<float*>(out), bytes / sizeof(float)})) {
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
  const Entry::Storage storage = files_.gguf() == nullptr || name(tensor, layer).starts_with("mtp.")
                                     ? entry_of(tensor, layer, layout_)->storage
                                     : Entry::Plain;
  for (float& value : result) {
    if (storage == Entry::Norm && layout_.norms_less_one) value += 1;
    if (storage == Entry::Logarithm) value = -std::exp(value);
    if (!std::isfinite(value)) {
      throw FileError(files_.path(), fmt::format("corrupt weights: tensor {} is not finite", name(tensor, layer)));
    }
  }
  return result;
}

RowTable TensorTable::ngram_table(int layer) {
  const std::string stem =
      files_.gguf() != nullptr ? "per_layer_token_embd." : layer_prefix(layer) + "ple.ple_embedding.ngram_embedding.";
  std::vector<const StoredTensor*> parts;
  RowTable table(files_.path(), files_.tensors(), stem, files_.mappings(), parts);
  used_.insert(parts.begin(), parts.end());
  const Dimensions& sizes = layout_.sizes;
  if (table.columns() != sizes.table_columns || table.rows() < sizes.table_rows) {
    throw FileError(files_.path(),
                    fmt::format("the n-gram table has {} rows of {}, but the configuration calls for {} of {}",
                                table.rows(), table.columns(), sizes.table_rows, sizes.table_columns));
  }
  return table;
}

void TensorTable::check() {
  for (int layer = 0; layer < std::ssize(layout_.layers); ++layer) {
    for (const Entry& entry : tensor_entries()) {
      if (!is_called_for(entry, layer, layout_) || entry.gguf.empty()) continue;
      if (entry.part == P::Experts) slices(entry.tensor, layer);
      static_cast<void>(shapes(entry.tensor, layer));
    }
    if (layout_.layers[layer].contains(P::Ngram)) static_cast<void>(ngram_table(layer));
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

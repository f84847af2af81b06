#include "model/loader.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>

#include "formats/codecs.h"
#include "formats/load_threads.h"
#include "formats/mapped_file.h"
#include "ops/offload.h"

namespace outrider {

using enum Tensor;

void release_pages(std::span<const std::byte> mapped) { advise_within(mapped, MADV_DONTNEED); }

void write_matrices(ops::Device& device, const ops::Matrix& to, const StoredMatrices& from) {
  for (int index = 0; const MatrixData& piece : from.pieces) {
    device.write_matrix(to, index, 0, piece);
    index += piece.rows / from.rows;
  }
}

void convert_rows(const MatrixData& from, WeightType type, std::span<std::byte> out, std::span<const TokenId> chosen) {
  constexpr std::size_t kBatch = 128;  // rows that are worth a thread
  const std::size_t from_bytes = row_bytes(from.type, from.columns);
  const std::size_t to_bytes = row_bytes(type, from.columns);
  const std::size_t rows = out.size() / to_bytes;
  const auto convert_batch = [&](std::size_t batch) {
    std::vector<float> values(from.columns);
    for (std::size_t row = batch * kBatch; row < std::min((batch + 1) * kBatch, rows); ++row) {
      const auto stored = from.bytes.subspan((chosen.empty() ? row : chosen[row]) * from_bytes, from_bytes);
      const auto to = out.subspan(row * to_bytes, to_bytes);
      if (type == from.type) {
        std::ranges::copy(stored, to.begin());
      } else {
        decode_weights(from.type, stored, values);
        encode_weights(type, values, to);
      }
    }
  };
  on_load_threads((rows + kBatch - 1) / kBatch, convert_batch, rows / kBatch);
}

std::vector<std::byte> converted(const MatrixData& from, WeightType type) {
  std::vector<std::byte> result(from.rows * row_bytes(type, from.columns));
  convert_rows(from, type, result, {});
  return result;
}

Loader::Loader(const ModelFiles& files, const DecoderConfig& config, const ModelOptions& options, StateLayout& state,
               Arena& arena, Arena& host, Place place, bool quantise)
    : files_(files),
      table_(files),
      config_(config),
      options_(options),
      cutter_(config, files.layout(), options.shard),
      state_(state),
      arena_(arena),
      host_(host),
      place_(std::move(place)),
      quantise_(quantise),
      frequencies_(arena.store(config.rope.frequencies(config.attention.rotary_size))) {}

StoredMatrices Loader::stored(Tensor tensor, int layer) {
  const TensorPart part = cutter_.part(tensor);
  return arena_.is_counting() ? table_.shapes(tensor, layer, part) : table_.matrices(tensor, layer, part);
}

const float* Loader::values(Tensor tensor, int layer) {
  return table_.has(tensor, layer) ? arena_.store(cutter_.part_of(tensor, table_.values(tensor, layer))) : nullptr;
}

ops::Matrix Loader::as_shard(ops::Matrix matrix, Tensor tensor, Arena& arena) {
  matrix.shard = cutter_.shard(tensor);
  arena.note_duplicate(cutter_.duplicate(tensor), matrix);
  return matrix;
}

ops::Matrix Loader::matrix(Tensor tensor, int layer) {
  const StoredMatrices from = stored(tensor, layer);
  if (quantise_) return as_shard(stacked({from}), tensor, arena_);
  const MatrixData& first = from.pieces.front();
  if (place_(tensor, layer) == Placement::Streamed) {
    return as_shard({nullptr, first.type, from.rows, first.columns}, tensor, arena_);
  }
  Arena& arena = place_(tensor, layer) == Placement::Host ? host_ : arena_;
  const ops::Matrix result =
      as_shard(arena.take_matrix(first.type, from.rows, first.columns, from.count), tensor, arena);
  if (arena.is_counting()) return result;
  write_matrices(arena.device(), result, from);
  // Otherwise the host would hold the offloaded weights twice.
  if (options_.offload || options_.stream) std::ranges::for_each(from.mapped, release_pages);
  // An integrated GPU's driver may refuse memory that the page cache holds, so there the pages leave that too.
  if (const ops::DeviceTraits device = arena.device().traits(); device.shares_host_memory && device.commits_memory) {
    for (const std::span<const std::byte> mapped : from.mapped) advise_within(mapped, MADV_PAGEOUT);
  }
  return result;
}

ops::Matrix Loader::stacked(const std::vector<StoredMatrices>& matrices) {
  const MatrixData& first = matrices.front().pieces.front();
  const bool alike = std::ranges::all_of(matrices, [&](const auto& one) { return one.pieces[0].type == first.type; });
  const WeightType type = alike && (is_quantised(first.type) || !quantise_) ? first.type : WeightType::Q8_0;
  const ops::Matrix result = arena_.take_matrix(type, first.rows * static_cast<int>(matrices.size()), first.columns);
  for (int i = 0; i < std::ssize(matrices) && !arena_.is_counting(); ++i) {
    const MatrixData& piece = matrices[i].pieces.front();
    const std::vector<std::byte> bytes = piece.type == type ? std::vector<std::byte>() : converted(piece, type);
    arena_.device().write_matrix(result, 0, i * first.rows,
                                 {type, piece.rows, piece.columns, bytes.empty() ? piece.bytes : std::span(bytes)});
  }
  return result;
}

LayerWeights Loader::layer(int index) {
  const auto own = [&](Tensor tensor) { return matrix(tensor, index); };
  LayerWeights result{
      .around_mixer = residual(MixerNorm, MixerConvBase, MixerConvDeltas, index),
      .around_feed_forward = residual(FeedForwardNorm, FeedForwardConvBase, FeedForwardConvDeltas, index)};
  if (table_.has(Query, index)) {
    result.mixer_in = {own(Query), own(Key), own(Value)};
    result.mixer = attention(index);
    if (table_.has(IndexKey, index)) add_indexer(index, result);
    result.mixer_out = own(AttentionOut);
  } else {
    result.mixer_in = {own(DeltaQkv), own(DeltaZ), own(DeltaA), own(DeltaB)};
    result.mixer = delta_rule(index);
    result.mixer_out = own(DeltaOut);
  }
  result.around_mixer.streams =
      stream_mixer(result.around_mixer.norm, MixerStreamDown, MixerStreamUp, index, MixerStreamInject);
  result.around_feed_forward.streams = stream_mixer(result.around_feed_forward.norm, FeedForwardStreamDown,
                                                    FeedForwardStreamUp, index, FeedForwardStreamInject);
  if (table_.has(Router, index)) {
    result.feed_forward = experts(index);
  } else {
    result.feed_forward = ops::FeedForward{own(Gate), own(Up), own(Down)};
  }
  return result;
}

ops::StreamMixer Loader::stream_mixer(const float* norm, Tensor down, Tensor up, int layer,
                                      std::optional<Tensor> inject) {
  if (config_.streams.count == 0) return {};
  return {norm, matrix(down, layer), matrix(up, layer), inject ? matrix(*inject, layer) : ops::Matrix{}};
}

ResidualWeights Loader::residual(Tensor norm, Tensor conv_base, Tensor conv_deltas, int layer) {
  return {values(norm, layer), values(conv_base, layer),
          table_.has(conv_deltas, layer) ? matrix(conv_deltas, layer) : ops::Matrix{}};
}

ops::Attention Loader::attention(int layer) {
  const bool is_mtp = table_.has(MtpInput, layer);
  LayerState state = kv_cache_state(cutter_.attention(), options_.cache_type);
  if (is_mtp) state.committed.clear();  // MTP computes the rows of accepted tokens afresh
  return {.shape = cutter_.attention(),
          .query_norm = values(QueryNorm, layer),
          .key_norm = values(KeyNorm, layer),
          .epsilon = config_.epsilon,
          .rope_scale = config_.rope.scale(),
          .frequencies = frequencies_,
          .page_offset = state_.add(state).page,
          .first_key = is_mtp ? 1 : 0,  // MTP has no row at position 0
          .cache_type = options_.cache_type};
}

ops::DeltaRule Loader::delta_rule(int layer) {
  const ops::DeltaBytes bytes = arena_.device().delta_bytes(cutter_.delta());
  const StateBytes at = state_.add({.bytes = {.state = bytes.state, .pending = bytes.pending}});
  return {.shape = cutter_.delta(),
          .convolution = values(Convolution, layer),
          .decay = values(Decay, layer),
          .dt_bias = values(DtBias, layer),
          .norm = values(DeltaNorm, layer),
          .epsilon = config_.epsilon,
          .state_offset = at.state,
          .pending_offset = at.pending};
}

// Gives the shapes alone. The device reads the weights once it knows where they go.
ops::FeedForward Loader::offloaded(const ops::Matrix& router, int layer) {
  static constexpr std::array kStacks{ExpertGate, ExpertUp, ExpertDown};
  ops::OffloadedLayer source{.router = router};
  if (table_.has(MtpInput, layer)) source.most_choices = options_.max_mtp_rows * config_.active_experts;
  std::array<TensorPart, ops::kExpertMatrices> parts;
  for (int i = 0; ops::Matrix* stack : {&source.routed.gate, &source.routed.up, &source.routed.down}) {
    parts[i] = cutter_.part(kStacks[i]);
    const StoredMatrices shape = table_.shapes(kStacks[i], layer, parts[i]);
    const MatrixData& first = shape.pieces.front();
    *stack = {.type = first.type, .rows = shape.rows, .columns = first.columns, .count = shape.count};
    stack->shard = cutter_.shard(kStacks[i]);
    const bool is_plain = shape.pieces.size() == 1 && !first.bytes.empty() && stack->shard.whole_rows == 0;
    source.mapped[i++] = is_plain ? first.bytes.data() : nullptr;
  }
  if (arena_.is_counting()) return source.routed;
  if (arena_.device().offload() == nullptr) throw std::invalid_argument("only a GPU can offload experts");
  // The copy keeps the files mapped for as long as the device may read them.
  source.read = [files = files_, layer, parts](int matrix) {
    // The host would otherwise hold the weights twice.
    const std::shared_ptr<StoredMatrices> stored(
        new StoredMatrices(TensorTable(files).matrices(kStacks[matrix], layer, parts[matrix])),
        [](const StoredMatrices* used) {
          std::ranges::for_each(used->mapped, release_pages);
          delete used;
        });
    return ops::StoredExperts{stored->pieces, stored};
  };
  arena_.device().offload()->add_experts(source);
  return source.routed;
}

ops::Experts Loader::experts(int layer) {
  ops::Experts op{.router = matrix(Router, layer),
                  .active = config_.active_experts,
                  .shared_gate = matrix(SharedWeight, layer),
                  .shared = {matrix(SharedGate, layer), matrix(SharedUp, layer), matrix(SharedDown, layer)},
                  .ranks = cutter_.ranks()};
  op.routed = options_.offload
                  ? offloaded(op.router, layer)
                  : ops::FeedForward{matrix(ExpertGate, layer), matrix(ExpertUp, layer), matrix(ExpertDown, layer)};
  for (const auto& [type, crossovers] : options_.tuning) {
    if (type == op.routed.gate.type) op.crossovers.gate_up_rows = crossovers.gate_up_rows;
    if (type == op.routed.down.type) op.crossovers.down_rows = crossovers.down_rows;
  }
  return op;
}

}  // namespace outrider

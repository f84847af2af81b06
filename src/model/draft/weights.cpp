#include "model/draft/weights.h"

#include <algorithm>

#include "formats/codecs.h"
#include "formats/load_threads.h"

namespace outrider {
namespace {

using enum DraftTensor;

std::vector<std::byte> converted(const MatrixData& from, WeightType type) {
  constexpr std::size_t kBytesWorthAThread = 1 << 20;
  const std::size_t from_bytes = row_bytes(from.type, from.columns);
  const std::size_t to_bytes = row_bytes(type, from.columns);
  const std::size_t rows = from.rows;
  const std::size_t parts = from.bytes.size() / kBytesWorthAThread + 1;
  std::vector<std::byte> result(rows * to_bytes);
  const auto convert = [&](std::size_t part) {
    std::vector<float> values(from.columns);
    for (std::size_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
      decode_weights(from.type, from.bytes.subspan(row * from_bytes, from_bytes), values);
      encode_weights(type, values, std::span(result).subspan(row * to_bytes, to_bytes));
    }
  };
  on_load_threads(parts, convert);
  return result;
}

class Loader {
 public:
  Loader(const DraftCheckpoint& checkpoint, bool quantise, Arena& arena)
      : checkpoint_(checkpoint), config_(checkpoint.config()), quantise_(quantise), arena_(arena) {}

  DraftWeights load(int token_count) {
    DraftWeights weights{.fuse = matrix(Fuse), .context_norm = values(ContextNorm), .final_norm = values(FinalNorm)};
    const ops::Attention attention{.shape = config_.attention,
                                   .epsilon = config_.epsilon,
                                   .rope_scale = config_.rotation_scale,
                                   .frequencies = arena_.store(config_.frequencies)};
    std::vector<MatrixData> keys_and_values;
    std::vector<float> key_norms;
    for (const ops::BlockMask& mask : config_.layers) {
      weights.layers.push_back(layer({attention, mask, config_.block_rows}));
      for (const DraftTensor tensor : {Key, Value}) keys_and_values.push_back(checkpoint_.matrix(tensor, layer_));
      std::ranges::copy(checkpoint_.values(KeyNorm, layer_), std::back_inserter(key_norms));
      ++layer_;
    }
    weights.context_in = stacked(keys_and_values);
    weights.context = {attention, layer_};
    weights.context.first.key_norm = arena_.store(key_norms);
    weights.context.first.cache_only = true;

    if (checkpoint_.has(DraftTensor::Head)) {
      std::vector<std::int32_t> tokens = checkpoint_.head_tokens();
      std::ranges::replace_if(tokens, [&](std::int32_t token) { return token >= token_count; }, -1);
      weights.head = {matrix(DraftTensor::Head), static_cast<int>(tokens.size()), arena_.store(tokens)};
    }
    if (config_.kind != DraftKind::DFlash) add_select(weights);
    return weights;
  }

 private:
  const float* values(DraftTensor tensor) { return arena_.store(checkpoint_.values(tensor, layer_)); }
  ops::Matrix matrix(DraftTensor tensor) { return stacked({checkpoint_.matrix(tensor, layer_)}); }

  // One above the other.
  ops::Matrix stacked(const std::vector<MatrixData>& pieces) {
    const MatrixData& first = pieces.front();
    const bool alike = std::ranges::count(pieces, first.type, &MatrixData::type) == std::ssize(pieces);
    const WeightType type = alike && (is_quantised(first.type) || !quantise_) ? first.type : WeightType::Q8_0;
    const ops::Matrix result = arena_.take_matrix(type, first.rows * static_cast<int>(pieces.size()), first.columns);
    if (arena_.is_counting()) return result;
    int row = 0;
    for (const MatrixData& piece : pieces) {
      const std::vector<std::byte> bytes = piece.type == type ? std::vector<std::byte>() : converted(piece, type);
      arena_.device().write_matrix(result, 0, row,
                                   {type, piece.rows, piece.columns, bytes.empty() ? piece.bytes : std::span(bytes)});
      row += piece.rows;
    }
    return result;
  }

  const std::uint16_t* codebook(DraftTensor tensor) {
    if (!checkpoint_.has(tensor)) return nullptr;
    const MatrixData stored = checkpoint_.matrix(tensor);
    auto* halves = arena_.take<std::uint16_t>(static_cast<std::size_t>(stored.rows) * stored.columns);
    if (!arena_.is_counting()) {
      arena_.device().upload(reinterpret_cast<std::byte*>(halves), converted(stored, WeightType::F16));
    }
    return halves;
  }

  DraftSublayer sublayer(DraftTensor norm, DraftTensor base, DraftTensor deltas) {
    if (!checkpoint_.has(base)) return {.norm = values(norm)};
    return {values(norm), values(base), matrix(deltas)};
  }

  DraftLayer layer(ops::BlockAttention op) {
    op.attention.query_norm = values(QueryNorm);
    op.attention.key_norm = values(KeyNorm);
    return {.around_attention = sublayer(AttentionNorm, AttentionBase, AttentionDeltas),
            .attention_in = {matrix(Query), matrix(Key), matrix(Value)},
            .attention = op,
            .attention_out = matrix(AttentionOut),
            .around_feed_forward = sublayer(FeedForwardNorm, FeedForwardBase, FeedForwardDeltas),
            .feed_forward = {matrix(Gate), matrix(Up), matrix(Down)}};
  }

  void add_select(DraftWeights& weights) {
    ops::Select& select = weights.select.emplace();
    select = {.candidates = config_.candidates,
              .classes = config_.kind == DraftKind::DSpark ? ops::kMaxClasses : 1,
              .rank = config_.rank,
              .predecessors = codebook(Predecessors),
              .successors = codebook(Successors),
              .successors_by_column = config_.kind == DraftKind::DSpark && weights.head};
    if (checkpoint_.has(Factors)) weights.features = stacked({checkpoint_.matrix(Factors)});
    if (!checkpoint_.has(Confidence)) return;
    std::vector<float> all = checkpoint_.values(Confidence);
    all.resize(config_.width + config_.rank);
    const auto of_state = std::span(all).first(config_.width);
    weights.features = stacked({{WeightType::F32, 1, config_.width, std::as_bytes(of_state)}});
    select.confidence_weights = arena_.store(std::vector(all.begin() + config_.width, all.end()));
    select.confidence_bias = checkpoint_.values(ConfidenceBias).front();
  }

  const DraftCheckpoint& checkpoint_;
  const DraftConfig& config_;
  bool quantise_;
  Arena& arena_;
  int layer_ = 0;
};

}  // namespace

DraftWeights load_draft_weights(const DraftCheckpoint& checkpoint, bool quantise, int token_count, Arena& arena) {
  return Loader(checkpoint, quantise, arena).load(token_count);
}

}  // namespace outrider

// Loads what makes an attention layer sparse.
#include <cstddef>
#include <variant>
#include <vector>

#include "model/loader.h"
#include "ops/sparse_attention.h"

namespace outrider {

// The queries above the key, so that the layer's projections stay within one launch. Unlike types become F32, which
// loses nothing.
ops::Matrix Loader::indexer_matrix(int layer) {
  const StoredMatrices queries = stored(Tensor::IndexQuery, layer);
  const StoredMatrices key = stored(Tensor::IndexKey, layer);
  const MatrixData& first = queries.pieces.front();
  const WeightType type = first.type == key.pieces.front().type ? first.type : WeightType::F32;
  const ops::Matrix result =
      as_shard(arena_.take_matrix(type, queries.rows + key.rows, first.columns), Tensor::IndexQuery, arena_);
  if (arena_.is_counting()) return result;
  for (int row = 0; const MatrixData& piece : {first, key.pieces.front()}) {
    const std::vector<std::byte> bytes = converted(piece, type);
    arena_.device().write_matrix(result, 0, row, {type, piece.rows, piece.columns, bytes});
    row += piece.rows;
  }
  return result;
}

void Loader::add_indexer(int layer, LayerWeights& weights) {
  const IndexerConfig& config = config_.indexer;
  const ops::IndexerShape shape{config.heads, config.head_size, config.block, config.budget / config.block};
  const ops::Attention attention = std::get<ops::Attention>(weights.mixer);
  LayerState state = indexer_state(shape);
  if (attention.first_key > 0) state.committed.clear();  // MTP computes the rows of accepted tokens afresh
  weights.mixer_in.push_back(indexer_matrix(layer));
  weights.mixer = ops::SparseAttention{.attention = attention,
                                       .indexer = {.shape = shape,
                                                   .query_norm = values(Tensor::IndexQueryNorm, layer),
                                                   .key_norm = values(Tensor::IndexKeyNorm, layer),
                                                   .page_offset = state_.add(state).page,
                                                   .max_context = options_.max_context}};
}

}  // namespace outrider

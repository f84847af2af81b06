#include "model/state_layout.h"

#include <span>

namespace outrider {

LayerState kv_cache_state(const ops::AttentionShape& shape, ops::CacheType type) {
  ops::KeepPaths op;
  op.add_heads(0, 2 * shape.kv_heads, shape.head_size, type);
  return {{.page = ops::layer_page_bytes(shape, type)}, {op.strips.begin(), op.strips.begin() + op.strip_kinds}};
}

LayerState indexer_state(const ops::IndexerShape& shape) {
  const ops::IndexerPage page{shape};
  ops::KeepPaths op;
  page.add_strips(0, op);
  return {{.page = static_cast<std::size_t>(page.bytes())}, {op.strips.begin(), op.strips.begin() + op.strip_kinds}};
}

// Evenly spaced layers of one shape share an entry, since the operator has room for only a few.
void StateLayout::commit(const ops::Strips& own) {
  for (ops::Strips& other : std::span(keeper_.strips).first(keeper_.strip_kinds)) {
    const bool alike = other.count == own.count && other.stride == own.stride && other.token_bytes == own.token_bytes &&
                       other.tokens == own.tokens && other.block_tokens == own.block_tokens;
    const int distance = static_cast<int>(own.page_offset - other.page_offset);
    if (alike && (other.layers == 1 || distance == other.layers * other.layer_stride)) {
      other.layer_stride = distance / other.layers++;
      return;
    }
  }
  keeper_.strips.at(keeper_.strip_kinds++) = own;
}

StateBytes StateLayout::add(const LayerState& layer) {
  const StateBytes at = bytes_;
  bytes_ = {at.page + layer.bytes.page, at.state + layer.bytes.state, at.pending + layer.bytes.pending};
  if (layer.bytes.pending > 0) ++pending_layers_;
  for (ops::Strips own : layer.committed) {
    own.page_offset += at.page;
    commit(own);
  }
  keeper_.page_bytes = bytes_.page;
  return at;
}

}  // namespace outrider

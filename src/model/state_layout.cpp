#include "model/state_layout.h"

#include <algorithm>

namespace outrider {

LayerState kv_cache_state(const ops::AttentionShape& shape, ops::CacheType type) {
  ops::KeepPaths op;
  op.add_heads(0, 2 * shape.kv_heads, shape.head_size, type);
  return {{.page = ops::layer_page_bytes(shape, type)}, {op.strips.begin(), op.strips.begin() + op.strip_kinds}};
}

StateBytes StateLayout::add(const LayerState& layer) {
  const StateBytes at = bytes_;
  bytes_ = {at.page + layer.bytes.page, at.state + layer.bytes.state, at.pending + layer.bytes.pending};
  if (layer.bytes.pending > 0) ++pending_layers_;
  for (ops::Strips own : layer.committed) {
    own.page_offset += at.page;
    // Neighbouring layers of one shape share an entry, since the operator has room for only a few.
    auto* const end = keeper_.strips.begin() + keeper_.strip_kinds;
    auto* const before = std::find_if(keeper_.strips.begin(), end, [&](const ops::Strips& other) {
      return other.stride == own.stride && other.token_bytes == own.token_bytes &&
             other.page_offset + static_cast<std::size_t>(other.count) * other.stride == own.page_offset;
    });
    if (before == end) keeper_.strips.at(keeper_.strip_kinds++) = own;
    if (before != end) before->count += own.count;
  }
  keeper_.page_bytes = bytes_.page;
  return at;
}

}  // namespace outrider

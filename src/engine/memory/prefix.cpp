#include "engine/memory/prefix.h"

#include <algorithm>

namespace outrider {

int Prefix::shared_with(const Prefix& other) const {
  if (scope != other.scope) return 0;
  auto shared = static_cast<int>(std::ranges::mismatch(tokens, other.tokens).in1 - tokens.begin());
  const auto [mine, theirs] = std::ranges::mismatch(images, other.images);
  if (mine != images.end()) shared = std::min(shared, mine->first);
  if (theirs != other.images.end()) shared = std::min(shared, theirs->first);
  return shared;
}

}  // namespace outrider

#pragma once

#include <cstdint>

namespace outrider::spec {

// Drafts whose predicted chance fell in one tenth of the range.
struct Decile {
  std::int64_t drafts = 0;
  double predicted = 0;  // the sum of their chances
  std::int64_t accepted = 0;
};

}  // namespace outrider::spec

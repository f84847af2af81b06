#pragma once

#include <cstdint>

namespace outrider::spec {

// Counts the drafts whose predicted chance of acceptance fell in one tenth of the range from 0 to 1.
struct Decile {
  std::int64_t drafts = 0;
  double predicted = 0;  // the sum of their chances
  std::int64_t accepted = 0;
};

}  // namespace outrider::spec

#include "model/checkpoint/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace outrider {

std::vector<float> Rope::frequencies(int size) const {
  // This rounds where transformers does, since at long positions the last bit shows in the angle.
  std::vector<float> result;
  for (int i = 0; i < size; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(size);
    result.push_back(1.0F / static_cast<float>(std::pow(base, exponent)));
  }
  if (factor <= 1) return result;
  // YaRN slows the pairs that turned seldom within the original context, leaves the fast ones, and blends between.
  const auto pair_with = [&](double turns) {
    return size * std::log(original_context / (turns * 2 * std::numbers::pi)) / (2 * std::log(base));
  };
  const double low = std::max(0.0, std::floor(pair_with(beta_fast)));
  const double high = std::min(size - 1.0, std::ceil(pair_with(beta_slow)));
  for (int pair = 0; pair < size / 2; ++pair) {
    const double slowed = std::clamp((pair - low) / std::max(high - low, 1e-3), 0.0, 1.0);
    result[pair] *= static_cast<float>(1 - slowed + slowed / factor);
  }
  return result;
}

float Rope::scale() const { return factor <= 1 ? 1 : static_cast<float>(1 + 0.1 * std::log(factor)); }

}  // namespace outrider

#include "model/stream_plan.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>

#include "ops/copy_stream.h"

namespace outrider {

StreamPlan::StreamPlan(std::span<const Entry> matrices) {
  std::size_t total = 0;
  for (const Entry& matrix : matrices) total += matrix.bytes;
  Level level{.held = total};
  levels_.push_back(level);
  std::map<int, std::size_t> by_layer;
  for (const auto& [layer, bytes] : matrices) {
    largest_ = std::max(largest_, bytes);
    ++level.streamed;
    level.streamed_bytes += bytes;
    level.buffer_bytes = std::max(level.buffer_bytes, by_layer[layer] += bytes);
    level.held = total - level.streamed_bytes + ops::CopyStream::kBuffers * level.buffer_bytes;
    // Where the buffers grow, streaming one more matrix frees nothing.
    if (level.held < levels_.back().held) levels_.push_back(level);
  }
}

int StreamPlan::first_within(std::size_t bytes) const {
  const auto found = std::ranges::partition_point(levels_, [&](const Level& level) { return level.held > bytes; });
  return static_cast<int>(std::min(found, levels_.end() - 1) - levels_.begin());
}

std::vector<int> spread_layers(int count) {
  std::vector<int> layers(count);
  std::iota(layers.begin(), layers.end(), 0);
  std::ranges::sort(layers, {}, [](int layer) { return std::fmod(layer * std::numbers::phi, 1.0); });
  return layers;
}

}  // namespace outrider

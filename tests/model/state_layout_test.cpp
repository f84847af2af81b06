#include "model/state_layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

namespace outrider {
namespace {

void keep(ops::KeepPaths op, std::vector<std::byte>& cache) {
  constexpr std::array<std::int32_t, 2> kPages{1, 0};
  op.cache = cache.data();
  op.page_bytes = cache.size() / kPages.size();
  const ops::KeptPath path{
      .pages = kPages.data(), .start = 58, .length = 10, .rows = {0, 2, 3, 5, 6, 7, 9, 12, 14, 15}};
  for (int word = 0; word < op.words(); ++word) ops::keep_word(op, path, word);
}

// The most kinds of layers that a page can have: sparse ones, MTP's, and a block draft's.
TEST(StateLayout, CommitsAllLayersAsEachWouldAlone) {
  const LayerState attention = kv_cache_state({.kv_heads = 2, .head_size = 64}, ops::CacheType::Q4);
  const LayerState indexer = indexer_state({.heads = 4, .head_size = 64, .block_tokens = 4, .budget = 8});
  std::vector<LayerState> layers;
  for (int i = 0; i < 12; ++i) layers.insert(layers.end(), {attention, indexer});
  layers.insert(layers.end(), {{attention.bytes}, {indexer.bytes}});
  layers.insert(layers.end(), 5, attention);

  StateLayout layout;
  std::vector<ops::KeepPaths> alone;
  for (const LayerState& layer : layers) {
    const std::size_t offset = layout.add(layer).page;
    for (ops::Strips strips : layer.committed) {
      strips.page_offset += offset;
      alone.push_back({.strips = {strips}});
    }
  }
  std::vector<std::byte> before(2 * layout.bytes().page);
  std::ranges::generate(before, [random = std::mt19937(1)]() mutable { return static_cast<std::byte>(random()); });
  std::vector<std::byte> expected = before;
  for (const ops::KeepPaths& op : alone) keep(op, expected);
  std::vector<std::byte> actual = before;
  keep(layout.path_keeper(), actual);
  EXPECT_TRUE(actual == expected);
  EXPECT_FALSE(actual == before);
}

}  // namespace
}  // namespace outrider

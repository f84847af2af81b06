// The GPU's launch plans, which need no GPU: whatever the card, the launch and the rows, a matrix is summed in one
// order.
#include "ops/sum_order.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <vector>

#include "formats/codecs.h"
#include "ops/cuda/matmul/large_m.h"
#include "ops/cuda/matmul/small_m.h"

namespace outrider::ops::cuda {
namespace {

using enum WeightType;

struct StoredSplit {
  WeightType type;
  int rows;
  SplitK order;
  Epilogue epilogue = Epilogue::Floats;
};

struct Launch {
  int columns;
  std::vector<StoredSplit> matrices;
};

// The dense launches of the 35B, the 27B, the NVFP4 27B, a block draft and SmolLM2. A change here changes their text.
const std::vector<Launch> kLaunches = {
    {2048, {{Q8_0, 8192, {16, 1}}, {Q8_0, 4096, {16, 1}}, {F32, 32, {16, 1}}, {F32, 32, {16, 1}}}},
    {2048, {{Q8_0, 8192, {16, 1}}, {Q8_0, 512, {16, 1}}, {Q8_0, 512, {16, 1}}}},
    {2048, {{F32, 256, {16, 1}}, {F32, 1, {16, 1}}, {Q8_0, 512, {8, 1}, Epilogue::Gated}}},
    {4096, {{Q8_0, 2048, {16, 4}, Epilogue::Residual}}},
    {2048, {{Q8_0, 248'320, {2, 1}}}},
    {2048, {{Q4_K, 124'160, {2, 1}}}},
    {5120, {{Q6_K, 10'240, {4, 1}}, {Q4_K, 6144, {4, 1}}, {F32, 48, {16, 1}}, {F32, 48, {16, 1}}}},
    {5120, {{Q4_K, 12'288, {4, 1}}, {Q4_K, 1024, {8, 1}}, {Q6_K, 1024, {8, 1}}}},
    {6144, {{Q5_K, 5120, {8, 4}, Epilogue::Residual}}},
    {5120, {{Q4_K, 17'408, {4, 1}, Epilogue::Gated}}},
    {17'408, {{Q6_K, 5120, {16, 4}, Epilogue::Residual}}},
    {5120, {{Q6_K, 248'320, {2, 1}}}},
    {5120, {{FP8, 10'240, {8, 1}}, {FP8, 6144, {8, 1}}, {BF16, 48, {16, 1}}, {BF16, 48, {16, 1}}}},
    {5120, {{NVFP4, 17'408, {4, 1}, Epilogue::Gated}}},
    {5120, {{Q8_0, 4096, {8, 4}}, {Q8_0, 1024, {8, 1}}, {Q8_0, 1024, {8, 1}}}},
    {576, {{Q8_0, 576, {8, 1}}, {Q8_0, 192, {8, 1}}, {Q8_0, 192, {8, 1}}}}};

std::vector<Card> cards() {
  std::vector<Card> all;
  for (const int sms : {28, 82, 132, 170}) {
    all.push_back({.sm_count = sms, .shared_bytes = 99 << 10});
    all.push_back({.sm_count = sms, .shared_bytes = 227 << 10, .has_pdl = true, .has_wgmma = true, .has_tma = true});
  }
  return all;
}

// Both ways add the slices one after the other.
SplitK without_parts_of_one_slice(SplitK order) {
  return order.parts == order.slices ? SplitK{order.slices, 1} : order;
}

void check_plans(const Card& card, int rows, int columns, std::span<const StoredSplit> matrices) {
  GemmGroup work{.in = {.width = columns}, .rows = rows};
  for (const StoredSplit& matrix : matrices) {
    const Tiles tiles(Matrix{.type = matrix.type, .rows = matrix.rows, .columns = columns});
    work.gemms.at(work.count++) = {matrix.epilogue, tiles, matrix.epilogue == Epilogue::Gated ? tiles : Tiles()};
  }
  const SmallMArguments small = plan_small_m(card, work).arguments;
  const LargeMPlan large = plan_large_m(card, work);
  EXPECT_LE(small.ring.offset + kStreamWarps * small.ring.bytes, card.shared_bytes);
  EXPECT_LE(large.shared_bytes, card.shared_bytes);
  for (int i = 0; i < work.count; ++i) {
    SCOPED_TRACE(fmt::format("{} {}x{} among {}, {} rows, {} SMs", type_name(matrices[i].type), matrices[i].rows,
                             columns, work.count, rows, card.sm_count));
    const SplitK order = large.arguments.shares[i].order;
    EXPECT_EQ(small.shares[i].order, matrices[i].order);
    EXPECT_EQ(without_parts_of_one_slice(order), without_parts_of_one_slice(matrices[i].order));
    EXPECT_LE(order.parts, work.gemms[i].weights.chunks) << "a block would have no chunk";
  }
}

TEST(SumOrder, DependsOnNeitherTheCardNorTheLaunchNorTheRows) {
  for (const Card& card : cards()) {
    for (const auto& [columns, matrices] : kLaunches) {
      for (const int rows : {1, 2, 4, 8, 16, 32, 96, 256, 512}) {
        const std::span all(matrices);
        for (std::size_t first = 0; first < all.size(); ++first) {
          check_plans(card, rows, columns, all.subspan(first));
          check_plans(card, rows, columns, all.subspan(first, 1));
        }
        if (HasFailure()) return;
      }
    }
  }
}

TEST(SumOrder, IsOneThatTheKernelsCanRunForEveryShape) {
  for (const int pairs : {1, 2}) {
    for (int tiles = 1; tiles < 20'000; tiles += 1 + tiles / 8) {
      for (int chunks = 1; chunks < 500; ++chunks) {
        const auto [slices, parts] = ops::split_k(tiles, chunks, 128 * chunks, pairs);
        ASSERT_TRUE(std::has_single_bit<unsigned>(slices) && std::has_single_bit<unsigned>(parts));
        ASSERT_LE(slices * pairs, kStreamWarps);
        ASSERT_LE(parts, std::min(slices, chunks));
      }
    }
  }
}

}  // namespace
}  // namespace outrider::ops::cuda

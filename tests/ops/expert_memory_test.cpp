// Where offloaded experts lie on the GPU and on the host. None of this needs a GPU.
#include <gmock/gmock.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>
#include <utility>

#include "ops/offload/expert_slots.h"
#include "ops/offload/host_copies.h"

namespace outrider::ops {
namespace {

TEST(ExpertSlots, NeverOverlapEachOtherOrThePages) {
  const std::vector<LayerExperts> layers{{16, {2304, 2304, 2816}},
                                         {16, {2816, 2816, 3360}},
                                         {9, {2304, 8192, 2176}},
                                         {16, {2304, 2304, 2816}},
                                         {16, {9216, 9216, 9216}, 3}};
  for (int rows = 1; rows <= 16; ++rows) {
    const std::size_t block = SlotRows::bytes_for(layers, rows) + std::size_t{777} * rows;
    const SlotRows layout(layers, block);
    EXPECT_GE(layout.rows_leaving(std::size_t{777} * rows, kMaxExperts), rows);
    // A layer's matrix arrives while the layer before still uses its other two, so each matrix may be any layer's.
    for (std::size_t guests = 0; guests < 512; ++guests) {
      std::multimap<std::size_t, std::size_t> ends;
      for (std::size_t layer = 0; layer < layers.size(); ++layer) {
        const LayerSlots slots = layout.slots(layer, rows);
        for (int matrix = 0; matrix < kExpertMatrices; ++matrix) {
          const std::size_t size = layers[layer].sizes[matrix];
          const bool is_guest = (guests >> (3 * matrix) & 7) == layer;
          const int most = std::min(layers[layer].count, slots.kept + layers[layer].most_choices);
          for (int slot = 0; slot < (is_guest ? most : slots.kept); ++slot) {
            ends.emplace(slots.indices[matrix][slot] * size, (slots.indices[matrix][slot] + 1) * size);
          }
          EXPECT_EQ(slots.indices[matrix][0], layout.slots(layer, 1).indices[matrix][0]);
        }
      }
      auto reached = static_cast<std::size_t>(layout.room(rows));
      for (const auto& [start, end] : ends) ASSERT_GE(start, std::exchange(reached, end));
      EXPECT_LE(reached, block);
    }
  }
}

TEST(ExpertSlots, WasteLittleOfTheBlock) {
  std::vector<LayerExperts> layers(21, {256, {589'824, 589'824, 589'824}});
  layers.resize(41, {256, {589'824, 589'824, 860'160}});
  std::size_t all = 0;
  for (const LayerExperts& layer : layers) all += layer.count * layer.expert_bytes();
  EXPECT_EQ(SlotRows(layers, all + all / 80).rows_leaving(0, kMaxExperts), 256);
}

TEST(ExpertSlots, ALayerWithFewChoicesNeedsRoomOnlyForThose) {
  std::vector<LayerExperts> layers(4, {512, {1024, 1024, 1024}});
  const std::size_t without = SlotRows::bytes_for(layers, 1);
  layers.emplace_back(512, std::array<std::size_t, kExpertMatrices>{3072, 3072, 3072}, 160);
  EXPECT_EQ(SlotRows::bytes_for(layers, 1), without + std::size_t{4} * 3072);
  layers.back().most_choices = 512;
  EXPECT_GT(SlotRows::bytes_for(layers, 1), 2 * without);
}

class HostCopiesTest : public testing::Test {
 protected:
  static constexpr std::size_t kMatrix = 32 * 256 / 32 * 34;
  static constexpr std::size_t kRow = 4 * 3 * kMatrix;  // one expert of every layer

  HostCopiesTest() {
    const Matrix stack{.type = WeightType::Q8_0, .rows = 32, .columns = 256, .count = 8};
    layers_.resize(4, {.routed = {stack, stack, stack}, .mapped = {file_.data(), file_.data(), file_.data()}});
  }

  HostCopies make(int least_kept, const ExpertBudget& budget, std::size_t pinnable = ExpertBudget::kAny) {
    HostCopies copies(layers_, least_kept, budget, [&](std::size_t bytes) {
      if (bytes > pinnable) throw CannotPin("no");
      pinnable -= bytes;
      return Buffer(new std::byte[bytes], [](std::byte* owned) { delete[] owned; });
    });
    if (copies.layout() == ExpertLayout::Tiles) expect_apart(copies);
    return copies;
  }

  static void expect_apart(const HostCopies& copies) {
    for (const bool writes : {true, false}) {
      for (int i = 0; i < 4 * 3 * 8; ++i) {
        if (i % 8 < copies.for_good()) continue;
        std::byte* matrix = copies.address(i / 24, i / 8 % 3, i % 8);
        if (writes) std::memset(matrix, i, kMatrix);
        ASSERT_EQ(std::count(matrix, matrix + kMatrix, static_cast<std::byte>(i)), kMatrix);
      }
    }
  }

  std::vector<std::byte> file_ = std::vector<std::byte>(8 * kMatrix);
  std::vector<OffloadedLayer> layers_;
};

TEST_F(HostCopiesTest, AsFewExpertsAsPossibleStayOnTheGpuForGood) {
  EXPECT_EQ(make(4, {}).summary().copied, 8 * kRow);
  EXPECT_EQ(make(4, {.ample_host = 6 * kRow}).for_good(), 2);
  EXPECT_EQ(make(4, {.ample_host = kRow}).summary().copied, 4 * kRow);
  EXPECT_EQ(make(4, {.most_host = 5 * kRow}).summary().for_good, 3 * 4);
  EXPECT_EQ(make(8, {}).summary().copied, 0);
}

TEST_F(HostCopiesTest, LayersArePinnedWhileTheDriverAllows) {
  EXPECT_TRUE(make(1, {}).all_pinned());
  const HostCopies some = make(1, {}, 5 * kRow);
  EXPECT_EQ(some.summary().pinned, 4 * kRow);
  EXPECT_TRUE(some.is_pinned(1));
  EXPECT_FALSE(some.is_pinned(2));
  EXPECT_EQ(make(1, {.most_pinned = 3 * kRow}).summary().pinned, 2 * kRow);
  EXPECT_EQ(make(1, {}, 0).summary().pinned, 0);
}

TEST_F(HostCopiesTest, WhatDoesNotFitIsReadFromTheFile) {
  const HostCopies mapped = make(4, {.most_host = 3 * kRow});
  EXPECT_EQ(mapped.layout(), ExpertLayout::File);
  EXPECT_EQ(mapped.for_good(), 0);
  EXPECT_EQ(mapped.summary().copied, 0);
  EXPECT_EQ(mapped.address(3, 2, 5), &file_[5 * kMatrix]);
  EXPECT_FALSE(mapped.is_pinned(0));
}

TEST_F(HostCopiesTest, OnlyMissingOrLeavingExpertsAreReadAheadAndNoMoreThanFit) {
  constexpr std::size_t kSize = 256 * 2048 / 32 * 34;  // whole pages
  const Matrix stack{.type = WeightType::Q8_0, .rows = 256, .columns = 2048, .count = 4};
  auto* file = static_cast<std::byte*>(mmap(nullptr, 12 * kSize, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(file, 12 * kSize, MADV_NOHUGEPAGE);
  layers_ = {{.routed = {stack, stack, stack}, .mapped = {file, file + 4 * kSize, file + 8 * kSize}}};
  const HostCopies copies = make(1, {.most_host = 0});
  copies.read_missing(1, 4 * kSize);
  copies.read(0, 3);
  std::vector<unsigned char> read(12);
  for (std::size_t i = 0; i < read.size(); ++i) ASSERT_EQ(mincore(file + i * kSize, 1, &read[i]), 0);
  munmap(file, 12 * kSize);
  if (std::ranges::count(read, 1) == 12) GTEST_SKIP() << "this system calls every page resident";
  EXPECT_THAT(read, testing::ElementsAre(0, 1, 1, 1, 0, 1, 0, 1, 0, 0, 0, 1));
}

TEST_F(HostCopiesTest, WhatCannotBeMappedGoesToAFileThatLeavesNoTrace) {
  layers_[2].mapped[1] = nullptr;
  const std::filesystem::path folder = testing::TempDir() + "outrider-spill";
  const HostCopies spilled = make(4, {.most_host = 3 * kRow, .spill_folder = folder});
  EXPECT_TRUE(spilled.summary().spilled);
  EXPECT_EQ(spilled.summary().mapped, 4 * kRow);
  EXPECT_TRUE(std::filesystem::remove(folder));
  EXPECT_THAT([&] { make(4, {.most_host = 0, .spill_folder = "/dev/null/x"}); },
              testing::ThrowsMessage<OutOfMemory>(testing::HasSubstr("/dev/null/x cannot take")));
}

}  // namespace
}  // namespace outrider::ops

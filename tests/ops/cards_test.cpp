// Other cards than Hopper: which one is chosen, whether the launch plans fit it, and its limits on memory.
#include "cards.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <vector>

#include "formats/codecs.h"
#include "gpu.h"
#include "ops/cuda/cards.h"
#include "ops/cuda/experts/expert_plan.h"
#include "ops/cuda/matmul/large_m.h"
#include "ops/cuda/matmul/small_m.h"
#include "ops/transfers.h"
#include "ops/workbench.h"

namespace outrider::ops::cuda {
namespace {

using enum WeightType;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::size_t kMebibyte = std::size_t{1} << 20;

TEST(CardChoice, TakesTheFreestThatIsSupportedOrTheOneAskedFor) {
  const std::vector<CardInfo> cards{{.index = 0, .name = "busy", .major = 8, .total = 24, .free = 3},
                                    {.index = 1, .name = "P40", .major = 6, .total = 24, .free = 24},
                                    {.index = 2, .name = "idle", .major = 12, .total = 16, .free = 15},
                                    {.index = 3, .name = "twin", .major = 12, .total = 16, .free = 15}};
  EXPECT_EQ(choose_card(cards, std::nullopt).name, "idle");
  EXPECT_EQ(choose_card(cards, 0).name, "busy");
  EXPECT_THAT([&] { choose_card(cards, 1); }, ThrowsMessage<std::runtime_error>(HasSubstr("the P40 is too old")));
  EXPECT_THAT([&] { choose_card(cards, 4); },
              ThrowsMessage<std::runtime_error>(HasSubstr("no cuda:4; this machine has cuda:0 (busy), cuda:1 (P40)")));
  const std::vector<CardInfo> without_nvml{{.index = 0, .major = 8, .total = 8}, {.index = 1, .major = 8, .total = 12}};
  EXPECT_EQ(choose_card(without_nvml, std::nullopt).index, 1);
}

TEST(CardChoice, AnOldDriverIsToldWhatWouldDo) {
  EXPECT_THAT(explain_old_driver(12'020, 13'000),
              HasSubstr("for CUDA 12.2, and this build needs one for CUDA 13 (release 580); update it, or build with"));
  EXPECT_THAT(explain_old_driver(11'040, 12'080), testing::EndsWith("CUDA 12 (release 525); update it"));
}

Card card_of(const StandIn& card) {
  return {.sm_count = card.sm_count,
          .l2_bytes = card.l2_bytes,
          .shared_bytes = card.shared_bytes,
          .has_pdl = card.capability_9,
          .has_tma = card.capability_9,
          .pairs_kernels = false};
}

Card card_named(std::string_view name) { return card_of(std::ranges::find(kCards, name, &NamedCard::name)->stand_in); }

// Calls check(card, type) for every card and every way in which a type can be cut into chunks.
void for_cards_and_types(const auto& check) {
  std::vector<std::pair<int, int>> chunks;
  for (const WeightType stored : kWeightTypes) {
    const WeightType type = tile_type(stored);
    const std::pair chunk(chunk_columns(type), is_generic(type) ? -chunk_bytes(type) : chunk_bytes(type));
    if (std::ranges::count(chunks, chunk) > 0) continue;
    chunks.push_back(chunk);
    for (const NamedCard& named : kCards) {
      SCOPED_TRACE(fmt::format("{} in {}", named.name, type_name(type)));
      check(card_of(named.stand_in), type);
    }
  }
}

Experts experts_of(WeightType type, int count, int active, int width, int hidden) {
  const FeedForward weights{
      {nullptr, type, hidden, width}, {nullptr, type, hidden, width}, {nullptr, type, width, hidden}};
  return {.router = {nullptr, F32, count, width}, .active = active, .routed = weights, .shared = weights};
}

TEST(LaunchPlans, OfPublishedExpertsFitEveryCard) {
  for_cards_and_types([](const Card& card, WeightType type) {
    for (const Experts& op : {experts_of(type, 256, 8, 2048, 512), experts_of(type, 256, 8, 3072, 1024),
                              experts_of(type, 512, 10, 4096, 1024), experts_of(type, 512, 10, 2560, 640)}) {
      const int most = most_expert_rows(card, op, kUsualStepRows);
      EXPECT_GE(most, op.router.rows == 256 ? kUsualStepRows : 128);
      for (int rows = 1; rows <= most; rows = padded_rows(rows + 1)) {
        EXPECT_LE(plan_gate_up(card, op, rows).shared_bytes(), card.shared_bytes) << rows;
        EXPECT_LE(plan_down(card, op, rows).shared_bytes(), card.shared_bytes) << rows;
      }
    }
  });
}

TEST(LaunchPlans, OfManyWideExpertsTakeFewerRowsOnASmallCard) {
  const Experts op = experts_of(Q6_K, 512, 10, 4096, 1024);
  EXPECT_EQ(most_expert_rows(card_named("rtx3090"), op, kUsualStepRows), 160);
  EXPECT_THROW(plan_gate_up(card_named("rtx3090"), op, 192), TooLittleSharedMemory);
  EXPECT_EQ(most_expert_rows(card_named("a100"), op, kMaxStepRows), kMaxStepRows);
}

GemmGroup gemm_of(WeightType type, Epilogue epilogue, int outputs, int columns, int rows) {
  const Tiles weights(Matrix{nullptr, type, outputs, columns});
  return {.in = {.width = columns},
          .rows = rows,
          .count = 1,
          .gemms = {Gemm{epilogue, weights, epilogue == Epilogue::Gated ? weights : Tiles()}}};
}

TEST(LaunchPlans, OfPublishedMatricesFitEveryCard) {
  for_cards_and_types([](const Card& card, WeightType type) {
    for (const auto& [width, hidden] :
         {std::pair{1024, 3584}, {2048, 512}, {2560, 9216}, {4096, 12'288}, {5120, 17'408}}) {
      for (const int rows : {1, 4, 16, 32, 256}) {
        for (const GemmGroup& work :
             {gemm_of(type, Epilogue::Floats, 8192, width, rows), gemm_of(type, Epilogue::Gated, hidden, width, rows),
              gemm_of(type, Epilogue::Residual, width, hidden, rows),
              gemm_of(type, Epilogue::Floats, 248'320, width, rows)}) {
          if (suits_large_m(card, work)) {
            EXPECT_LE(plan_large_m(card, work).shared_bytes, card.shared_bytes) << width << " " << rows;
          } else {
            const RingLayout ring = plan_small_m(card, work).arguments.ring;
            EXPECT_LE(ring.offset + kStreamWarps * ring.bytes, card.shared_bytes) << width << " " << rows;
          }
        }
      }
    }
  });
}

// Two stages of Q6_K for 16 warps exceed 99 KiB by themselves.
TEST(LaunchPlans, GiveRingsTwoStagesOnAnRtx50) {
  const Card card = card_named("rtx5090");
  for (const WeightType type : {F16, Q8_0, Q4_K, Q5_K}) {
    const Experts op = experts_of(type, 256, 8, 2048, 512);
    const SmallMPlan dense = plan_small_m(card, gemm_of(type, Epilogue::Floats, 4096, 2048, 1));
    ASSERT_TRUE(dense.half_occupancy);
    for (const RingLayout& ring : {plan_gate_up(card, op, 1).ring, plan_down(card, op, 1).ring, dense.arguments.ring}) {
      EXPECT_GE(ring.bytes, 2 * chunk_bytes(type)) << type_name(type);
    }
  }
}

TEST(Gpu, IsListedWithWhatIsFreeOnIt) {
  const std::unique_ptr<Device> device = open_gpu_or_skip({.index = 0});
  if (!device) return;
  const std::vector<CardInfo> cards = list_cards();
  EXPECT_EQ(cards.at(0).name, device->name());
  EXPECT_EQ(cards[0].total, device->memory().total);
  EXPECT_EQ(device->memory().display, cards[0].display ? kDisplayBytes : 0);
  EXPECT_THAT([&] { open_cuda({.index = std::ssize(cards)}); },
              ThrowsMessage<std::runtime_error>(HasSubstr("no cuda:")));
  if (!cards[0].free) GTEST_SKIP() << "NVML does not say what is free";
  EXPECT_LT(*cards[0].free, cards[0].total);
}

TEST(Gpu, UnderWsl2PinsWithinTheLimitAndCopiesBeyondIt) {
  ScopedStandIn card;
  card->wsl = true;
  card->pinned_limit = 256 * kMebibyte;
  std::unique_ptr<Device> opened = open_gpu_or_skip();
  if (!opened) return;
  Workbench bench(std::move(opened));
  Device& device = bench.device;
  Buffer pinned = device.allocate_host(128 * kMebibyte);
  EXPECT_THROW(device.allocate_host(128 * kMebibyte), CannotPin);

  const Buffer pageable = Transfers::of(device)->allocate_staging(128 * kMebibyte);
  std::fill_n(pageable.get(), kMebibyte, std::byte{7});
  std::byte* on_device = bench.allocate(kMebibyte);
  Transfers::of(device)->transfer(on_device, pageable.get(), kMebibyte);
  device.copy(pinned.get(), on_device, kMebibyte);
  device.wait();
  EXPECT_EQ(std::count(pinned.get(), pinned.get() + kMebibyte, std::byte{7}), kMebibyte);

  pinned.reset();
  EXPECT_TRUE(device.allocate_host(128 * kMebibyte));
  EXPECT_THROW(device.allocate(device.memory().total), OutOfMemory);
}

}  // namespace
}  // namespace outrider::ops::cuda

#include "engine/ranks/card_sharing.h"

#include <gmock/gmock.h>

#include <string>
#include <vector>

namespace outrider::ranks {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr std::size_t kGibibyte = std::size_t{1} << 30;

std::vector<ops::CardInfo> cards_with(const std::vector<std::size_t>& free_gibibytes) {
  std::vector<ops::CardInfo> cards;
  cards.reserve(free_gibibytes.size());
  for (const std::size_t free : free_gibibytes) {
    cards.push_back(
        {.index = static_cast<int>(cards.size()), .major = 8, .total = 24 * kGibibyte, .free = free * kGibibyte});
  }
  return cards;
}

TEST(CardSharing, PutsTheFreestCardFirstAndFullOnesLast) {
  std::vector<ops::CardInfo> cards = cards_with({1, 20, 22, 23, 21});
  cards[2].minor = 9;
  const auto card = [](int index) { return Field(&ops::CardInfo::index, index); };
  EXPECT_THAT(cards_of_one_kind(cards, std::nullopt), ElementsAre(card(3), card(1), card(4), card(0)));
  EXPECT_THAT(cards_of_one_kind(cards, 2), ElementsAre(card(2)));
}

TEST(CardSharing, LeavesOutCardsThatOtherProgramsHaveFilled) {
  std::vector<std::string> notes;
  EXPECT_THAT(cards_to_share(cards_with({23, 1, 20}), 30 * kGibibyte, std::nullopt, notes), ElementsAre(0, 2));
  EXPECT_THAT(notes, ElementsAre(HasSubstr("GPU 1 is not used")));
  EXPECT_THAT(cards_to_share(cards_with({23, 1}), 0, std::nullopt, notes), IsEmpty());
}

TEST(CardSharing, LeavesOneCardToStreamWhatAllTogetherCannotHold) {
  constexpr std::size_t kNeeded = 16 * kGibibyte;
  std::vector<std::string> notes;
  std::vector<ops::CardInfo> cards = cards_with({10, 9});
  EXPECT_THAT(cards_to_share(cards, kNeeded, std::nullopt, notes), ElementsAre(0, 1));
  EXPECT_THAT(notes, IsEmpty());
  EXPECT_THAT(cards_to_share(cards, kNeeded, 8 * kGibibyte, notes), IsEmpty());
  EXPECT_THAT(notes, ElementsAre(HasSubstr("only one of 2 GPUs is used")));
  cards[0].display = true;
  EXPECT_THAT(cards_to_share(cards, kNeeded, std::nullopt, notes), IsEmpty());
}

TEST(CardSharing, CountsOnAllOfACardWhoseFreeMemoryIsUnknown) {
  std::vector<std::string> notes;
  std::vector<ops::CardInfo> cards = cards_with({0, 0});
  for (ops::CardInfo& card : cards) card.free.reset();
  EXPECT_THAT(cards_to_share(cards, 40 * kGibibyte, std::nullopt, notes), ElementsAre(0, 1));
}

}  // namespace
}  // namespace outrider::ranks

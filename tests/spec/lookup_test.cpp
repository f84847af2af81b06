#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>

#include "spec/drafters/drafter.h"

namespace outrider::spec {
namespace {

using testing::ElementsAre;

class Lookup : public testing::Test {
 protected:
  std::vector<TokenId> after(const std::vector<TokenId>& more, int limit = 4) {
    text_.tokens.insert(text_.tokens.end(), more.begin(), more.end());
    if (!state_) state_ = drafter_->open(text_);
    chain_ = {};
    const Drafter::Job job{&text_, state_.get(), &chain_, limit};
    drafter_->extend({&job, 1});
    return {chain_.tokens.begin(), chain_.tokens.begin() + chain_.size};
  }

  std::unique_ptr<Drafter> drafter_ = load_lookup_drafter(nullptr, nullptr);
  Text text_;
  std::unique_ptr<Drafter::State> state_;
  Chain chain_;
};

TEST_F(Lookup, NeedsTwoMatchingTokens) {
  EXPECT_THAT(after({1}), ElementsAre());
  EXPECT_THAT(after({2, 3, 4, 5, 6, 1}), ElementsAre());
  EXPECT_THAT(after({2}), ElementsAre(3, 4, 5, 6));
}

TEST_F(Lookup, PrefersTheLongestMatchToManyLaterShortOnes) {
  after({10, 11, 12, 1, 2, 20, 21});
  for (TokenId other = 100; other < 140; ++other) after({1, 2, other});
  EXPECT_THAT(after({10, 11, 12, 1, 2}, 2), ElementsAre(20, 21));
}

TEST_F(Lookup, ContinuesALoopPastTheEndOfTheText) { EXPECT_THAT(after({7, 8, 7, 8}, 5), ElementsAre(7, 8, 7, 8, 7)); }

TEST_F(Lookup, IsSurerWhereOtherMatchesAgreeAndLessSureWhereTheyDoNot) {
  const auto confidence_after = [&](const std::vector<TokenId>& other_passage) {
    text_.tokens = other_passage;
    state_.reset();
    EXPECT_THAT(after({90, 1, 2, 3, 4, 5, 6, 7, 91, 1, 2, 3}), ElementsAre(4, 5, 6, 7));
    return chain_.confidence;
  };
  const auto alone = confidence_after({});
  const auto parting = confidence_after({1, 2, 3, 4, 5, 80, 7});
  EXPECT_GT(parting[0], alone[0] + 0.1);
  EXPECT_GT(parting[1], alone[1] + 0.1);
  EXPECT_LT(parting[2], alone[2] - 0.1);
  EXPECT_EQ(parting[3], alone[3]) << "a passage that has parted has no more say";
}

TEST_F(Lookup, GrowsSurerAsItCopiesAndKeepsItsIndexAsTheTextGrows) {
  after({0});
  std::vector<TokenId> file(5000);
  std::iota(file.begin(), file.end(), 1);
  after(file);
  EXPECT_THAT(after({1, 2}), ElementsAre(3, 4, 5, 6));
  const float at_first = chain_.confidence[0];
  EXPECT_THAT(after({file.begin() + 2, file.begin() + 40}), ElementsAre(41, 42, 43, 44));
  EXPECT_GT(chain_.confidence[0], at_first + 0.5);
}

}  // namespace
}  // namespace outrider::spec

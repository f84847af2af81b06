// The texts here are made up, with ids where Qwen's vocabulary has each script.
#include "model/draft/shortlist.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "model/shortlist_replay.h"

namespace outrider {
namespace {

constexpr int kTokenCount = 248'077;
constexpr TokenId kFirstChinese = 95'700;
constexpr TokenId kFirstOfOtherScripts = 148'300;
constexpr TokenId kFirstAdded = 248'044;

// This share of a language's tokens lies in a range of its own, and the rest are those of English.
struct Language {
  double share = 0;
  TokenId first = kFirstOfOtherScripts;
  TokenId end = kFirstAdded;

  void write(int count, std::mt19937& random, std::vector<TokenId>& text) const {
    for (int i = 0; i < count; ++i) {
      const bool own = std::bernoulli_distribution(share)(random);
      text.push_back(std::uniform_int_distribution<TokenId>(own ? first : 0, (own ? end : kFirstChinese) - 1)(random));
    }
  }
};

// Replies to English prompts, which go from one language to the next after `length` tokens.
ShortlistReplay replay(const std::vector<Language>& languages, int length) {
  constexpr int kPrompt = 100;
  std::mt19937 random(1);
  ShortlistReplay result;
  for (int reply = 0; reply < 100; ++reply) {
    std::vector<TokenId> text;
    Language{}.write(kPrompt, random, text);
    for (const Language& language : languages) language.write(length, random, text);
    result.add(default_shortlists(kTokenCount), text, kPrompt);
  }
  return result;
}

TEST(Shortlists, MissLittleFromTheFirstTokenOfAnyLanguage) {
  for (const double share : {0.005, 0.02, 0.06, 0.12, 0.3, 0.8}) {
    EXPECT_LT(replay({{share}}, 32).missed_share(), 0.03) << share;
    EXPECT_LT(replay({{share}}, 500).missed_share(), 0.01) << share;
  }
}

TEST(Shortlists, FollowAChangeOfLanguageAtTheCostOfOneToken) {
  const ShortlistReplay mixed = replay({{}, {0.5}, {}, {0.5}}, 200);
  EXPECT_EQ(mixed.missed, 2 * 100);
  EXPECT_LT(mixed.head_share(), 0.8);
}

TEST(Shortlists, AreNoLongerThanTheTextNeeds) {
  EXPECT_LT(replay({{}}, 500).head_share(), 0.42);
  EXPECT_LT(replay({{0.1, kFirstAdded, kTokenCount}}, 500).head_share(), 0.42);
  EXPECT_LT(replay({{0.6, kFirstChinese, kFirstOfOtherScripts}}, 500).head_share(), 0.62);
}

TEST(Shortlists, HoldEveryTokenOnceWhateverTheirSize) {
  for (const int token_count : {1, 63, 64, 65, 200, 1000, 49'152}) {
    for (const int shortest : {0, 64, 400, 32'768}) {
      const Shortlists shortlists(token_count, shortest);
      ASSERT_EQ(shortlists.size(shortlists.count() - 1), token_count);
      std::vector<int> seen(token_count);
      for (int row = 0; row < token_count; ++row) {
        const int first = shortlists.first_with(shortlists.token_at(row));
        ASSERT_TRUE(row < shortlists.size(first) && (first == 0 || row >= shortlists.size(first - 1))) << row;
        ++seen.at(shortlists.token_at(row));
      }
      EXPECT_EQ(std::ranges::count(seen, 1), token_count);
    }
  }
}

TEST(Shortlists, StartWithTheAddedTokensEvenIfPaddingFollowsThem) {
  for (const int token_count : {kTokenCount, 248'320})
    EXPECT_EQ(default_shortlists(token_count).first_with(kFirstAdded), 0);
}

}  // namespace
}  // namespace outrider

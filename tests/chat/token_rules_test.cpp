#include "chat/token_rules.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "chat/pocket.h"

namespace outrider {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;

Request with_rules(TokenRules rules, std::vector<TokenId> prompt = {1}) {
  Request request{.prompt = std::move(prompt), .stop_tokens = {9}};
  add_token_rules(request, std::move(rules), pocket_tokenizer().size());
  return request;
}

// Of the first ten tokens. The mask and accept() must agree on them.
std::vector<TokenId> banned(Constraint& constraint) {
  const std::vector<TokenId> allowed = allowed_tokens(constraint);
  std::vector<TokenId> tokens;
  for (TokenId token = 0; token < 10; ++token) {
    const bool accepted = constraint.accept(token);
    EXPECT_EQ(accepted, std::ranges::count(allowed, token) > 0) << token;
    if (accepted) constraint.undo(1);
    if (!accepted) tokens.push_back(token);
  }
  return tokens;
}

TEST(TokenRules, StopTokensNeedNoConstraint) {
  EXPECT_THAT(with_rules({.stop_tokens = {3}}).stop_tokens, ElementsAre(9, 3));
  const Request request = with_rules({.stop_tokens = {3}, .ignore_eos = true, .min_tokens = 0});
  EXPECT_THAT(request.stop_tokens, ElementsAre(3));
  EXPECT_EQ(request.constraint, nullptr);
}

TEST(TokenRules, FollowTheReplyThroughDraftsThatAreTakenBack) {
  const Request request =
      with_rules({.stop_tokens = {8}, .min_tokens = 2, .banned_first = {0}, .banned = {{5}, {1, 2, 3}}});
  Constraint& constraint = *request.constraint;
  EXPECT_THAT(banned(constraint), ElementsAre(0, 5, 8, 9));
  ASSERT_TRUE(constraint.accept(1));
  EXPECT_THAT(banned(constraint), ElementsAre(5, 8, 9));
  ASSERT_TRUE(constraint.accept(2));
  EXPECT_THAT(banned(constraint), ElementsAre(3, 5));
  constraint.undo(2);
  EXPECT_THAT(banned(constraint), ElementsAre(0, 5, 8, 9));
}

TEST(TokenRules, ARepeatCountsThePrompt) {
  const Request request = with_rules({.no_repeat_ngram = 2}, {1, 2, 1, 4, 6});
  EXPECT_THAT(banned(*request.constraint), IsEmpty());
  ASSERT_TRUE(request.constraint->accept(1));
  EXPECT_THAT(banned(*request.constraint), ElementsAre(2, 4));
}

TEST(TokenRules, NarrowAGrammarAndGiveWayWhereItLeavesNoChoice) {
  const Tokenizer& tokenizer = pocket_tokenizer();
  const TokenId seven = tokenizer.encode("7").at(0);
  const TokenId eight = tokenizer.encode("8").at(0);
  const Request request =
      pocket_format()
          .prepare({.messages = {{.content = "hi"}},
                    .thinking = {.enabled = false},
                    .response_format = {.kind = ResponseFormat::Kind::JsonSchema, .schema = R"({"enum": [7, 8]})"},
                    .token_rules = {.min_tokens = 50, .allowed = {seven, tokenizer.encode("a").at(0)}}})
          .request;
  EXPECT_THAT(allowed_tokens(*request.constraint), ElementsAre(seven));
  EXPECT_FALSE(request.constraint->accept(eight));
  ASSERT_TRUE(request.constraint->accept(seven));
  EXPECT_THAT(allowed_tokens(*request.constraint), Contains(request.stop_tokens.at(0)));
  EXPECT_TRUE(request.constraint->accept(request.stop_tokens.at(0)));
}

TEST(TokenRules, LimitTheBannedSequences) {
  TokenRules rules{.banned = std::vector<std::vector<TokenId>>(kMaxBannedSequences, {1, 2})};
  EXPECT_NE(with_rules(rules).constraint, nullptr);
  rules.banned.push_back({1, 3});
  EXPECT_THROW(with_rules(rules), std::invalid_argument);
}

}  // namespace
}  // namespace outrider

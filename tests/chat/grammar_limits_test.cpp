// Each limit of docs/schemas.md, from both sides.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <future>

#include "chat/grammar/budget.h"
#include "chat/grammar/reply_rules.h"
#include "chat/pocket.h"

namespace outrider {
namespace {

using grammar::Budget;
using testing::HasSubstr;

Conversation asking_for(const std::string& schema, bool strict = true) {
  return {.messages = {{.content = "Go"}},
          .thinking = {.enabled = false},
          .response_format = {.kind = ResponseFormat::Kind::JsonSchema, .schema = schema, .strict = strict}};
}

// Empty if the schema is taken. What is refused when strict must be named when not.
std::string refusal(const std::string& schema) {
  try {
    EXPECT_THAT(pocket_format().prepare(asking_for(schema)).notes, testing::IsEmpty());
    return "";
  } catch (const std::invalid_argument& error) {
    EXPECT_THAT(pocket_format().prepare(asking_for(schema, false)).notes,
                testing::ElementsAre(HasSubstr("not enforced")));
    return error.what();
  }
}

bool takes(const std::string& schema, const std::string& text) {
  const std::shared_ptr<Constraint> constraint = pocket_format().prepare(asking_for(schema)).request.constraint;
  return std::ranges::all_of(pocket_tokenizer().encode(text), [&](TokenId token) { return constraint->accept(token); });
}

// In `item`, {0} is its number and {1} the next.
std::string listing(int count, const char* item, const char* separator = ", ") {
  std::vector<std::string> items;
  items.reserve(count);
  for (int i = 0; i < count; ++i) items.push_back(fmt::format(fmt::runtime(item), i, i + 1));
  return fmt::format("{}", fmt::join(items, separator));
}

std::string chain(int length, const char* link) {
  return fmt::format(R"({{"$ref": "#/$defs/0", "$defs": {{{}, "{}": {{"type": "string"}}}}}})", listing(length, link),
                     length);
}

std::string pattern(const std::string& text) { return fmt::format(R"({{"type": "string", "pattern": "{}"}})", text); }

TEST(GrammarLimits, ASchemaHasAtMostTwoMebibytes) {
  EXPECT_EQ(refusal("{}" + std::string(kMaxSchemaBytes - 2, ' ')), "");
  EXPECT_THAT(refusal("{}" + std::string(kMaxSchemaBytes - 1, ' ')), HasSubstr("larger than 2 MiB"));
}

TEST(GrammarLimits, AValueNestsAtMost64DeepAlsoThroughReferences) {
  const char* required = R"("{0}": {{"type": "array", "minItems": 1, "items": {{"$ref": "#/$defs/{1}"}}}})";
  EXPECT_EQ(refusal(chain(64, required)), "");
  for (const int length : {65, 3000}) EXPECT_THAT(refusal(chain(length, required)), HasSubstr("64 deep"));
  EXPECT_EQ(refusal(chain(3000, R"("{0}": {{"properties": {{"a": {{"$ref": "#/$defs/{1}"}}}}}})")), "");
  EXPECT_TRUE(takes("{}", std::string(64, '[') + "1"));
  EXPECT_FALSE(takes("{}", std::string(65, '[')));
}

TEST(GrammarLimits, ReferencesAndLogicNestAtMost64Deep) {
  const char* link = R"("{0}": {{"type": "string", "$ref": "#/$defs/{1}"}})";
  EXPECT_EQ(refusal(chain(63, link)), "");
  EXPECT_THAT(refusal(chain(64, link)), HasSubstr("more than 64 deep"));
}

TEST(GrammarLimits, AUnionHasAtMost4096CasesAnd256ThatAreNotConstants) {
  const auto union_of = [](int count, const char* option) { return R"({"anyOf": [)" + listing(count, option) + "]}"; };
  EXPECT_EQ(refusal(union_of(4096, R"({{"const": {0}}})")), "");
  EXPECT_THAT(refusal(union_of(4097, R"({{"const": {0}}})")), HasSubstr("more than 4096 cases"));
  const char* tagged = R"({{"properties": {{"kind": {{"const": {0}}}}}, "required": ["kind"]}})";
  EXPECT_TRUE(takes(union_of(256, tagged), R"({"kind": 255}<|im_end|>)"));
  EXPECT_THAT(refusal(union_of(257, tagged)), HasSubstr("more than 256 options"));
  EXPECT_TRUE(takes(R"({"enum": [)" + listing(10'000, R"("City {0}")") + "]}", R"("City 9999"<|im_end|>)"));
}

TEST(GrammarLimits, APatternIsLimitedInBytesDepthAndStates) {
  EXPECT_EQ(refusal(pattern("[" + std::string(16'382, 'a') + "]")), "");
  EXPECT_THAT(refusal(pattern("[" + std::string(16'383, 'a') + "]")), HasSubstr("more than 16384 bytes"));
  const auto nested = [](int depth) {
    return pattern("^" + std::string(depth, '(') + "a" + listing(depth, "){{0,}}", "") + "$");
  };
  EXPECT_EQ(refusal(nested(64)), "");
  EXPECT_THAT(refusal(nested(65)), HasSubstr("more than 64 deep"));
  const auto multiples = [](int a, int b) {
    return fmt::format(R"({{"pattern": "^(a{{{}}})*$", "allOf": [{{"pattern": "^(a{{{}}})*$"}}]}})", a, b);
  };
  EXPECT_EQ(refusal(multiples(223, 224)), "");
  EXPECT_THAT(refusal(multiples(224, 225)), HasSubstr("more than 50000 states"));
  EXPECT_EQ(refusal(pattern("^a{0,20000}$")), "");
  EXPECT_THAT(refusal(pattern("^(a?){9999}$")), HasSubstr("may be empty"));
  EXPECT_THAT(refusal(pattern("^a{0,49990}$")), HasSubstr("a quarter"));
}

TEST(GrammarLimits, NumbersInASchemaHaveAtMost400DigitsAndAStep18) {
  EXPECT_EQ(refusal(R"({"minimum": 1e-400, "maximum": 9e399, "multipleOf": 123456789012345678})"), "");
  for (const char* schema : {R"({"maximum": 1e400})", R"({"minimum": 1e-401})"})
    EXPECT_THAT(refusal(schema), HasSubstr("400 digits"));
  EXPECT_THAT(refusal(R"({"multipleOf": 1234567890123456789})"), HasSubstr("18 digits"));
  EXPECT_TRUE(takes("{}", "1e999<|im_end|>"));
  EXPECT_FALSE(takes("{}", "1e1000"));
}

TEST(GrammarLimits, AtMost48SpacesStandInARow) {
  EXPECT_TRUE(takes("{}", "[" + std::string(48, ' ') + "]"));
  EXPECT_FALSE(takes("{}", "[" + std::string(49, ' ')));
}

TEST(GrammarLimits, TheBudgetEndsAtItsStepsAndItsBytes) {
  Budget time;
  time.spend(Budget::kMaxSteps);
  EXPECT_THROW(time.spend(1), grammar::OverBudget);
  Budget memory;
  memory.allocate(Budget::kMaxBytes);
  EXPECT_THROW(memory.allocate(1), grammar::OverBudget);
}

TEST(GrammarLimits, TheBudgetEndsAtItsCpuTime) {
  Budget budget({}, std::chrono::milliseconds(20));
  for (int call = 0; call < 2000; ++call) budget.spend(0);
  const auto spin = [&] {
    while (true) budget.spend(0);
  };
  EXPECT_THROW(spin(), grammar::OverBudget);
}

TEST(GrammarLimits, ASchemaThatFailsAsAWholeStillGivesItsTypesUnlessStrict) {
  PreparedRequest prepared =
      pocket_format().prepare(asking_for(R"({"type": "integer", "minimum": 2, "maximum": 1})", false));
  EXPECT_THAT(prepared.notes, testing::ElementsAre(HasSubstr("not enforced: maximum, minimum")));
  EXPECT_FALSE(prepared.request.constraint->accept(pocket_tokenizer().encode("[").at(0)));
}

TEST(GrammarLimits, ALongTextThatIsRuledOutIsNotFollowedToItsEnd) {
  EXPECT_EQ(refusal(R"({"pattern": "^a{20000}b?$", "not": {"const": ")" + std::string(20'000, 'a') + "\"}}"), "");
}

// Each new item is compared with all before it, at each token that may end it.
TEST(GrammarLimits, AMaskThatTakesTooLongFailsItsRequest) {
  const auto mask_after = [](int items) {
    const auto constraint = pocket_format()
                                .prepare(asking_for(R"({"uniqueItems": true, "items": {"pattern": "^[0-9]{4}$"}})"))
                                .request.constraint;
    for (const TokenId token : pocket_tokenizer().encode("[" + listing(items, R"("{0:04}")") + ", \""))
      constraint->accept(token);
    return allowed_tokens(*constraint);
  };
  EXPECT_THAT(mask_after(100), testing::Not(testing::IsEmpty()));
  EXPECT_THROW(mask_after(1100), std::runtime_error);
}

TEST(GrammarLimits, ReferencesThatFanOutRunOutOfBudget) {
  const char* twice = R"("{0}": {{"allOf": [{{"$ref": "#/$defs/{1}"}}, {{"$ref": "#/$defs/{1}"}}]}})";
  EXPECT_EQ(refusal(chain(10, twice)), "");
  EXPECT_THAT(refusal(chain(30, twice)), HasSubstr("to prepare"));
}

TEST(GrammarLimits, SlowSchemasWaitForEachOtherUntilCancelledAndQuickOnesPass) {
  std::array<Budget, Budget::kSlowTurns> running;
  for (Budget& budget : running) budget.spend(Budget::kMaxSteps);
  std::stop_source cancel;
  auto slow = std::async(std::launch::async, [&, &format = pocket_format()] {
    return format.prepare(asking_for("{}" + std::string(kMaxSchemaBytes / 2, ' '), false), cancel.get_token());
  });
  EXPECT_EQ(refusal(R"({"properties": {"when": {"format": "date-time"}, "link": {"format": "uri"}}})"), "");
  EXPECT_EQ(slow.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  cancel.request_stop();
  EXPECT_THROW(slow.get(), std::runtime_error);
}

// Each level multiplies the readings by 16, and each reading of a string is judged on the whole vocabulary.
TEST(GrammarLimits, AMaskFollowsAtMost256Readings) {
  const std::string level =
      R"("{0}": {{"anyOf": [)" +
      listing(16, R"({{{{"type": "array", "minItems": {1}, "items": {{{{"$ref": "#/$defs/{{1}}"}}}}}}}})") + "]}}";
  const std::string fifteen = listing(15, R"(, "{0}")", "");
  EXPECT_TRUE(takes(chain(2, level.c_str()), R"([["a")" + fifteen + "]]<|im_end|>"));
  const std::shared_ptr<Constraint> constraint =
      pocket_format().prepare(asking_for(chain(12, level.c_str()))).request.constraint;
  for (const TokenId token : pocket_tokenizer().encode(std::string(12, '[') + "\"a\"" + std::string(12, ']'))) {
    ASSERT_THAT(allowed_tokens(*constraint), testing::Contains(token));
    ASSERT_TRUE(constraint->accept(token));
  }
}

}  // namespace
}  // namespace outrider

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "chat/jinja/parse_json.h"
#include "chat/pocket.h"

namespace outrider {
namespace {

using Mode = ToolChoice::Mode;
using testing::HasSubstr;

const Tool kAdd{.name = "add", .parameters = R"({"properties": {"a": {"type": "integer"}}, "required": ["a"]})"};
const Tool kWrite{.name = "write", .parameters = R"({"properties": {"text": {"type": "string", "maxLength": 50000},
                                                     "tags": {"items": {"enum": ["a/b"]}}}})"};
const ResponseFormat kJsonObject{.kind = ResponseFormat::Kind::JsonObject};

PreparedRequest prepare(Conversation conversation) {
  conversation.messages = {{.content = "Go"}};
  return pocket_format().prepare(conversation);
}

bool allows(const Conversation& conversation, const std::string& text) {
  const std::shared_ptr<Constraint> constraint = prepare(conversation).request.constraint;
  return std::ranges::all_of(pocket_tokenizer().encode(text), [&](TokenId token) {
    const bool in_mask = std::ranges::binary_search(allowed_tokens(*constraint), token);
    EXPECT_EQ(constraint->accept(token), in_mask);
    return in_mask;
  });
}

std::string call(const std::string& name, const std::string& key, const std::string& value) {
  return fmt::format("<tool_call>\n<function={}>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>", name,
                     key, value);
}

Tool strict(Tool tool) {
  tool.strict = true;
  return tool;
}

TEST(Constraint, IsLeftOutWhenNothingIsRuledOut) {
  EXPECT_EQ(prepare({.tools = {kAdd}, .tool_choice = {.parallel = false}}).request.constraint, nullptr);
  EXPECT_EQ(prepare({.thinking = {.enabled = false, .budget = 5}}).request.constraint, nullptr);
}

TEST(Constraint, ThinksFreelyAndThenWritesJson) {
  const Conversation json{.response_format = kJsonObject};
  EXPECT_TRUE(allows(json, "Any {text\n</think>\n\n{\n  \"a\": [1, \"\\n\"]\n}<|im_end|>"));
  for (const char* bad : {"Hm<|im_end|>", "</think>\n\nSure", "</think>\n\n[]", "</think>\n\n{<|im_end|>",
                          "</think>\n\n{}x", "</think>\n\n{\"<think>"}) {
    EXPECT_FALSE(allows(json, bad)) << bad;
  }
  EXPECT_FALSE(allows(json, "</think>\n\n{" + std::string(200, ' ')));
  EXPECT_TRUE(allows({.thinking = {.enabled = false}, .response_format = kJsonObject}, "{}<|im_end|>"));
}

TEST(Constraint, CountsAStringsLengthInCharacters) {
  const ResponseFormat most{ResponseFormat::Kind::JsonSchema, R"({"type": "string", "maxLength": 3})"};
  EXPECT_TRUE(allows({.response_format = most}, "</think>\n\n\"ab\xC3\xA9\"<|im_end|>"));
  EXPECT_FALSE(allows({.response_format = most}, "</think>\n\n\"abcd"));
  const ResponseFormat least{ResponseFormat::Kind::JsonSchema, R"({"type": "string", "minLength": 2})"};
  EXPECT_TRUE(allows({.response_format = least}, "</think>\n\n\"ab\\n\\\"c\"<|im_end|>"));
  EXPECT_FALSE(allows({.response_format = least}, "</think>\n\n\"\xC3\xA9\""));
}

TEST(Constraint, ABoundedStringHoldsEscapesAndEachCountsOnce) {
  const Conversation three{.response_format = {ResponseFormat::Kind::JsonSchema,
                                               R"({"items": {"type": "string", "minLength": 3, "maxLength": 3}})"}};
  const auto answers = [&](const std::string& json) { return allows(three, "</think>\n\n" + json + "<|im_end|>"); };
  EXPECT_TRUE(answers(R"(["\"\\\n", "a\tb", "日本語"])"));
  for (const char* bad : {R"(["\"\\"])", R"(["abc\n"])", R"([""])", R"(["abc", "abcd"])", "[\"a\001b\"]"}) {
    EXPECT_FALSE(answers(bad)) << bad;
  }
}

TEST(Constraint, ABoundedArgumentDoesNotCountItsClosingTag) {
  const Tool note{
      .name = "note",
      .parameters =
          R"({"properties": {"a": {"type": ["string", "null", "integer"], "minLength": 5, "maxLength": 6}}})"};
  const Conversation forced{.tools = {strict(note)}, .tool_choice = {.mode = Mode::Required}};
  for (const char* good : {"nulls", "1", "123456789", "\"\\\n</p", "abcde\n", "null"}) {
    EXPECT_TRUE(allows(forced, "</think>\n\n" + call("note", "a", good) + "<|im_end|>")) << good;
  }
  for (const char* bad : {"", "nul", "abcdefg", "abcdef\n"}) {
    EXPECT_FALSE(allows(forced, "</think>\n\n" + call("note", "a", bad))) << bad;
  }
  EXPECT_FALSE(allows(forced, "</think>\n\n<tool_call>\n<function=note>\n<parameter=a>\na\n</parameter>"));
}

TEST(Constraint, WithAFormatAndToolsTheAnswerIsJsonOrCalls) {
  const Conversation both{.tools = {kAdd}, .response_format = kJsonObject};
  EXPECT_TRUE(allows(both, "</think>\n\n{}<|im_end|>"));
  EXPECT_TRUE(allows(both, "</think>\n\n" + call("add", "a", "1") + "<|im_end|>"));
  EXPECT_FALSE(allows(both, "</think>\n\nText"));
}

TEST(Constraint, EnforcesToolChoice) {
  const std::string add = call("add", "a", "1");
  const Conversation none{.tools = {kAdd}, .tool_choice = {.mode = Mode::None}};
  EXPECT_TRUE(allows(none, "R</think>A<|im_end|>"));
  EXPECT_FALSE(allows(none, "R<tool_call>"));
  EXPECT_FALSE(allows(none, "R</think>A<tool_call>"));

  Conversation forced{.tools = {kAdd, kWrite}, .tool_choice = {.mode = Mode::Required}};
  EXPECT_TRUE(allows(forced, "R</think>\n\n" + add + "\n" + call("write", "text", "<b>\n\t\"x\"") + "<|im_end|>"));
  EXPECT_FALSE(allows(forced, "R<|im_end|>"));
  EXPECT_FALSE(allows(forced, "R</think>\n\nNo"));
  EXPECT_FALSE(allows(forced, "R</think>\n\n" + call("other", "a", "1")));
  forced.tool_choice.parallel = false;
  EXPECT_FALSE(allows(forced, "R</think>\n\n" + add + "\n"));
  forced.tool_choice = {.mode = Mode::Named, .name = "write"};
  EXPECT_TRUE(allows(forced, "R</think>\n\n" + call("write", "tags", R"(["a/b", "a/b"])") + "<|im_end|>"));
  EXPECT_FALSE(allows(forced, "R</think>\n\n" + add));
  forced.tool_choice.name = "absent";
  EXPECT_THAT([&] { return prepare(forced); }, testing::ThrowsMessage<std::invalid_argument>(HasSubstr("tool_choice")));
}

TEST(Constraint, AStrictToolBindsOnlyItsOwnCalls) {
  const Conversation tools{.tools = {strict(kAdd), kWrite}};
  EXPECT_TRUE(allows(tools, "R</think>Just text<|im_end|>"));
  EXPECT_TRUE(
      allows(tools, "R</think>Text\n\n" + call("add", "a", "-3") + "\n" + call("write", "odd", "x") + "<|im_end|>"));
  EXPECT_FALSE(allows(tools, "R</think>" + call("add", "a", "x")));
  EXPECT_FALSE(allows(tools, "R</think><tool_call>\n<function=add>\n</function>"));
  EXPECT_FALSE(allows(tools, "R<tool_call>"));
}

TEST(Constraint, AnAwkwardSchemaFailsOnlyAStrictTool) {
  const Tool odd{.name = "odd", .parameters = R"j({"properties": {"p": {"pattern": "(?<!x)"}}})j"};
  Conversation many{.tools = {odd, {.name = "empty", .parameters = R"({"properties": {}})"}, {.name = "bare"}},
                    .tool_choice = {.mode = Mode::Required}};
  EXPECT_THAT(prepare(many).notes,
              testing::ElementsAre("the schema of tool odd: these keywords are not enforced: pattern"));
  many.tools.push_back({.name = "void", .parameters = R"({"properties": {"n": {"minimum": 2, "maximum": 1}}})"});
  EXPECT_TRUE(allows(many, "</think>\n\n" + call("odd", "p", "x")));
  for (int i = 0; i < 100; ++i) {
    many.tools.push_back({.name = fmt::format("mcp__{}__{}", std::string(100, 'n'), i),
                          .parameters = kWrite.parameters + std::string(900, ' ')});
  }
  EXPECT_TRUE(allows(many, "</think>\n\n" + call(many.tools.back().name, "text", "x")));
  EXPECT_THAT([&] { return prepare({.tools = {strict(odd)}}); },
              testing::ThrowsMessage<std::invalid_argument>(HasSubstr("strict tool odd: the keyword \"pattern\"")));
}

// The call that a client gets when the model writes these arguments, or "masked" if it may not.
std::string forced_call(const Tool& tool, const std::string& arguments) {
  const Conversation forced{.tools = {tool}, .tool_choice = {.mode = Mode::Required}};
  const std::string text = fmt::format("</think>\n\n<tool_call>\n<function={}>\n{}</function>\n</tool_call><|im_end|>",
                                       tool.name, arguments);
  if (!allows(forced, text)) return "masked";
  PreparedRequest prepared = prepare(forced);
  return parse_tokens(prepared.parser, pocket_tokenizer().encode(text)).calls.at(0).arguments;
}

std::string argument(const std::string& key, const std::string& value) {
  return fmt::format("<parameter={}>\n{}\n</parameter>\n", key, value);
}

const Tool kEdit{.name = "edit", .parameters = R"({"required": ["path"], "properties": {
    "path": {"type": "string"}, "offset": {"type": "integer", "maximum": 300}, "on": {"type": "boolean"},
    "text": {"type": "string", "pattern": "\\S"}, "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
    "range": {"properties": {"from": {"type": "number"}, "to": {"type": "number"}}, "required": ["from", "to"]}}})"};

TEST(Constraint, ArgumentsComeInAnyOrderAndInPythonsSpelling) {
  const std::string path = argument("path", "a");
  for (const Tool& tool : {kEdit, strict(kEdit)}) {
    EXPECT_EQ(forced_call(tool, argument("on", "True") + path + argument("offset", "300")),
              R"({"on": true, "path": "a", "offset": 300})");
    EXPECT_EQ(
        forced_call(tool, argument("range", R"({"to": 1e-7, "from": 1.50})") + argument("tags", "['x', 'y']") + path),
        R"({"range": {"to": 1e-7, "from": 1.50}, "tags": ["x", "y"], "path": "a"})");
    EXPECT_EQ(forced_call(tool, "<parameter=path>\na\n" + argument("offset", "1")), R"({"path": "a", "offset": 1})");
    EXPECT_EQ(forced_call(tool, argument("offset", "1")), "masked");
    EXPECT_EQ(forced_call(tool, path + path), "masked");
  }
}

TEST(Constraint, AFileWithManyLinesAndTagsStaysWhole) {
  for (const Tool& tool : {kEdit, strict(kEdit)}) {
    for (const std::string& file :
         {std::string("#!/bin/sh\n\techo \"a\\b\"\n"), std::string("use </parameter> and </tool_call><think>"),
          std::string("<a>\n  </parameter>\n</a>\n</parameter>\nb"), "So:\n" + call("edit", "path", "b") + "\nends"}) {
      EXPECT_EQ(jinja::parse_json(forced_call(tool, argument("text", file) + argument("path", "a")))
                    .member("text")
                    .as_string(),
                file);
    }
  }
}

TEST(Constraint, AToolThatIsNotStrictIsNotNarrowed) {
  const std::string beyond = argument("why", "b") + argument("offset", "5000") + argument("text", " ") +
                             argument("tags", R"(["a", "b", "c"])") + argument("path", "a");
  EXPECT_EQ(forced_call(kEdit, beyond),
            R"({"why": "b", "offset": 5000, "text": " ", "tags": ["a", "b", "c"], "path": "a"})");
  EXPECT_EQ(forced_call(strict(kEdit), beyond), "masked");
  const std::string two = argument("x", "1") + argument("y", "2");
  EXPECT_NE(forced_call(kEdit, two + argument("path", "a") + argument("z", "3")), "masked");
  EXPECT_EQ(forced_call(kEdit, two + argument("z", "3") + argument("path", "a")), "masked");
}

TEST(Constraint, ACallWithoutItsTagCountsOnlyIfItKeepsToAStrictSchema) {
  for (const auto& [value, calls] : {std::pair("1", 1), std::pair("x", 0)}) {
    PreparedRequest prepared = prepare({.tools = {strict(kAdd)}, .thinking = {.enabled = false}});
    const std::string text = "<function=add>\n" + argument("a", value) + "</function>";
    EXPECT_EQ(parse_tokens(prepared.parser, pocket_tokenizer().encode(text)).calls.size(), calls);
  }
}

TEST(Constraint, RefusesABrokenSchemaInOneLine) {
  for (const std::string& schema : std::vector<std::string>{
           "", "{", "false", "3", R"({"type": "text"})", R"({"enum": []})", R"({"required": 1})", R"({"$ref": "#"})",
           R"({"minimum": 2, "maximum": 1})", R"({"minItems": 2, "maxItems": 1})", R"({"pattern": "[z-a]"})"}) {
    EXPECT_THAT(([&] { return prepare({.response_format = {ResponseFormat::Kind::JsonSchema, schema}}); }),
                testing::ThrowsMessage<std::invalid_argument>(
                    testing::AllOf(HasSubstr("response format"), testing::Not(testing::ContainsRegex("\n|\\.cc")))))
        << schema;
  }
}

TEST(Constraint, ClosesThinkingAtTheBudgetAndLeavesRoomForAnAnswer) {
  const Tokenizer& tokenizer = pocket_tokenizer();
  const TokenId word = tokenizer.encode(" self").at(0);
  for (const auto& [cap, words] : {std::pair(1000, 9), std::pair(12, 7)}) {
    const auto constraint = prepare({.thinking = {.budget = 10}, .max_tokens = cap}).request.constraint;
    for (int pass = 0; pass < 2; ++pass) {
      int taken = 0;
      while (taken < 20 && constraint->accept(word)) ++taken;
      EXPECT_EQ(taken, words);
      for (const TokenId forced : tokenizer.encode("\n</think>")) {
        EXPECT_THAT(allowed_tokens(*constraint), testing::ElementsAre(forced));
        EXPECT_TRUE(constraint->accept(forced));
      }
      EXPECT_EQ(allowed_tokens(*constraint).size(), 4096);
      constraint->undo(taken + 2);
    }
  }
}

TEST(Constraint, DraftsCanBeTakenBackAcrossEveryBoundary) {
  std::mt19937 random(1);
  int with_several = 0;
  for (int round = 0; round < 40; ++round) {
    PreparedRequest prepared = prepare({.tools = {strict(kAdd), strict({.name = "bare"})},
                                        .tool_choice = {.mode = Mode::Required},
                                        .thinking = {.budget = 4}});
    const Reply reply = random_reply(prepared, random);
    if (reply.end == ReplyEnd::Length) continue;
    ASSERT_EQ(reply.end, ReplyEnd::ToolCalls) << describe(reply);
    for (const ToolCall& made : reply.calls) {
      EXPECT_EQ(jinja::parse_json(made.arguments).member("a").is_number(), made.name == "add") << describe(reply);
    }
    with_several += reply.calls.size() > 1 ? 1 : 0;
  }
  EXPECT_GT(with_several, 0);
}

}  // namespace
}  // namespace outrider

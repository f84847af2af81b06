// The templates of Qwen3-Next, whose calls are JSON, and of Qwen3-Coder-Next, whose calls are tags.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>

#include "chat/jinja/parse_json.h"
#include "chat/pocket.h"

namespace outrider {
namespace {

using Mode = ToolChoice::Mode;
using testing::Contains;
using testing::HasSubstr;

const Tool kSave{.name = "save",
                 .parameters = R"({"properties": {"text": {"type": "string", "maxLength": 20}, "n": {"type": "integer"},
                                   "keep": {"type": "boolean"}}, "required": ["text", "n"], "additionalProperties": false})"};
const std::string kArguments = R"({"text": "a \"}\" \\", "n": 5})";

std::string json_call(const std::string& name, const std::string& arguments) {
  return "<tool_call>\n{\"name\": \"" + name + R"(", "arguments": )" + arguments + "}\n</tool_call>";
}

Conversation asking(Mode mode, bool strict) {
  Conversation conversation{.messages = {{.content = "Go"}}, .tools = {kSave}, .tool_choice = {.mode = mode}};
  conversation.tools[0].strict = strict;
  return conversation;
}

TEST(NextTemplates, EarlierCallsKeepTheTypesOfTheirArguments) {
  Conversation conversation = asking(Mode::Auto, false);
  conversation.messages.push_back({.role = Role::Assistant, .tool_calls = {{.name = "save", .arguments = kArguments}}});
  conversation.messages.push_back({.role = Role::Tool, .content = "done"});
  const auto prompt = [&](const char* name) {
    return pocket_tokenizer().decode(pocket_format(name).prompt_tokens(conversation));
  };
  EXPECT_THAT(prompt("qwen3-instruct"), HasSubstr(json_call("save", kArguments) + "<|im_end|>"));
  EXPECT_THAT(prompt("qwen3-thinking"), HasSubstr(json_call("save", kArguments) + "<|im_end|>"));
  EXPECT_THAT(prompt("qwen3-coder-next"), HasSubstr("<parameter=n>\n5\n</parameter>\n</function>"));
  EXPECT_THAT(prompt("qwen3-coder-next"), HasSubstr("<name>save</name>"));
}

TEST(NextTemplates, CallsAreReadHoweverTheyArrive) {
  const std::string text = "Saving.\n" + json_call("save", kArguments) + "\n" + json_call("save", kArguments);
  for (int seed = 0; seed < 8; ++seed) {
    PreparedRequest prepared = pocket_format("qwen3-instruct").prepare(asking(Mode::Auto, seed % 2 == 1));
    const Reply reply = parse_tokens(prepared.parser, encode_in_pieces(text, seed));
    EXPECT_EQ(reply.content, "Saving.");
    EXPECT_EQ(reply.end, ReplyEnd::ToolCalls);
    ASSERT_EQ(reply.finished_calls, 2);
    EXPECT_EQ(reply.calls[1].name, "save");
    EXPECT_EQ(reply.calls[1].arguments, kArguments);
  }
}

TEST(NextTemplates, AForcedCallIsHeldToJson) {
  const auto allows = [](const std::string& text) {
    const PreparedRequest prepared = pocket_format("qwen3-instruct").prepare(asking(Mode::Required, true));
    return std::ranges::all_of(pocket_tokenizer().encode(text + "<|im_end|>"),
                               [&](TokenId token) { return prepared.request.constraint->accept(token); });
  };
  EXPECT_TRUE(allows(json_call("save", kArguments)));
  EXPECT_TRUE(allows(json_call("save", R"({"n": 1, "keep": true, "text": ""})")));
  EXPECT_FALSE(allows(json_call("load", kArguments)));
  for (const char* bad : {R"({"text": "a"})", R"({"text": "a", "n": "5"})", R"({'text': 'a', "n": 5})",
                          R"({"text": "a", "n": 5, "keep": True})", "[]"}) {
    EXPECT_FALSE(allows(json_call("save", bad))) << bad;
  }
}

TEST(NextTemplates, WhateverTheConstraintAllowsIsAValidCall) {
  std::mt19937 random(1);
  int finished = 0;
  for (int i = 0; i < 20; ++i) {
    PreparedRequest prepared = pocket_format("qwen3-instruct").prepare(asking(Mode::Required, true));
    const Reply reply = random_reply(prepared, random);
    for (int call = 0; call < reply.finished_calls; ++call, ++finished) {
      EXPECT_TRUE(jinja::parse_json(reply.calls[call].arguments).has_key("n")) << describe(reply);
    }
  }
  EXPECT_GE(finished, 10);
}

TEST(NextTemplates, AModelThatCannotStopThinkingSaysSo) {
  const Conversation conversation{.messages = {{.content = "Go"}}, .thinking = {.enabled = false}};
  EXPECT_THAT(pocket_format("qwen3-thinking").prepare(conversation).notes, Contains("this model always thinks"));
  EXPECT_TRUE(pocket_format("qwen3-instruct").prepare(conversation).notes.empty());
}

}  // namespace
}  // namespace outrider

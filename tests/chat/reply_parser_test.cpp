#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>

#include "chat/pocket.h"

namespace outrider {
namespace {

using testing::ElementsAre;
using Options = ReplyParser::Options;

const std::vector<Tool> kTools{{.name = "f", .parameters = R"({
  "$defs": {"flag": {"type": "boolean"}, "loop": {"$ref": "#/$defs/loop"}},
  "properties": {
    "s": {"type": "string"}, "i": {"type": "integer"}, "n": {"type": "number"}, "o": {"type": "object"},
    "b": {"$ref": "#/$defs/flag"}, "e": {"enum": ["1", "2"]}, "loop": {"$ref": "#/$defs/loop"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "list": {"type": ["array", "null"]}}})"}};
const Options kThinking{.starts_in_reasoning = true, .tools = kTools};
const Options kAnswering{.tools = kTools};
const std::string kCall = "<tool_call>\n<function=f>\n<parameter=s>\nx\n</parameter>\n</function>\n</tool_call>";

std::string parse(const std::string& text, const Options& options, FinishReason reason = FinishReason::Stop) {
  ReplyParser parser(pocket_tokenizer(), options);
  return describe(parse_tokens(parser, pocket_tokenizer().encode(text), reason));
}

std::string typed(const std::string& key, const std::string& value) {
  ReplyParser parser(pocket_tokenizer(), kAnswering);
  const std::string text =
      fmt::format("<tool_call>\n<function=f>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>", key, value);
  const std::string json = parse_tokens(parser, pocket_tokenizer().encode(text)).calls.at(0).arguments;
  return json.substr(key.size() + 5, json.size() - key.size() - 6);
}

// The text that comes out at once.
std::string push(ReplyParser& parser, const std::string& text) {
  std::string out;
  for (const TokenId token : pocket_tokenizer().encode(text)) {
    for (const ReplyEvent& event : parser.push(std::array{GeneratedToken{.token = token}})) out += event.text;
  }
  return out;
}

TEST(ReplyParser, SeparatesReasoningFromTheAnswer) {
  EXPECT_EQ(parse("\nA\n\nB\n</think>\n\n  C\n<|im_end|>", kThinking), "[A\n\nB][  C\n] stop");
  EXPECT_EQ(parse("A B", kThinking, FinishReason::Length), "[A B][] length");
  EXPECT_EQ(parse("<think>\nA\n</think>\n\nB", {}), "[A][B] stop");
  EXPECT_EQ(parse("A</think>B</think>C", kThinking), "[A][BC] stop");
  EXPECT_EQ(parse("Use <think></think>.", {}), "[][Use <think></think>.] stop");
  EXPECT_EQ(parse("<think>A</think><|im_start|>B", {.raw = true}), "[][<think>A</think>B] stop");
}

TEST(ReplyParser, MarkupIsDecidedByTokenNotBySpelling) {
  const std::string text = "a</think><|im_end|>" + kCall;
  ReplyParser parser(pocket_tokenizer(), kThinking);
  EXPECT_EQ(describe(parse_tokens(parser, pocket_tokenizer().encode_plain(text))), "[" + text + "][] stop");
}

TEST(ReplyParser, TypesArgumentsByTheirSchema) {
  EXPECT_EQ(typed("s", "42"), R"("42")");
  EXPECT_EQ(typed("s", R"({"a":1})"), R"("{\"a\":1}")");
  EXPECT_EQ(typed("e", "1"), R"("1")");
  EXPECT_EQ(typed("b", "True"), "true");
  EXPECT_EQ(typed("b", "1"), R"("1")");
  EXPECT_EQ(typed("n", " 1.50 "), "1.50");
  EXPECT_EQ(typed("i", "1.5"), R"("1.5")");
  EXPECT_EQ(typed("i", "007"), R"("007")");
  EXPECT_EQ(typed("o", R"({"z":1, "a":"\ud800\ud83d\ude42"})"), R"({"z":1, "a":"\ufffd\ud83d\ude42"})");
  EXPECT_EQ(typed("o", "{oops"), R"("{oops")");
  EXPECT_EQ(typed("maybe", "None"), "null");
  EXPECT_EQ(typed("maybe", "[1]"), R"("[1]")");
  EXPECT_EQ(typed("list", "[1]"), "[1]");
  EXPECT_EQ(typed("loop", "3"), "3");
  EXPECT_EQ(typed("unlisted", "word"), R"("word")");
}

TEST(ReplyParser, RemovesOneFramingNewlineAtEachEnd) {
  EXPECT_EQ(typed("s", "    return x\n"), R"("    return x\n")");
  EXPECT_EQ(typed("s", "\n\n\t"), R"("\n\n\t")");
  EXPECT_EQ(typed("s", ""), R"("")");
  EXPECT_EQ(typed("s", "a\n</parameter>\nb </tool_call></think>"), R"("a\n</parameter>\nb </tool_call></think>")");
}

TEST(ReplyParser, FindsCallsAmongProse) {
  EXPECT_EQ(
      parse("R</think>\n\nFirst.\n\n" + kCall + "\n<tool_call><function=g></function></tool_call>\nDone", kThinking),
      R"([R][First.Done] f({"s": "x"}) g({}) calls)");
  EXPECT_EQ(parse("<tool_call>\n<function=f>\n<parameter=s>\nx\n</function>\n</tool_call>", kAnswering),
            R"([][] f({"s": "x"}) calls)");
  EXPECT_EQ(parse("<tool_call>\n<function=f>\n<parameter=s>\nx\n</parameter>\n</function>", kAnswering),
            R"([][] f({"s": "x"}) calls)");
}

TEST(ReplyParser, ReturnsWhatIsNoCallAsText) {
  for (const std::string text :
       {"See <tool_call> tags", "<tool_call>\n{\"name\": \"g\"}\n</tool_call>",
        "<tool_call>\n<function=f>\nwords\n</function>\n</tool_call>", "a <tool_call>\n<func"}) {
    EXPECT_EQ(parse(text, kAnswering), "[][" + text + "] stop");
  }
  EXPECT_EQ(parse("<read_file>a</read_file>" + kCall, {}), "[][<read_file>a</read_file>" + kCall + "] stop");
}

TEST(ReplyParser, ACallInReasoningCountsOnlyIfItEndsTheTurn) {
  EXPECT_EQ(parse("R\n" + kCall + "\n" + kCall + "\n", kThinking), R"([R][] f({"s": "x"}) f({"s": "x"}) calls)");
  EXPECT_EQ(parse("R " + kCall + " no</think>A", kThinking), "[R " + kCall + " no][A] stop");
  EXPECT_EQ(parse(kCall + "\n</think>A", kThinking), "[" + kCall + "][A] stop");
  EXPECT_EQ(parse(kCall, kThinking, FinishReason::Length), "[" + kCall + "][] length");
  EXPECT_EQ(parse("<tool_call><function=f><parameter=s>x</think>A", kThinking),
            "[<tool_call><function=f><parameter=s>x][A] stop");
}

TEST(ReplyParser, LeavesACallThatIsCutOffOpen) {
  const std::string half = kCall + "\n<tool_call>\n<function=f>\n<parameter=s>\nhalf";
  EXPECT_EQ(parse(half, kAnswering, FinishReason::Length), R"([][] f({"s": "x"}) f({"s": "half) length)");
  EXPECT_EQ(parse(half, kAnswering), R"([][] f({"s": "x"}) f({"s": "half) length)");
}

TEST(ReplyParser, StopsAtACallTooMany) {
  ReplyParser parser(pocket_tokenizer(), {.tools = kTools, .parallel_calls = false});
  push(parser, kCall + "\n<tool_call>");
  EXPECT_TRUE(parser.stopped());
  EXPECT_EQ(describe(parse_tokens(parser, pocket_tokenizer().encode("more"), FinishReason::Cancelled)), "[][] calls");
}

TEST(ReplyParser, StreamsALongValueAndWholeCharacters) {
  ReplyParser parser(pocket_tokenizer(), kAnswering);
  EXPECT_EQ(push(parser, "<tool_call>\n<function=f>\n<parameter=s>\nline"), R"(f{"s": "line)");
  EXPECT_EQ(push(parser, "\n<"), "");
  EXPECT_EQ(push(parser, "b>\xF0\x9F\x99\x82"), "\\n<b>\xF0\x9F\x99\x82");
  EXPECT_EQ(parse("\xE4\xB8\x96</think>\xF0\x9F\x99\x82", kThinking), "[\xE4\xB8\x96][\xF0\x9F\x99\x82] stop");
}

TEST(ReplyParser, HoldsBackOnlyWhatMayBeAStopString) {
  ReplyParser parser(pocket_tokenizer(), {.starts_in_reasoning = true, .stop = {"\nQ:", "", "aab"}});
  EXPECT_EQ(push(parser, "x\nQ: y</think>A\nQ"), "x\nQ: yA");
  EXPECT_EQ(push(parser, "! aaa"), "\nQ! a");
  EXPECT_EQ(push(parser, "b and more"), "");
  EXPECT_TRUE(parser.stopped());
  EXPECT_THAT(parser.finish(FinishReason::Cancelled), testing::IsEmpty());
  EXPECT_EQ(parser.end(), ReplyEnd::StopString);
  EXPECT_EQ(parser.stop_string(), "aab");
  EXPECT_EQ(parse("A\nQ", {.raw = true, .stop = {"\nQ:"}}), "[][A\nQ] stop");
  EXPECT_EQ(parse(kCall, {.tools = kTools, .stop = {"x", "\n"}}), R"([][] f({"s": "x"}) calls)");
}

TEST(ReplyParser, TiesTokensToTheirText) {
  const Tokenizer& tokenizer = pocket_tokenizer();
  ReplyParser parser(tokenizer,
                     {.starts_in_reasoning = true, .stop = {"self."}, .stop_tokens = tokenizer.encode("<|im_end|>")});
  std::vector<GeneratedToken> tokens;
  for (const TokenId token : tokenizer.encode("return\n</think>\n\n\xF0\x9F\x99\x82self value<|im_end|>")) {
    tokens.push_back({.token = token, .drafted = tokenizer.token_bytes(token) == " value"});
  }
  std::vector<std::string> seen;
  for (const ReplyEvent& event : parser.push(tokens)) {
    std::string bytes;
    for (const GeneratedToken& token : event.tokens) bytes += tokenizer.token_bytes(token.token);
    EXPECT_EQ(bytes, event.text);
    seen.push_back(event.text + (event.tokens.back().drafted ? "*" : ""));
  }
  EXPECT_THAT(seen, ElementsAre("return", "\xF0\x9F\x99\x82", "self value*"));
  EXPECT_EQ(parser.tokens_read(), tokens.size());
  EXPECT_EQ(parser.reasoning_tokens(), 3);
}

}  // namespace
}  // namespace outrider

// The slips here are those that users of Qwen models have reported to llama.cpp, vLLM, SGLang and Ollama.
#include <gtest/gtest.h>

#include <array>
#include <string>
#include <vector>

#include "chat/jinja/print.h"
#include "chat/jinja/strings.h"
#include "chat/pocket.h"

namespace outrider {
namespace {

const std::vector<Tool> kTools{
    {.name = "save", .parameters = R"({"properties": {"path": {"type": "string"}, "text": {"type": "string"},
       "tags": {"type": "array"}, "options": {"type": "object"}, "n": {"type": "number"}, "on": {"type": "boolean"}}})"},
    {.name = "bash", .parameters = R"({"properties": {"command": {"type": "string"}}})"}};

// In these texts, | stands for a line break.
std::string parse(const std::string& text, bool thinking = false, FinishReason reason = FinishReason::Stop) {
  const std::string reply = jinja::replace(text, "|", "\n");
  std::vector<std::string> results;
  for (const std::vector<TokenId>& tokens : {pocket_tokenizer().encode(reply), encode_in_pieces(reply, 1)}) {
    ReplyParser parser(pocket_tokenizer(), {.starts_in_reasoning = thinking, .tools = kTools});
    results.push_back(describe(parse_tokens(parser, tokens, reason)));
  }
  EXPECT_EQ(results[0], results[1]);
  return jinja::replace(results[0], "\n", "|");
}

const std::string kHead = "<tool_call>|<function=save>|";
const std::string kPath = "<parameter=path>|a.txt|</parameter>|";
const std::string kText = "<parameter=text>|hello|</parameter>|";
const std::string kTail = "</function>|</tool_call>";
const std::string kOne = R"( save({"path": "a.txt"}))";
const std::string kBoth = R"([][] save({"path": "a.txt", "text": "hello"}) calls)";

// The texts are easiest to read as sums of their parts.
// NOLINTBEGIN(performance-inefficient-string-concatenation, modernize-raw-string-literal)

TEST(CallSlips, ClosingTagsMayBeMissingDoubledOrInvented) {
  for (const char* ending : {"|</parameter>|</function>|</function>|</tool_call>",
                             "|</parameter>|</parameter>|</function>|</tool_call>",
                             "|</parameter>|</function>|</tool_call>|</tool_call>",
                             "|</parameter>|</function>|</function_invocation>|</tool_call>",
                             "|</parameter>|</function>|</parameter>|</function>|</tool_call>",
                             "|</function>|</parameter>|</tool_call>",
                             "|</parameter>|</invoke>|</tool_call>",
                             "|</parameter>|</save>|</tool_call>",
                             "|</parameter>|</tool_call>",
                             "|</function>|</tool_call>",
                             "|</tool_call>",
                             "|</parameter>",
                             "|</function>",
                             "</parameter></function></tool_call>",
                             "|</path>|</function>|</tool_call>",
                             "</path>|</function>",
                             "|</parameters>|</function>|</tool_call>",
                             "|</arg_value>|</tool_call>",
                             "|</parameter=path>|</function>|</tool_call>",
                             "|</parameter|</function>|</tool_call>",
                             "|</parameter>>|</function>|</tool_call>",
                             "|</parameter>|Done.|</function>|</tool_call>",
                             "|</parameter>||||                    </function>|</tool_call>|",
                             "|</parameter>|</function>|</think>|</tool_call>"}) {
    EXPECT_EQ(parse(kHead + "<parameter=path>|a.txt" + ending), "[][]" + kOne + " calls") << ending;
  }
}

TEST(CallSlips, TheNextArgumentIsFoundHoweverTheLastWasClosed) {
  for (const char* between : {"|", "", "</parameter>", "|</parameter>|</parameter>|", "|</path>|", "|</param>|",
                              "|</parameter>,|", "|</parameter>|</function>|", "|</parameter>|<br>|"}) {
    EXPECT_EQ(parse(kHead + "<parameter=path>|a.txt" + between + kText + kTail), kBoth) << between;
  }
  EXPECT_EQ(parse(kHead + "<parameter=path>|a.txt|<parameter=text>|hello|" + kTail), kBoth);
  EXPECT_EQ(parse(kHead + kPath + kText + kPath + kTail), kBoth);
  EXPECT_EQ(parse(kHead + kPath + "<parameter=extra>|1|</parameter>|" + kTail),
            R"([][] save({"path": "a.txt", "extra": 1}) calls)");
}

TEST(CallSlips, OpeningTagsMayBeMisspelled) {
  for (const char* head :
       {"<function=\"save\">", "<function name=\"save\">", "<invoke name='save'>", "<function=save",
        "<function= save >", "function=save>", "<save>", "save", "<function>save</function>", "{\"name\": \"save\">",
        "<function=functions.save>", "<function=Save>", "<function_name=save>", "<tool_call>|<function=save>",
        "<function=save>|<parameters>", "<function=save>|</function>"}) {
    EXPECT_EQ(parse(std::string("<tool_call>|") + head + "|" + kPath + kText + kTail), kBoth) << head;
  }
  for (const char* path :
       {"<parameter name=\"path\">a.txt</parameter>|", "<parameter=path|a.txt|</parameter>|",
        "<parameter=\"path\">|a.txt|</parameter>|", "<parameter=path: a.txt|</parameter>|",
        "<parameter=path=a.txt</parameter>|", "<path>a.txt</path>|", "  <parameter=path>|a.txt|  </parameter>|"}) {
    EXPECT_EQ(parse(kHead + path + kText + kTail), kBoth) << path;
  }
  EXPECT_EQ(parse(kHead + kPath + "<text>hello</text>|" + kTail), kBoth);
  for (const char* body : {"ls|", "<parameter=|ls|</parameter>|"}) {
    EXPECT_EQ(parse(std::string("<tool_call>|<function=bash>|") + body + kTail),
              R"([][] bash({"command": "ls"}) calls)");
  }
}

TEST(CallSlips, JsonMayStandBetweenTheTags) {
  for (const char* body :
       {R"({"name": "save", "arguments": {"path": "a.txt"}})",
        R"({"arguments": "{\"path\": \"a.txt\"}", "name": "save"})",
        R"({'name': 'save', 'parameters': {'path': 'a.txt',}})", R"({"name": "save", "arguments": {"path": "a.txt"})",
        R"({"name": "save", "arguments": {"path": "a.txt"}}})", R"({"name": "save", "path": "a.txt"})",
        R"({"type": "function", "function": {"name": "save", "arguments": {"path": "a.txt"}}})",
        R"(```json|{"name": "save", "arguments": {"path": "a.txt"}}|```)", R"(save|{"path": "a.txt"})",
        R"(<function=save>|{"path": "a.txt"}|</function>)", R"(<function=save>{"arguments": {"path": "a.txt"}})",
        R"(<function=save>|<parameter=arguments>|{"path": "a.txt"}|</parameter>|</function>)"}) {
    EXPECT_EQ(parse(std::string("<tool_call>|") + body + "|</tool_call>"), "[][]" + kOne + " calls") << body;
  }
  EXPECT_EQ(
      parse(
          R"(<tool_call>[{"name": "bash"}, {"name": "save", "arguments": {"text": "</tool_call>", "n": 1.50}}]</tool_call>)"),
      R"([][] bash({}) save({"text": "</tool_call>", "n": 1.50}) calls)");
  const std::string half = R"(<tool_call>|{"name": "save", "arguments": {"path": "a.txt")";
  EXPECT_EQ(parse(half, false, FinishReason::Length), "[][" + half + "] length");
}

TEST(CallSlips, SeveralCallsAreToldApart) {
  const std::string call = "<function=save>|" + kPath;
  for (const char* between : {"</function>|", "</function>|<tool_call>|", "<tool_call>|", "</tool_call>|",
                              "</function>|</tool_call>||<tool_call>"}) {
    EXPECT_EQ(parse("<tool_call>|" + call + between + call + kTail), "[][]" + kOne + kOne + " calls") << between;
  }
  EXPECT_EQ(parse(kHead + "<parameter=path>|a.txt|" + kText + kTail + "|Then:|" + kHead + kPath + kTail),
            R"([][Then:] save({"path": "a.txt", "text": "hello"}))" + kOne + " calls");
}

TEST(CallSlips, ACallWithoutItsOpeningTagCountsUnlessItIsOnlyShown) {
  const std::string bare = "<function=save>|" + kPath + "</function>";
  EXPECT_EQ(parse("Saving.||" + bare + "|</tool_call>|Done"), "[][Saving.Done]" + kOne + " calls");
  EXPECT_EQ(parse(bare + "|" + bare), "[][]" + kOne + kOne + " calls");
  EXPECT_EQ(parse("Hm.|" + bare + "|</tool_call>", true), "[Hm.][]" + kOne + " calls");
  for (const std::string& shown :
       {"```|" + bare + "|```", "Write " + bare, bare + "|is the form.", std::string("<function=other>|</function>")}) {
    EXPECT_EQ(parse(shown), "[][" + shown + "] stop");
  }
}

TEST(CallSlips, ACallThatEndsTheThinkingCountsIfNoAnswerFollows) {
  EXPECT_EQ(parse("Hm.|" + kHead + kPath + kTail + "|</think>||", true), "[Hm.][]" + kOne + " calls");
}

TEST(CallSlips, PythonsLiteralsAreRead) {
  const std::vector<std::array<std::string, 3>> cases{
      {"tags", R"(['x', "it's", 'a\'b\n\x41\d', None, (1, 2,)])", R"(["x", "it's", "a'b\n\u0041\\d", null, [1, 2]])"},
      {"tags", R"("[\"x\"]")", R"(["x"])"},
      {"tags", R"(["two|lines", 2)", R"(["two\nlines", 2])"},
      {"options", "{'deep': {1: True}, big: 18446744073709551617}",
       R"({"deep": {"1": true}, "big": 18446744073709551617})"},
      {"n", "1_000", "1000"},
      {"n", "+.50", "0.50"},
      {"n", "\"7\"", "7"},
      {"n", "1e999", "1e999"},
      {"n", "0.1234567890123456789012", "0.1234567890123456789012"},
      {"on", "TRUE", "true"},
      {"tags", "[a b]", R"("[a b]")"},
      {"text", "['x']", R"("['x']")"}};
  for (const auto& [key, written, json] : cases) {
    EXPECT_EQ(parse(kHead + "<parameter=" + key + ">|" + written + "|</parameter>|" + kTail),
              "[][] save({\"" + key + "\": " + json + "}) calls");
  }
}

TEST(CallSlips, AFileThatHoldsTagsStaysWhole) {
  const std::string example = kHead + kPath + kText + kTail;
  for (const std::string& file : std::vector<std::string>{
           "use </parameter> and </tool_call> to end", "ends with </parameter>", "a|</parameter>|b", "a|</function>",
           "Call it so:|" + example + "|or so:|" + example + "|Done.", example,
           "Open with <parameter=path>, as in|" + example, kPath + "is one argument", "a|" + kPath + kText + "b",
           "a|</parameter>|</function>|</tool_call>|and more", "<parameter=other>|unclosed",
           "<function=save>|is the head", kHead + "<parameter=path>",
           "<job>|<parameter name=\"a\">1</parameter>|<parameter name=\"b\">|2|</parameter>",
           "1</parameter>|<parameter name=\"b\">2", "<text>|<think>a</think>|</text>",
           "/// <param name=\"a\">A.</param>", "if (a <b) return \"<tool_call>\";",
           "<tool_call>|{\"name\": \"save\"}|</tool_call>"}) {
    const std::string json = jinja::to_json(jinja::Value::string(jinja::replace(file, "|", "\n")));
    const std::string text = "<parameter=text>|" + file + "|</parameter>|";
    EXPECT_EQ(parse(kHead + text + kPath + kTail), "[][] save({\"text\": " + json + ", \"path\": \"a.txt\"}) calls");
    EXPECT_EQ(parse(kHead + text + kTail), "[][] save({\"text\": " + json + "}) calls");
  }
}

// NOLINTEND(performance-inefficient-string-concatenation, modernize-raw-string-literal)

}  // namespace
}  // namespace outrider

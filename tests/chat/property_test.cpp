#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "chat/jinja/parse_json.h"
#include "chat/jinja/template.h"
#include "chat/pocket.h"

namespace outrider {
namespace {

using Numbers = std::vector<std::uint16_t>;

// RapidCheck takes a seed only from the environment or through this entry point.
template <class Property>
void check(int cases, Property property) {
  rc::detail::TestParams params;
  params.seed = 1;
  params.maxSuccess = cases;
  rc::detail::TestListenerAdapter silent;
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata(), params, silent);
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  EXPECT_TRUE(result.template is<rc::detail::SuccessResult>()) << report.str();
}

std::string pick(const std::vector<std::string>& parts, const Numbers& choices) {
  std::string text;
  for (const std::uint16_t choice : choices) text += parts[choice % parts.size()];
  return text;
}

// Anything but text or an Error fails the property.
bool renders(const std::string& source) {
  static const jinja::Value kVariables = jinja::parse_json(
      R"({"x": [1, "é", {"a": null}], "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant",
          "content": "a</think>b", "tool_calls": [{"name": "f", "arguments": {"k": [1]}}]}], "tools": [{}]})");
  try {
    static_cast<void>(jinja::Template(source).render({kVariables.as_dict().begin(), kVariables.as_dict().end()}));
    return true;
  } catch (const jinja::Error&) {
    return false;
  }
}

TEST(JinjaProperty, AnyBytesGiveTextOrAnError) {
  const std::vector<std::string> parts{"{{", "}}", "{%", "%}", "{#", "#}", "-", "+", " ", "\n", "'",   "\\",
                                       "x",  "u",  "1",  "e",  ".",  "(",  "[", "{", "}", "if", "for", "\xC3\xA9"};
  check(1000, [&](const Numbers& choices, const std::string& noise) {
    renders(pick(parts, choices));
    renders("{{" + noise);
  });
}

TEST(JinjaProperty, AnyExpressionGivesTextOrAnError) {
  const std::vector<std::string> values{
      "x",       "x[2]", "''", "'\xC3\xA9 b'",   "0",     "-1", "2", "9223372036854775807", "[]", "1e308", "none",
      "missing", "true", "()", "namespace(a=1)", "'join'"};
  const std::vector<std::string> operations{"+@",
                                            "-@",
                                            "*@",
                                            "/@",
                                            "//@",
                                            "%@",
                                            "**@",
                                            "~@",
                                            "<@",
                                            " in @",
                                            "[@]",
                                            "[@:@:@]",
                                            ".split(@,@)",
                                            ".strip(@)",
                                            ".replace(@,@)",
                                            ".get(@)",
                                            "|join(@)",
                                            "|map(@)",
                                            "|select(@,@)",
                                            "|selectattr(@)",
                                            "|sort",
                                            "|dictsort",
                                            "|indent(@)",
                                            "|tojson(indent=@)",
                                            "|int",
                                            "|abs",
                                            "|reverse",
                                            "|capitalize",
                                            "|last",
                                            "|items",
                                            " is divisibleby(@)",
                                            "~range(@,@,@)"};
  int rendered = 0;
  check(4000, [&](std::uint64_t seed) {
    std::mt19937_64 random(seed);
    std::string source = "@";
    for (auto depth = 1 + (random() % 3); depth > 0; --depth)
      source.insert(0, "(").append(")").append(operations[random() % operations.size()]);
    for (std::size_t at = 0; (at = source.find('@')) != std::string::npos;)
      source.replace(at, 1, values[random() % values.size()]);
    rendered += renders("{{ " + source + " }}") ? 1 : 0;
  });
  EXPECT_GT(rendered, 400);
}

TEST(JinjaProperty, ADamagedTemplateGivesTextOrAnError) {
  const std::string original = read_text("tests/data/templates/chat_template.qwen3.8.jinja");
  ASSERT_TRUE(renders(original));
  check(300, [&](std::uint64_t seed) {
    std::mt19937_64 random(seed);
    std::string source = original;
    renders(source.replace(random() % source.size(), random() % 12,
                           original.substr(random() % original.size(), random() % 12)));
  });
}

TEST(JinjaProperty, TextWithoutTagsIsKept) {
  check(300, [](const Numbers& choices) {
    const std::string text = pick({"a", " ", "\n", "{ ", "}}", "%}", "-", "\\", "'"}, choices) + ".";
    RC_ASSERT(jinja::Template(text).render({}).str() == text);
  });
}

TEST(ReplyParserProperty, TheResultDoesNotDependOnChunking) {
  const std::vector<std::string> parts{"<tool_call>\n<function=f>\n<parameter=s>\n",
                                       "<tool_call>\n<function=f>\n</function>\n</tool_call>",
                                       "\n</parameter>\n</function>\n</tool_call>",
                                       "\n</parameter>\n<parameter=n>\n",
                                       "<tool_call>",
                                       "</tool_call>",
                                       "<function=",
                                       "</parameter>",
                                       "</function>",
                                       "\n<function=f>\n",
                                       "\n<parameter=s>",
                                       "</s>",
                                       R"({"name": "f"})",
                                       "```",
                                       "<think>",
                                       "</think>",
                                       "\n",
                                       "\n\n",
                                       "    ",
                                       " self",
                                       "12",
                                       "True",
                                       "\"\\",
                                       ">",
                                       "[",
                                       "]",
                                       "\xF0\x9F\x99\x82",
                                       "Q",
                                       ":"};
  int calls = 0;
  int stops = 0;
  check(3000, [&](Numbers choices, std::uint8_t switches, std::uint64_t seed) {
    choices.resize(std::min<std::size_t>(choices.size(), 1 + (seed % 24)));
    const std::string text = pick(parts, choices);
    const auto on = [&](unsigned bit) { return ((switches >> bit) & 1U) != 0; };
    ReplyParser::Options options{.starts_in_reasoning = on(0), .parallel_calls = on(1)};
    if (on(2) || on(3)) options.tools = {{.name = "f", .parameters = R"({"properties": {"s": {"type": "string"}}})"}};
    if (on(4)) options.stop = {"\nQ", "  s", "2<tool", "lf\n\n"};
    const FinishReason reason = on(5) ? FinishReason::Length : FinishReason::Stop;
    ReplyParser whole(pocket_tokenizer(), options);
    ReplyParser pieces(pocket_tokenizer(), options);
    const Reply reply = parse_tokens(whole, pocket_tokenizer().encode(text), reason);
    RC_ASSERT(describe(parse_tokens(pieces, encode_in_pieces(text, seed), reason)) == describe(reply));
    for (int i = 0; i < reply.finished_calls; ++i) {
      RC_ASSERT(jinja::try_parse_json(reply.calls[i].arguments).is(jinja::Value::Type::Dict));
    }
    calls += reply.finished_calls;
    stops += reply.end == ReplyEnd::StopString ? 1 : 0;
  });
  EXPECT_GT(calls, 100);
  EXPECT_GT(stops, 10);
}

}  // namespace
}  // namespace outrider

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <ranges>

#include "chat/jinja/parse_json.h"
#include "chat/jinja/print.h"
#include "chat/jinja/strings.h"
#include "chat/jinja/template.h"
#include "chat/pocket.h"

namespace outrider::jinja {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Value fixture(const char* key) {
  static const Value kFixture = parse_json(read_text("tests/chat/data/jinja2.json"));
  return kFixture.member(key);
}

// None stands for an error, as in the fixture.
std::string outcome(const std::string& source, const Value& variables) {
  try {
    return to_json(Value::text(Template(source).render({variables.as_dict().begin(), variables.as_dict().end()})));
  } catch (const Error&) {
    return "null";
  }
}

std::string times(const std::string& text, int count) {
  std::string out;
  for (; count > 0; --count) out += text;
  return out;
}

void expect_error(const std::string& source, const char* words) {
  EXPECT_THAT([&] { return Template(source).render({}); }, ThrowsMessage<Error>(HasSubstr(words)))
      << source.substr(0, 200);
}

TEST(Jinja, MatchesJinja2OnTheLanguage) {
  const Value snippets = fixture("snippets");
  ASSERT_GT(snippets.as_list().size(), 60);
  for (const Value& snippet : snippets.as_list()) {
    const std::string source = snippet.member("source").as_string();
    EXPECT_EQ(outcome(source, fixture("variables")), to_json(snippet.member("text"))) << source;
  }
}

TEST(Jinja, MatchesJinja2OnTheChatTemplatesHoweverTheyWereSaved) {
  const Value templates = fixture("templates");
  const List contexts = fixture("contexts").as_list();
  ASSERT_EQ(templates.as_dict().size(), 5);
  for (const auto& [name, texts] : templates.as_dict()) {
    const std::string source = read_text("tests/data/templates/" + name);
    const std::string from_windows =
        "\xEF\xBB\xBF" + replace(source, "\n", "\r\n") + (source.ends_with('\n') ? "" : "\r\n");
    for (std::size_t i = 0; i < contexts.size(); ++i) {
      EXPECT_EQ(outcome(source, contexts[i]), to_json(texts.as_list()[i])) << name << " " << i;
      EXPECT_EQ(outcome(from_windows, contexts[i]), to_json(texts.as_list()[i])) << name << " " << i;
    }
  }
}

TEST(Jinja, KnowsItsOwnTextThroughEveryOperation) {
  // What is the template's own is shown in brackets.
  const auto marked = [](const std::string& source) {
    const Text text = Template(source).render({{"u", Value::string("u,v")}, {"d", parse_json(R"({"k": 1})")}});
    std::string shown = text.str();
    for (const auto& [begin, end] : std::views::reverse(text.own_spans())) shown.insert(end, "]").insert(begin, "[");
    return shown;
  };
  for (const auto& [source, shown] : std::initializer_list<std::pair<const char*, const char*>>{
           {"a{{ u }}{{ 'b' + 'c' ~ u }}", "[a]u,v[bc]u,v"},
           {"{{ ('a' + u) * 2 }}", "[a]u,v[a]u,v"},
           {"{{ (' a' + u + 'b ') | trim | upper }}", "[A]U,V[B]"},
           {"{{ ('ab' + u) | capitalize }}", "[Ab]u,v"},
           {"{{ ('ab' + u)[1:3] }}{{ ('ab' + u)[::-1] }}{{ (u + 'a')[-1] }}", "[b]uv,u[baa]"},
           {"{{ ('a' + u + 'b').split(',') | join('-') }}", "[a]u[-]v[b]"},
           {"{{ u.replace(',', 'a') }} {{ 'a_b' | replace('_', u) }}", "u[a]v[ a]u,v[b]"},
           {"{{ ('a\\n' + u + 'b') | indent(1) }}", "[a]\n u,v[b]"},
           {"{% macro f(x) %}a{{ x }}{% endmacro %}{% set s %}{{ f(u) }}b{% endset %}{{ s }}", "[a]u,v[b]"},
           {"{% set n = namespace(x=u) %}{% set n.x = n.x + 'a' %}{{ n.x }}", "u,v[a]"},
           {"{% for k in {'a': 1} %}{{ k }}{% endfor %}{% for k in d %}{{ k }}{% endfor %}", "[a]k"},
           {"{% for k, v in {u: 1}.items() %}{{ k }}{% endfor %}", "u,v"},
           {"{{ {'a': 1} | tojson }}{{ d | tojson }}{{ [u] }}", R"([{"a": 1}]{"k": 1}['u,v'])"},
       }) {
    EXPECT_EQ(marked(source), shown) << source;
  }
}

TEST(Jinja, NumbersFromJsonKeepTheirDigits) {
  const std::string json = "[1.50, 1E3, -0, 18446744073709551615, -1" + std::string(400, '0') + ", 1e999, 7]";
  EXPECT_EQ(to_json(parse_json(json)), json);
  EXPECT_EQ(parse_json("1.50"), Value::real(1.5));
  EXPECT_NE(parse_json("18446744073709551615"), parse_json("18446744073709551614"));
}

TEST(Jinja, NamesTheLineAndTheCause) {
  expect_error("\n\n{{ raise_exception('No way.') }}", "line 3: No way.");
  expect_error("\n{% include 'x' %}", "line 2: unexpected or unsupported tag 'include'");
  expect_error("{{ 1 | wordwrap }}", "'wordwrap' is not supported");
  expect_error("\xFF\xFE{", "not UTF-8");
}

TEST(Jinja, LimitsSizeAndNesting) {
  expect_error(std::string(2 << 20, 'a'), "larger than 1 MiB");
  for (const char* opener : {"(", "[", "not ", "-", "f(", "1 if 1 else "})
    expect_error("{{ " + times(opener, 9999) + " }}", "nests");
  for (const char* link : {"+1", ".a", "|trim", "[0]", " or 1"})
    expect_error("{{ x" + times(link, 9999) + "}}", "nests");
  expect_error(times("{% if 1 %}", 9999), "nests");
  expect_error("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nests");
  expect_error("{% set n = namespace(x=1) %}{% for i in range(999) %}{% set n.x = [n.x] %}{% endfor %}", "nested");
  expect_error("{% set n = namespace() %}{% set n.x = n %}", "cannot be stored");
  expect_error("{{ 'ab' * 9999999999 }}", "larger than");
  expect_error("{{ 9 ** 99999999999 }}", "out of range");
}

TEST(Jinja, LimitsWork) {
  expect_error(times("{% for i in range(9999) %}", 3) + times("{% endfor %}", 3), "too much work");
  for (const std::string twice : {"n.x ~ n.x", "[n.x, n.x]"}) {
    expect_error("{% set n = namespace(x='a') %}{% for i in range(99) %}{% set n.x = " + twice + " %}{% endfor %}",
                 "too much work");
  }
}

}  // namespace
}  // namespace outrider::jinja

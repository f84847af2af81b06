// Patterns for the formats of JSON Schema, and for those that pydantic adds. Some leave out rare valid forms.
#include <fmt/format.h>

#include <map>

#include "chat/grammar/pattern.h"
#include "chat/jinja/strings.h"

namespace outrider::grammar {
namespace {

using Formats = std::map<std::string_view, std::string>;

void add_times(Formats& formats) {
  const std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
      R"(|([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29))";
  const std::string time = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  const std::string clock = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  formats["date"] = date;
  formats["time"] = time;
  formats["date-time"] = date + "T" + time;
  formats["duration"] = fmt::format(R"(P((\d+D|\d+M(\d+D)?|\d+Y(\d+M(\d+D)?)?)({0})?|{0}|\d+W))", clock);
}

void add_addresses(Formats& formats) {
  const std::string label = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*";
  const std::string host = fmt::format(R"({0}(\.{0})*)", label);
  formats["hostname"] = formats["idn-hostname"] = host;
  formats["email"] = formats["idn-email"] = fmt::format(R"([\w%+'-]+(\.[\w%+'-]+)*@{}\.{})", label, host);
  const std::string ipv4 = fmt::format(R"(({0}\.){{3}}{0})", R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))");
  std::string ipv6 = "(H:){7}H|::((H:){0,6}H)?|(H:){7}:";
  for (int left = 1; left < 7; ++left) ipv6 += fmt::format("|(H:){{{}}}:((H:){{0,{}}}H)?", left, 6 - left);
  formats["ipv4"] = ipv4;
  formats["ipv6"] = jinja::replace(ipv6, "H", "[0-9a-fA-F]{1,4}");
  formats["ipvanyaddress"] = ipv4 + "|" + formats["ipv6"];
}

void add_references(Formats& formats) {
  const auto references = [](std::string_view more) {
    const std::string plain = fmt::format(R"(([\w.~!$&'()*+,;={}-]|%[0-9a-fA-F]{{2}}))", more);
    const std::string segment = fmt::format("({}|[:@])", plain);
    const std::string rooted =
        fmt::format(R"(//(({0}|:)*@)?({0}*|\[::1\])(:\d+)?(/{1}*)*|/({1}+(/{1}*)*)?)", plain, segment);
    const std::string tail = fmt::format(R"((\?({0}|[/?])*)?(#({0}|[/?])*)?)", segment);
    const std::string absolute = fmt::format("[a-zA-Z][a-zA-Z0-9+.-]*:({0}|{1}+(/{1}*)*){2}", rooted, segment, tail);
    return std::pair(absolute, fmt::format("{}|({}|({}|@)+(/{}*)*)?{}", absolute, rooted, plain, segment, tail));
  };
  std::tie(formats["uri"], formats["uri-reference"]) = references("");
  std::tie(formats["iri"], formats["iri-reference"]) = references(R"(\u00A0-\uD7FF)");
  formats["uri-template"] = R"(([\w!#$&()*+,./:;=?@\[\]~-]|%[0-9a-fA-F]{2}|\{[+#./;?&]?\w+\*?(,\w+\*?)*\})*)";
  formats["json-pointer"] = "(/([^/~]|~[01])*)*";
  formats["relative-json-pointer"] = R"((0|[1-9]\d*)(#|(/([^/~]|~[01])*)*))";
}

// An automaton cannot count brackets, so groups nest three deep.
std::string regex_pattern() {
  const std::string escape = R"(\\[dDwWsSnrt!-/:-@\[-^`{-~])";
  const std::string members = fmt::format(R"(\[\^?([^\[\]\\^-]|{}|a-z|A-Z|0-9|1-9|a-f|A-F)+-?\])", escape);
  const std::string atom = fmt::format(R"([^\\\[\](){{}}|*+?^$]|{}|{})", escape, members);
  const auto sequence = [](const std::string& part) {
    return fmt::format(R"((({})(([*+?]|\{{(\d\d?,?|[01],[1-9]\d?|\d,[1-9]\d)\}})\??)?|[|^$]|\\b)*)", part);
  };
  std::string whole = sequence(atom);
  for (int depth = 0; depth < 3; ++depth) whole = sequence(fmt::format(R"({}|\((\?[:=!])?{}\))", atom, whole));
  return whole;
}

Formats make_formats() {
  Formats formats;
  add_times(formats);
  add_addresses(formats);
  add_references(formats);
  formats["regex"] = regex_pattern();
  const auto uuid = [](std::string_view version, std::string_view variant) {
    return jinja::replace(fmt::format("H{{8}}-H{{4}}-{}H{{3}}-{}H{{3}}-H{{12}}", version, variant), "H", "[0-9a-fA-F]");
  };
  formats["uuid"] = uuid("H", "H");
  for (const std::string_view name : {"uuid1", "uuid3", "uuid4", "uuid5", "uuid6", "uuid7", "uuid8"}) {
    formats[name] = uuid(name.substr(4), "[89abAB]");
  }
  return formats;
}

}  // namespace

std::optional<std::string> format_pattern(std::string_view format) {
  static const Formats kFormats = make_formats();
  const auto found = kFormats.find(format);
  if (found == kFormats.end()) return std::nullopt;
  // Written out, the shorthands mean the same to every validator, and the pattern is compiled only once.
  return fmt::format("^({})$",
                     jinja::replace(jinja::replace(found->second, R"(\d)", "[0-9]"), R"([\w)", "[a-zA-Z0-9_"));
}

}  // namespace outrider::grammar

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>
#include <stdexcept>
#include <utility>

#include "chat/grammar/dfa.h"
#include "chat/grammar/gbnf.h"
#include "chat/grammar/regex.h"

namespace outrider::grammar {
namespace {

using Node = GbnfSyntax::Node;
using Kind = Node::Kind;

bool is_digit(char32_t c) { return c >= '0' && c <= '9'; }
bool is_alphanumeric(char32_t c) { return is_digit(c) || ((c | 0x20U) >= 'a' && (c | 0x20U) <= 'z'); }
bool is_in_name(char32_t c) { return is_alphanumeric(c) || c == '-' || c == '_'; }

// A rule goes on until the next one begins, so line breaks may stand wherever spaces may.
class Parser {
 public:
  Parser(std::string_view text, Budget& budget) : text_(to_characters(text)), rest_(text_), budget_(budget) {}

  GbnfSyntax parse() {
    number_of("root");
    skip(U"\uFEFF");
    for (skip_spaces(); !rest_.empty();) read_rule();
    for (const GbnfSyntax::Rule& rule : syntax_.rules) {
      if (rule.body < 0) throw std::invalid_argument(fmt::format("it has no rule named {:.64}", rule.name));
    }
    return std::move(syntax_);
  }

 private:
  [[noreturn]] void fail(std::string_view what) const {
    const std::u32string_view read = std::u32string_view(text_).substr(0, text_.size() - rest_.size());
    throw std::invalid_argument(fmt::format("line {}: {}", 1 + std::ranges::count(read, U'\n'), what));
  }

  bool skip(std::u32string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  void skip_spaces() {
    while (skip(U" ") || skip(U"\t") || skip(U"\r") || skip(U"\n") || rest_.starts_with('#')) {
      if (rest_.starts_with('#')) rest_.remove_prefix(std::min(rest_.find_first_of(U"\r\n"), rest_.size()));
    }
  }

  bool skip_symbol(std::u32string_view symbol) {
    if (!skip(symbol)) return false;
    skip_spaces();
    return true;
  }

  char32_t take() {
    if (rest_.empty()) fail("a string or a class is not closed");
    const char32_t c = rest_[0];
    rest_.remove_prefix(1);
    return c;
  }

  std::string read_name() {
    std::string name;
    while (!rest_.empty() && is_in_name(rest_[0])) name += static_cast<char>(take());
    skip_spaces();
    return name;
  }

  bool at_rule() {
    const std::u32string_view before = rest_;
    const bool found = !read_name().empty() && rest_.starts_with(U"::=");
    rest_ = before;
    return found;
  }

  int number_of(const std::string& name) {
    const auto [place, fresh] = rule_numbers_.try_emplace(name, static_cast<int>(syntax_.rules.size()));
    if (fresh) syntax_.rules.push_back({.name = name});
    return place->second;
  }

  int number_of(const CharacterSet& given) {
    CharacterSet outside = given.complement();
    outside.add(kSurrogates, kSurrogatesEnd - 1);
    const CharacterSet set = outside.complement();
    if (set.edges().empty()) fail("a class allows no character");
    const auto [place, fresh] = set_numbers_.try_emplace(set, static_cast<int>(syntax_.sets.size()));
    if (fresh) {
      budget_.allocate(128 + (8 * set.edges().size()));
      syntax_.sets.push_back(set);
    }
    budget_.spend(20 + (set.edges().size() * (1 + (set.edges().size() / 64))));
    return place->second;
  }

  int add(Node node) {
    budget_.allocate(sizeof(Node) + (4 * node.parts.size()));
    syntax_.nodes.push_back(std::move(node));
    return static_cast<int>(syntax_.nodes.size()) - 1;
  }

  // As in llama.cpp, a rule that is given twice has its last meaning.
  void read_rule() {
    if (rest_.starts_with(')')) fail("a bracket closes nothing");
    if (!at_rule()) fail("a rule must begin with its name and ::=, since only GBNF is supported, and not Lark");
    const int rule = number_of(read_name());
    skip_symbol(U"::=");
    const int body = without_left_recursion(rule, read_options(0));
    syntax_.rules[rule].body = body;
  }

  // `a ::= a x | y` is `a ::= y x*`.
  int without_left_recursion(int rule, std::vector<int> options) {
    const auto recursive = std::ranges::stable_partition(options, [&](int option) {
      const std::vector<int>& parts = syntax_.nodes[option].parts;
      return parts.empty() || syntax_.nodes[parts[0]].kind != Kind::Call || syntax_.nodes[parts[0]].parts[0] != rule;
    });
    if (recursive.empty() || recursive.size() == options.size()) return add({.kind = Kind::Choice, .parts = options});
    for (const int option : recursive) syntax_.nodes[option].parts.erase(syntax_.nodes[option].parts.begin());
    const int first = add({.kind = Kind::Choice, .parts = {options.begin(), recursive.begin()}});
    const int more = add({.kind = Kind::Choice, .parts = {recursive.begin(), recursive.end()}});
    return add({.parts = {first, add({.kind = Kind::Repeat, .parts = {more}, .most = kUnlimited})}});
  }

  // Each is a Sequence.
  std::vector<int> read_options(int depth) {
    check_depth(depth);
    std::vector<int> options;
    do {
      std::vector<int> parts;
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')' && !at_rule()) parts.push_back(read_item(depth));
      options.push_back(add({.parts = std::move(parts)}));
    } while (skip_symbol(U"|"));
    return options;
  }

  void check_depth(int depth) const {
    if (depth <= GbnfSyntax::kMaxDepth) return;
    fail(fmt::format("groups and repeats are more than {} deep", GbnfSyntax::kMaxDepth));
  }

  int read_item(int depth) {
    int item = read_atom(depth);
    skip_spaces();
    while (const auto counts = read_counts()) {
      check_depth(++depth);
      const auto [least, most] = *counts;
      // A repeat is written out, so what it repeats is made a rule, and repeats within it do not multiply.
      if (least > 1 || (most > 1 && most != kUnlimited)) item = as_single_step(item);
      item = add({.kind = Kind::Repeat, .parts = {item}, .least = least, .most = most});
    }
    return item;
  }

  int as_single_step(int item) {
    const Node& node = syntax_.nodes[item];
    if (node.kind == Kind::Call || (node.kind == Kind::Characters && node.parts.size() == 1)) return item;
    syntax_.rules.push_back({.body = item});
    return add({.kind = Kind::Call, .parts = {static_cast<int>(syntax_.rules.size()) - 1}});
  }

  std::optional<int> read_count() {
    std::optional<int> count;
    while (!rest_.empty() && is_digit(rest_[0])) {
      count = (10 * count.value_or(0)) + static_cast<int>(take() - '0');
      if (count > GbnfSyntax::kMaxCount) fail(fmt::format("a repeat counts beyond {}", GbnfSyntax::kMaxCount));
    }
    skip_spaces();
    return count;
  }

  std::optional<std::pair<int, int>> read_counts() {
    if (skip_symbol(U"*")) return std::pair(0, kUnlimited);
    if (skip_symbol(U"+")) return std::pair(1, kUnlimited);
    if (skip_symbol(U"?")) return std::pair(0, 1);
    if (!skip_symbol(U"{")) return std::nullopt;
    const std::optional<int> least = read_count();
    const std::optional<int> most = skip_symbol(U",") ? read_count() : least;
    if ((!least && !most) || least.value_or(0) > most.value_or(kUnlimited) || !skip_symbol(U"}")) {
      fail("a repeat must be {m}, {m,} or {m,n}, with m at most n");
    }
    return std::pair(least.value_or(0), most.value_or(kUnlimited));
  }

  int read_atom(int depth) {
    if (is_in_name(rest_[0])) return add({.kind = Kind::Call, .parts = {number_of(read_name())}});
    if (skip(U"[")) return add({.kind = Kind::Characters, .parts = {number_of(read_class())}});
    if (skip(U".")) return add({.kind = Kind::Characters, .parts = {number_of(CharacterSet().complement())}});
    if (skip(U"\"")) {
      std::vector<int> sets;
      while (!skip(U"\"")) {
        const char32_t c = read_character();
        sets.push_back(number_of(CharacterSet{{c, c}}));
      }
      return add({.kind = Kind::Characters, .parts = std::move(sets)});
    }
    if (rest_.starts_with('<') || rest_.starts_with(U"!<")) {
      fail("a token such as <think> or <[1000]> is not supported; give its text in quotes");
    }
    if (!skip_symbol(U"(")) fail("a name, a string in double quotes, a class or a group must come here");
    std::vector<int> options = read_options(depth + 1);
    if (!skip(U")")) fail("a group is not closed");
    return add({.kind = Kind::Choice, .parts = std::move(options)});
  }

  CharacterSet read_class() {
    const bool negated = skip(U"^");
    CharacterSet set;
    while (!skip(U"]")) {
      budget_.spend(1 + (set.edges().size() / 16));
      const char32_t first = read_character();
      const char32_t last = !rest_.starts_with(U"-]") && skip(U"-") ? read_character() : first;
      if (first > last) fail("a range runs backwards");
      set.add(first, last);
    }
    return negated ? set.complement() : set;
  }

  char32_t read_hex(int length) {
    char32_t c = 0;
    for (; length > 0; --length) {
      const std::size_t digit = std::u32string_view(U"0123456789abcdefABCDEF").find(take());
      if (digit == std::u32string_view::npos) fail("an escape has too few digits");
      c = (c << 4U) | static_cast<char32_t>(digit < 16 ? digit : digit - 6);
    }
    if (c >= kCharacterEnd) fail("an escape is beyond Unicode");
    return c;
  }

  char32_t read_character() {
    if (!skip(U"\\")) return take();
    const char32_t c = take();
    if (c == 'x' || c == 'u' || c == 'U') return read_hex(c == 'x' ? 2 : c == 'u' ? 4 : 8);
    if (const std::size_t at = std::u32string_view(U"nrt").find(c); at != std::u32string_view::npos) {
      return U"\n\r\t"[at];
    }
    if (is_alphanumeric(c)) fail(fmt::format("the escape \\{} is not supported", static_cast<char>(c)));
    return c;
  }

  std::u32string text_;
  std::u32string_view rest_;
  Budget& budget_;
  GbnfSyntax syntax_;
  std::map<std::string, int> rule_numbers_;
  std::map<CharacterSet, int> set_numbers_;
};

}  // namespace

GbnfSyntax parse_gbnf(std::string_view text, Budget& budget) {
  if (text.size() > GbnfSyntax::kMaxBytes) {
    throw std::invalid_argument(fmt::format("it is larger than {} MiB", GbnfSyntax::kMaxBytes >> 20U));
  }
  return Parser(text, budget).parse();
}

}  // namespace outrider::grammar

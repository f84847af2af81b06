#include "chat/jinja/expression_parser.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "chat/jinja/nesting.h"

namespace outrider::jinja {
namespace {

using Kind = Expression::Kind;
constexpr int kMaxDepth = 100;
constexpr int kMaxHeight = 200;

// From the loosest to the tightest.
constexpr std::array<std::array<std::string_view, 4>, 4> kArithmetic{
    {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};
constexpr std::array<std::string_view, 7> kComparisons{"==", "!=", "<", "<=", ">", ">=", "in"};

Expression constant(Value value) { return {.constant = std::move(value)}; }

void add_operand(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxHeight) throw Error(fmt::format("an expression nests more than {} deep", kMaxHeight));
  parent.operands.push_back(std::move(operand));
}

template <class... Operands>
Expression node(Kind kind, std::string_view name, Operands... operands) {
  Expression made{.kind = kind, .name = std::string(name)};
  (add_operand(made, std::move(operands)), ...);
  return made;
}

}  // namespace

const Token& ExpressionParser::peek(std::size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  ++position_;
  return token;
}

bool ExpressionParser::at(std::string_view word, std::size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::Name || token.kind == Token::Kind::Operator) && token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) fail(fmt::format("expected '{}'", word));
}

std::string ExpressionParser::expect(Token::Kind kind, std::string_view description) {
  if (peek().kind != kind) fail(fmt::format("expected {}", description));
  return next().text;
}

void ExpressionParser::fail(std::string_view message) const { fail_at(peek().line, message); }

Expression ExpressionParser::expression_or_tuple() {
  Expression first = expression();
  if (!at(",")) return first;
  Expression tuple = node(Kind::Tuple, "", std::move(first));
  while (accept(",") && !at(")") && peek().kind != Token::Kind::Close) add_operand(tuple, expression());
  return tuple;
}

Expression ExpressionParser::expression() {
  const Nesting nesting(depth_, kMaxDepth);
  Expression value = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    value = node(Kind::Conditional, "", std::move(value), std::move(condition),
                 accept("else") ? expression() : Expression());
  }
  return value;
}

Expression ExpressionParser::disjunction() {
  Expression left = conjunction();
  while (accept("or")) left = node(Kind::Or, "", std::move(left), conjunction());
  return left;
}

Expression ExpressionParser::conjunction() {
  Expression left = negation();
  while (accept("and")) left = node(Kind::And, "", std::move(left), negation());
  return left;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(depth_, kMaxDepth);
  return node(Kind::Not, "", negation());
}

Expression ExpressionParser::comparison() {
  Expression left = arithmetic(0);
  const auto at_comparison = [&] {
    return (at("not") && at("in", 1)) || std::ranges::any_of(kComparisons, [&](auto word) { return at(word); });
  };
  if (!at_comparison()) return left;
  const bool negated = accept("not");
  const std::string& name = next().text;
  left = node(Kind::Binary, name, std::move(left), arithmetic(0));
  if (at_comparison()) fail("chained comparisons are not supported");
  return negated ? node(Kind::Not, "", std::move(left)) : std::move(left);
}

Expression ExpressionParser::arithmetic(std::size_t level) {
  if (level == kArithmetic.size()) return unary(true);
  Expression left = arithmetic(level + 1);
  while (std::ranges::any_of(kArithmetic[level], [&](auto word) { return at(word); })) {
    const std::string& name = next().text;
    left = node(Kind::Binary, name, std::move(left), arithmetic(level + 1));
  }
  return left;
}

Expression ExpressionParser::unary(bool with_filters) {
  const Nesting nesting(depth_, kMaxDepth);
  Expression value;
  if (at("-") || at("+")) {
    const std::string& sign = next().text;
    value = node(Kind::Binary, sign, constant(Value::integer(0)), unary(false));
  } else {
    value = postfix(primary());
  }
  return with_filters ? filters(std::move(value)) : std::move(value);
}

Expression ExpressionParser::primary() {
  if (peek().kind == Token::Kind::Number) return number();
  if (peek().kind == Token::Kind::String) {
    std::string text;
    while (peek().kind == Token::Kind::String) text += next().text;
    return constant(Value::text(Text::own(std::move(text))));
  }
  if (accept("true") || accept("True")) return constant(Value::boolean(true));
  if (accept("false") || accept("False")) return constant(Value::boolean(false));
  if (accept("none") || accept("None")) return constant(Value::none());
  if (accept("[")) return collection(Kind::List, "]");
  if (accept("{")) return collection(Kind::Dict, "}");
  if (accept("(")) {
    Expression inner = at(")") ? node(Kind::Tuple, "") : expression_or_tuple();
    expect(")");
    return inner;
  }
  const std::string name = expect(Token::Kind::Name, "an expression");
  return at("(") ? with_arguments(node(Kind::Call, name)) : node(Kind::Variable, name);
}

Expression ExpressionParser::number() {
  const std::string_view text = next().text;
  std::int64_t whole = 0;
  double real = 0;
  if (text.find_first_of(".eE") == std::string_view::npos) {
    if (std::from_chars(text.begin(), text.end(), whole).ec == std::errc()) return constant(Value::integer(whole));
  } else if (std::from_chars(text.begin(), text.end(), real).ec == std::errc()) {
    return constant(Value::real(real));
  }
  fail("a number is out of range");
}

Expression ExpressionParser::collection(Kind kind, std::string_view close) {
  Expression made = node(kind, "");
  while (!accept(close)) {
    add_operand(made, expression());
    if (kind == Kind::Dict) {
      expect(":");
      add_operand(made, expression());
    }
    if (!at(close)) expect(",");
  }
  return made;
}

Expression ExpressionParser::postfix(Expression subject) {
  while (true) {
    if (accept("[")) {
      subject = subscript(std::move(subject));
    } else if (!accept(".")) {
      return subject;
    } else if (peek().kind == Token::Kind::Number) {
      subject = node(Kind::Item, "", std::move(subject), number());
    } else {
      const std::string name = expect(Token::Kind::Name, "a name");
      subject = with_arguments(node(at("(") ? Kind::Method : Kind::Attribute, name, std::move(subject)));
    }
  }
}

Expression ExpressionParser::subscript(Expression subject) {
  const auto bound = [&] { return at(":") || at("]") ? constant(Value::none()) : expression(); };
  if (at("]")) fail("expected an expression");
  Expression made = node(Kind::Item, "", std::move(subject), bound());
  if (accept(":")) {
    made.kind = Kind::Slice;
    add_operand(made, bound());
    add_operand(made, accept(":") ? bound() : constant(Value::none()));
  }
  expect("]");
  return made;
}

Expression ExpressionParser::filters(Expression subject) {
  while (true) {
    if (accept("|")) {
      subject = with_arguments(node(Kind::Filter, expect(Token::Kind::Name, "a filter"), std::move(subject)));
    } else if (accept("is")) {
      subject = test(std::move(subject));
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = accept("not");
  Expression made = node(Kind::Test, expect(Token::Kind::Name, "a test"), std::move(subject));
  const Token::Kind following = peek().kind;
  if (at("(")) {
    made = with_arguments(std::move(made));
  } else if (following == Token::Kind::String || following == Token::Kind::Number || at("[") || at("{") ||
             (following == Token::Kind::Name && !at("else") && !at("or") && !at("and") && !at("if"))) {
    add_operand(made, postfix(primary()));
  }
  return negated ? node(Kind::Not, "", std::move(made)) : std::move(made);
}

Expression ExpressionParser::with_arguments(Expression call) {
  if (!accept("(")) return call;
  while (!accept(")")) {
    if (peek().kind == Token::Kind::Name && at("=", 1)) {
      call.keywords.push_back(next().text);
      next();
    } else if (!call.keywords.empty()) {
      fail("a positional argument follows a named one");
    }
    add_operand(call, expression());
    if (!at(")")) expect(",");
  }
  return call;
}

}  // namespace outrider::jinja

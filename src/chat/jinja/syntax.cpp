#include "chat/jinja/syntax.h"

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>

#include "chat/jinja/expression_parser.h"
#include "chat/jinja/nesting.h"

namespace outrider::jinja {
namespace {

using Kind = Statement::Kind;
constexpr std::size_t kMaxSourceBytes = std::size_t{1} << 20U;
constexpr int kMaxBlockDepth = 64;

class StatementParser {
 public:
  explicit StatementParser(std::string_view source) : in_(lex(source)) {}

  // Stops before the name of the first of these tags, or at the end if there are none.
  Block block(std::initializer_list<std::string_view> ends) {
    const Nesting nesting(depth_, kMaxBlockDepth);
    Block statements;
    while (in_.peek().kind != Token::Kind::End) {
      const Token& token = in_.next();
      Statement statement{.line = token.line};
      if (token.kind == Token::Kind::Text) {
        statement.expressions.push_back({.constant = Value::text(Text::own(token.text))});
      } else {
        if (token.kind == Token::Kind::PrintOpen) {
          statement.expressions.push_back(in_.expression_or_tuple());
        } else if (std::ranges::any_of(ends, [&](auto word) { return in_.at(word); })) {
          return statements;
        } else {
          tag(statement);
        }
        close();
      }
      statements.push_back(std::move(statement));
    }
    if (ends.size() > 0) in_.fail(fmt::format("expected '{}'", *std::rbegin(ends)));
    return statements;
  }

 private:
  void close() { in_.expect(Token::Kind::Close, "the end of the tag"); }
  std::string name() { return in_.expect(Token::Kind::Name, "a name"); }

  void body(Statement& statement, std::initializer_list<std::string_view> ends) {
    close();
    statement.blocks.push_back(block(ends));
  }

  // A body whose output is a value: no loop outside it can be broken.
  void captured_body(Statement& statement, std::string_view end) {
    const bool in_loop = std::exchange(in_loop_, false);
    body(statement, {end});
    in_.expect(end);
    in_loop_ = in_loop;
  }

  void tag(Statement& statement) {
    const std::string word = name();
    if (word == "if") return conditional(statement);
    if (word == "for") return loop(statement);
    if (word == "set") return assignment(statement);
    if (word == "macro") return macro(statement);
    if (word == "generation") {  // transformers' marker of the text to train on
      statement.kind = Kind::If;
      body(statement, {"endgeneration"});
      in_.expect("endgeneration");
    } else if (in_loop_ && (word == "break" || word == "continue")) {
      statement.kind = word == "break" ? Kind::Break : Kind::Continue;
    } else {
      in_.fail(fmt::format("unexpected or unsupported tag '{}'", word));
    }
  }

  void conditional(Statement& statement) {
    statement.kind = Kind::If;
    for (bool more = true; more; more = in_.accept("elif")) {
      statement.expressions.push_back(in_.expression_or_tuple());
      body(statement, {"elif", "else", "endif"});
    }
    if (in_.accept("else")) body(statement, {"endif"});
    in_.expect("endif");
  }

  void targets(Statement& statement) {
    const bool bracketed = in_.accept("(");
    for (bool more = true; more; more = in_.accept(",")) statement.names.push_back(name());
    if (bracketed) in_.expect(")");
  }

  void loop(Statement& statement) {
    statement.kind = Kind::For;
    targets(statement);
    in_.expect("in");
    statement.expressions.push_back(in_.disjunction());
    if (in_.accept("if")) statement.expressions.push_back(in_.expression());
    const bool in_loop = std::exchange(in_loop_, true);
    body(statement, {"else", "endfor"});
    in_loop_ = in_loop;
    if (in_.accept("else")) body(statement, {"endfor"});
    in_.expect("endfor");
  }

  void assignment(Statement& statement) {
    statement.kind = Kind::Set;
    targets(statement);
    if (statement.names.size() == 1 && in_.accept(".")) {
      statement.kind = Kind::SetMember;
      statement.names.push_back(name());
    }
    if (in_.accept("=")) {
      statement.expressions.push_back(in_.expression_or_tuple());
    } else {
      captured_body(statement, "endset");
    }
  }

  void macro(Statement& statement) {
    statement.kind = Kind::Macro;
    statement.names.push_back(name());
    in_.expect("(");
    while (!in_.accept(")")) {
      statement.names.push_back(name());
      statement.expressions.push_back(in_.accept("=") ? in_.expression() : Expression());
      if (!in_.at(")")) in_.expect(",");
    }
    captured_body(statement, "endmacro");
  }

  ExpressionParser in_;
  int depth_ = 0;
  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) throw Error("it is larger than 1 MiB");
  return StatementParser(source).block({});
}

}  // namespace outrider::jinja

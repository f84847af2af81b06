#include "chat/jinja/template.h"

#include <fmt/format.h>

#include <algorithm>

#include "chat/jinja/builtins.h"
#include "chat/jinja/lexer.h"
#include "chat/jinja/nesting.h"
#include "chat/jinja/operators.h"
#include "chat/jinja/print.h"
#include "chat/jinja/syntax.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;
constexpr int kMaxDepth = 400;

// Work is counted in bytes read or written, and a step of the template counts as a few.
constexpr std::size_t kStepWork = 32;
constexpr std::size_t kBaseWork = std::size_t{64} << 20U;
constexpr std::size_t kWorkPerInputByte = 256;

enum class Flow : std::uint8_t { Next, Break, Continue };

struct Scope {
  Variables variables;
  const Scope* outer = nullptr;
};

Value look_up(const Scope& innermost, const std::string& name) {
  for (const Scope* scope = &innermost; scope != nullptr; scope = scope->outer) {
    if (const auto found = scope->variables.find(name); found != scope->variables.end()) return found->second;
  }
  return {};
}

void bind_names(Scope& scope, const std::vector<std::string>& names, const Value& value) {
  if (names.size() == 1) {
    scope.variables[names[0]] = value;
    return;
  }
  const Value parts = elements_of(value);
  if (parts.as_list().size() != names.size()) throw Error(fmt::format("expected {} values to unpack", names.size()));
  for (std::size_t i = 0; i < names.size(); ++i) scope.variables[names[i]] = parts.as_list()[i];
}

Value loop_variable(const List& items, std::int64_t index) {
  const std::int64_t size = std::ssize(items);
  return Value::dict({{"index0", Value::integer(index)},
                      {"index", Value::integer(index + 1)},
                      {"revindex0", Value::integer(size - index - 1)},
                      {"revindex", Value::integer(size - index)},
                      {"first", Value::boolean(index == 0)},
                      {"last", Value::boolean(index + 1 == size)},
                      {"length", Value::integer(size)},
                      {"previtem", index > 0 ? items[index - 1] : Value()},
                      {"nextitem", index + 1 < size ? items[index + 1] : Value()}});
}

// These take the same time whatever a list or a mapping holds, and templates use them on all messages in every turn.
bool only_glances(const Expression& expression, const List& operands) {
  using Kind = Expression::Kind;
  const std::string& name = expression.name;
  if (expression.kind == Kind::Test) return operands.size() == 1;
  if (expression.kind == Kind::Attribute) return true;
  if (operands.empty() || operands[0].is(Type::String)) return false;
  return expression.kind == Kind::Item || name == "length" || name == "count" || name == "default" || name == "get" ||
         (operands[0].is(Type::List) && (name == "first" || name == "last"));
}

// What is made of the template's own values alone is its own, even by an operation that keeps no marks, such as tojson.
bool all_own(const Arguments& arguments) {
  return std::ranges::all_of(arguments.positional, &Value::is_own) &&
         std::ranges::all_of(arguments.named, &Value::is_own, &Entries::value_type::second);
}

class Renderer {
 public:
  explicit Renderer(Variables variables) : globals_{.variables = std::move(variables)} {
    for (const auto& variable : globals_.variables) work_left_ += kWorkPerInputByte * variable.second.bytes();
  }

  Text render(const Block& body) {
    try {
      return capture(body, globals_);
    } catch (const Error& error) {
      fail_at(line_, error.what());
    }
  }

 private:
  void spend(std::size_t work) {
    if (work > work_left_) throw Error("it does too much work");
    work_left_ -= work;
  }

  Text capture(const Block& block, Scope& scope) {
    Text out;
    run(block, scope, out);
    return out;
  }

  Flow run(const Block& block, Scope& scope, Text& out) {
    const Nesting nesting(depth_, kMaxDepth);
    for (const Statement& statement : block) {
      line_ = statement.line;
      spend(kStepWork * (1 + statement.names.size()));
      if (const Flow flow = run(statement, scope, out); flow != Flow::Next) return flow;
    }
    return Flow::Next;
  }

  Flow run(const Statement& statement, Scope& scope, Text& out) {
    using Kind = Statement::Kind;
    switch (statement.kind) {
      case Kind::Print: {
        const Value value = evaluate(statement.expressions[0], scope);
        spend(value.bytes());
        out.append(to_string_value(value).as_text());
        break;
      }
      case Kind::If: {
        std::size_t taken = 0;
        while (taken < statement.expressions.size() && !evaluate(statement.expressions[taken], scope).truthy()) ++taken;
        return taken < statement.blocks.size() ? run(statement.blocks[taken], scope, out) : Flow::Next;
      }
      case Kind::For:
        return run_loop(statement, scope, out);
      case Kind::Set:
        bind_names(scope, statement.names, assigned(statement, scope));
        break;
      case Kind::SetMember:
        look_up(scope, statement.names[0]).assign(statement.names[1], assigned(statement, scope));
        break;
      case Kind::Macro:
        scope.variables[statement.names[0]] = Value::macro(statement);
        break;
      case Kind::Break:
        return Flow::Break;
      case Kind::Continue:
        return Flow::Continue;
    }
    return Flow::Next;
  }

  Value assigned(const Statement& statement, const Scope& scope) {
    if (statement.blocks.empty()) return evaluate(statement.expressions[0], scope);
    Scope inner{.outer = &scope};
    return Value::text(capture(statement.blocks[0], inner));
  }

  Flow run_loop(const Statement& statement, const Scope& scope, Text& out) {
    const Value elements = elements_of(evaluate(statement.expressions[0], scope));
    spend(kStepWork * statement.names.size() * elements.as_list().size());
    List items;
    for (const Value& item : elements.as_list()) {
      if (statement.expressions.size() > 1) {
        Scope inner{.outer = &scope};
        bind_names(inner, statement.names, item);
        if (!evaluate(statement.expressions[1], inner).truthy()) continue;
      }
      items.push_back(item);
    }
    for (std::int64_t i = 0; i < std::ssize(items); ++i) {
      spend(16 * kStepWork);
      Scope inner{.variables = {{"loop", loop_variable(items, i)}}, .outer = &scope};
      bind_names(inner, statement.names, items[i]);
      if (run(statement.blocks[0], inner, out) == Flow::Break) break;
    }
    Scope inner{.outer = &scope};
    return items.empty() && statement.blocks.size() > 1 ? run(statement.blocks[1], inner, out) : Flow::Next;
  }

  Value evaluate(const Expression& expression, const Scope& scope) {
    using Kind = Expression::Kind;
    const Nesting nesting(depth_, kMaxDepth);
    spend(kStepWork + expression.name.size());
    const auto operand = [&](std::size_t index) { return evaluate(expression.operands[index], scope); };
    switch (expression.kind) {
      case Kind::Constant:
        return expression.constant;
      case Kind::Variable:
        return look_up(scope, expression.name);
      case Kind::Not:
        return Value::boolean(!operand(0).truthy());
      case Kind::And:
      case Kind::Or: {
        const Value left = operand(0);
        return left.truthy() == (expression.kind == Kind::Or) ? left : operand(1);
      }
      case Kind::Conditional:
        return operand(operand(1).truthy() ? 0 : 2);
      default:
        return evaluate_eagerly(expression, scope);
    }
  }

  Value evaluate_eagerly(const Expression& expression, const Scope& scope) {
    Arguments arguments;
    const std::size_t positional = expression.operands.size() - expression.keywords.size();
    for (std::size_t i = 0; i < expression.operands.size(); ++i) {
      Value value = evaluate(expression.operands[i], scope);
      if (i < positional) {
        arguments.positional.push_back(std::move(value));
      } else {
        arguments.named.emplace_back(expression.keywords[i - positional], std::move(value));
      }
    }
    if (expression.kind == Expression::Kind::Call) {
      const Value callee = look_up(scope, expression.name);
      if (callee.is(Type::Macro)) return call_macro(callee.as_macro(), arguments);
    }
    if (only_glances(expression, arguments.positional)) return apply(expression, arguments);
    // A filter may use its other arguments once for each item of its subject.
    const bool over_items = expression.kind == Expression::Kind::Filter && !arguments.positional[0].is(Type::String);
    const std::size_t uses = over_items ? 1 + (arguments.positional[0].bytes() / 256) : 1;
    for (const Value& value : arguments.positional) {
      spend(value.bytes() * (&value == arguments.positional.data() ? 1 : uses));
    }
    for (const auto& named : arguments.named) spend(named.second.bytes() * uses);
    Value result = apply(expression, arguments);
    spend(result.bytes());
    return all_own(arguments) ? result.as_own() : result;
  }

  static Value apply(const Expression& expression, const Arguments& arguments) {
    using Kind = Expression::Kind;
    const List& values = arguments.positional;
    switch (expression.kind) {
      case Kind::List:
        return Value::list(values);
      case Kind::Tuple:
        return Value::tuple(values);
      case Kind::Dict: {
        Entries entries;
        for (std::size_t i = 0; i < values.size(); i += 2) entries.emplace_back(values[i].as_string(), values[i + 1]);
        return Value::dict(std::move(entries));
      }
      case Kind::Attribute:
        return item_of(values[0], Value::string(expression.name));
      case Kind::Item:
        return item_of(values[0], values[1]);
      case Kind::Slice:
        return slice_of(values[0], values[1], values[2], values[3]);
      case Kind::Binary:
        return apply_operator(expression.name, values[0], values[1]);
      case Kind::Method:
        return call_method(expression.name, arguments);
      case Kind::Filter:
        return call_filter(expression.name, arguments);
      case Kind::Test:
        return Value::boolean(call_test(expression.name, arguments));
      default:
        return call_function(expression.name, arguments);
    }
  }

  Value call_macro(const Statement& macro, const Arguments& arguments) {
    const std::size_t parameters = macro.expressions.size();
    spend(kStepWork * parameters * (1 + arguments.named.size()));
    Scope scope{.outer = &globals_};
    std::size_t used = 0;
    for (std::size_t i = 0; i < parameters; ++i) {
      const std::string& name = macro.names[i + 1];
      const bool given =
          i < arguments.positional.size() || std::ranges::count(arguments.named, name, &Entries::value_type::first) > 0;
      used += given ? 1 : 0;
      scope.variables[name] = given ? argument(arguments, i, name) : evaluate(macro.expressions[i], scope);
    }
    if (used != arguments.positional.size() + arguments.named.size()) {
      throw Error(fmt::format("the macro '{}' is given an argument that it does not take", macro.names[0]));
    }
    const int line = line_;
    Value text = Value::text(capture(macro.blocks[0], scope));
    line_ = line;
    return text;
  }

  Scope globals_;
  std::size_t work_left_ = kBaseWork;
  int depth_ = 0;
  int line_ = 0;
};

}  // namespace

Template::Template(std::string_view source) : body_(std::make_shared<const Block>(parse(source))) {}

Text Template::render(Variables variables) const { return Renderer(std::move(variables)).render(*body_); }

}  // namespace outrider::jinja

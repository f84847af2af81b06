#include "chat/grammar/schema_compiler.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <limits>
#include <span>

#include "chat/grammar/branches.h"
#include "chat/grammar/text_cursor.h"

namespace outrider::grammar {
namespace {

using jinja::Value;
using Kind = Shape::Kind;
using Automaton = std::shared_ptr<const Dfa>;

constexpr int kNoValue = kMaxValueDepth + 1;
constexpr int kLongestPlainSpelling = 21;

void sort_words(TextRule& rule) {
  std::ranges::sort(rule.words);
  rule.words.erase(std::ranges::unique(rule.words).begin(), rule.words.end());
}

void add_word(TextRule& rule, const std::string& json, bool also_pythons) {
  rule.words.push_back(to_characters(json));
  if (!also_pythons) return;
  if (json == "true") rule.words.emplace_back(U"True");
  if (json == "false") rule.words.emplace_back(U"False");
  if (json == "null") rule.words.emplace_back(U"None");
}

std::vector<Shape> any_value(bool of_call) {
  Shape words{.text = {.listed = true}};
  for (const char* word : {"true", "false", "null"}) add_word(words.text, word, of_call);
  sort_words(words.text);
  return {{.kind = Kind::Object, .text = {.listed = true}, .others = {{.value = kAnything}}, .depth = 1},
          {.kind = Kind::Array, .rest = kAnything, .depth = 1},
          {.kind = Kind::String},
          {.kind = Kind::Number},
          words};
}

// How many strings it allows, or fewer.
double count_of(const TextRule& rule, Budget& budget) {
  if (rule.listed) return static_cast<double>(rule.words.size());
  if (!rule.dfa) return rule.most > 0 ? std::numeric_limits<double>::infinity() : 1 - std::ssize(rule.words);
  if (rule.dfa->endless() && rule.most == kUnlimited) return std::numeric_limits<double>::infinity();
  constexpr int kEnough = 1024;
  constexpr std::size_t kLongestCounted = 256;
  Work work;
  const TextScope scope{.rule = rule, .work = work};
  int count = 0;
  // Each cursor is paired with the first character that it has not tried yet.
  std::vector<std::pair<TextCursor, char32_t>> path{{TextCursor(), 0}};
  for (int steps = 0; !path.empty() && count < kEnough && steps < 64 * kEnough; ++steps) {
    auto& [cursor, from] = path.back();
    budget.spend(5 + std::exchange(work.done, 0));
    // A long text is not followed to its end, and counts as one.
    const bool is_long = path.size() > kLongestCounted;
    if (is_long || (from == 0 && scope.may_end(cursor))) ++count;
    const char32_t c = is_long ? kCharacterEnd : rule.dfa->first_allowed(cursor.state, from, rule.most - cursor.length);
    from = c + 1;
    if (TextCursor next = cursor; c == kCharacterEnd) {
      path.pop_back();
    } else if (scope.push(next, c)) {
      path.emplace_back(std::move(next), 0);
    }
  }
  return count;
}

class Compiler {
 public:
  Compiler(SchemaReader& reader, bool of_call, std::vector<Node>& nodes)
      : reader_(reader), budget_(reader.budget()), brancher_(reader), of_call_(of_call), nodes_(nodes) {}

  NodeId compile(Demands demands) {
    const auto first = static_cast<NodeId>(nodes_.size());
    const NodeId root = node_for(std::move(demands));
    for (; !waiting_.empty(); waiting_.pop_front()) {
      const Waiting& next = waiting_.front();
      std::vector<Shape> shapes = shapes_for(*next.demands, next.one_spelling);
      nodes_[next.node].shapes = std::move(shapes);
    }
    find_depths(first);
    return root;
  }

 private:
  struct Waiting {
    NodeId node = kNothing;
    const Demands* demands = nullptr;
    bool one_spelling = false;  // for each value, so that items can be told apart by their text
  };

  NodeId node_for(Demands demands, bool one_spelling = false) {
    DemandsKey key = brancher_.simplify(demands);
    if (key.empty() && !one_spelling) return kAnything;
    if (!key.empty() && key[0].first == nullptr) return kNothing;
    const std::size_t bytes = sizeof(Node) + 128 + (48 * key.size());
    const auto [place, fresh] =
        known_.try_emplace({std::move(key), one_spelling}, static_cast<NodeId>(nodes_.size()), std::move(demands));
    if (fresh) {
      budget_.allocate(bytes);
      nodes_.emplace_back();
      waiting_.push_back({.node = place->second.first, .demands = &place->second.second, .one_spelling = one_spelling});
    }
    return place->second.first;
  }

  // All constants make two shapes, so that a long union of them is still one reading.
  std::vector<Shape> shapes_for(const Demands& demands, bool one_spelling) {
    std::vector<Shape> shapes;
    Shape words{.kind = Kind::Word, .text = {.listed = true}};
    Shape strings{.kind = Kind::String, .text = {.listed = true}};
    for (const Branch& branch : brancher_.expand(demands)) {
      std::optional<Shape> shape;
      if (branch.types == kJsonObject) {
        shape = object_shape(branch);
      } else if (branch.types == kJsonArray) {
        shape = array_shape(branch);
      } else if (branch.types == kJsonString) {
        std::optional<TextRule> rule = text_rule(branch);
        if (rule && rule->listed) std::ranges::move(rule->words, std::back_inserter(strings.text.words));
        if (rule && !rule->listed) shape = {.kind = Kind::String, .text = std::move(*rule)};
      } else if (branch.constants) {
        add_words(branch, one_spelling, words.text);
      } else {
        shape = number_shape(branch);
      }
      budget_.allocate(sizeof(Shape));
      if (shape) shapes.push_back(std::move(*shape));
    }
    for (Shape* constants : {&words, &strings}) {
      sort_words(constants->text);
      if (!constants->text.words.empty()) shapes.push_back(std::move(*constants));
    }
    if (shapes.size() <= kMaxReadings) return shapes;
    reader_.cannot_enforce("anyOf", fmt::format("where it and the keywords beside it leave more than {} options that "
                                                "are not constants",
                                                kMaxReadings));
    return any_value(of_call_);
  }

  void add_words(const Branch& branch, bool one_spelling, TextRule& words) {
    for (const std::string& json : *branch.constants) {
      budget_.allocate(64 + (4 * json.size()));
      if ((branch.types & kJsonNumber) == 0) {
        add_word(words, json, of_call_ && !one_spelling);
        continue;
      }
      const Decimal value(json);
      if (!branch.number.contains(value) || (branch.types == kJsonInteger && !value.is_whole())) continue;
      if (!one_spelling) add_word(words, json, false);
      if (one_spelling || value.magnitude() <= kLongestPlainSpelling) {
        if (Decimal(value.canonical()) == value) add_word(words, value.canonical(), false);
      }
    }
  }

  std::optional<Shape> number_shape(const Branch& branch) {
    Shape shape{.kind = Kind::Number, .number = branch.number};
    if (branch.types == kJsonInteger) {
      if (!shape.number.add_step(Decimal("1"))) {
        reader_.cannot_enforce("multipleOf", "unless it has at most 18 digits");
        shape.number = {};
        shape.number.add_step(Decimal("1"));
      }
      if (reader_.rigour() != Rigour::Loose) shape.number.keep_to_digits();
    }
    shape.number.close_bounds();
    budget_.spend(300);
    return shape.number.allows_prefix("") ? std::optional(shape) : std::nullopt;
  }

  // Null stands for any text. If the result would be too large, `b` is not enforced.
  Automaton both(const Automaton& a, const Automaton& b, std::string_view keyword) {
    if (!a || !b || a == b) return a ? a : b;
    const auto [place, fresh] = intersections_.try_emplace({a, b}, a);
    try {
      if (fresh) {
        place->second =
            std::make_shared<const Dfa>(Dfa::combine(*a, *b, [](bool x, bool y) { return x && y; }, budget_));
      }
    } catch (const PatternError& error) {
      reader_.cannot_enforce(keyword, error.what());
    }
    return place->second;
  }

  bool has_text(const TextRule& rule) {
    if (rule.listed) return !rule.words.empty();
    if (rule.dfa && (rule.dfa->empty() || rule.dfa->shortest(0) > rule.most)) return false;
    Work work;
    const bool alive = TextScope{.rule = rule, .work = work}.is_alive({});
    budget_.spend(work.done);
    return alive;
  }

  // From here on the automaton sees to the least length, so that a string cannot go where it must end too soon.
  void fold_least(TextRule& rule) {
    if (!rule.dfa || rule.dfa->empty() || rule.dfa->shortest(0) >= rule.least) return;
    if (rule.dfa->endless() && rule.most == kUnlimited) return;
    try {
      rule.dfa = std::make_shared<const Dfa>(rule.dfa->at_least(rule.least, budget_));
    } catch (const PatternError& error) {
      reader_.cannot_enforce("minLength", fmt::format("beside a pattern, {}", error.what()));
      rule.least = 0;
    }
  }

  std::optional<TextRule> text_rule(const Branch& branch) {
    TextRule rule{.least = branch.least, .most = branch.most};
    for (const Automaton& pattern : branch.patterns) rule.dfa = both(rule.dfa, pattern, "pattern");
    // A format is only a remark to most validators, so it gives way where the other keywords leave it nothing.
    for (const Automaton& format : branch.constants ? std::vector<Automaton>() : branch.formats) {
      const Automaton narrower = both(rule.dfa, format, "format");
      if (!narrower->empty() && narrower->shortest(0) <= rule.most) rule.dfa = narrower;
    }
    const auto words_of = [&](const std::vector<std::string>& texts) {
      std::vector<std::u32string> words;
      for (const std::string& text : texts) {
        budget_.allocate(48 + (4 * text.size()));
        budget_.spend(30 + text.size());
        words.push_back(to_characters(text));
      }
      return words;
    };
    rule.words = words_of(branch.excluded);
    sort_words(rule);
    if (branch.constants) {
      std::vector<std::u32string> words = words_of(*branch.constants);
      std::erase_if(words, [&](const std::u32string& word) { return !allows(rule, word); });
      rule = {.listed = true, .words = std::move(words)};
      sort_words(rule);
    }
    fold_least(rule);
    return has_text(rule) ? std::optional(std::move(rule)) : std::nullopt;
  }

  // How many different values the items may have, or nothing if they cannot be told apart by their text.
  std::optional<double> count_distinct(const Demands& demands) {
    double most = 0;
    const Branches branches = brancher_.expand(demands);
    if (std::ranges::any_of(branches,
                            [](const Branch& one) { return (one.types & (kJsonArray | kJsonObject)) != 0; })) {
      return std::nullopt;
    }
    for (const Shape& shape : shapes_for(demands, true)) {
      most = std::max(most, shape.kind == Kind::Number ? shape.number.count() : count_of(shape.text, budget_));
    }
    return most;
  }

  Shape array_shape(const Branch& branch) {
    Shape shape{
        .kind = Kind::Array, .least = branch.least, .most = branch.most, .unique = branch.unique && branch.most > 1};
    const int listed = brancher_.listed_items(branch);
    for (int index = 0; shape.unique && index <= listed; ++index) {
      const std::optional<double> distinct = count_distinct(brancher_.on_item(branch, index));
      const int needed = index < listed ? std::min(index + 1, shape.least) : shape.least > listed ? shape.least : 0;
      if (distinct && (*distinct >= needed || *distinct == 0)) continue;
      reader_.cannot_enforce("uniqueItems", distinct ? "where the items may run out of different values"
                                                     : "for items that may be arrays or objects");
      shape.unique = false;
    }
    for (int index = 0; index < listed; ++index) {
      shape.children.push_back(node_for(brancher_.on_item(branch, index), shape.unique));
    }
    shape.rest = node_for(brancher_.on_item(branch, listed), shape.unique);
    return shape;
  }

  std::vector<TextRule> key_rules(const Branch& object) {
    Demands demands;
    for (const Value& part : object.parts) demands.push_back({.schema = reader_.subschema(part, "propertyNames")});
    if (brancher_.simplify(demands).empty()) return {TextRule()};
    std::vector<TextRule> rules;
    for (const Branch& branch : brancher_.expand(demands)) {
      if (branch.types != kJsonString) continue;
      if (std::optional<TextRule> rule = text_rule(branch)) rules.push_back(std::move(*rule));
    }
    return rules;
  }

  // Splits the keys by which of the patterns, from `next` on, are found in them.
  void add_other_keys(const Branch& object, TextRule keys, std::span<const std::string> next,
                      std::vector<std::string> found, bool open, Shape& shape) {
    budget_.allocate(sizeof(TextRule) + (64 * (keys.words.size() + found.size())));
    if (keys.dfa && keys.dfa->empty()) return;
    if (next.empty()) {
      if (found.empty() && !open) return;
      const NodeId value = node_for(brancher_.on_other_member(object, found));
      fold_least(keys);
      if (value != kNothing && has_text(keys)) shape.others.push_back({.keys = std::move(keys), .value = value});
      return;
    }
    for (const bool is_found : {false, true}) {
      TextRule narrower = keys;
      narrower.dfa = both(keys.dfa, reader_.automaton(next[0], is_found, "patternProperties"), "patternProperties");
      if (is_found) found.push_back(next[0]);
      add_other_keys(object, std::move(narrower), next.subspan(1), found, open, shape);
    }
  }

  void add_other_keys(const Branch& object, const std::vector<TextRule>& rules, Shape& shape) {
    std::vector<std::string> patterns;
    const auto has_value = [](NodeId child) { return child != kNothing; };
    bool open = brancher_.is_open(object) || shape.least > std::ranges::count_if(shape.children, has_value);
    for (const Value& part : object.parts) {
      for (const auto& [pattern, schema] : reader_.entries(part, "patternProperties")) {
        const bool usable = reader_.automaton(pattern, true, "patternProperties") &&
                            reader_.automaton(pattern, false, "patternProperties");
        open = open || !usable;
        if (usable && std::ranges::count(patterns, pattern) == 0) patterns.push_back(pattern);
      }
    }
    if (patterns.empty() && (!open || node_for(brancher_.on_other_member(object, {})) == kNothing)) return;
    for (TextRule keys : rules) {
      if (keys.listed) continue;
      keys.words.insert(keys.words.end(), shape.text.words.begin(), shape.text.words.end());
      sort_words(keys);
      if (patterns.size() <= kMaxReadings) add_other_keys(object, std::move(keys), patterns, {}, open, shape);
    }
    if (std::max(patterns.size(), shape.others.size()) < kMaxReadings) return;
    reader_.cannot_enforce("patternProperties", fmt::format("where it makes {} kinds of key or more", kMaxReadings));
    shape.others = {{.keys = {.words = shape.text.words}, .value = kAnything}};
  }

  Shape object_shape(const Branch& branch) {
    Shape shape{.kind = Kind::Object, .text = {.listed = true}, .least = branch.least, .most = branch.most};
    const std::vector<TextRule> rules = key_rules(branch);
    std::vector<std::string> names = brancher_.names(branch);
    names.insert(names.end(), branch.absent.begin(), branch.absent.end());
    for (const TextRule& rule : rules) {
      if (rule.listed && brancher_.is_open(branch))
        std::ranges::transform(rule.words, std::back_inserter(names), to_utf8);
    }
    const std::set<std::string_view> required(branch.required.begin(), branch.required.end());
    std::map<std::u32string, std::pair<NodeId, int>> members;
    for (const std::string& name : names) {
      budget_.allocate(64 + (4 * name.size()));
      budget_.spend(rules.size() * (10 + name.size()));
      const auto [member, fresh] = members.try_emplace(to_characters(name));
      if (!fresh) continue;
      const std::u32string& key = member->first;
      const bool allowed = std::ranges::any_of(rules, [&](const TextRule& rule) { return allows(rule, key); });
      member->second = {allowed ? node_for(brancher_.on_member(branch, name)) : kNothing,
                        required.contains(name) ? shape.required++ : -1};
    }
    for (const auto& [key, member] : members) {
      shape.text.words.push_back(key);
      shape.children.push_back(member.first);
      shape.turns.push_back(member.second);
    }
    add_other_keys(branch, rules, shape);
    return shape;
  }

  int depth_of_object(const Shape& object) {
    if (object.required > object.most) return kNoValue;
    int depth = 0;
    std::array<double, kNoValue + 1> optional{};  // how many more members there are of each depth
    for (std::size_t key = 0; key < object.children.size(); ++key) {
      const int own = nodes_[object.children[key]].depth;
      if (object.turns[key] < 0) ++optional[own];
      if (object.turns[key] >= 0) depth = std::max(depth, own);
    }
    double missing = object.least - object.required;
    for (const Shape::OtherKeys& other : object.others) {
      if (missing <= 0) break;
      optional[nodes_[other.value].depth] += count_of(other.keys, budget_);
    }
    int needed = 0;
    while (missing > 0 && needed < kNoValue && (missing -= optional[needed]) > 0) ++needed;
    return std::max(depth, needed) + 1;
  }

  int depth_of(const Shape& shape) {
    budget_.spend(10 + shape.children.size());
    if (shape.kind == Kind::Object) return depth_of_object(shape);
    if (shape.kind != Kind::Array) return 0;
    int depth = shape.least > std::ssize(shape.children) ? nodes_[shape.rest].depth : 0;
    for (int index = 0; index < shape.least && index < std::ssize(shape.children); ++index) {
      depth = std::max(depth, nodes_[shape.children[index]].depth);
    }
    return depth + 1;
  }

  // Depths only fall, so a node whose every value holds another of its kind is left with none.
  void find_depths(NodeId first) {
    for (bool changed = true; std::exchange(changed, false);) {
      for (auto id = static_cast<NodeId>(nodes_.size()) - 1; id >= first; --id) {
        for (Shape& shape : nodes_[id].shapes) {
          shape.depth = depth_of(shape);
          changed = changed || shape.depth < nodes_[id].depth;
          nodes_[id].depth = std::min(nodes_[id].depth, shape.depth);
        }
      }
    }
  }

  SchemaReader& reader_;
  Budget& budget_;
  Brancher brancher_;
  bool of_call_;
  std::vector<Node>& nodes_;
  std::map<std::pair<DemandsKey, bool>, std::pair<NodeId, Demands>> known_;
  std::deque<Waiting> waiting_;
  std::map<std::pair<Automaton, Automaton>, Automaton> intersections_;
};

void check_arguments(const Node& node) {
  const auto breaks_tag = [](const std::u32string& key) { return key.find_first_of(U"<>\n") != std::u32string::npos; };
  for (const Shape& shape : node.shapes) {
    if (std::ranges::any_of(shape.text.words, breaks_tag)) {
      throw std::invalid_argument(
          R"(the keyword "properties" cannot be enforced for a name that cannot stand in a tag)");
    }
  }
}

}  // namespace

Grammar make_grammar(bool of_call) {
  const std::vector<Shape> any = any_value(of_call);
  return {.nodes = {Node(), {.shapes = any, .depth = 0}, {.shapes = {any[0]}, .depth = 1}}};
}

CompiledSchema compile_schema(const Value& schema, Rigour rigour, bool of_call, Grammar& grammar, Budget& budget) {
  if (!schema.is(Value::Type::Dict) && !schema.is(Value::Type::Bool)) {
    throw std::invalid_argument("a schema must be an object or a boolean");
  }
  const std::size_t before = grammar.nodes.size();
  try {
    SchemaReader reader(schema, rigour, budget);
    Demands demands{{.schema = schema}};
    if (of_call) demands.insert(demands.begin(), {.schema = Value::dict({{"type", Value::string("object")}})});
    const bool in_tags = of_call && !grammar.json_calls;
    const NodeId node = Compiler(reader, in_tags, grammar.nodes).compile(std::move(demands));
    if (grammar.nodes[node].depth > kMaxValueDepth) {
      throw std::invalid_argument(fmt::format("it allows no {}, or none that nests at most {} deep",
                                              of_call ? "object" : "value", kMaxValueDepth));
    }
    if (in_tags) check_arguments(grammar.nodes[node]);
    return {.node = node, .unenforced = reader.unenforced()};
  } catch (const std::invalid_argument&) {
    grammar.nodes.resize(before);
    throw;
  }
}

}  // namespace outrider::grammar

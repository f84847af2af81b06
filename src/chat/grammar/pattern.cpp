// A state of the automaton is a term that says what the rest of the string must be, and a character takes a term to its
// derivative (Brzozowski). A lookahead is then only a conjunction, and a repeat is never written out.
#include "chat/grammar/pattern.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <unordered_map>

#include "chat/grammar/regex.h"

namespace outrider::grammar {
namespace {

using Kind = Regex::Node::Kind;

constexpr int kNo = 0;
constexpr int kYes = 1;
constexpr int kMaxRecursion = 2000;
constexpr int kShareOfBudget = 4;
// Where two readings of a pattern count differently, following both takes the square of its states.
constexpr int kMaxStatesForBoth = 128;

class Deriver {
 public:
  Deriver(const Regex& regex, Budget& budget)
      : regex_(regex), budget_(budget), last_step_(budget.steps() + (Budget::kMaxSteps / kShareOfBudget)), terms_(2) {
    terms_[kYes].settled = kYes;
    for (const CharacterSet& set : regex.sets) starts_.insert(starts_.end(), set.edges().begin(), set.edges().end());
    starts_.push_back(0);
    std::ranges::sort(starts_);
    starts_.erase(std::ranges::unique(starts_).begin(), starts_.end());
    spend(4 * starts_.size() * regex.sets.size());
    std::map<std::vector<bool>, int> numbers;
    for (const char32_t start : starts_) {
      std::vector<bool> memberships;
      memberships.reserve(regex.sets.size());
      for (const CharacterSet& set : regex.sets) memberships.push_back(set.contains(start));
      symbols_.push_back(numbers.try_emplace(std::move(memberships), static_cast<int>(numbers.size())).first->second);
    }
    end_symbol_ = static_cast<int>(numbers.size());
    for (const Regex::Node& node : regex.nodes) {
      if (node.kind == Kind::Boundary || node.kind == Kind::NoBoundary) words_ = &regex.sets[node.set];
    }
  }

  // A state's name holds its term and what came before.
  Dfa build() {
    const auto derive_state = [&](std::int64_t name, std::optional<char32_t> c) {
      before_ = static_cast<Before>(name % 3);
      character_ = c;
      symbol_ = c ? symbol_of(*c) : end_symbol_;
      return derive(static_cast<int>(name / 3), 0);
    };
    const int whole = then(static_cast<int>(regex_.nodes.size()) - 1, 0, kYes);
    return {{.starts = starts_,
             .label = [&](char32_t c) { return symbol_of(c); },
             .first = (3 * whole) + static_cast<int>(Before::Nothing),
             .next = [&](std::int64_t name, char32_t c) -> std::int64_t {
               const int term = derive_state(name, c);
               return term == kNo ? Dfa::kDead
                                  : (3 * term) + static_cast<int>(at_word() ? Before::Word : Before::Other);
             },
             .accepts = [&](std::int64_t name) { return derive_state(name, std::nullopt) == kYes; }},
            budget_};
  }

 private:
  enum class Before : std::uint8_t { Other, Word, Nothing };
  enum class Form : std::uint8_t { Constant, Then, Or, And, Not };

  // Then is the rest of a node, of which `count` parts or rounds are done, and after it the term `next`.
  struct Term {
    Form form = Form::Constant;
    int node = 0;
    int count = 0;
    int next = 0;
    bool unfed = false;  // it follows a round of a repeat that has taken no character yet, and must take one
    int settled = 0;     // the same term after a character has been taken
    int outline = -1;    // terms share it if they differ only in how many optional rounds they have used
    std::vector<int> parts;
    std::vector<int> derivatives;
  };

  void spend(std::size_t steps, std::size_t bytes = 0) {
    bytes_ += bytes;
    if (budget_.steps() + static_cast<std::int64_t>(steps) > last_step_ ||
        bytes_ > Budget::kMaxBytes / kShareOfBudget) {
      throw PatternError("where it takes more than a quarter of the time or memory that a request has");
    }
    budget_.spend(steps);
  }

  [[nodiscard]] int symbol_of(char32_t c) const {
    return symbols_[std::ranges::upper_bound(starts_, c) - starts_.begin() - 1];
  }
  [[nodiscard]] bool at_word() const { return words_ != nullptr && character_ && words_->contains(*character_); }

  template <class Numbers>
  static std::u32string key_of(const Numbers& numbers) {
    return {numbers.begin(), numbers.end()};
  }

  // Returns the term's number, and whether it is new.
  std::pair<int, bool> intern(std::u32string key, Term term) {
    spend(8 + key.size());
    key += static_cast<char32_t>(term.form);
    const std::size_t bytes = sizeof(Term) + 64 + (8 * key.size());
    const auto [place, fresh] = numbers_.try_emplace(std::move(key), static_cast<int>(terms_.size()));
    if (fresh) {
      spend(30, bytes);
      terms_.push_back(std::move(term));
    }
    return {place->second, fresh};
  }

  int then(int node, int count, int next, bool unfed = false) {
    const auto [id, fresh] = intern(key_of(std::array{node, count, next, unfed ? 1 : 0}),
                                    {.form = Form::Then, .node = node, .count = count, .next = next, .unfed = unfed});
    if (!fresh) return id;
    const Regex::Node& own = regex_.nodes[node];
    const int shown = own.kind == Kind::Repeat ? std::min(count, own.least) : count;
    terms_[id].outline = outlines_.try_emplace(key_of(std::array{node, shown, terms_[next].outline}), id).first->second;
    const int settled_next = terms_[next].settled;
    terms_[id].settled = unfed || settled_next != next ? then(node, count, settled_next) : id;
    return id;
  }

  // Of two terms with one outline, that with more rounds left allows all that the other does.
  [[nodiscard]] bool covers(int a, int b) const {
    for (; a != b; a = terms_[a].next, b = terms_[b].next) {
      if (terms_[a].count > terms_[b].count) return false;
    }
    return true;
  }

  // Without this, "at most 200 words" would have a state for each least and greatest number of words so far.
  void remove_covered(std::vector<int>& terms) {
    std::ranges::stable_sort(terms, {}, [&](int term) { return terms_[term].outline; });
    std::vector<int> kept;
    std::size_t group = 0;
    for (const int term : terms) {
      const int outline = terms_[term].outline;
      if (kept.empty() || outline < 0 || terms_[kept.back()].outline != outline) group = kept.size();
      spend(4 * (1 + kept.size() - group));
      const auto rivals = kept.begin() + static_cast<std::ptrdiff_t>(group);
      if (std::any_of(rivals, kept.end(), [&](int other) { return covers(other, term); })) continue;
      kept.erase(std::remove_if(rivals, kept.end(), [&](int other) { return covers(term, other); }), kept.end());
      kept.push_back(term);
    }
    terms = std::move(kept);
  }

  int join(Form form, const std::vector<int>& terms) {
    const int deciding = form == Form::Or ? kYes : kNo;
    const int idle = form == Form::Or ? kNo : kYes;
    std::vector<int> parts;
    for (const int term : terms) {
      if (term == deciding) return deciding;
      if (terms_[term].form == form) {
        parts.insert(parts.end(), terms_[term].parts.begin(), terms_[term].parts.end());
      } else if (term != idle) {
        parts.push_back(term);
      }
    }
    spend(2 * parts.size());
    if (form == Form::Or && parts.size() > 1) remove_covered(parts);
    std::ranges::sort(parts);
    parts.erase(std::ranges::unique(parts).begin(), parts.end());
    if (parts.size() < 2) return parts.empty() ? idle : parts[0];
    return intern(key_of(parts), {.form = form, .parts = parts}).first;
  }

  int negate(int term) {
    if (term == kNo || term == kYes) return term == kNo ? kYes : kNo;
    return intern(key_of(std::array{term}), {.form = Form::Not, .parts = {term}}).first;
  }

  int derive(int id, int depth) {
    Term& term = terms_[id];
    if (term.form == Form::Constant) return id;
    if (term.unfed) return kNo;
    if (depth > kMaxRecursion) throw PatternError("with so many parts in a row that may be empty");
    const std::size_t place = (static_cast<std::size_t>(before_) * (end_symbol_ + 1)) + symbol_;
    if (place >= term.derivatives.size()) {
      const std::size_t size = place - symbol_ + end_symbol_ + 1;
      spend(4, 4 * size);
      term.derivatives.resize(size, -1);
    }
    spend(term.derivatives[place] < 0 ? 6 : 1);
    if (term.derivatives[place] >= 0) return term.derivatives[place];
    std::vector<int> parts;
    parts.reserve(term.parts.size());
    for (const int part : term.parts) parts.push_back(derive(part, depth + 1));
    const int derivative = term.form == Form::Then  ? derive_node(term, depth + 1)
                           : term.form == Form::Not ? negate(parts[0])
                                                    : join(term.form, parts);
    return term.derivatives[place] = derivative;
  }

  int derive_node(const Term& term, int depth) {
    const Regex::Node& node = regex_.nodes[term.node];
    const auto enter = [&](int part, int next) { return derive(then(part, 0, next), depth); };
    const auto pass_if = [&](bool holds) { return holds ? derive(term.next, depth) : kNo; };
    switch (node.kind) {
      case Kind::Set:
        return character_ && regex_.sets[node.set].contains(*character_) ? terms_[term.next].settled : kNo;
      case Kind::Sequence:
        if (node.parts.empty()) return pass_if(true);
        return enter(node.parts[term.count],
                     term.count + 1 == std::ssize(node.parts) ? term.next : then(term.node, term.count + 1, term.next));
      case Kind::Choice: {
        std::vector<int> options;
        options.reserve(node.parts.size());
        for (const int part : node.parts) options.push_back(enter(part, term.next));
        return join(Form::Or, options);
      }
      case Kind::Repeat: {
        const bool may_leave = term.count >= node.least;
        if (term.count == node.most) return pass_if(true);
        const int count = may_leave && node.most == kUnlimited ? term.count : term.count + 1;
        const int again = then(term.node, count, term.next, may_leave && regex_.nodes[node.parts[0]].may_be_empty);
        return join(Form::Or, {enter(node.parts[0], again), pass_if(may_leave)});
      }
      case Kind::Start:
        return pass_if(before_ == Before::Nothing);
      case Kind::End:
        return pass_if(!character_);
      case Kind::Boundary:
      case Kind::NoBoundary:
        return pass_if(((before_ == Before::Word) != at_word()) == (node.kind == Kind::Boundary));
      case Kind::Ahead:
        return join(Form::And, {enter(node.parts[0], kYes), pass_if(true)});
      case Kind::NotAhead:
        break;
    }
    return join(Form::And, {negate(enter(node.parts[0], kYes)), pass_if(true)});
  }

  const Regex& regex_;
  Budget& budget_;
  std::int64_t last_step_;
  std::size_t bytes_ = 0;
  std::vector<char32_t> starts_;
  std::vector<int> symbols_;  // of each range; ranges share one if the same sets contain them
  int end_symbol_ = 0;
  const CharacterSet* words_ = nullptr;
  std::deque<Term> terms_;
  std::unordered_map<std::u32string, int> numbers_;
  std::unordered_map<std::u32string, int> outlines_;

  // What the derivative is taken by. At the end of the string there is no character, and the result is kYes or kNo.
  Before before_ = Before::Nothing;
  std::optional<char32_t> character_;
  int symbol_ = 0;
};

}  // namespace

Dfa compile_whole_pattern(std::string_view pattern, Budget& budget) {
  return Deriver(parse_python_regex(pattern, budget), budget).build();
}

Dfa compile_pattern(std::string_view pattern, bool found, Budget& budget) {
  const Regex regex = parse_regex(pattern, Shorthands::Ecma, budget);
  Dfa ecma = Deriver(regex, budget).build();
  const bool reads_both = regex.has_shorthands && ecma.states() <= kMaxStatesForBoth;
  if (found && !reads_both) return ecma;
  const Dfa unicode = reads_both ? Deriver(parse_regex(pattern, Shorthands::Unicode, budget), budget).build() : ecma;
  if (found) return Dfa::combine(ecma, unicode, [](bool a, bool b) { return a && b; }, budget);
  return Dfa::combine(ecma, unicode, [](bool a, bool b) { return !a && !b; }, budget);
}

}  // namespace outrider::grammar

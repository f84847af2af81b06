#include "chat/grammar/gbnf_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <unordered_set>
#include <utility>

namespace outrider::grammar {
namespace {

using Items = GbnfReader::Items;
using Position = ContextFreeGrammar::Position;
using Kind = Position::Kind;

constexpr int kWorkPerItem = 16;

void sort_uniquely(Items& items) {
  std::ranges::sort(items);
  items.erase(std::ranges::unique(items).begin(), items.end());
}

std::size_t bytes_of(const Items& callers) { return 96 + (callers.size() * sizeof(callers[0])); }

}  // namespace

GbnfReader::GbnfReader(const ContextFreeGrammar& grammar) : grammar_(grammar) {
  number_of({{.position = ContextFreeGrammar::kAccept}});
}

Items GbnfReader::start() const { return {{.position = grammar_.rules[0].start}}; }

int GbnfReader::number_of(Items callers) {
  work_.add(4 * (kWorkPerItem + std::ssize(callers)));
  sort_uniquely(callers);
  callers.shrink_to_fit();
  const auto [place, fresh] = numbers_.try_emplace(std::move(callers), static_cast<int>(stacks_.size()));
  if (!fresh) return place->second;
  stacks_.emplace_back(place);
  stack_bytes_ += bytes_of(place->first);
  if (stack_bytes_ > kMaxStackBytes) {
    throw std::runtime_error(
        fmt::format("the grammar takes more than {} MiB to follow this far", kMaxStackBytes >> 20U));
  }
  return place->second;
}

void GbnfReader::forget_stacks(std::size_t count) {
  for (; stacks_.size() > count; stacks_.pop_back()) {
    stack_bytes_ -= bytes_of(stacks_.back()->first);
    numbers_.erase(stacks_.back());
  }
}

GbnfReader::State GbnfReader::settle(Items open) {
  struct Call {
    int start = 0;
    Items callers;
  };
  State state;
  std::unordered_set<std::uint64_t> seen;
  std::map<int, Call> calls;  // by the order of their rules, so that a rule begins only once all its callers are known
  while (!open.empty() || !calls.empty()) {
    if (open.empty()) {
      Call call = std::move(calls.extract(calls.begin()).mapped());
      open.push_back({call.start, number_of(std::move(call.callers))});
    }
    const Item item = open.back();
    open.pop_back();
    work_.add(kWorkPerItem);
    if (!seen.insert((static_cast<std::uint64_t>(item.position) << 32U) + item.callers).second) continue;
    const Position& position = grammar_.positions[item.position];
    const Items& callers = stacks_[item.callers]->first;
    const Item next{position.next, item.callers};
    if (position.kind == Kind::Accept) state.may_end = true;
    if (position.kind == Kind::Take) state.takers.push_back(item);
    if (position.kind == Kind::Return) open.insert(open.end(), callers.begin(), callers.end());
    if (position.kind == Kind::Fork) open.insert(open.end(), {{position.what, item.callers}, next});
    if (position.kind != Kind::Call) continue;
    const ContextFreeGrammar::Rule& rule = grammar_.rules[position.what];
    Items& waiting = calls.try_emplace(rule.order, Call{.start = rule.start}).first->second.callers;
    // A call that ends its rule returns straight to that rule's callers, so right recursion needs no stack.
    if (next.position == ContextFreeGrammar::kReturn) {
      work_.add(std::ssize(callers));
      waiting.insert(waiting.end(), callers.begin(), callers.end());
    } else {
      waiting.push_back(next);
    }
    if (rule.may_be_empty) open.push_back(next);
  }
  std::ranges::sort(state.takers);
  return state;
}

Items GbnfReader::take(const State& state, char32_t c) {
  Items items;
  for (const Item& item : state.takers) {
    const Position& position = grammar_.positions[item.position];
    if (grammar_.sets[position.what].contains(c)) items.push_back({position.next, item.callers});
  }
  work_.add(std::ssize(state.takers) + (8 * std::ssize(items)));
  sort_uniquely(items);
  return items;
}

bool GbnfReader::takes_any(const State& state, char32_t first, char32_t last) {
  work_.add(std::ssize(state.takers));
  return first <= last && std::ranges::any_of(state.takers, [&](const Item& item) {
           return grammar_.sets[grammar_.positions[item.position].what].contains_any(first, last);
         });
}

}  // namespace outrider::grammar

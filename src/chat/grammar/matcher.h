// The matcher of schemas, calls, patterns and choices. Masks are made when they are asked for, so a grammar
// costs nothing for the places that a reply never reaches.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <tuple>

#include "chat/grammar/reader.h"
#include "chat/grammar/token_index.h"
#include "chat/grammar/token_matcher.h"

namespace outrider::grammar {

class Matcher final : public TokenMatcher {
 public:
  // Once a mask has taken this much of Reader's work, the readings that are left add no tokens to it.
  static constexpr std::int64_t kEnoughWork = 4'000'000;

  Matcher(std::shared_ptr<const Grammar> grammar, std::shared_ptr<const TokenIndex> tokens);

  void fill_mask(std::span<std::uint32_t> mask) override;
  bool accept(TokenId token) override;
  void undo() override;
  [[nodiscard]] bool may_end() override;
  // Goes back to the grammar's start, for the next call. It is a step that undo() takes back.
  void restart();

 private:
  struct KeptMask {
    Readings readings;
    Mask mask;
  };
  struct KeptPlainTokens {
    std::tuple<const Dfa*, int, int> place;  // the state, and the room
    Mask mask;
    std::int64_t work = 0;
  };

  struct KeptGroups {
    const Dfa* dfa = nullptr;
    std::optional<TokenGroups> groups;
  };

  void push(Readings readings);
  [[nodiscard]] Readings without_idle_counts() const;
  void add_reading(const Frame& frame, Mask& mask);
  const Mask& plain_tokens(const TextRule& rule, const TextCursor& cursor);
  void walk(const Trie& trie, int node, std::span<const Frame> readings, Mask& mask);
  void recheck(const Frame& frame, std::string_view text, bool also_longer, Mask& mask);

  std::shared_ptr<const Grammar> grammar_;
  std::shared_ptr<const TokenIndex> tokens_;
  Reader reader_;
  std::deque<Readings> history_;
  std::vector<Readings> levels_;  // of the walk, by depth
  std::deque<KeptMask> masks_;
  std::deque<KeptPlainTokens> plain_masks_;
  std::deque<KeptGroups> groups_;
};

}  // namespace outrider::grammar

// Follows tokens through a grammar, and says which may come next. Masks are made when they are asked for, so a grammar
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

namespace outrider::grammar {

class Matcher {
 public:
  // Once a mask has taken this much of Reader's work, the readings that are left add no tokens to it.
  static constexpr std::int64_t kEnoughWork = 4'000'000;
  // Past this, fill_mask() and accept() throw std::runtime_error.
  static constexpr std::int64_t kMaxWork = 12'000'000;

  Matcher(std::shared_ptr<const Grammar> grammar, std::shared_ptr<const TokenIndex> tokens);

  void fill_mask(std::span<std::uint32_t> mask);
  // Returns false, and changes nothing, if the token is not allowed.
  bool accept(TokenId token);
  // Goes back to the grammar's start, for the next call.
  void restart();
  // Takes back one accept() or restart(), and so on for at least 32.
  void undo();
  [[nodiscard]] bool may_end();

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

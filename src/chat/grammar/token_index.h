// A vocabulary, arranged for making masks. Most tokens in a string are plain: whole characters, none of which can end
// or escape the string. They are judged together, and only the others are read through the grammar.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "chat/grammar/dfa.h"
#include "text/tokenizer.h"

namespace outrider::grammar {

using Mask = std::vector<std::uint32_t>;

inline void set_token(std::span<std::uint32_t> mask, TokenId token, bool allowed) {
  const std::uint32_t bit = 1U << (token % 32);
  mask[token / 32] = allowed ? mask[token / 32] | bit : mask[token / 32] & ~bit;
}

// A trie in depth-first order. A node's first child follows it, and the next of its siblings is at `end`.
struct TrieNode {
  char byte = 0;
  std::uint16_t depth = 0;
  TokenId token = -1;
  int end = 0;
};
using Trie = std::vector<TrieNode>;  // node 0 is the root

class TokenIndex {
 public:
  struct Division {
    Mask plain;
    Trie others;
  };

  // It holds the ordinary tokens, and markup such as <think> by its spelling.
  explicit TokenIndex(const Tokenizer& tokenizer);

  [[nodiscard]] std::string_view bytes(TokenId token) const;                     // empty unless it holds the token
  [[nodiscard]] std::size_t words() const { return no_longer_than_[0].size(); }  // of a mask
  [[nodiscard]] int longest() const { return static_cast<int>(no_longer_than_.size()) - 1; }
  [[nodiscard]] const Trie& all() const { return all_; }
  [[nodiscard]] std::span<const TokenId> markup() const { return markup_; }
  // `quote` is that of the string, or zero between tags.
  [[nodiscard]] const Division& division(char quote) const;

  // Of the tokens made of whole characters, those with which a string can still end within `room` characters. What they
  // say of other tokens means nothing.
  [[nodiscard]] const Mask& within(int room) const;
  // Adds the number of nodes that it visits to `work`.
  [[nodiscard]] Mask within(int room, const Dfa& dfa, int state, std::int64_t& work) const;

 private:
  Tokenizer tokenizer_;
  std::vector<TokenId> markup_;
  Trie all_;
  std::array<Division, 3> divisions_;
  std::vector<Mask> no_longer_than_;
};

// The tokens by which columns of an automaton their characters fall in. A pattern that counts, such as "at most 200
// words", is in a new state at nearly every token, but it tells few tokens apart.
class TokenGroups {
 public:
  // Gives nothing if the automaton tells many tokens apart.
  static std::optional<TokenGroups> make(const TokenIndex& tokens, const Dfa& dfa);

  // As TokenIndex::within(), for the same automaton.
  const Mask& within(int room, const Dfa& dfa, int state);
  [[nodiscard]] std::int64_t work() const { return work_; }  // that making it took

 private:
  struct Group {
    int parent = 0;
    int length = 0;
    char32_t last = 0;  // one of the characters that lead here from the parent
    std::vector<TokenId> tokens;
    bool allowed = false;  // in `mask_`
  };

  std::vector<Group> groups_;
  Mask mask_;
  std::int64_t work_ = 0;
};

}  // namespace outrider::grammar

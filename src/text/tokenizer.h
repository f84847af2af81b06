#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/token.h"
#include "text/vocabulary.h"

namespace outrider {

// Byte-level BPE. Copies share their tables, and any thread may use them. Text that is not UTF-8 is read as if each
// bad sequence were U+FFFD.
class Tokenizer {
 public:
  explicit Tokenizer(const Vocabulary& vocabulary);

  // For raw prompts: the spelling of an added token becomes that token.
  [[nodiscard]] std::vector<TokenId> encode(std::string_view text) const;
  // Gives ordinary tokens only.
  [[nodiscard]] std::vector<TokenId> encode_plain(std::string_view text) const;
  // Valid UTF-8, with added tokens spelled out.
  [[nodiscard]] std::string decode(std::span<const TokenId> tokens) const;

  // May be part of a character. A model's padding rows, and any other id outside the vocabulary, are empty and Unused.
  [[nodiscard]] std::string_view token_bytes(TokenId token) const;
  [[nodiscard]] TokenKind kind(TokenId token) const;
  [[nodiscard]] int size() const;

  [[nodiscard]] std::optional<TokenId> find_added(std::string_view spelling) const;

  struct Piece {
    std::string_view text;
    std::optional<TokenId> added;
  };
  // Cuts text into added tokens and the stretches between them.
  [[nodiscard]] std::vector<Piece> split_added(std::string_view text) const;

 private:
  struct Tables;
  std::shared_ptr<const Tables> tables_;
};

}  // namespace outrider

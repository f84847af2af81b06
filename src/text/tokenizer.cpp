#include "text/tokenizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>
#include <stdexcept>
#include <unordered_map>

#include "text/byte_alphabet.h"
#include "text/merges.h"
#include "text/nfc.h"
#include "text/split_pattern.h"
#include "text/utf8.h"

namespace outrider {
namespace {

// A token with a letter outside the alphabet stands for its own spelling.
std::string bytes_of(const std::string& token) {
  std::string bytes;
  for (std::size_t i = 0; i < token.size(); ++i) {
    std::size_t letter = static_cast<unsigned char>(token[i]);
    if (letter >= 0x80) {
      if (letter < 0xC2 || letter > 0xC5 || ++i == token.size()) return token;
      letter = ((letter & 0x1FU) << 6U) | (static_cast<unsigned char>(token[i]) & 0x3FU);
    }
    if (letter >= kByteOfLetter.size() || kByteOfLetter[letter] < 0) return token;
    bytes += static_cast<char>(kByteOfLetter[letter]);
  }
  return bytes;
}

std::vector<Merges::Rule> read_rules(const Vocabulary& vocabulary) {
  if (vocabulary.tokens.size() != vocabulary.kinds.size()) {
    throw std::runtime_error(fmt::format("the tokenizer has {} tokens but {} token types", vocabulary.tokens.size(),
                                         vocabulary.kinds.size()));
  }
  std::unordered_map<std::string_view, TokenId> ids(vocabulary.tokens.size());
  for (TokenId id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    if (vocabulary.kinds[id] != TokenKind::Unused) ids.emplace(vocabulary.tokens[id], id);
  }
  std::vector<Merges::Rule> rules;
  rules.reserve(vocabulary.merges.size());
  std::string joined;
  for (std::size_t rank = 0; rank < vocabulary.merges.size(); ++rank) {
    const std::string_view merge = vocabulary.merges[rank];
    const auto id_of = [&](std::string_view token) {
      const auto found = ids.find(token);
      if (token.empty() || found == ids.end()) {
        throw std::runtime_error(fmt::format("the tokenizer's merge {} names a token that it does not have", rank));
      }
      return found->second;
    };
    const std::string_view left = merge.substr(0, merge.find(' '));
    const std::string_view right = merge.substr(std::min(left.size() + 1, merge.size()));
    joined.assign(left).append(right);
    const Merges::Rule rule{.left = id_of(left), .right = id_of(right), .merged = id_of(joined)};
    if (vocabulary.kinds[rule.merged] == TokenKind::Ordinary) rules.push_back(rule);
  }
  return rules;
}

}  // namespace

struct Tokenizer::Tables {
  Merges merges;
  std::vector<TokenKind> kinds;
  bool nfc = false;
  std::vector<SplitPattern> patterns;
  std::vector<std::string> bytes;
  std::array<std::optional<TokenId>, 256> byte_tokens;
  std::unordered_map<std::string_view, TokenId> added_ids;
  std::array<std::vector<std::size_t>, 256> added_lengths;  // by first byte, the longest first
};

Tokenizer::Tokenizer(const Vocabulary& vocabulary) {
  auto tables = std::make_shared<Tables>(
      Tables{.merges = Merges(read_rules(vocabulary)), .kinds = vocabulary.kinds, .nfc = vocabulary.nfc});
  for (const std::string& pattern : vocabulary.split_patterns) tables->patterns.emplace_back(pattern);
  tables->bytes.resize(vocabulary.tokens.size());
  for (TokenId id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const std::string& token = vocabulary.tokens[id];
    if (token.empty() || vocabulary.kinds[id] == TokenKind::Unused) continue;
    std::string& bytes = tables->bytes[id];
    if (vocabulary.kinds[id] == TokenKind::Ordinary) {
      bytes = bytes_of(token);
      if (bytes.size() == 1) tables->byte_tokens[static_cast<unsigned char>(bytes[0])] = id;
    } else {
      bytes = token;
      tables->added_ids.emplace(bytes, id);
      tables->added_lengths[static_cast<unsigned char>(bytes[0])].push_back(bytes.size());
    }
  }
  if (!tables->byte_tokens['a']) throw std::runtime_error("the tokenizer is not byte-level BPE: it has no token \"a\"");
  for (auto& lengths : tables->added_lengths) {
    std::ranges::sort(lengths, std::greater<>{});
    lengths.erase(std::ranges::unique(lengths).begin(), lengths.end());
  }
  tables_ = std::move(tables);
}

std::vector<Tokenizer::Piece> Tokenizer::split_added(std::string_view text) const {
  std::vector<Piece> pieces;
  std::size_t start = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    for (const std::size_t length : tables_->added_lengths[static_cast<unsigned char>(text[at])]) {
      const std::string_view spelling = text.substr(at, length);
      const std::optional<TokenId> added = find_added(spelling);
      if (!added) continue;
      if (at > start) pieces.push_back({.text = text.substr(start, at - start)});
      pieces.push_back({.text = spelling, .added = added});
      start = at + spelling.size();
      at = start - 1;
      break;
    }
  }
  if (start < text.size()) pieces.push_back({.text = text.substr(start)});
  return pieces;
}

std::vector<TokenId> Tokenizer::encode(std::string_view text) const {
  std::vector<TokenId> tokens;
  for (const Piece& piece : split_added(text)) {
    if (piece.added) {
      tokens.push_back(*piece.added);
    } else {
      const std::vector<TokenId> plain = encode_plain(piece.text);
      tokens.insert(tokens.end(), plain.begin(), plain.end());
    }
  }
  return tokens;
}

std::vector<TokenId> Tokenizer::encode_plain(std::string_view text) const {
  std::string normal = to_valid_utf8(text);
  if (tables_->nfc) normal = to_nfc(normal);
  std::vector<std::string_view> words{normal};
  for (const SplitPattern& pattern : tables_->patterns) words = pattern.split(words);

  std::vector<TokenId> tokens;
  std::vector<TokenId> merged;
  for (const std::string_view word : words) {
    merged.clear();
    for (const char byte : word) {
      // SmolLM2 has no token for a few control bytes. They are skipped, as they were in training.
      if (const auto token = tables_->byte_tokens[static_cast<unsigned char>(byte)]) merged.push_back(*token);
    }
    tables_->merges.apply(merged);
    tokens.insert(tokens.end(), merged.begin(), merged.end());
  }
  return tokens;
}

std::string Tokenizer::decode(std::span<const TokenId> tokens) const {
  std::string bytes;
  for (const TokenId token : tokens) bytes += token_bytes(token);
  return to_valid_utf8(bytes);
}

std::string_view Tokenizer::token_bytes(TokenId token) const {
  return token >= 0 && token < size() ? tables_->bytes[token] : std::string_view();
}

TokenKind Tokenizer::kind(TokenId token) const {
  return token >= 0 && token < size() ? tables_->kinds[token] : TokenKind::Unused;
}

int Tokenizer::size() const { return static_cast<int>(tables_->bytes.size()); }

std::optional<TokenId> Tokenizer::find_added(std::string_view spelling) const {
  const auto found = tables_->added_ids.find(spelling);
  return found == tables_->added_ids.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace outrider

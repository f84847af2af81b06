// A byte-level BPE vocabulary as model files state it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace outrider {

class Gguf;

enum class TokenKind : std::uint8_t {
  Ordinary,  // reached through merges
  Markup,    // added, and part of a reply's text, such as <think>
  Control,   // added, and never shown, such as <|im_end|>
  Unused,
};

struct Vocabulary {
  std::vector<std::string> tokens;  // ordinary ones in GPT-2's byte alphabet, added ones as they are typed
  std::vector<TokenKind> kinds;
  std::vector<std::string> merges;          // "left right", the earliest applied first
  std::vector<std::string> split_patterns;  // each cuts the pieces that the one before left
  bool nfc = false;
};

// Leaves out the padding at the end of the list, so that those tokens are never drawn.
Vocabulary read_vocabulary(const Gguf& file);
// Reads tokenizer.json, and the added tokens that only tokenizer_config.json lists.
Vocabulary read_vocabulary(const std::filesystem::path& folder);

}  // namespace outrider

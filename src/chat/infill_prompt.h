// Prompts that ask a model to fill in the middle of a file, in the form of Qwen's and StarCoder's training.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace outrider {

struct InfillTokens {
  TokenId prefix = 0;
  TokenId suffix = 0;
  TokenId middle = 0;
  std::optional<TokenId> repository;
  std::optional<TokenId> file;
  std::vector<TokenId> stops;  // all of these and the padding, since any of them would begin something else
};

// Gives nothing if the vocabulary lacks one of the first three.
std::optional<InfillTokens> find_infill_tokens(const Tokenizer& tokenizer);

struct NamedFile {
  std::string name;
  std::string text;
};

// What comes before infill_prompt() to show other files. It is empty if there are none.
std::vector<TokenId> other_files_prompt(const Tokenizer& tokenizer, const InfillTokens& marks,
                                        const std::vector<NamedFile>& files);
std::vector<TokenId> infill_prompt(const InfillTokens& marks, const std::vector<TokenId>& prefix,
                                   const std::vector<TokenId>& suffix);

}  // namespace outrider

#include "chat/infill_prompt.h"

#include <fmt/format.h>

#include <string_view>

namespace outrider {

std::optional<InfillTokens> find_infill_tokens(const Tokenizer& tokenizer) {
  std::vector<TokenId> found;
  const auto find = [&](std::string_view name) {
    std::optional<TokenId> token = tokenizer.find_added(fmt::format("<|{}|>", name));
    if (!token) token = tokenizer.find_added(fmt::format("<{}>", name));
    if (token) found.push_back(*token);
    return token;
  };
  for (const char* name : {"fim_prefix", "fim_suffix", "fim_middle"}) {
    if (!find(name)) return std::nullopt;
  }
  find("fim_pad");
  const std::optional<TokenId> repository = find("repo_name");
  const std::optional<TokenId> file = find("file_sep");
  return InfillTokens{.prefix = found[0],
                      .suffix = found[1],
                      .middle = found[2],
                      .repository = repository,
                      .file = file,
                      .stops = found};
}

std::vector<TokenId> other_files_prompt(const Tokenizer& tokenizer, const InfillTokens& marks,
                                        const std::vector<NamedFile>& files) {
  std::vector<TokenId> prompt;
  if (files.empty()) return prompt;
  const auto add = [&](std::optional<TokenId> mark, const std::string& text) {
    if (mark) prompt.push_back(*mark);
    const std::vector<TokenId> tokens = tokenizer.encode_plain(text);
    prompt.insert(prompt.end(), tokens.begin(), tokens.end());
  };
  // Clients name neither the repository nor the file that is being written, but the form needs a name for each.
  if (marks.repository) add(marks.repository, "project\n");
  for (const NamedFile& file : files)
    add(marks.file, fmt::format("{}\n{}{}", file.name, file.text, marks.file ? "" : "\n\n"));
  if (marks.file) add(marks.file, "file\n");
  return prompt;
}

std::vector<TokenId> infill_prompt(const InfillTokens& marks, const std::vector<TokenId>& prefix,
                                   const std::vector<TokenId>& suffix) {
  std::vector<TokenId> prompt{marks.prefix};
  prompt.insert(prompt.end(), prefix.begin(), prefix.end());
  prompt.push_back(marks.suffix);
  prompt.insert(prompt.end(), suffix.begin(), suffix.end());
  prompt.push_back(marks.middle);
  return prompt;
}

}  // namespace outrider

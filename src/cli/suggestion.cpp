#include "cli/suggestion.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

namespace outrider::cli {
namespace {

// What other engines call ours, where the spelling does not give it away.
constexpr auto kOtherNames = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"chat", "run"},
    {"download", "pull"},
    {"ls", "list"},
    {"-c", "--ctx"},
    {"--context", "--ctx"},
    {"--context-length", "--ctx"},
    {"--max-model-len", "--ctx"},
    {"-t", "--threads"},
    {"--parallel", "--max-requests"},
    {"--max-num-seqs", "--max-requests"},
    {"--model-draft", "--draft"},
    {"--n-predict", "--max-tokens"},
    {"--repeat-penalty", "--repetition-penalty"},
});

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      diagonal = std::exchange(row[i], std::min({row[i] + 1, row[i - 1] + 1, diagonal + (letter != to[i - 1])}));
    }
  }
  return row.back();
}

}  // namespace

std::optional<std::string> nearest_word(std::string_view typed, std::span<const std::string> known) {
  for (const auto& [theirs, ours] : kOtherNames) {
    if (typed == theirs && std::ranges::count(known, ours) > 0) return std::string(ours);
  }
  // --temp and --ctx-size are as near as a slip of the finger.
  const auto distance = [&](const std::string& word) {
    const bool shares_start = typed.size() > 3 && (word.starts_with(typed) || typed.starts_with(word));
    return shares_start ? 1 : edit_distance(typed, word);
  };
  const std::size_t most_slips = typed.size() > 2 ? 2 : 1;
  const auto nearest = std::ranges::min_element(known, {}, distance);
  if (nearest == known.end() || distance(*nearest) > most_slips) return std::nullopt;
  return *nearest;
}

}  // namespace outrider::cli

// count_undraftable FOLDER TEXT...: how many tokens of each text the drafters' shortlists would leave out, with the
// folder's tokenizer.json. Each 500 tokens stand for a reply to a prompt that gives no hint of its language.
#include <fmt/core.h>

#include <fstream>
#include <sstream>

#include "model/shortlist_replay.h"
#include "text/tokenizer.h"

int main(int count, char** arguments) try {
  using namespace outrider;
  constexpr std::size_t kReply = 500;
  constexpr std::size_t kStart = 32;
  if (count < 3) throw std::invalid_argument("usage: count_undraftable FOLDER TEXT...");
  const Tokenizer tokenizer(read_vocabulary(std::filesystem::path(arguments[1])));
  const Shortlists shortlists = default_shortlists(tokenizer.size());
  fmt::print("text | tokens | beyond the first shortlist | undraftable | of the first {} | of the head read\n", kStart);
  for (const char* path : std::span(arguments, count).subspan(2)) {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    const std::vector<TokenId> tokens = tokenizer.encode_plain(text.str());
    if (tokens.size() < kReply) throw std::invalid_argument(fmt::format("{} has under {} tokens", path, kReply));
    ShortlistReplay replies;
    ShortlistReplay starts;
    for (std::size_t first = 0; first + kReply <= tokens.size(); first += kReply) {
      replies.add(shortlists, std::span(tokens).subspan(first, kReply));
      starts.add(shortlists, std::span(tokens).subspan(first, kStart));
    }
    double beyond = 0;
    for (const TokenId token : std::span(tokens).first(replies.tokens)) beyond += shortlists.first_with(token) > 0;
    fmt::print("{} | {} | {:.1f}% | {:.2f}% | {:.1f}% | {:.0f}%\n", path, replies.tokens, 100 * beyond / replies.tokens,
               100 * replies.missed_share(), 100 * starts.missed_share(), 100 * replies.head_share());
  }
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}

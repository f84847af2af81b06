// What the draft head costs in rounds, on the trained model.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "model/sequence.h"
#include "model/test_models.h"
#include "ops/cpu/open.h"
#include "text/tokenizer.h"

namespace outrider {
namespace {

constexpr int kDepth = 3;
constexpr int kMaxGenerated = 96;

nlohmann::json cases() { return nlohmann::json::parse(std::ifstream("tests/data/pocket/folder_cases.json")); }

// Runs the prompt and decodes greedily. Gives all the tokens; the last has not been run.
Tokens generate(Sequence& sequence, Tokens tokens, const Tokens& stop_tokens) {
  const int length = static_cast<int>(tokens.size());
  TokenId next = 0;
  for (int begin = 0; begin < length; begin += kTestOptions.max_prefill_rows) {
    const int end = std::min(length, begin + kTestOptions.max_prefill_rows);
    sequence.prompt(std::span(tokens).subspan(begin, end - begin));
    next = sequence.drawn().back();
    sequence.fill_mtp(ops::StepKind::Prefill, begin, end);
  }
  while (true) {
    tokens.push_back(next);
    if (std::ranges::count(stop_tokens, tokens.back()) > 0 || std::ssize(tokens) == length + kMaxGenerated)
      return tokens;
    sequence.decode({&next, 1});
    next = sequence.drawn().back();
  }
}

int count_rounds(const Checkpoint& checkpoint, int min_shortlist) {
  const Tokenizer tokenizer(checkpoint.gguf() ? read_vocabulary(*checkpoint.gguf())
                                              : read_vocabulary(checkpoint.path()));
  const auto device = ops::open_cpu({.threads = 1});
  ModelOptions options = kTestOptions;
  options.token_count = tokenizer.size();
  options.min_shortlist = min_shortlist;
  int rounds = 0;
  Model model(checkpoint, *device, options);
  for (const nlohmann::json& item : cases()) {
    Sequence sequence(model, *device);
    const Tokens prompt = tokenizer.encode(item.at("prompt").get<std::string>());
    const Tokens tokens = generate(sequence, prompt, checkpoint.stop_tokens());
    // The text does not depend on the drafts, so the rounds can be played afterwards.
    for (int cached = std::ssize(prompt), known = cached + 1; known < std::ssize(tokens); ++rounds) {
      sequence.use_shortlist(model.shortlists().choose(std::span(tokens).first(known), known - std::ssize(prompt) - 1));
      sequence.draft(ops::StepKind::Tree, cached, known);
      cached = known;
      TokenId draft = sequence.drawn().back();
      for (; known < std::min<int>(cached + kDepth, std::ssize(tokens)) && draft == tokens[known]; ++known) {
        draft = sequence.draft_on(draft, known);
      }
      ++known;
    }
  }
  fmt::print("{} rounds with a shortlist of at least {} tokens\n", rounds, min_shortlist);
  return rounds;
}

TEST(DraftRounds, TheDefaultHeadCostsAtMostThreePercent) {
  const std::filesystem::path& folder = pocket_folder();
  int exact = 0;
  for (const nlohmann::json& item : cases()) exact += item.at("rounds_at_depth_3").get<int>();
  EXPECT_LE(count_rounds(Checkpoint(folder), kTestOptions.min_shortlist), exact * 1.03);
}

TEST(DraftRounds, ShortlistsCostAtMostThreePercent) {
  const Checkpoint checkpoint("tests/data/pocket/pocket-Q4_K_M.gguf");
  EXPECT_LE(count_rounds(checkpoint, 0), count_rounds(checkpoint, kTestOptions.min_shortlist) * 1.03);
}

}  // namespace
}  // namespace outrider

#include "model/model.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>
#include <tuple>

#include "model/draft/shortlist.h"
#include "model/sequence.h"
#include "model/test_models.h"

namespace outrider {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Not;

constexpr const char* kPocket = "tests/data/pocket/pocket-Q4_K_M.gguf";

Tokens random_tokens(std::mt19937& random, int count) {
  Tokens tokens(count);
  for (TokenId& token : tokens) token = static_cast<TokenId>(random() % 200);
  return tokens;
}

TokenId best_token(const std::vector<float>& logits) {
  return static_cast<TokenId>(std::ranges::max_element(logits) - logits.begin());
}

// By device and model.
class SameBits : public DeviceTest, public testing::WithParamInterface<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    const auto& [device, name] = GetParam();
    open_device(device);
    if (IsSkipped()) return;
    model_.emplace(Checkpoint(name == "pocket" ? kPocket : as_gguf(test_model(name)).write(folder_.path())), *device_,
                   kTestOptions);
  }

  TemporaryFolder folder_;
  std::optional<Model> model_;
  std::mt19937 random_{7};
};

TEST_P(SameBits, WhereverAPromptIsCut) {
  const Tokens tokens = random_tokens(random_, 215);
  const auto run = [&](const std::vector<int>& cuts) {
    Sequence sequence(*model_, *device_);
    Rows rows;
    int begin = 0;
    for (const int end : cuts) {
      std::ranges::move(sequence.prompt(std::span(tokens).first(end).subspan(begin)), std::back_inserter(rows));
      if (model_->has_mtp()) sequence.fill_mtp(ops::StepKind::Prefill, begin, end);
      begin = end;
    }
    // These show that the prompt left the same state and cache.
    rows.push_back(sequence.decode(std::span(tokens).last(1)).front());
    if (model_->has_mtp()) rows.push_back(sequence.draft(ops::StepKind::Tree, begin, begin + 1).front());
    return rows;
  };
  const Rows whole = run({214});
  EXPECT_TRUE(run({64, 128, 192, 214}) == whole);
  EXPECT_TRUE(run({128, 214}) == whole);
}

TEST_P(SameBits, InATreeAsOneTokenAtATime) {
  const Tokens prompt = random_tokens(random_, 58);  // the tree crosses into the next page
  const Tokens accepted = random_tokens(random_, 3);
  const Tokens tokens = random_tokens(random_, ops::kMaxTreeRows);
  std::vector<int> parents = {-1};
  for (int row = 1; row < ops::kMaxTreeRows; ++row)
    parents.push_back(row - 1 - static_cast<int>(random_() % std::min(row, 4)));

  Sequence together(*model_, *device_);
  together.prompt(prompt);
  together.decode(accepted);
  const Rows logits = together.tree(tokens, parents);

  int leaves = 0;
  for (int leaf = 0; leaf < ops::kMaxTreeRows; ++leaf) {
    if (std::ranges::count(parents, leaf) > 0) continue;
    ++leaves;
    std::vector<int> path;
    for (int row = leaf; row >= 0; row = parents[row]) path.insert(path.begin(), row);
    Sequence alone(*model_, *device_);
    alone.prompt(prompt);
    for (const TokenId& token : accepted) alone.decode({&token, 1});
    for (const int row : path) EXPECT_TRUE(alone.decode({&tokens[row], 1}).front() == logits[row]) << "row " << row;
  }
  EXPECT_GE(leaves, 3);
}

INSTANTIATE_TEST_SUITE_P(, SameBits,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::Values("dense", "moe", "llama", "pocket")),
                         [](const auto& test) { return std::get<0>(test.param) + "_" + std::get<1>(test.param); });

class Loaded : public DeviceTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { open_device(GetParam()); }

  Model load(const TestModel& shape, const ModelOptions& options) {
    return {Checkpoint(as_folder(shape).write(folder_.path())), *device_, options};
  }

  // Checks the last draft's logits against the stored head, and gives the tokens that had one.
  static Tokens check_draft(Model& model, const Sequence& sequence, const std::vector<float>& state,
                            const std::vector<float>& head, double tolerance) {
    const std::vector<float> logits = model.logits(0);
    EXPECT_THAT(sequence.drawn(), ElementsAre(best_token(logits)));
    Tokens listed;
    std::vector<float> actual;
    std::vector<float> expected;
    for (TokenId token = 0; token < std::ssize(logits); ++token) {
      if (std::isinf(logits[token])) continue;
      listed.push_back(token);
      actual.push_back(logits[token]);
      expected.push_back(std::inner_product(state.begin(), state.end(), &head[token * state.size()], 0.0F));
    }
    EXPECT_LT(relative_error(actual, expected), tolerance);
    return listed;
  }

  TemporaryFolder folder_;
  std::mt19937 random_{7};
};

TEST_P(Loaded, NeverDrawsASpareRow) {
  ModelOptions options = kTestOptions;
  options.token_count = 20;
  Model model = load(test_model("moe"), options);
  Sequence sequence(model, *device_);
  const Rows logits = sequence.prompt(random_tokens(random_, 30));
  for (std::size_t row = 0; row < logits.size(); ++row) {
    ASSERT_EQ(logits[row].size(), 20);
    EXPECT_EQ(sequence.drawn()[row], best_token(logits[row]));
  }
  sequence.fill_mtp(ops::StepKind::Prefill, 0, 20);
  sequence.draft(ops::StepKind::Tree, 20, 30);
  EXPECT_THAT(sequence.drawn(), testing::Each(testing::Lt(20)));
}

TEST_P(Loaded, DraftsFromAShortlistThatLearns) {
  for (const int width : {256, 160}) {  // the second cannot be Q4_K
    SCOPED_TRACE(width);
    open_device(GetParam());
    const double tolerance = width == 256 ? 0.09 : 2e-3;
    ModelOptions options = kTestOptions;
    options.shortlist_share = 0.4F;
    options.min_shortlist = 0;
    Model model = load({.width = width, .vocabulary = 1000, .mtp = true}, options);
    const std::vector<float> head = decoded(Checkpoint(folder_.path()).tensors().at("lm_head.weight"));
    Sequence sequence(model, *device_);
    sequence.prompt(random_tokens(random_, 10));
    sequence.fill_mtp(ops::StepKind::Prefill, 0, 9);
    const auto listed = [&] {
      return check_draft(model, sequence, sequence.draft(ops::StepKind::Tree, 9, 10).front(), head, tolerance);
    };
    EXPECT_THAT(listed(), testing::AllOf(testing::SizeIs(400), Contains(0), Contains(999), Not(Contains(700))));
    // The second batch lands in tiles that are not all neighbours.
    Tokens seen(70);
    std::iota(seen.begin(), seen.end(), 700);
    model.note_tokens(seen);
    EXPECT_THAT(listed(), testing::AllOf(testing::SizeIs(400), testing::IsSupersetOf(seen)));
    seen.erase(seen.begin(), seen.begin() + 5);
    for (TokenId token = 800; token < 831; ++token) seen.push_back(token);
    model.note_tokens(seen);
    EXPECT_THAT(listed(), testing::AllOf(testing::SizeIs(400), testing::IsSupersetOf(seen), Not(Contains(700))));
  }
}

TEST_P(Loaded, DraftsFromEveryTokenWithoutAShortlist) {
  ModelOptions options = kTestOptions;
  options.shortlist_share = 1;
  options.min_shortlist = 0;
  Model model = load(test_model("moe"), options);
  const std::vector<float> head = decoded(Checkpoint(folder_.path()).tensors().at("lm_head.weight"));
  Sequence sequence(model, *device_);
  sequence.prompt(random_tokens(random_, 2));
  model.note_tokens(random_tokens(random_, 50));
  EXPECT_EQ(check_draft(model, sequence, sequence.draft(ops::StepKind::Tree, 1, 2).front(), head, 0.09).size(), 200);
}

TEST_P(Loaded, RefusesStepsPastItsLimits) {
  Model model = load(test_model("dense"), {.max_prefill_rows = 64, .max_tree_rows = 4, .max_draws = 8, .mtp = false});
  EXPECT_FALSE(model.has_mtp());
  EXPECT_EQ(model.page_bytes(), ops::layer_page_bytes(model.config().attention));
  EXPECT_THROW(Sequence(model, *device_).decode(Tokens(5)), std::invalid_argument);
  EXPECT_THROW(Sequence(model, *device_).prompt(Tokens(9)), std::invalid_argument);
  EXPECT_THROW(Sequence(model, *device_).prompt(Tokens{200}), std::invalid_argument);
  EXPECT_THROW(model.run_mtp({.rows = {{}}}), std::invalid_argument);
  EXPECT_THROW(Model::sizes(Checkpoint(folder_.path()), *device_, {.token_count = 201}), std::invalid_argument);
}

INSTANTIATE_TEST_SUITE_P(, Loaded, testing::Values("cpu", "cuda"), [](const auto& test) { return test.param; });

TEST(Shortlist, HoldsTheLowestIdsAndTheAddedTokens) {
  const Shortlist list(248'077, 99'230);
  EXPECT_EQ(list.tokens().size(), 99'216);
  const auto fixed = std::span(list.tokens()).first(list.first_learned());
  for (const TokenId token : {0, 90'000, 248'044, 248'076}) EXPECT_EQ(std::ranges::count(fixed, token), 1);
  EXPECT_EQ(list.tokens().size() - fixed.size(), 4096);
}

TEST(Shortlist, DropsTheTokenSeenLongestAgo) {
  Shortlist list(1000, 400);
  Tokens first(list.tokens().size() - list.first_learned());
  std::iota(first.begin(), first.end(), 500);
  EXPECT_EQ(list.note(first).size(), first.size());
  EXPECT_THAT(list.note(Tokens{500, 3, -1, 1000}), IsEmpty());
  const std::vector<int> changed = list.note(Tokens{900, 900});
  ASSERT_EQ(changed.size(), 1);
  EXPECT_EQ(list.tokens()[changed.front()], 900);
  EXPECT_THAT(list.tokens(), testing::AllOf(Contains(500), Not(Contains(501)), Contains(502)));
}

}  // namespace
}  // namespace outrider

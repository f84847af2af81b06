#include "model/model.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>
#include <tuple>

#include "model/ngram_table.h"
#include "model/sequence.h"
#include "model/test_models.h"

namespace outrider {
namespace {

using testing::Contains;
using testing::ElementsAre;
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

// Qwen3.8-Flash-Next's own hash, with the rows that transformers gives for heads 0, 7, 8 and 15.
TEST(NgramRows, AreThoseOfThePublishedHashAlongEachBranch) {
  constexpr TokenId kBoundary = 248'044;
  NgramConfig config{.size = 3,
                     .heads_per_size = 8,
                     .boundary_token = kBoundary,
                     .multipliers = {23'703'573'157'769, 20'109'073'645'365, 8'052'911'324'071}};
  for (std::int64_t offset = 0;
       const int more : {3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171}) {
    config.head_offsets.push_back(offset);
    offset += config.head_rows.emplace_back(20'000'000 + more);
  }
  // Gives those of the tree's last row.
  const auto rows_of = [&](const Tokens& text, const Tokens& tree, const std::vector<int>& parents) {
    StepBuilder builder;
    builder.add_sequence({}, static_cast<int>(text.size()));
    builder.follow(text);
    for (std::size_t i = 0; i < tree.size(); ++i) builder.add_row(tree[i]).parent = parents[i];
    std::vector<std::int64_t> rows;
    find_ngram_rows(config, builder.step(), rows);
    const auto last = std::span(rows).last(16);
    return std::vector{last[0], last[7], last[8], last[15]};
  };
  const auto alone = ElementsAre(19'535'898, 159'481'876, 169'296'599, 315'261'947);
  EXPECT_THAT(rows_of({}, {760}, {-1}), alone);
  EXPECT_THAT(rows_of({5, kBoundary}, {760}, {-1}), alone);
  EXPECT_THAT(rows_of({5}, {kBoundary, 760}, {-1, 0}), alone);
  const auto third = ElementsAre(7'226'134, 158'087'381, 179'495'640, 310'036'090);
  EXPECT_THAT(rows_of({760, 6511}, {314}, {-1}), third);
  EXPECT_THAT(rows_of({9, 760}, {6511, 1, 2, 314}, {-1, 0, 1, 0}), third);
  EXPECT_THAT(rows_of({}, {760, 1, 6511, 2, 314}, {-1, 0, 0, 1, 2}), third);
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
                                          testing::Values("dense", "moe", "llama", "pocket", "qwen4")),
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

TEST_P(Loaded, DraftsFromEachShortlistInAnyOrder) {
  struct Case {
    int width;  // 160 cannot be Q4_K
    bool whole_draft_head;
    int middle_size;
  };
  for (const auto [width, whole_draft_head, middle_size] :
       {Case{256, true, 576}, {256, false, 1000}, {160, true, 1000}}) {
    SCOPED_TRACE(testing::Message() << width << " " << whole_draft_head);
    open_device(GetParam());
    const double tolerance = width == 256 ? 0.09 : 2e-3;
    ModelOptions options = kTestOptions;
    options.min_shortlist = 0;
    options.whole_draft_head = whole_draft_head;
    Model model = load({.width = width, .vocabulary = 1000, .mtp = true}, options);
    const std::vector<float> head = decoded(Checkpoint(folder_.path()).tensors().at("lm_head.weight"));
    Sequence sequence(model, *device_);
    sequence.prompt(random_tokens(random_, 10));
    sequence.fill_mtp(ops::StepKind::Prefill, 0, 9);
    const auto listed = [&](int shortlist) {
      sequence.use_shortlist(shortlist);
      return check_draft(model, sequence, sequence.draft(ops::StepKind::Tree, 9, 10).front(), head, tolerance);
    };
    const Tokens first = listed(0);
    EXPECT_THAT(first, testing::AllOf(testing::SizeIs(384), Contains(0), Contains(999), Not(Contains(500))));
    EXPECT_THAT(listed(2), testing::SizeIs(1000));
    EXPECT_THAT(listed(1), testing::AllOf(testing::SizeIs(middle_size), testing::IsSupersetOf(first), Contains(500)));
    EXPECT_EQ(listed(0), first);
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

TEST_P(Loaded, LimitsOnlyTheMtpStepsThatReachTheExperts) {
  ModelOptions options = kTestOptions;
  options.max_mtp_rows = ops::kMaxTreeRows;
  Model model = load(test_model("moe"), options);
  Sequence sequence(model, *device_);
  sequence.prompt(random_tokens(random_, 40));
  sequence.fill_mtp(ops::StepKind::Prefill, 0, 20);
  EXPECT_THROW(sequence.draft(ops::StepKind::Prefill, 20, 37), std::invalid_argument);
  EXPECT_THAT(sequence.draft(ops::StepKind::Tree, 20, 36), testing::SizeIs(16));
}

INSTANTIATE_TEST_SUITE_P(, Loaded, testing::Values("cpu", "cuda"), [](const auto& test) { return test.param; });

}  // namespace
}  // namespace outrider

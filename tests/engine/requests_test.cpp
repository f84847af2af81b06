#include <gmock/gmock.h>

#include <algorithm>
#include <future>
#include <limits>
#include <set>

#include "engine/harness.h"

namespace outrider::harness {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

using Requests = OnDevice;
OUTRIDER_ON_EACH_DEVICE(Requests);

TEST_P(Requests, EndAtAStopTokenTheLimitOrTheContext) {
  EngineOptions small = options();
  small.context_tokens = 128;
  small.max_requests = 1;
  small.speculation.draft_tokens = 7;
  Engine engine(kPocket, small);
  Request request = greedy(cases()[0].prompt, 1000);
  const Reply whole = generate(engine, request);
  EXPECT_EQ(whole.summary.reason, FinishReason::Length);
  EXPECT_EQ(whole.tokens.size() + request.prompt.size(), 128);
  const std::vector<TokenId> ids = whole.ids();

  for (const int limit : {0, 1, 2, 21}) {
    const Reply reply = generate(engine, greedy(request.prompt, limit));
    EXPECT_EQ(reply.ids(), std::vector(ids.begin(), ids.begin() + limit));
    EXPECT_EQ(reply.summary.reason, FinishReason::Length);
  }
  for (const int place : {0, 17, 18, 19}) {
    request.stop_tokens = {ids[place]};
    const Reply reply = generate(engine, request);
    EXPECT_EQ(reply.ids(), std::vector(ids.begin(), std::ranges::find(ids, ids[place]) + 1));
    EXPECT_EQ(reply.summary.reason, FinishReason::Stop);
  }
  EXPECT_EQ(generate(engine, greedy(random_tokens(127, 1), 5)).tokens.size(), 1);
  EXPECT_THROW(generate(engine, greedy(random_tokens(128, 1), 5)), PromptTooLong);
}

TEST_P(Requests, ObeyBiasAndPenalties) {
  Engine engine(kPocket, options());
  Request biased = greedy(cases()[0].prompt, 6);
  biased.sampling.logit_bias = {{1234, std::numeric_limits<float>::infinity()}};
  EXPECT_THAT(generate(engine, biased).ids(), testing::Each(1234));

  Request never_twice = greedy(cases()[0].prompt, 60);
  never_twice.sampling.presence_penalty = 100;
  never_twice.speculation = SpeculationMode::Always;
  const std::vector<TokenId> ids = generate(engine, never_twice).ids();
  EXPECT_EQ(std::set(ids.begin(), ids.end()).size(), 60);

  // A lead of 950 lasts for ten penalties of 100.
  biased.max_tokens = 14;
  biased.sampling.logit_bias = {{1234, 950}};
  biased.sampling.frequency_penalty = 100;
  EXPECT_EQ(std::ranges::count(generate(engine, biased).ids(), 1234), 10);
}

TEST_P(Requests, ScoreTheirPromptAsDecodingDid) {
  Engine engine(kPocket, options());
  const std::vector<TokenId>& prompt = cases()[12].prompt;
  const Reply reply = generate(engine, sampled(prompt, 30, 1));
  Request request = greedy(prompt + reply.ids(), 0);
  request.score_prompt = true;
  const Reply scored = generate(engine, request);
  ASSERT_EQ(scored.prompt_scores.size(), request.prompt.size() - 1);
  EXPECT_TRUE(scored.tokens.empty());
  for (std::size_t i = 0; i < reply.tokens.size(); ++i) {
    const GeneratedToken& score = scored.prompt_scores[prompt.size() - 1 + i];
    EXPECT_EQ(score.token, reply.tokens[i].token);
    EXPECT_NEAR(score.logprob, reply.tokens[i].logprob, 0.1);
    EXPECT_EQ(score.alternatives.size(), 2);
  }
}

TEST_P(Requests, AreRefusedWithTheFieldAtFault) {
  Engine engine(kPocket, options());
  const auto expect_refused = [&](const Request& request, const char* field) {
    EXPECT_THAT([&] { engine.submit(request, {}); }, ThrowsMessage<std::invalid_argument>(HasSubstr(field)));
  };
  expect_refused({}, "prompt is empty");
  expect_refused({.prompt = {4096}}, "token 4096");
  expect_refused({.prompt = {-1}}, "token -1");
  expect_refused({{1}, {.temperature = std::numeric_limits<float>::quiet_NaN()}}, "temperature");
  expect_refused({{1}, {.top_p = 1.5F}}, "top_p");
  expect_refused({{1}, {.repetition_penalty = 0}}, "repetition_penalty");
  expect_refused({{1}, {.logit_bias = {{9999, 1}}}}, "logit_bias");
  expect_refused({.prompt = {1}, .max_tokens = -1}, "max_tokens");
  expect_refused({.prompt = {1}, .top_logprobs = 21}, "top_logprobs");
}

TEST_P(Requests, WaitInABoundedQueueAndAllGetASummary) {
  EngineOptions one = options();
  one.max_requests = 1;
  one.max_waiting = 2;
  auto engine = std::make_unique<Engine>(kPocket, one);
  std::promise<void> queue_checked;
  Pending running(*engine, greedy({1}, 1000),
                  [gate = queue_checked.get_future().share()](RequestId, const Reply&) { gate.wait(); });
  Pending cancelled(*engine, greedy({1}, 1000));
  Pending left(*engine, greedy({1}, 1000));
  EXPECT_THROW(engine->submit(greedy({1}, 1), {}), QueueFull);
  engine->cancel(cancelled.id());
  queue_checked.set_value();
  EXPECT_EQ(cancelled.wait().summary.reason, FinishReason::Cancelled);
  EXPECT_TRUE(cancelled.wait().tokens.empty());
  engine.reset();
  EXPECT_EQ(running.wait().summary.reason, FinishReason::Cancelled);
  EXPECT_EQ(left.wait().summary.reason, FinishReason::Cancelled);
}

TEST_P(Requests, KeepDecodingWhileALongPromptIsRead) {
  EngineOptions roomy = options();
  roomy.context_tokens = 32768;
  Engine engine(kPocket, roomy);
  const int length = engine.on_gpu() ? 30000 : 3000;
  std::unique_ptr<Pending> long_one;
  int rounds_meanwhile = 0;
  Pending(engine, greedy({1}, 30000), [&](RequestId id, const Reply&) {
    if (!long_one) long_one = std::make_unique<Pending>(engine, greedy(random_tokens(length, 1), 1));
    const EngineStats stats = engine.stats();
    rounds_meanwhile += stats.running == 2 ? 1 : 0;
    if (stats.running + stats.waiting == 1) engine.cancel(id);
  }).wait();
  EXPECT_EQ(long_one->wait().tokens.size(), 1);
  EXPECT_GE(rounds_meanwhile, 5);
}

class DeadEnd final : public Constraint {
 public:
  explicit DeadEnd(int after) : left_(after) {}
  bool fill_mask(std::span<std::uint32_t> mask) override {
    std::ranges::fill(mask, 0);
    return left_ == 0;
  }
  bool accept(TokenId /*token*/) override {
    if (left_ == 0) return false;
    --left_;
    return true;
  }
  void undo(int count) override { left_ += count; }

 private:
  int left_;
};

TEST_P(Requests, FailAloneWhenTheirConstraintAllowsNothing) {
  EngineOptions deep = options();
  deep.speculation.draft_tokens = 7;
  Engine engine(kPocket, deep);
  std::vector<Request> requests(3, greedy(cases()[0].prompt, 40));
  requests[1].constraint = std::make_shared<DeadEnd>(0);
  requests[2].constraint = std::make_shared<DeadEnd>(13);
  const std::vector<Reply> replies = generate_together(engine, requests);
  EXPECT_EQ(replies[0].tokens.size(), 40);
  EXPECT_EQ(replies[1].summary.reason, FinishReason::Failed);
  EXPECT_THAT(replies[2].summary.error, HasSubstr("allows no token"));
  EXPECT_EQ(replies[2].tokens.size(), 13);
}

// Allows everything, but is past its limits at any token that leaves the given text.
class CostlyDetours final : public Constraint {
 public:
  explicit CostlyDetours(std::vector<TokenId> text) : text_(std::move(text)) {}
  bool fill_mask(std::span<std::uint32_t> /*mask*/) override { return false; }
  bool accept(TokenId token) override {
    if (at_ == text_.size() || token != text_[at_]) {
      ++detours;
      throw std::runtime_error("it takes too long");
    }
    ++at_;
    return true;
  }
  void undo(int count) override { at_ -= count; }

  int detours = 0;

 private:
  std::vector<TokenId> text_;
  std::size_t at_ = 0;
};

TEST_P(Requests, DoNotFailForADraftThatIsPastTheirConstraintsLimits) {
  EngineOptions deep = options();
  deep.speculation.draft_tokens = 7;
  Engine engine(kPocket, deep);
  std::vector<Request> requests(1, greedy(cases()[0].prompt, 40));
  requests[0].sampling.temperature = 3;
  const std::vector<TokenId> text = generate_together(engine, requests)[0].ids();
  const auto constraint = std::make_shared<CostlyDetours>(text);
  requests[0].constraint = constraint;
  EXPECT_EQ(generate_together(engine, requests)[0].ids(), text);
  EXPECT_GT(constraint->detours, 0);
}

TEST_P(Requests, AnEngineThatCannotServeSaysWhyAtTheStart) {
  const auto expect_refused = [](const auto& change, const char* words) {
    EngineOptions wrong = options();
    change(wrong);
    EXPECT_THAT([&] { Engine(kPocket, wrong); }, ThrowsMessage<std::exception>(HasSubstr(words)));
  };
  expect_refused([](EngineOptions& o) { o.max_requests = kMaxRequests + 1; }, "--max-requests");
  expect_refused([](EngineOptions& o) { o.speculation.draft_tokens = 16; }, "--draft-tokens");
  expect_refused([](EngineOptions& o) { o.speculation.tree_nodes = 16; }, "--draft-tree");
  expect_refused([](EngineOptions& o) { o.speculation.ladder = {{4, 3}, {1, 7}}; }, "--draft-ladder");
  expect_refused([](EngineOptions& o) { o.cache_tokens = std::numeric_limits<int>::max(); }, "has only");
  if (GetParam() == DeviceChoice::Cuda) {
    expect_refused([](EngineOptions& o) { o.gpu_memory_bytes = 1 << 20; }, "within the limit");
  }
}

}  // namespace
}  // namespace outrider::harness

// A request and its seed decide every token and log-probability, whatever else goes on.
#include <algorithm>
#include <map>
#include <random>

#include "engine/harness.h"
#include "engine/scheduler.h"
#include "engine/startup/loaded_model.h"

namespace outrider::harness {
namespace {

using SameText = OnDevice;
OUTRIDER_ON_EACH_DEVICE(SameText);

constexpr auto kOff = DrafterChoice::Off;

Request penalised(std::vector<TokenId> prompt, int max_tokens, std::uint64_t seed) {
  Request request = sampled(std::move(prompt), max_tokens, seed);
  request.sampling.presence_penalty = 0.7F;
  request.sampling.frequency_penalty = seed % 2 == 0 ? 0 : 0.3F;
  request.sampling.repetition_penalty = 1.1F;
  request.sampling.logit_bias = {{end_of_turn(), -100}};
  return request;
}

void expect_accepted_and_rejected(const std::vector<Reply>& replies) {
  DraftCounts total;
  for (const Reply& reply : replies) {
    const DraftCounts& own = reply.summary.speculation.total;
    EXPECT_EQ(own.accepted, std::ranges::count(reply.tokens, true, &GeneratedToken::drafted));
    total.drafted += own.drafted;
    total.accepted += own.accepted;
  }
  EXPECT_GT(total.accepted, 0);
  EXPECT_LT(total.accepted, total.drafted);
}

TEST_P(SameText, AtEveryDepthAndWithEveryDrafter) {
  EngineOptions without_mtp = options();
  without_mtp.speculation.drafters = kOff;
  Engine plain(kPocket, without_mtp);
  Engine engine(kPocket, options());
  const std::vector<SpeculationOptions> settings{{.draft_tokens = 1},
                                                 {.draft_tokens = 3},
                                                 {.draft_tokens = 7},
                                                 {.draft_tokens = 15},
                                                 {DrafterChoice::Lookup, 7},
                                                 {.tree_nodes = 15},
                                                 {.draft_tokens = 2, .tree_nodes = 6},
                                                 {}};
  std::map<const SpeculationOptions*, std::vector<Reply>> fixed;
  for (const Request& request :
       {greedy(cases()[6].prompt, 72), sampled(cases()[4].prompt, 72, 5), penalised(cases()[7].prompt, 72, 7)}) {
    const Reply expected = generate(plain, request);
    ASSERT_EQ(expected.tokens.size(), 72);
    for (const SpeculationOptions& setting : settings) {
      SCOPED_TRACE(testing::Message() << "setting " << &setting - settings.data() << ", seed "
                                      << request.sampling.seed);
      engine.set_speculation(setting);
      const Reply reply = generate(engine, request);
      EXPECT_EQ(reply.bits(), expected.bits());
      if (setting.draft_tokens || setting.tree_nodes) fixed[&setting].push_back(reply);
    }
  }
  for (const auto& [setting, replies] : fixed) expect_accepted_and_rejected(replies);
}

TEST_P(SameText, WithAQuantisedCache) {
  const Request request = sampled(random_tokens(300, 1) + cases()[6].prompt, 48, 5);
  Engine exact(kPocket, options());
  Reply finer = generate(exact, request);
  for (const CacheChoice type : {CacheChoice::Q8, CacheChoice::Q4}) {
    EngineOptions rounded = options();
    rounded.cache_type = type;
    rounded.speculation.draft_tokens = 7;
    Engine engine(kPocket, rounded);
    const Reply drafted = generate(engine, request);
    expect_accepted_and_rejected({drafted});
    engine.set_speculation({kOff});
    const Reply hit = generate(engine, request);
    EXPECT_GT(hit.summary.cached_tokens, 0);
    EXPECT_EQ(hit.bits(), drafted.bits());
    EXPECT_NE(finer.bits(), drafted.bits());
    finer = drafted;
  }
}

TEST_P(SameText, ForSixtyFourRequestsThatComeAndCancelAtRandom) {
  constexpr int kCount = 64;
  std::mt19937 random(1);
  std::vector<Request> requests;
  for (int i = 0; i < kCount; ++i) {
    const std::vector<TokenId>& prompt = cases()[i % 12].prompt;
    const int length = 16 + static_cast<int>(random() % 32);
    requests.push_back(i % 3 == 0 ? greedy(prompt, length) : (i % 3 == 1 ? sampled : penalised)(prompt, length, i));
    requests.back().speculation = static_cast<SpeculationMode>(random() % 3);
  }
  Engine engine(kPocket, options());
  engine.set_speculation({kOff});
  std::vector<Reply> alone;
  alone.reserve(kCount);
  for (const Request& request : requests) alone.push_back(generate(engine, request));

  // The tokens of a long request are the clock by which the others arrive.
  engine.set_speculation({});
  std::vector<std::unique_ptr<Pending>> pending;
  const auto submit_next = [&] {
    const std::size_t cancel_after = random() % 4 == 0 ? random() % 16 : 1000;
    pending.push_back(std::make_unique<Pending>(engine, requests[pending.size()],
                                                [&engine, cancel_after](RequestId id, const Reply& reply) {
                                                  if (reply.tokens.size() > cancel_after) engine.cancel(id);
                                                }));
    if (cancel_after == 0) engine.cancel(pending.back()->id());
  };
  int most_running = 0;
  Pending clock(engine, greedy(cases()[9].prompt, 800), [&](RequestId id, const Reply&) {
    for (auto burst = random() % 24; burst > 0 && pending.size() < kCount; --burst) submit_next();
    most_running = std::max(most_running, engine.stats().running);
    if (pending.size() == kCount && engine.stats().waiting == 0) engine.cancel(id);
  });
  clock.wait();
  ASSERT_EQ(pending.size(), kCount);
  EXPECT_GT(most_running, 32);

  std::vector<Reply> replies;
  int cancelled = 0;
  for (int i = 0; i < kCount; ++i) {
    const Reply& reply = replies.emplace_back(pending[i]->wait());
    if (reply.summary.reason == FinishReason::Cancelled) {
      alone[i].tokens.resize(reply.tokens.size());
      ++cancelled;
    }
    EXPECT_EQ(reply.bits(), alone[i].bits()) << "request " << i;
  }
  EXPECT_GT(cancelled, 3);
  expect_accepted_and_rejected(replies);
  EXPECT_EQ(engine.stats().cache_tokens_used, 0);
}

// With 256 requests there is room for one draft each, and with 100 for small trees, whose branches must be moved.
TEST_P(SameText, InTheLargestCrowd) {
  constexpr int kKinds = 8;
  EngineOptions roomy = options();
  roomy.max_requests = kMaxRequests;
  roomy.context_tokens = 128;
  Engine engine(kPocket, roomy);
  const auto request = [](int i) { return sampled(tokenizer().encode("def total(items):\n"), 12, i % kKinds); };
  engine.set_speculation({kOff});
  std::vector<Reply> alone(kKinds);
  for (int i = 0; i < kKinds; ++i) alone[i] = generate(engine, request(i));

  for (const auto& [count, setting] :
       {std::pair{kMaxRequests, SpeculationOptions{.draft_tokens = 1}}, {100, {.draft_tokens = 1, .tree_nodes = 4}}}) {
    engine.set_speculation(setting);
    std::vector<std::unique_ptr<Pending>> pending;
    int most_running = 0;
    const auto watch = [&](RequestId, const Reply&) { most_running = std::max(most_running, engine.stats().running); };
    // They are all submitted from the engine's thread, so that none can end before the last has come.
    Pending first(engine, request(0), [&, total = count](RequestId, const Reply&) {
      while (std::ssize(pending) < total) {
        pending.push_back(std::make_unique<Pending>(engine, request(static_cast<int>(pending.size())), watch));
      }
    });
    first.wait();
    std::vector<Reply> replies(count);
    for (int i = 0; i < count; ++i) {
      replies[i] = pending.at(i)->wait();
      EXPECT_EQ(replies[i].bits(), alone[i % kKinds].bits()) << "request " << i << " of " << count;
    }
    EXPECT_GE(most_running, count);
    expect_accepted_and_rejected(replies);
  }
}

// The youngest requests are paused, and those are the ones that share their pending rows with others.
TEST_P(SameText, WhenACrowdOutgrowsTheCache) {
  constexpr int kCount = kUsualRequests + 7;
  constexpr int kKinds = 3;
  EngineOptions tight = options();
  tight.max_requests = kCount;
  tight.context_tokens = 256;
  tight.cache_tokens = (2 * kCount + 1) * ops::kPageTokens;
  Engine engine(kPocket, tight);
  std::vector<Request> requests(kCount);
  for (int i = 0; i < kCount; ++i) {
    requests[i] = penalised(cases()[9].prompt, 132, i % kKinds);
    // So short, all prompts are read within a few steps even on a busy machine, and before any reply ends.
    requests[i].prompt.resize(8, requests[i].prompt.front());
  }
  engine.set_speculation({kOff});
  const std::vector<Reply> plain = generate_together(engine, {requests.begin(), requests.begin() + kKinds});
  engine.set_speculation({.draft_tokens = 4});
  const std::vector<Reply> replies = generate_together(engine, requests);
  for (int i = 0; i < kCount; ++i) EXPECT_EQ(replies[i].bits(), plain[i % kKinds].bits()) << "request " << i;
  EXPECT_GT(engine.stats().pauses, 0);
  expect_accepted_and_rejected(replies);
}

TEST_P(SameText, WhenEveryRowOfAStepIsTaken) {
  Engine engine(kPocket, options());
  std::vector<Request> requests;
  requests.reserve(64);
  for (int i = 0; i < 64; ++i) requests.push_back(sampled(tokenizer().encode("def total(items):\n"), 20, i));
  engine.set_speculation({kOff});
  const std::vector<Reply> plain = generate_together(engine, requests);
  for (const SpeculationOptions& setting : {SpeculationOptions{.draft_tokens = 15}, {.tree_nodes = 15}}) {
    engine.set_speculation(setting);
    const std::vector<Reply> replies = generate_together(engine, requests);
    for (int i = 0; i < 64; ++i) EXPECT_EQ(replies[i].bits(), plain[i].bits());
    expect_accepted_and_rejected(replies);
  }
}

void expect_same_through_pauses(const char* path, EngineOptions small) {
  small.context_tokens = 320;
  small.cache_tokens = 512;
  small.speculation = {.draft_tokens = 3, .tree_nodes = 12};
  Engine engine(path, small);
  const std::vector<Request> requests{greedy(cases()[9].prompt, 200), penalised(cases()[10].prompt, 200, 1),
                                      sampled(cases()[11].prompt, 200, 2), penalised(cases()[0].prompt, 160, 4)};
  const std::vector<Reply> replies = generate_together(engine, requests);
  const EngineStats stats = engine.stats();
  EXPECT_GT(stats.pauses, 0);
  std::int64_t prompt_tokens = 0;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const Reply alone = generate(engine, requests[i]);
    EXPECT_EQ(replies[i].bits(), alone.bits());
    EXPECT_EQ(replies[i].summary.speculation.rounds, alone.summary.speculation.rounds) << "the drafter's state is lost";
    prompt_tokens += alone.summary.prompt_tokens;
  }
  EXPECT_EQ(stats.prompt_tokens, prompt_tokens);
  expect_accepted_and_rejected(replies);
}

TEST_P(SameText, WhenRequestsArePausedForWantOfCache) { expect_same_through_pauses(kPocket, options()); }
TEST_P(SameText, WhenResidualStreamsArePaused) { expect_same_through_pauses(kPocketQwen4, options()); }

// Forbids a fifth of the tokens, chosen by the whole text so far, and nothing at every fourth place.
class Capricious final : public Constraint {
 public:
  bool fill_mask(std::span<std::uint32_t> mask) override {
    if (sums_.size() % 4 == 0) return false;
    std::ranges::fill(mask, 0);
    for (TokenId token = 0; token < tokenizer().size(); ++token) {
      if (allows(token)) mask[token / 32] |= 1U << token % 32;
    }
    return true;
  }
  bool accept(TokenId token) override {
    if (!allows(token)) return false;
    sums_.push_back(sums_.back() + token);
    return true;
  }
  void undo(int count) override { sums_.resize(sums_.size() - count); }

 private:
  [[nodiscard]] bool allows(TokenId token) const { return sums_.size() % 4 == 0 || (sums_.back() + token) % 5 != 0; }

  std::vector<int> sums_{0};
};

TEST_P(SameText, UnderAConstraint) {
  Engine engine(kPocket, options());
  for (Request request : {greedy(cases()[0].prompt, 64), sampled(cases()[2].prompt, 64, 3)}) {
    const Reply unconstrained = generate(engine, request);
    const auto run = [&](const SpeculationOptions& setting) {
      engine.set_speculation(setting);
      request.constraint = std::make_shared<Capricious>();
      return generate(engine, request);
    };
    const Reply plain = run({kOff});
    ASSERT_EQ(plain.summary.reason, FinishReason::Length);
    EXPECT_NE(plain.ids(), unconstrained.ids());
    Capricious check;
    for (const TokenId token : plain.ids()) ASSERT_TRUE(check.accept(token));
    const Reply drafted = run({.draft_tokens = 7});
    EXPECT_EQ(drafted.bits(), plain.bits());
    expect_accepted_and_rejected({drafted});
    EXPECT_EQ(run({.tree_nodes = 15}).bits(), plain.bits());
    EXPECT_EQ(run({}).bits(), plain.bits());
  }
}

// Knows each reply, and hides its tokens among wrong ones, at any rank and with any confidence. That makes trees of
// every shape, whose accepted paths wander far from the first rows. It also checks that the hidden state of a
// position is the same whenever it is seen.
class Teaser final : public spec::Drafter {
 public:
  struct Knowledge {
    std::vector<TokenId> text;
    std::map<int, std::vector<std::byte>> hidden;
  };

  Teaser(Model& model, ops::Device& device, std::vector<Knowledge>& by_seed)
      : model_(model), device_(device), by_seed_(by_seed) {}

  [[nodiscard]] Traits traits() const override { return {"teaser", "draft", spec::DrafterKind::Block}; }
  int extend(std::span<const Job> jobs) override {
    for (const Job& job : jobs) {
      Knowledge& known = by_seed_.at(job.text->draw.seed);
      check_hidden(*job.text, job.text->size() - 2, known);
      while (job.chain->size < job.limit) add_position(*job.chain, known.text.at(job.text->size() + job.chain->size));
    }
    return static_cast<int>(jobs.size());
  }

 private:
  void check_hidden(const spec::Text& text, int position, Knowledge& known) {
    std::vector<std::byte> bytes(model_.hidden_bytes());
    ASSERT_TRUE(text.memory.hidden);
    device_.download(bytes, model_.handles().address(text.memory.hidden_at(position)));
    EXPECT_TRUE(known.hidden.try_emplace(position, bytes).first->second == bytes) << "at position " << position;
  }

  void add_position(spec::Chain& chain, TokenId right) {
    std::array<spec::RunnerUp, spec::kCandidates> all;
    const int right_rank = std::array{0, 0, 0, 0, 1, 1, 1, 2, 3, -1}[random_() % 10];
    float left = 1;
    for (int rank = 0; rank < spec::kCandidates; ++rank) {
      const TokenId wrong = random_() % 50 == 0 && rank == 1 ? end_of_turn() : (right + 1 + rank) % tokenizer().size();
      all[rank] = {rank == right_rank ? right : wrong, left * std::uniform_real_distribution(0.3F, 1.0F)(random_)};
      left -= all[rank].confidence;
    }
    chain.push(all[0].token, all[0].confidence, {all[1], all[2], all[3]});
  }

  Model& model_;
  ops::Device& device_;
  std::vector<Knowledge>& by_seed_;
  std::mt19937 random_{1};
};

// The engine's parts without its thread, so that they can be given Teasers. All requests start together.
std::vector<Reply> generate_teased(const char* path, std::vector<Teaser::Knowledge>& known,
                                   const EngineOptions& options, const SpeculationOptions& speculation,
                                   const std::vector<Request>& requests) {
  std::vector<std::string> notes;
  EngineStats stats;
  LoadedModel loaded(path, options, notes);
  Model& model = loaded.model();
  Masks masks(model, loaded.device());
  // With MTP and lookup, these make four drafters.
  std::vector<std::unique_ptr<spec::Drafter>> drafters = spec::load_drafters(model, loaded.device());
  for (int i = 0; i < 2; ++i) drafters.push_back(std::make_unique<Teaser>(model, loaded.device(), known));
  Speculator speculator(model, loaded.device(), speculation, stats, std::move(drafters));
  const MemoryPlan plan = plan_memory(loaded.facts(), options, notes);
  Residency residency(model, loaded.device(), plan, loaded.layout());
  Scheduler scheduler(model, loaded.device(), plan, residency, speculator, masks, stats,
                      [](const EngineStats&, int) {});
  std::vector<Reply> replies(requests.size());
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const auto listener = [&reply = replies[i]](Update update) {
      reply.tokens.insert(reply.tokens.end(), update.tokens.begin(), update.tokens.end());
      if (update.summary) reply.summary = std::move(*update.summary);
    };
    Request request = requests[i];
    if (request.constraint) request.constraint = std::make_shared<Capricious>();
    scheduler.add(
        std::make_unique<Sequence>(i, std::move(request), listener, plan.context_tokens, model.config().vocabulary));
  }
  while (!scheduler.idle()) scheduler.advance();
  return replies;
}

TEST_P(SameText, ThroughRandomTrees) {
  std::vector<Request> requests;
  for (int i = 0; i < 16; ++i) {
    const std::vector<TokenId>& prompt = cases()[i % 12].prompt;
    const int length = i < 3 ? 80 : 24;
    Request& request = requests.emplace_back(i % 3 == 2 ? greedy(prompt, length)
                                                        : (i % 3 == 1 ? sampled : penalised)(prompt, length, i));
    request.sampling.seed = i;
    if (i % 4 == 1) request.constraint = std::make_shared<Capricious>();
    if (i % 2 == 0) request.stop_tokens = {end_of_turn()};
  }
  for (const auto& choice : {std::pair{kPocket, CacheChoice::F16},
                             {kPocket, CacheChoice::Q8},
                             {kPocket, CacheChoice::Q4},
                             {kPocketQwen4, CacheChoice::F16}}) {
    const char* path = choice.first;
    SCOPED_TRACE(path);
    EngineOptions chosen = options();
    chosen.cache_type = choice.second;
    std::vector<Teaser::Knowledge> known(requests.size());
    const std::vector<Reply> plain = generate_teased(path, known, chosen, {kOff}, requests);
    for (std::size_t i = 0; i < plain.size(); ++i)
      known[i].text = requests[i].prompt + plain[i].ids() + random_tokens(16, 0);

    const auto check = [&](int count, const SpeculationOptions& setting) {
      const std::vector<Reply> replies =
          generate_teased(path, known, chosen, setting, {requests.begin(), requests.begin() + count});
      for (int i = 0; i < count; ++i) {
        EXPECT_EQ(replies[i].bits(), plain[i].bits()) << "request " << i << " of " << count;
        EXPECT_EQ(replies[i].summary.reason, plain[i].summary.reason) << replies[i].summary.error;
      }
      if (setting.tree_nodes) expect_accepted_and_rejected(replies);
      return replies[0].summary.speculation;
    };
    const SpeculationReport report = check(16, {.tree_nodes = 15});
    ASSERT_GT(report.by_position.size(), 3);
    EXPECT_GT(report.by_position[0].drafted, 2 * report.rounds);
    EXPECT_GT(report.by_position[0].accepted, report.rounds / 2) << "the best token alone is right in 4 of 10";
    EXPECT_GT(report.by_position[2].accepted, 0);
    check(1, {.tree_nodes = 7});
    check(3, {.draft_tokens = 2});
    check(3, {});
  }
}

}  // namespace
}  // namespace outrider::harness

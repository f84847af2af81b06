#include <array>
#include <chrono>
#include <random>
#include <thread>

#include "engine/harness.h"
#include "engine/memory/prefix.h"

namespace outrider::harness {
namespace {

using Prefixes = OnDevice;
OUTRIDER_ON_EACH_DEVICE(Prefixes);

// The pocket model's snapshot is a little over 1.5 MiB.
constexpr std::size_t kSnapshotBytes = 1700 << 10;

EngineOptions without_cache(EngineOptions options) {
  options.prefix_device_bytes = options.prefix_host_bytes = 0;
  return options;
}

std::size_t snapshot_bytes(EngineOptions options) {
  options.prefix_host_bytes.reset();
  const MemoryPlan plan = Engine(kPocket, options).memory_plan();
  return plan.prefix_host / plan.host_snapshots;
}

int cached(Engine& engine, const std::vector<TokenId>& prompt, std::vector<int> branch_points = {}) {
  Request request = greedy(prompt, 1);
  request.branch_points = std::move(branch_points);
  return generate(engine, request).summary.cached_tokens;
}

TEST_P(Prefixes, AHitGivesTheBitsAndDraftsOfAColdRun) {
  EngineOptions three = options();
  three.speculation.draft_tokens = 3;
  Engine cold(kPocket, without_cache(three));
  three.prefix_device_bytes = kSnapshotBytes;
  Engine engine(kPocket, three);
  const auto expect_hit = [&](const Request& request, int length) {
    const Reply expected = generate(cold, request);
    const Reply reply = generate(engine, request);
    EXPECT_EQ(expected.summary.cached_tokens, 0);
    EXPECT_EQ(reply.summary.cached_tokens, length);
    EXPECT_EQ(reply.bits(), expected.bits());
    EXPECT_EQ(reply.summary.speculation.total.accepted, expected.summary.speculation.total.accepted);
  };
  expect_hit(greedy(cases()[12].prompt, 30), 0);
  expect_hit(sampled(cases()[13].prompt, 30, 1), 384);
  // On a GPU, this moves the first snapshot to the host.
  expect_hit(greedy(random_tokens(320, 1), 4), 0);
  expect_hit(greedy(cases()[12].prompt, 30), 384);
  expect_hit(greedy(random_tokens(320, 1), 4), 256);
  engine.clear_prefix_cache();
  EXPECT_EQ(cached(engine, cases()[12].prompt), 0);
}

TEST_P(Prefixes, AreSharedOnlyWithinAScope) {
  Engine engine(kPocket, options());
  const auto cached_in = [&](const std::string& scope) {
    Request request = greedy(random_tokens(300, 1), 1);
    request.cache_scope = scope;
    return generate(engine, request).summary.cached_tokens;
  };
  for (const int expected : {0, 256}) {
    for (const char* scope : {"", "a", "b"}) EXPECT_EQ(cached_in(scope), expected) << scope;
  }
}

TEST_P(Prefixes, SnapshotsAreKeptAtBranchPointsAndWherePromptsParted) {
  Engine engine(kPocket, options());
  const std::vector<TokenId> system = random_tokens(300, 1);
  EXPECT_EQ(cached(engine, system + random_tokens(100, 2), {300}), 0);
  EXPECT_EQ(cached(engine, system + random_tokens(100, 3)), 256);

  const std::vector<TokenId> unmarked = random_tokens(330, 4);
  EXPECT_EQ(cached(engine, unmarked + random_tokens(100, 5)), 0);
  EXPECT_EQ(cached(engine, unmarked + random_tokens(100, 6)), 0);
  EXPECT_EQ(cached(engine, unmarked + random_tokens(100, 7)), 320);
}

TEST_P(Prefixes, PromptsThatArriveTogetherReadTheirCommonPartOnce) {
  Engine engine(kPocket, options());
  std::vector<std::unique_ptr<Pending>> burst;
  // Submitted from the engine's thread, they all arrive between two rounds.
  Pending(engine, greedy({1}, 8), [&](RequestId, const Reply&) {
    for (int i = static_cast<int>(burst.size()); i < 4; ++i) {
      burst.push_back(std::make_unique<Pending>(engine, greedy(random_tokens(330, 9) + random_tokens(70, i), 4)));
    }
  }).wait();
  std::vector<Reply> replies;
  replies.reserve(burst.size());
  for (const auto& pending : burst) replies.push_back(pending->wait());
  EXPECT_EQ(engine.stats().cached_tokens, 3 * 320);
  engine.clear_prefix_cache();
  EXPECT_EQ(replies[3].bits(), generate(engine, greedy(random_tokens(330, 9) + random_tokens(70, 3), 4)).bits());
}

TEST_P(Prefixes, TheOldestConversationGoesWhenSnapshotsOrPagesRunOut) {
  EngineOptions few_snapshots = options();
  few_snapshots.prefix_device_bytes = 0;
  few_snapshots.prefix_host_bytes = 2 * kSnapshotBytes;
  EngineOptions few_pages = options();
  few_pages.context_tokens = few_pages.cache_tokens = 640;
  // There is room for three snapshots, and none on the host for pages.
  const bool on_gpu = GetParam() == DeviceChoice::Cuda;
  few_pages.prefix_host_bytes = on_gpu ? 0 : 3 * snapshot_bytes(options());
  for (const EngineOptions& bounded : {few_snapshots, few_pages}) {
    Engine engine(kPocket, bounded);
    EXPECT_EQ(cached(engine, random_tokens(260, 1)), 0);
    EXPECT_EQ(cached(engine, random_tokens(260, 2)), 0);
    EXPECT_EQ(cached(engine, random_tokens(260, 1)), 256);
    EXPECT_EQ(cached(engine, random_tokens(260, 3)), 0);
    EXPECT_EQ(cached(engine, random_tokens(260, 1)), 256);
    EXPECT_EQ(cached(engine, random_tokens(260, 2)), 0);
  }
}

// Agents that share a system prompt, each on a thread of its own. Gives all their replies, by agent and turn.
std::vector<Reply> run_agents(Engine& engine, int agents, int turns) {
  std::vector<Reply> replies(static_cast<std::size_t>(agents) * turns);
  std::vector<std::jthread> threads;
  threads.reserve(agents);
  for (int agent = 0; agent < agents; ++agent) {
    threads.emplace_back([&, agent] {
      std::vector<TokenId> history = random_tokens(320, 0);
      for (int turn = 0; turn < turns; ++turn) {
        history = history + random_tokens(70 + 13 * ((agent + turn) % 4), 1 + 100 * agent + turn);
        const Reply& reply = replies[agent * turns + turn] = generate(engine, sampled(history, 12, turn));
        history = history + reply.ids();
      }
    });
  }
  threads.clear();
  return replies;
}

int tokens_read(const std::vector<Reply>& replies) {
  int read = 0;
  for (const Reply& reply : replies) read += reply.summary.prompt_tokens - reply.summary.cached_tokens;
  return read;
}

TEST_P(Prefixes, AgentsThatExceedTheCacheResumeFromHostMemory) {
  Engine ample(kPocket, options());
  const std::vector<Reply> expected = run_agents(ample, 8, 4);
  EngineOptions small = options();
  small.cache_tokens = 1280;  // of the 3,800 that they come to
  small.prefix_device_bytes = 3 * kSnapshotBytes;
  small.prefix_host_bytes = 40 * kSnapshotBytes;
  Engine engine(kPocket, small);
  const std::vector<Reply> replies = run_agents(engine, 8, 4);
  for (std::size_t i = 0; i < replies.size(); ++i) EXPECT_EQ(replies[i].bits(), expected[i].bits()) << i;
  EXPECT_LE(tokens_read(replies), 1.3 * tokens_read(expected));
  RecordProperty("ample", tokens_read(expected));
  RecordProperty("small", tokens_read(replies));
}

// Entries are dropped, fetched and copied out at once, while requests are paused and cancelled.
TEST_P(Prefixes, EveryTierBeingShortChangesNoBit) {
  const auto request = [](int kind) {
    return sampled(random_tokens(256, kind % 2) + random_tokens(10 + 64 * (kind % 3), 10 + kind), 90, kind);
  };
  Engine cold(kPocket, without_cache(options()));
  std::array<Reply, 5> expected;
  for (int kind = 0; kind < std::ssize(expected); ++kind) expected[kind] = generate(cold, request(kind));
  EngineOptions tight = options();
  tight.context_tokens = 512;
  tight.cache_tokens = 768;
  tight.prefix_device_bytes = kSnapshotBytes;
  tight.prefix_host_bytes = (GetParam() == DeviceChoice::Cuda ? 3 : 6) * kSnapshotBytes;
  Engine engine(kPocket, tight);
  std::vector<std::jthread> clients;
  clients.reserve(4);
  for (int client = 0; client < 4; ++client) {
    clients.emplace_back([&, client] {
      std::minstd_rand random(client + 1);
      for (int i = 0; i < 6; ++i) {
        const int kind = static_cast<int>(random() % expected.size());
        Pending pending(engine, request(kind));
        if (random() % 4 == 0) {
          std::this_thread::sleep_for(std::chrono::milliseconds(random() % 20));
          engine.cancel(pending.id());
        }
        const Reply& reply = pending.wait();
        if (reply.summary.reason == FinishReason::Cancelled) continue;
        EXPECT_EQ(reply.bits(), expected[kind].bits()) << reply.summary.error;
      }
    });
  }
  clients.clear();
  EXPECT_GT(engine.stats().cached_tokens, 0);
  EXPECT_EQ(generate(engine, greedy(random_tokens(500, 7), 12)).summary.reason, FinishReason::Length);
}

TEST(Prefix, AgreesOnlyUpToTheFirstImageThatDiffers) {
  const std::vector<TokenId> tokens(200, 7);
  const std::vector<ImageKey> two{{10, 20, {1}}, {100, 50, {2}}};
  const std::vector<ImageKey> other{{10, 20, {1}}, {100, 50, {3}}};
  const Prefix prefix{tokens, "", two};
  EXPECT_EQ(prefix.shared_with(prefix), 200);
  EXPECT_EQ(prefix.shared_with({tokens, "", other}), 100);
  EXPECT_EQ(prefix.first(128).shared_with(prefix), 128);
  EXPECT_EQ(prefix.first(128).shared_with({tokens, "", other}), 100);
  EXPECT_EQ(prefix.first(64).shared_with({tokens, "", other}), 64);
  EXPECT_EQ(prefix.shared_with({tokens, "", std::span(two).first(1)}), 100);
  EXPECT_EQ((Prefix{tokens, "", {}}.shared_with(prefix)), 10);
}

TEST_P(Prefixes, EachTurnOfAToolLoopReadsOnlyWhatIsNew) {
  EngineOptions bounded = options();
  bounded.context_tokens = 24000;
  bounded.max_requests = 1;
  bounded.prefix_host_bytes = 4 * kSnapshotBytes;
  Engine engine(kPocket, bounded);
  std::vector<TokenId> history = random_tokens(engine.on_gpu() ? 20000 : 1000, 0);
  std::size_t previous_prompt = 0;
  for (int turn = 0; turn < 20; ++turn) {
    const Reply reply = generate(engine, greedy(history, 8));
    EXPECT_GE(reply.summary.cached_tokens + 64, previous_prompt) << "turn " << turn;
    previous_prompt = history.size();
    history = history + reply.ids() + random_tokens(10 + 2 * turn, 1 + turn);
    generate(engine, greedy(random_tokens(engine.on_gpu() ? 300 : 70, 100 + turn), 2));
  }
  const Reply last = generate(engine, greedy(history, 8));
  engine.clear_prefix_cache();
  EXPECT_EQ(last.bits(), generate(engine, greedy(history, 8)).bits());
}

}  // namespace
}  // namespace outrider::harness

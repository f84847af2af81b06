// What an engine does on a card that rounds otherwise, has little shared memory, or has a display and its watchdog.
#include "cards.h"

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "engine/harness.h"
#include "engine/headroom_watch.h"
#include "engine/startup/loaded_model.h"
#include "engine/startup/self_check.h"
#include "engine/stopwatch.h"
#include "model/test_models.h"
#include "ops/cpu/open.h"
#include "ops/cuda/cards.h"
#include "ops/faulty_device.h"

namespace outrider::harness {
namespace {

using testing::HasSubstr;

// From so many rows on, its projections take the same weights as FP32. That changes nothing but the roundings.
class UnevenDevice final : public FaultyDevice {
 public:
  UnevenDevice(std::unique_ptr<ops::Device> device, int rows) : UnevenDevice(*device, device, rows) {}

  ops::StepId run(const ops::BoundStep& step, int program, const std::function<void()>& operators) override {
    is_large_ = std::ssize(step.rows) >= rows_;
    return FaultyDevice::run(step, program, operators);
  }
  using FaultyDevice::apply;
  void apply(const ops::Project& op) override { is_large_ ? FaultyDevice::apply(op) : sound_.apply(op); }

 private:
  UnevenDevice(ops::Device& sound, std::unique_ptr<ops::Device>& owner, int rows)
      : FaultyDevice(std::move(owner), "Project", 0), sound_(sound), rows_(rows) {}

  ops::Device& sound_;
  int rows_;
  bool is_large_ = false;
};

using SelfCheck = OnDevice;
OUTRIDER_ON_EACH_DEVICE(SelfCheck);

TEST_P(SelfCheck, CatchesAScheduleThatRoundsOtherwise) {
  const auto check_with_fault_from = [](int rows) {
    std::vector<std::string> notes;
    UnevenDevice device(open_device(options(), notes), rows);
    Model model(Checkpoint(kPocket), device,
                {.max_prefill_rows = 64, .max_tree_rows = 64, .max_draws = 64, .mtp = false});
    check_same_bits(model, device);
  };
  EXPECT_NO_THROW(check_with_fault_from(65));
  EXPECT_THAT([&] { check_with_fault_from(5); }, testing::ThrowsMessage<std::runtime_error>(HasSubstr("of 8 rows")));
  EXPECT_THAT([&] { check_with_fault_from(64); }, testing::ThrowsMessage<std::runtime_error>(HasSubstr("of 64 rows")));
}

class CrowdedDevice final : public FaultyDevice {
 public:
  CrowdedDevice() : FaultyDevice(ops::open_cpu({.threads = 1}), "", 0) {}
  [[nodiscard]] ops::MemoryInfo memory() const override { return info; }

  ops::MemoryInfo info{.free = 1 << 30, .display = 1};
};

TEST(Headroom, WarnsOnceEachTimeThatOtherProgramsTakeIt) {
  CrowdedDevice device;
  HeadroomWatch watch;
  auto now = HeadroomWatch::Clock::now();
  const auto warns_with = [&](std::size_t free, int seconds_later) {
    device.info.free = free;
    return watch.look(device, now += std::chrono::seconds(seconds_later)).has_value();
  };
  EXPECT_FALSE(warns_with(1 << 30, 0));
  EXPECT_FALSE(warns_with(0, 1)) << "it is too soon to ask again";
  EXPECT_TRUE(warns_with(0, 10));
  EXPECT_FALSE(warns_with(0, 10));
  EXPECT_FALSE(warns_with(1 << 30, 10));
  EXPECT_TRUE(warns_with(1 << 20, 10));
  device.info.display = 0;
  EXPECT_FALSE(HeadroomWatch().look(device, now));
}

using OtherCards = OnDevice;
INSTANTIATE_TEST_SUITE_P(, OtherCards, testing::Values(DeviceChoice::Cuda), device_label);

TEST_P(OtherCards, TakeFewerRowsOfExpertsThatOverrunTheirSharedMemory) {
  const ScopedStandIn card;
  ops::stand_in = kCards.front().stand_in;
  GgufModel model = as_gguf({.name = "wide", .experts = 512, .expert_width = 32});
  model.values.at("qwen35moe.expert_used_count") = 10;
  for (auto& [name, tensor] : model.tensors) {
    if (!name.ends_with("gate_exps.weight") && !name.ends_with("up_exps.weight")) continue;
    constexpr std::size_t kBlockBytes = 210;
    tensor.type = "Q6_K";
    tensor.bytes.resize(kBlockBytes * 512 * 32);
    for (std::size_t end = kBlockBytes; end <= tensor.bytes.size(); end += kBlockBytes) {
      tensor.bytes.replace(end - 2, 2, "\x01\x01");  // a small FP16 scale
    }
  }
  const TemporaryFolder folder;
  EngineOptions roomy = options();
  roomy.token_count = 0;
  roomy.max_requests = 32;
  roomy.speculation.draft_tokens = 15;
  Engine engine(model.write(folder.path()), roomy);
  EXPECT_EQ(engine.memory_plan().max_requests, 32);
  const Request request = greedy(std::vector<TokenId>(40, 5), 24);
  const Reply alone = generate(engine, request);
  ASSERT_EQ(alone.summary.reason, FinishReason::Length);
  for (const Reply& reply : generate_together(engine, std::vector(32, request))) EXPECT_EQ(reply.bits(), alone.bits());
}

constexpr std::chrono::microseconds kStall{1'800'000};  // longer than a kernel waits under a watchdog

// Stops all of this process's threads for a while, as Ctrl-Z and `fg` would.
void suspend() {
  const pid_t own = getpid();
  const pid_t helper = fork();
  if (helper == 0) {
    kill(own, SIGSTOP);
    usleep(kStall.count());
    kill(own, SIGCONT);
    _exit(0);
  }
  waitpid(helper, nullptr, 0);
}

// A suspension seldom falls where a kernel waits for the CPU. With the engine's thread spared, one is sure to.
void stall_threads_but(pid_t spared) {
  std::signal(SIGUSR1, [](int) { usleep(kStall.count()); });
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    const pid_t thread = std::stoi(task.path().filename());
    if (thread != spared && thread != gettid()) tgkill(getpid(), thread, SIGUSR1);
  }
}

// This runs in a process of its own, whose standard error tells what happened.
void decode_with_a_stalled_host(EngineOptions options, bool watchdog) {
  ops::stand_in = ops::stand_in.value_or(ops::StandIn{});
  ops::stand_in->display = watchdog;
  ops::stand_in->wsl = false;
  options.expert_cache_bytes = 0;
  options.speculation.drafters = DrafterChoice::Off;
  {
    Engine engine(kPocket, options);
    const Request request = greedy(cases()[6].prompt, 40);
    pid_t engine_thread = 0;
    const Reply expected = Pending(engine, request, [&](RequestId, const Reply&) { engine_thread = gettid(); }).wait();
    const auto suspend_once = [](RequestId, const Reply& reply) {
      if (reply.tokens.size() == 10) suspend();
    };
    bool same = watchdog || Pending(engine, request, suspend_once).wait().bits() == expected.bits();
    // A CPU that was found too slow gets no job for a while, so it may take several stalls.
    const std::int64_t before = engine.stats().experts_on_cpu;
    for (int stall = 0; stall < 8 && !engine.failure() && (watchdog || engine.stats().experts_on_cpu == before);
         ++stall) {
      stall_threads_but(engine_thread);
      for (const Stopwatch watch; watch.seconds() < 1 && !engine.failure();) {
        same = generate(engine, request).bits() == expected.bits() && same;
      }
    }
    std::cerr << engine.failure().value_or(same ? "the same text" : "another text") << '\n';
  }
  std::exit(0);
}

TEST_P(OtherCards, WithoutAWatchdogOutlastAStalledHost) {
  const ScopedStandIn card;
  const std::optional<ops::StandIn> asked = std::exchange(ops::stand_in, std::nullopt);
  if (ops::list_cards().front().watchdog) GTEST_SKIP() << "this card has a watchdog";
  ops::stand_in = asked;
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(decode_with_a_stalled_host(options(), false), testing::ExitedWithCode(0), "the same text");
}

// The kernel traps, so this also shows that an engine survives its GPU for long enough to tell the cause.
TEST_P(OtherCards, WithAWatchdogEndCleanlyAndSayWhy) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(decode_with_a_stalled_host(options(), true), testing::ExitedWithCode(0),
              "has failed: a kernel waited too long");
}

}  // namespace
}  // namespace outrider::harness

// The expert cache's policy, simulated on the host.
#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "engine/harness.h"
#include "model/model.h"
#include "ops/cpu/open.h"
#include "ops/faulty_device.h"
#include "ops/offload/cache_policy.h"
#include "ops/offload/refills.h"

namespace outrider::harness {
namespace {

// One layer of a GPU's cache, with the number of an expert in place of its weights.
class SimulatedLayer {
 public:
  SimulatedLayer(int experts, int kept, float cpu_share = 0)
      : experts_(experts), kept_(kept), cpu_share_(cpu_share), contents_(experts, -1) {
    std::iota(contents_.begin(), contents_.begin() + kept, 0);
    for (int expert = 0; expert < experts; ++expert) plan_.states[expert] = {0, expert < kept ? expert : ops::kNoSlot};
  }

  // `chosen` has each row's experts, and `predicted` those that were expected, the likeliest first.
  void step(const std::vector<int>& chosen, int rows, const std::vector<int>& predicted = {}) {
    plan_.choices = {};
    for (const int expert : chosen) ++plan_.choices[expert];
    const std::vector<ops::HeadStart> starts = head_starts(predicted);
    int misses = 0;
    int staged = 0;
    for (int i = 0; i < experts_; ++i) {
      if (!plan_.rate(i, rows, starts[i], for_good_)) continue;
      ++misses;
      staged += starts[i] == ops::HeadStart::MostlyStaged ? 1 : 0;
    }
    const int fetched = steps_apart_ > 0 ? 0
                                         : ops::fetched_among(misses, cpu_share_, static_cast<float>(staged),
                                                              predicted.empty() ? 1 : staged);
    for (int i = 0; i < experts_; ++i) plan_.sort(i, experts_);
    for (int i = 0; i < fetched; ++i) plan_.place(i, experts_, kept_);
    std::fill(contents_.begin() + kept_, contents_.end(), -1);
    for (int i = 0; i < fetched; ++i) contents_.at(plan_.slots[plan_.expert_at(i)]) = plan_.expert_at(i);
    int on_cpu = 0;
    for (const int expert : std::set(chosen.begin(), chosen.end())) {
      const int slot = plan_.slots[expert];
      ASSERT_TRUE(slot == ops::kNoSlot || contents_.at(slot) == expert);
      ASSERT_FALSE(slot == ops::kNoSlot && starts[expert] == ops::HeadStart::MostlyStaged);
      on_cpu += slot == ops::kNoSlot ? 1 : 0;
      ++needed_;
    }
    ASSERT_EQ(on_cpu, misses - fetched);
    misses_ += misses;
    if (steps_apart_ > 0 && ++steps_ % steps_apart_ == 0) exchange();
    for (int expert = 0; expert < for_good_; ++expert) ASSERT_EQ(plan_.states[expert].slot, expert);
  }

  // The GPU leaves every miss to the CPU, and the host makes one exchange after so many steps.
  void leave_to_the_host(int steps_apart, int for_good) {
    steps_apart_ = steps_apart;
    for_good_ = for_good;
  }

  // Since the last call.
  double hit_rate() { return 1 - std::exchange(misses_, 0) / std::exchange(needed_, 0); }

 private:
  void exchange() {
    const auto states = std::span(plan_.states).first(experts_);
    if (const std::optional<ops::Refill> refill = ops::best_exchange(states, for_good_)) {
      EXPECT_TRUE(ops::still_applies(*refill, states));
      ops::empty_slots(states, refill->slot, refill->slot + 1);
      EXPECT_FALSE(ops::still_applies(*refill, states));
      states[refill->expert].slot = refill->slot;
      contents_.at(refill->slot) = refill->expert;
    }
  }

  // The bus has time for one.
  [[nodiscard]] std::vector<ops::HeadStart> head_starts(const std::vector<int>& predicted) const {
    ops::Prediction prediction{};
    for (const int expert : predicted) {
      if (plan_.states[expert].slot == ops::kNoSlot) prediction.add(expert, true);
    }
    std::vector starts(experts_, ops::HeadStart::None);
    for (int i = 0; i < prediction.warmed_count; ++i) starts[prediction.warmed[i]] = ops::HeadStart::Cpu;
    if (prediction.staged_count > 0) starts[prediction.staged[0]] = ops::HeadStart::MostlyStaged;
    return starts;
  }

  int experts_;
  int kept_;
  float cpu_share_;
  int steps_apart_ = 0;
  int steps_ = 0;
  int for_good_ = 0;
  std::vector<int> contents_;
  ops::CachePlan plan_{};
  double needed_ = 0;
  double misses_ = 0;
};

// 8 of 256 experts for each row. The n-th most popular has a weight of n to the power of -skew.
class Router {
 public:
  Router(double skew, int seed) : random_(seed) {
    std::vector<double> weights;
    for (int n = 1; n <= 256; ++n) weights.push_back(std::pow(n, -skew));
    std::ranges::shuffle(weights, random_);
    pick_ = {weights.begin(), weights.end()};
  }

  double run(SimulatedLayer& layer, int steps, int rows = 1, bool predicting = false) {
    for (int step = 0; step < steps; ++step) {
      std::vector<int> chosen;
      for (int row = 0; row < rows; ++row) {
        std::set<int> own;
        while (own.size() < 8) own.insert(pick_(random_));
        chosen.insert(chosen.end(), own.begin(), own.end());
      }
      std::vector<int> predicted = predicting ? chosen : std::vector<int>();
      std::ranges::shuffle(predicted, random_);
      layer.step(chosen, rows, predicted);
    }
    return layer.hit_rate();
  }

 private:
  std::mt19937 random_;
  std::discrete_distribution<int> pick_;
};

TEST(ExpertPolicy, EveryChosenExpertIsInItsSlot) {
  for (const int kept : {0, 1, 7, 100, 255, 256}) {
    SimulatedLayer layer(256, kept, kept % 2 == 0 ? 0 : 0.7F);
    for (const int rows : {1, 700, 3, 16, 1, 64}) Router(rows % 2, rows).run(layer, rows > 16 ? 2 : 20, rows);
    EXPECT_NEAR(Router(0, 1).run(layer, 200), kept / 256.0, 0.05);
  }
}

TEST(ExpertPolicy, FollowsSkewedTrafficAndOutlastsAPrompt) {
  SimulatedLayer layer(256, 64, 0.5F);
  for (const int topic : {1, 2}) {
    Router router(1, topic);
    router.run(layer, 100);
    EXPECT_GT(router.run(layer, 300), 0.62);
    Router(0, 3).run(layer, 1, 4096);
    EXPECT_GT(router.run(layer, 20), 0.6);
  }
}

TEST(ExpertPolicy, FollowsSkewedTrafficWhenOnlyStagedPredictionsCrossTheBus) {
  SimulatedLayer layer(256, 64, 1);
  for (const int topic : {1, 2}) {
    Router router(1, topic);
    router.run(layer, 200, 1, true);
    const double hit_rate = router.run(layer, 300, 1, true);
    RecordProperty("hit_percent", static_cast<int>(100 * hit_rate));
    EXPECT_GT(hit_rate, 0.6);
  }
}

TEST(ExpertPolicy, TheHostsFewExchangesFollowSkewedTraffic) {
  SimulatedLayer layer(256, 64);
  layer.leave_to_the_host(16, 0);
  Router router(1, 1);
  router.run(layer, 600);
  const double hit_rate = router.run(layer, 200);
  RecordProperty("hit_percent", static_cast<int>(100 * hit_rate));
  EXPECT_GT(hit_rate, 0.58);
}

TEST(ExpertPolicy, ExpertsWithoutAHostCopyKeepTheirSlots) {
  for (const int steps_apart : {0, 1}) {
    SimulatedLayer layer(256, 64);
    layer.leave_to_the_host(steps_apart, 40);
    EXPECT_GT(Router(1, 1).run(layer, 150), 0.4);
  }
}

// Times are in experts that the bus could have fetched, each about 16 polls. Here waiting for the CPU is a plain
// loss, which the policy leans towards because a real bus stages predictions meanwhile.
TEST(ExpertPolicy, SharesMissesAlmostAsWellAsOneWhoKnowsTheSpeeds) {
  std::mt19937 random(1);
  float share = ops::kFirstCpuShare;
  for (const double cpu_time : {0.8, 0.3, 100.0, 3.0}) {
    double taken = 0;
    double best = 0;
    for (int layer = 0; layer < 20'000; ++layer) {
      const int misses = std::binomial_distribution(8, 0.67)(random);
      const auto time = [&](int fetched) { return std::max<double>(fetched, (misses - fetched) * cpu_time); };
      const int fetched = ops::fetched_among(misses, share, 0, 1);
      const int polls = static_cast<int>(std::ceil(16 * (time(fetched) - fetched)));
      share = fetched < misses ? ops::share_after_cpu_job(share, polls) : ops::share_after_no_cpu_job(share);
      taken += time(fetched);
      double least = misses;
      for (int other = 1; other < misses; ++other) least = std::min(least, time(other));
      best += least;
    }
    EXPECT_LT(taken, 1.1 * best) << cpu_time;
  }
}

// The CPU, which shows each Experts operator's choices to a simulated cache.
class WatchedDevice : public FaultyDevice {
 public:
  static constexpr int kKept = 2;

  WatchedDevice() : FaultyDevice(ops::open_cpu({.threads = 1}), "", 0) {}

  using FaultyDevice::apply;
  void apply(const ops::Experts& op) override {
    const std::vector<int> chosen = choices(op.router, op);
    const std::vector<int> predicted = op.router.data == predicted_router_ ? predicted_ : std::vector<int>();
    layers.try_emplace(op.router.data, op.router.rows, kKept).first->second.step(chosen, 1, predicted);
    predictions += static_cast<double>(predicted.size());
    for (const int expert : predicted) right_predictions += static_cast<double>(std::ranges::count(chosen, expert));

    auto next = std::ranges::find(routers_, op.router.data, &ops::Matrix::data);
    if (next == routers_.end()) next = routers_.insert(next, op.router);
    predicted_router_ = ++next != routers_.end() ? next->data : nullptr;
    if (predicted_router_ != nullptr) predicted_ = choices(*next, op);
    FaultyDevice::apply(op);
  }

  std::map<const std::byte*, SimulatedLayer> layers;
  double predictions = 0;
  double right_predictions = 0;

 private:
  std::vector<int> choices(const ops::Matrix& router, const ops::Experts& op) {
    std::vector<float> logits(router.rows);
    apply(ops::Project{.in = op.residual.normed, .matrices = {router}, .out = logits.data()});
    std::vector<int> chosen(logits.size());
    std::iota(chosen.begin(), chosen.end(), 0);
    std::ranges::sort(chosen, std::greater(), [&](int expert) { return logits[expert]; });
    chosen.resize(op.active);
    return chosen;
  }

  std::vector<ops::Matrix> routers_;
  const std::byte* predicted_router_ = nullptr;
  std::vector<int> predicted_;
};

TEST(ExpertPolicy, BeatsItsShareOnATrainedRouter) {
  WatchedDevice device;
  Model model(Checkpoint(kPocket), device, {.max_prefill_rows = 1, .max_tree_rows = 1, .max_draws = 1, .mtp = false});
  const std::vector<TokenId> text = cases()[0].prompt + tokenizer().encode(cases()[0].text);
  std::vector<std::int32_t> pages(text.size() / ops::kPageTokens + 1);
  std::iota(pages.begin(), pages.end(), 0);
  const ops::Buffer cache = device.allocate(pages.size() * model.page_bytes());
  const ops::Buffer state = device.allocate(model.state_bytes());
  const ops::Buffer pending = device.allocate(model.pending_bytes());
  constexpr std::array<std::uint8_t, 1> kRoot{};
  ops::HandleTable& handles = model.handles();
  const SequenceHandles memory{handles.add(cache.get()), handles.add(reinterpret_cast<std::byte*>(pages.data())),
                               handles.add(state.get()), handles.add(pending.get())};
  for (int i = 0; i < std::ssize(text); ++i) {
    StepBuilder builder;
    builder.add_sequence(memory, i, std::span(kRoot).first(i > 0 ? 1 : 0));
    builder.add_row(text[i]);
    model.run(builder.step());
  }
  double hit_rate = 0;
  for (auto& [router, layer] : device.layers) hit_rate += layer.hit_rate() / static_cast<double>(device.layers.size());
  RecordProperty("hit_percent", static_cast<int>(100 * hit_rate));
  EXPECT_GT(hit_rate, 1.1 * WatchedDevice::kKept / model.config().experts);
  const double right = device.right_predictions / device.predictions;
  RecordProperty("right_prediction_percent", static_cast<int>(100 * right));
  EXPECT_GT(right, 1.5 * model.config().active_experts / model.config().experts);
}

}  // namespace
}  // namespace outrider::harness

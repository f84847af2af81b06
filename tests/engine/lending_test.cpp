// KV cache pages that share their memory with weights, on the CPU. Bytes that are not numbers stand in for the weights.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "engine/harness.h"
#include "engine/scheduler.h"
#include "ops/cpu/open.h"

namespace outrider::harness {
namespace {

constexpr int kPages = 8;

// The weights come and go a page at a time.
class Weights final : public ops::PageSpace {
 public:
  Weights(ops::Device& device, std::size_t page_bytes)
      : page_bytes_(page_bytes), block_(device.allocate(kPages * page_bytes)) {
    std::memset(start(), kNotANumber, kPages * page_bytes);
  }

  [[nodiscard]] std::byte* start() const override { return block_.get(); }
  [[nodiscard]] std::size_t room() const override { return pages * page_bytes_; }
  void give_way(std::size_t bytes) override {
    for (; room() < bytes; ++pages) {
      EXPECT_EQ(std::count(start() + room(), start() + room() + page_bytes_, std::byte{kNotANumber}), page_bytes_);
      std::memset(start() + room(), 0, page_bytes_);
    }
  }
  [[nodiscard]] std::optional<std::size_t> room_after_taking_back() const override {
    return pages > 0 ? std::optional(room() - page_bytes_) : std::nullopt;
  }
  void take_back() override {
    --pages;
    std::memset(start() + room(), kNotANumber, page_bytes_);
  }

  int pages = 0;  // that the weights have given up

 private:
  static constexpr int kNotANumber = 0xff;

  std::size_t page_bytes_;
  ops::Buffer block_;
};

class Rig {
 public:
  explicit Rig(bool shares, std::size_t host_bytes = 0)
      : plan_{.context_tokens = kPages * ops::kPageTokens,
              .max_requests = 2,
              .cache_tokens = kPages * ops::kPageTokens,
              .device_snapshots = 4,
              .prefix_host = host_bytes},
        residency_(model_, *device_, plan_, layout_, nullptr, shares ? &weights_ : nullptr) {}

  std::vector<Reply> run(const std::vector<Request>& requests) {
    std::vector<Reply> replies(requests.size());
    for (std::size_t i = 0; i < requests.size(); ++i) {
      const auto listener = [&reply = replies[i]](const Update& update) {
        reply.tokens.insert(reply.tokens.end(), update.tokens.begin(), update.tokens.end());
        reply.summary = update.summary.value_or(reply.summary);
      };
      scheduler_.add(std::make_unique<Sequence>(i, requests[i], listener, plan_.context_tokens, 0));
    }
    while (!scheduler_.idle()) scheduler_.advance();
    return replies;
  }

  [[nodiscard]] int pages_taken() const { return weights_.pages; }

 private:
  std::unique_ptr<ops::Device> device_ = ops::open_cpu({.threads = 1});
  Model model_{Checkpoint(kPocket), *device_, {.max_prefill_rows = 256, .max_tree_rows = 32, .mtp = false}};
  RequestStateLayout layout_{{.state = model_.state_bytes(), .pending = model_.pending_bytes(), .pending_layers = 1},
                             false,
                             0,
                             kPages * ops::kPageTokens};
  MemoryPlan plan_;
  Weights weights_{*device_, model_.page_bytes()};
  EngineStats stats_;
  Masks masks_{model_, *device_};
  Speculator speculator_{model_, *device_, {DrafterChoice::Off}, stats_, spec::load_drafters(model_, *device_)};
  Residency residency_;
  Scheduler scheduler_{model_,      *device_, plan_,  residency_,
                       speculator_, masks_,   stats_, [](const EngineStats&, int) {}};
};

TEST(Lending, AnIdlePrefixMakesWayForWeightsOnlyIfTheHostCanTakeIt) {
  const Request long_prompt = greedy(random_tokens(260, 1), 4);
  const Request long_reply = greedy(random_tokens(8, 2), 160);
  Rig apart(false);
  const std::vector<Reply> expected = apart.run({long_prompt, long_reply});
  for (const std::size_t host_mebibytes : {0, 16}) {
    SCOPED_TRACE(host_mebibytes);
    Rig rig(true, host_mebibytes << 20);
    EXPECT_EQ(rig.run({long_prompt})[0].bits(), expected[0].bits());
    EXPECT_EQ(rig.pages_taken(), 5);
    // Its pages begin beyond the prefix's four, so they must move if the weights are to come back.
    EXPECT_EQ(rig.run({long_reply})[0].bits(), expected[1].bits());
    EXPECT_EQ(rig.pages_taken(), host_mebibytes > 0 ? 4 : 7);
    const Reply again = rig.run({long_prompt})[0];
    EXPECT_EQ(again.summary.cached_tokens, 256);
    EXPECT_EQ(again.bits(), expected[0].bits());
  }
}

TEST(Lending, CachedPagesMoveWithTheRequestThatSharesThem) {
  const Request first = greedy(random_tokens(62, 3), 6);
  const Request second = greedy(random_tokens(130, 4), 12);
  Rig apart(false);
  Rig rig(true);
  for (const std::vector<Request>& group : {std::vector{first, second}, {second}}) {
    const std::vector<Reply> expected = apart.run(group);
    const std::vector<Reply> replies = rig.run(group);
    EXPECT_EQ(replies.back().bits(), expected.back().bits());
    EXPECT_EQ(replies.back().summary.cached_tokens, group.size() == 1 ? 128 : 0);
    EXPECT_EQ(rig.pages_taken(), 4);
  }
}

}  // namespace
}  // namespace outrider::harness

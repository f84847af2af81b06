#include "model/streamed_weights.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <utility>

#include "model/sequence.h"
#include "model/test_models.h"

namespace outrider {
namespace {

// A copy spoils its place at once and ends as late as it may, so that either missing wait gives other logits.
class SlowestCopies final : public ops::CopyStream {
 public:
  void copy(int buffer, std::byte* to, std::span<const std::byte> from) override {
    std::fill_n(to, from.size(), std::byte{0x3c});
    running_[buffer].emplace_back(to, from);
  }
  void acquire(int buffer) override {
    for (const auto& [to, from] : std::exchange(running_[buffer], {})) std::ranges::copy(from, to);
  }
  void release(int /*buffer*/) override {}

 private:
  std::array<std::vector<std::pair<std::byte*, std::span<const std::byte>>>, kBuffers> running_;
};

class Streamed : public DeviceTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { open_device(GetParam()); }

  std::unique_ptr<ops::CopyStream> copies() {
    auto* streams = dynamic_cast<ops::CopyStreams*>(device_.get());
    return streams != nullptr ? streams->open_copy_stream() : std::make_unique<SlowestCopies>();
  }

  Rows converse(Model& model, const std::function<void()>& between_steps) {
    Tokens tokens(76);
    std::iota(tokens.begin(), tokens.end(), 3);
    Sequence sequence(model, *device_);
    Rows rows = sequence.prompt(std::span(tokens).first(64));
    for (int first = 64; first < std::ssize(tokens); first += 2) {
      between_steps();
      std::ranges::move(sequence.decode(std::span(tokens).subspan(first, 2)), std::back_inserter(rows));
    }
    return rows;
  }

  TemporaryFolder folder_;
};

TEST_P(Streamed, WeightsGiveTheSameBitsAsTheyGiveWayAndComeBack) {
  TestModel shape = test_model("dense");
  shape.layers = 8;
  const Checkpoint checkpoint(as_gguf(shape).write(folder_.path()));
  Rows expected;
  {
    Model resident(checkpoint, *device_, kTestOptions);
    expected = converse(resident, [] {});
  }
  ModelOptions options = kTestOptions;
  options.stream = true;
  const StreamPlan plan = Model::sizes(checkpoint, *device_, options).streamed;
  const std::size_t all = plan.levels().front().held;
  const std::size_t least = plan.levels().back().held;
  ASSERT_LT(least, all / 2);

  for (const std::size_t bytes : {all, all * 2 / 3 / 256 * 256}) {
    open_device(GetParam());
    Model model(checkpoint, *device_, options);
    const std::size_t pages = bytes - least;
    StreamedWeights& weights = model.load_streamed(bytes, pages, copies());
    EXPECT_EQ(weights.all_resident(), bytes == all);
    const std::size_t first_room = weights.room();
    std::set<std::size_t> streamed;
    int step = 0;
    const Rows rows = converse(model, [&] {
      ++step;
      if (step == 2 || step == 4) {
        const std::size_t wanted = pages / 4 * step;
        weights.give_way(wanted);
        ASSERT_GE(weights.room(), wanted);
        std::vector<std::byte> room(weights.room());
        device_->download(room, weights.start());
        EXPECT_EQ(std::ranges::count(room, std::byte{0}), std::ssize(room));
      }
      if (step == 5) weights.take_back();
      while (step == 6 && weights.room_after_taking_back()) weights.take_back();
      streamed.insert(weights.streamed_bytes());
    });
    EXPECT_TRUE(rows == expected) << bytes;
    EXPECT_EQ(streamed.size(), 4);
    EXPECT_EQ(weights.room(), first_room);
  }
}

INSTANTIATE_TEST_SUITE_P(, Streamed, testing::Values("cpu", "cuda"), [](const auto& test) { return test.param; });

TEST(StreamPlan, SkipsWhatFreesNothingAndSpreadsTheLayers) {
  std::vector<StreamPlan::Entry> entries;
  for (int role = 0; role < 2; ++role) {
    for (const int layer : spread_layers(64)) entries.push_back({layer, 256});
  }
  const StreamPlan plan(entries);
  EXPECT_EQ(plan.levels()[1].streamed, 3);
  EXPECT_EQ(plan.levels().back().held, 4 * 256);
  EXPECT_EQ(plan.levels()[plan.first_within(100 * 256)].streamed, 30);
  EXPECT_EQ(plan.levels()[plan.first_within(65 * 256)].streamed, 67);

  std::vector<int> first = spread_layers(64);
  first.resize(8);
  std::ranges::sort(first);
  std::adjacent_difference(first.begin(), first.end(), first.begin());
  EXPECT_LE(std::ranges::max(first), 16);
}

}  // namespace
}  // namespace outrider

// What goes wrong inside the model or the device must fail requests, and no more of them than it has to.
#include <gmock/gmock.h>

#include "engine/harness.h"
#include "engine/scheduler.h"
#include "model/test_models.h"
#include "ops/cpu/open.h"
#include "ops/faulty_device.h"

namespace outrider::harness {
namespace {

using testing::HasSubstr;

using Failures = OnDevice;
OUTRIDER_ON_EACH_DEVICE(Failures);

TEST_P(Failures, LogitsThatAreNotFiniteFailOnlyTheirRequest) {
  constexpr TokenId kBroken = 7;
  const TestModel& shape = test_model("moe");
  GgufModel model = as_gguf(shape);
  FileTensor& table = model.tensors.at("token_embd.weight");
  const std::size_t row_bytes = table.bytes.size() / shape.vocabulary;
  table.bytes.replace(kBroken * row_bytes, 4, "\xff\xff\xff\xff");  // NaN in any float type
  const TemporaryFolder folder;
  Engine engine(model.write(folder.path()), options());

  Request sound = greedy({1, 2, 3}, 8);
  sound.sampling.logit_bias = {{kBroken, -1000}};
  const Reply before = generate(engine, sound);
  ASSERT_EQ(before.summary.reason, FinishReason::Length);

  std::vector<TokenId> prompt(100, 5);
  prompt[20] = kBroken;
  Request while_decoding = greedy({1, 2, 3}, 8);
  while_decoding.sampling.logit_bias = {{kBroken, 1000}};
  for (const auto& [request, tokens] :
       {std::pair{greedy(prompt, 8), 0}, {sampled(prompt, 8, 1), 0}, {while_decoding, 1}}) {
    const Reply reply = generate(engine, request);
    EXPECT_EQ(reply.summary.reason, FinishReason::Failed);
    EXPECT_THAT(reply.summary.error, HasSubstr("not finite"));
    EXPECT_EQ(reply.tokens.size(), tokens);
    EXPECT_EQ(generate(engine, sound).bits(), before.bits()) << "it gets the pages of the request that failed";
  }
  EXPECT_FALSE(engine.failure());
}

class LosableDevice final : public FaultyDevice {
 public:
  LosableDevice() : FaultyDevice(ops::open_cpu({.threads = 1}), "", 0) {}

  std::span<const ops::Drawn> wait() override {
    if (errors_left > 0) {
      --errors_left;
      throw std::runtime_error("an illegal memory access");
    }
    return FaultyDevice::wait();
  }

  int errors_left = 0;
};

TEST(LostDevice, FailsEveryRequestWhileAPassingErrorDoesNot) {
  LosableDevice device;
  Model model(Checkpoint(kPocket), device, {.max_prefill_rows = 64, .max_tree_rows = 16, .mtp = false});
  const RequestStateLayout layout({.state = model.state_bytes(), .pending = model.pending_bytes(), .pending_layers = 1},
                                  false, 0, 128);
  const MemoryPlan plan{.context_tokens = 128, .max_requests = 1, .cache_tokens = 128};
  EngineStats stats;
  Masks masks(model, device);
  Speculator speculator(model, device, {DrafterChoice::Off}, stats, spec::load_drafters(model, device));
  Residency residency(model, device, plan, layout);
  Scheduler scheduler(model, device, plan, residency, speculator, masks, stats, [](const EngineStats&, int) {});
  const auto errors_of_two = [&](int errors) {
    std::vector<std::string> found;
    const auto listener = [&](const Update& update) {
      if (update.summary) found.push_back(update.summary->error);
    };
    for (int id = 0; id < 2; ++id) scheduler.add(std::make_unique<Sequence>(id, greedy({1, 2}, 4), listener, 128, 0));
    device.errors_left = errors;
    while (!scheduler.idle()) scheduler.advance();
    return found;
  };
  EXPECT_THAT(errors_of_two(1), testing::ElementsAre(HasSubstr("illegal"), ""));
  EXPECT_FALSE(scheduler.failure());
  EXPECT_THAT(errors_of_two(1000), testing::ElementsAre(HasSubstr("illegal"), HasSubstr("has failed")));
  EXPECT_THAT(scheduler.failure().value_or(""), HasSubstr("an illegal memory access"));
}

}  // namespace
}  // namespace outrider::harness

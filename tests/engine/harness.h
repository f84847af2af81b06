// Runs requests on the pocket model, on each device.
#pragma once

#include <gtest/gtest.h>

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "text/tokenizer.h"

namespace outrider::harness {

inline constexpr const char* kPocket = "tests/data/pocket/pocket-Q4_K_M.gguf";
inline constexpr const char* kPocketQwen4 = "tests/data/pocket/qwen4";

struct Case {
  std::vector<TokenId> prompt;
  std::string text;
  int rounds_at_depth_3 = 0;
  int rounds_at_depth_7 = 0;  // if the file has them
};

const Tokenizer& tokenizer();
std::vector<Case> read_cases(const std::string& path);
const std::vector<Case>& cases();
TokenId end_of_turn();
std::vector<TokenId> random_tokens(int count, int seed);
std::vector<TokenId> operator+(std::vector<TokenId> a, const std::vector<TokenId>& b);

// Both ask for log-probabilities, so that comparing replies compares bits.
Request greedy(std::vector<TokenId> prompt, int max_tokens);
Request sampled(std::vector<TokenId> prompt, int max_tokens, std::uint64_t seed);

struct Reply {
  std::vector<GeneratedToken> prompt_scores;
  std::vector<GeneratedToken> tokens;
  Summary summary;

  [[nodiscard]] std::vector<TokenId> ids() const;
  // Every token and the bits of every log-probability.
  [[nodiscard]] std::vector<std::uint32_t> bits() const;
};

// A submitted request. It must outlive its summary.
class Pending {
 public:
  // `on_update` runs on the engine's thread, with the reply so far.
  Pending(Engine& engine, Request request, std::function<void(RequestId, const Reply&)> on_update = {});
  const Reply& wait();
  [[nodiscard]] RequestId id() const { return id_; }

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  bool has_summary_ = false;
  Reply reply_;
  RequestId id_ = 0;
};

Reply generate(Engine& engine, Request request);
std::vector<Reply> generate_together(Engine& engine, const std::vector<Request>& requests);

class OnDevice : public testing::TestWithParam<DeviceChoice> {
 protected:
  void SetUp() override;
  [[nodiscard]] static EngineOptions options();
};

std::string device_label(const testing::TestParamInfo<DeviceChoice>& info);

#define OUTRIDER_ON_EACH_DEVICE(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(DeviceChoice::Cpu, DeviceChoice::Cuda), device_label)

}  // namespace outrider::harness

// What the 8-bit and 4-bit caches do to the trained model's predictions.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "model/sequence.h"
#include "text/tokenizer.h"

namespace outrider {
namespace {

std::vector<double> log_softmax(std::span<const float> logits) {
  const double best = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - best);
  std::vector<double> out(logits.begin(), logits.end());
  for (double& value : out) value -= best + std::log(total);
  return out;
}

class QuantisedCache : public DeviceTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { open_device(GetParam()); }

  // At each token of the cases' answers.
  Rows predictions(ops::CacheType type) {
    const Checkpoint checkpoint("tests/data/pocket/pocket-Q4_K_M.gguf");
    const Tokenizer tokenizer(read_vocabulary(*checkpoint.gguf()));
    ModelOptions options = kTestOptions;
    options.cache_type = type;
    open_device(GetParam());
    Model model(checkpoint, *device_, options);
    Rows rows;
    for (const nlohmann::json& item : nlohmann::json::parse(std::ifstream("tests/data/pocket/cases.json"))) {
      const Tokens prompt = tokenizer.encode(item.at("prompt").get<std::string>());
      const Tokens tokens = tokenizer.encode(item.at("prompt").get<std::string>() + item.at("text").get<std::string>());
      Sequence sequence(model, *device_);
      for (std::size_t first = 0; first < tokens.size(); first += options.max_prefill_rows) {
        const Rows logits = sequence.prompt(
            std::span(tokens).subspan(first, std::min<std::size_t>(options.max_prefill_rows, tokens.size() - first)));
        for (std::size_t i = 0; i < logits.size(); ++i) {
          if (first + i >= prompt.size()) rows.push_back(logits[i]);
        }
      }
    }
    return rows;
  }
};

INSTANTIATE_TEST_SUITE_P(, QuantisedCache, testing::Values("cpu", "cuda"), [](const auto& test) { return test.param; });

TEST_P(QuantisedCache, DivergesLittleFromFp16) {
  const Rows exact = predictions(ops::CacheType::F16);
  const auto mean_divergence = [&](const char* name, ops::CacheType type) {
    const Rows rounded = predictions(type);
    double mean = 0;
    double largest = 0;
    for (std::size_t row = 0; row < exact.size(); ++row) {
      const std::vector<double> p = log_softmax(exact[row]);
      const std::vector<double> q = log_softmax(rounded[row]);
      double divergence = 0;
      for (std::size_t i = 0; i < p.size(); ++i) divergence += std::exp(p[i]) * (p[i] - q[i]);
      mean += divergence / static_cast<double>(exact.size());
      largest = std::max(largest, divergence);
    }
    fmt::print("{}: KL divergence over {} tokens: mean {:.2g}, largest {:.2g} nats\n", name, exact.size(), mean,
               largest);
    return mean;
  };
  const double eight_bits = mean_divergence("q8_0", ops::CacheType::Q8);
  const double four_bits = mean_divergence("q4_0", ops::CacheType::Q4);
  EXPECT_GT(eight_bits, 0);
  EXPECT_LT(eight_bits, 1e-3);
  EXPECT_GT(four_bits, eight_bits);
  EXPECT_LT(four_bits, 2e-2);
}

}  // namespace
}  // namespace outrider

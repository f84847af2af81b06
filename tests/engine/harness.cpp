#include "engine/harness.h"

#include <bit>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "gpu.h"
#include "model/checkpoint/checkpoint.h"

namespace outrider::harness {

const Tokenizer& tokenizer() {
  static const Tokenizer kTokenizer(read_vocabulary(*Checkpoint(kPocket).gguf()));
  return kTokenizer;
}

std::vector<Case> read_cases(const std::string& path) {
  std::vector<Case> all;
  for (const auto& item : nlohmann::json::parse(std::ifstream(path))) {
    all.push_back({tokenizer().encode(item["prompt"].get<std::string>()), item["text"], item["rounds_at_depth_3"],
                   item.value("rounds_at_depth_7", 0)});
  }
  return all;
}

const std::vector<Case>& cases() {
  static const std::vector<Case> kCases = read_cases("tests/data/pocket/cases.json");
  return kCases;
}

TokenId end_of_turn() { return tokenizer().find_added("<|im_end|>").value(); }

std::vector<TokenId> random_tokens(int count, int seed) {
  std::mt19937 random(seed);
  std::vector<TokenId> tokens(count);
  for (TokenId& token : tokens) token = static_cast<TokenId>(300 + random() % 3000);
  return tokens;
}

std::vector<TokenId> operator+(std::vector<TokenId> a, const std::vector<TokenId>& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Request greedy(std::vector<TokenId> prompt, int max_tokens) {
  return {.prompt = std::move(prompt), .sampling = {.temperature = 0}, .max_tokens = max_tokens, .top_logprobs = 2};
}

Request sampled(std::vector<TokenId> prompt, int max_tokens, std::uint64_t seed) {
  Request request = greedy(std::move(prompt), max_tokens);
  request.sampling = {.temperature = 0.9F, .top_k = 40, .top_p = 0.95F, .seed = seed};
  return request;
}

std::vector<TokenId> Reply::ids() const {
  std::vector<TokenId> ids;
  ids.reserve(tokens.size());
  for (const GeneratedToken& token : tokens) ids.push_back(token.token);
  return ids;
}

std::vector<std::uint32_t> Reply::bits() const {
  std::vector<std::uint32_t> bits;
  const auto add = [&](TokenId token, float logprob) {
    bits.push_back(token);
    bits.push_back(std::bit_cast<std::uint32_t>(logprob));
  };
  for (const GeneratedToken& token : tokens) {
    add(token.token, token.logprob);
    for (const TokenLogprob& other : token.alternatives) add(other.token, other.logprob);
  }
  return bits;
}

Pending::Pending(Engine& engine, Request request, std::function<void(RequestId, const Reply&)> on_update) {
  const std::scoped_lock submitting(mutex_);
  id_ = engine.submit(std::move(request), [this, on_update = std::move(on_update)](Update update) {
    const std::scoped_lock lock(mutex_);
    EXPECT_FALSE(has_summary_);
    reply_.prompt_scores.insert(reply_.prompt_scores.end(), update.prompt_scores.begin(), update.prompt_scores.end());
    reply_.tokens.insert(reply_.tokens.end(), update.tokens.begin(), update.tokens.end());
    if (update.summary) {
      reply_.summary = std::move(*update.summary);
      has_summary_ = true;
      ended_.notify_one();
    } else if (on_update) {
      on_update(id_, reply_);
    }
  });
}

const Reply& Pending::wait() {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [this] { return has_summary_; });
  return reply_;
}

Reply generate(Engine& engine, Request request) { return Pending(engine, std::move(request)).wait(); }

std::vector<Reply> generate_together(Engine& engine, const std::vector<Request>& requests) {
  std::vector<std::unique_ptr<Pending>> pending;
  pending.reserve(requests.size());
  for (const Request& request : requests) pending.push_back(std::make_unique<Pending>(engine, request));
  std::vector<Reply> replies;
  replies.reserve(requests.size());
  for (const auto& one : pending) replies.push_back(one->wait());
  return replies;
}

void OnDevice::SetUp() {
  if (GetParam() == DeviceChoice::Cuda) open_gpu_or_skip();
}

// The pocket model is too small to gain from threads, and tests run side by side.
EngineOptions OnDevice::options() {
  return {.device = GetParam(), .threads = 1, .context_tokens = 1024, .token_count = tokenizer().size()};
}

std::string device_label(const testing::TestParamInfo<DeviceChoice>& info) {
  return info.param == DeviceChoice::Cpu ? "cpu" : "cuda";
}

}  // namespace outrider::harness

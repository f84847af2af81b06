#include "engine/sequence.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/prompt_images.h"

namespace outrider {
namespace {

constexpr float kLeastTemperature = 1e-5F;  // below it, scaled scores could overflow
constexpr float kLargestAdjustment = 1e6F;

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

bool within(float value, float low, float high) { return value >= low && value <= high; }

GeneratedToken to_generated(const ops::Drawn& drawn, int top_logprobs) {
  GeneratedToken token{.token = drawn.token, .logprob = top_logprobs >= 0 ? drawn.logprob : 0};
  token.alternatives.resize(std::max(0, top_logprobs));
  for (int i = 0; i < top_logprobs; ++i) token.alternatives[i] = {drawn.top_tokens[i], drawn.top_logprobs[i]};
  return token;
}

}  // namespace

void check_request(const Request& request, int context_tokens, int vocabulary) {
  require(!request.prompt.empty(), "the prompt is empty");
  if (std::ssize(request.prompt) >= context_tokens) {
    throw PromptTooLong(fmt::format("the prompt has {} tokens, which leaves no room for a reply in a context of {}",
                                    request.prompt.size(), context_tokens));
  }
  const auto check_token = [&](TokenId token, const char* field) {
    if (token >= 0 && token < vocabulary) return;
    throw std::invalid_argument(
        fmt::format("{} has the token {}, but the model's ids run from 0 to {}", field, token, vocabulary - 1));
  };
  for (const TokenId token : request.prompt) check_token(token, "the prompt");
  const Sampling& sampling = request.sampling;
  for (const auto& [token, bias] : sampling.logit_bias) {
    check_token(token, "logit_bias");
    require(!std::isnan(bias), "logit_bias must hold numbers");
  }
  require(std::isfinite(sampling.temperature) && sampling.temperature >= 0, "temperature must be 0 or more");
  require(sampling.top_k >= 0, "top_k must be 0 or more");
  require(within(sampling.top_p, 0, 1), "top_p must be from 0 to 1");
  require(within(sampling.min_p, 0, 1), "min_p must be from 0 to 1");
  require(within(sampling.presence_penalty, -100, 100), "presence_penalty must be from -100 to 100");
  require(within(sampling.frequency_penalty, -100, 100), "frequency_penalty must be from -100 to 100");
  require(within(sampling.repetition_penalty, 0.01F, 100), "repetition_penalty must be from 0.01 to 100");
  require(request.max_tokens.value_or(0) >= 0, "max_tokens must be 0 or more");
  const int alternatives = request.top_logprobs.value_or(0);
  require(alternatives >= 0 && alternatives <= ops::kMaxTopLogprobs, "top_logprobs must be from 0 to 20");
}

Sequence::Sequence(RequestId id, Request request, Generator::Listener listener, int context_tokens, int vocabulary)
    : id_(id), request_(std::move(request)), image_keys_(image_keys(request_.images)), listener_(std::move(listener)) {
  text_.tokens = std::exchange(request_.prompt, {});
  summary_.prompt_tokens = text_.size();
  max_length_ = text_.size() + std::min(request_.max_tokens.value_or(context_tokens), context_tokens - text_.size());

  const Sampling& sampling = request_.sampling;
  text_.draw = {.seed = sampling.seed,
                .temperature = sampling.temperature < kLeastTemperature ? 0 : sampling.temperature,
                .top_k = sampling.top_k,
                .top_p = sampling.top_p,
                .min_p = sampling.min_p,
                .presence_penalty = sampling.presence_penalty,
                .frequency_penalty = sampling.frequency_penalty,
                .repetition_penalty = sampling.repetition_penalty,
                .top_logprobs = request_.top_logprobs.value_or(-1)};
  if (sampling.presence_penalty != 0 || sampling.frequency_penalty != 0 || sampling.repetition_penalty != 1 ||
      !sampling.logit_bias.empty()) {
    priors_.resize(vocabulary);
    for (const TokenId token : text_.tokens) priors_[token].in_prompt = 1;
    for (const auto& [token, bias] : sampling.logit_bias) {
      priors_[token].bias = std::clamp(bias, -kLargestAdjustment, kLargestAdjustment);
    }
  }
}

bool Sequence::stops_at(TokenId token) const {
  return std::ranges::find(request_.stop_tokens, token) != request_.stop_tokens.end();
}

// The last token is always run, since its row gives the first draw. Scores need all the rows.
Prefix Sequence::reusable_prefix() const { return prompt().first(request_.score_prompt ? 0 : prompt_tokens() - 1); }

void Sequence::start(ops::Device& device) {
  text_.memory = memory.handles();
  text_.memory.rope_offset = rope_offset_after(request_.images);
  if (!priors_.empty()) text_.draw.priors = memory.state().priors_handle;
  if (std::exchange(started_, true)) return;
  summary_.queue_seconds = phase_.lap();
  if (!priors_.empty()) device.upload(memory.state().priors, std::as_bytes(std::span(priors_)));
}

bool Sequence::check_finite(const ops::Drawn& drawn) {
  poisoned_ = poisoned_ || !drawn.finite;
  if (poisoned_) fail("the model's logits are not finite: its file may be damaged, or an activation overflowed");
  return !poisoned_;
}

void Sequence::score_prompt_token(const ops::Drawn& drawn) {
  if (!check_finite(drawn)) return;
  update_.prompt_scores.push_back(to_generated(drawn, std::max(0, text_.draw.top_logprobs)));
}

void Sequence::end_prefill() {
  summary_.prompt_seconds = phase_.lap();
  if (tokens_left() == 0) end(FinishReason::Length);
}

void Sequence::emit(const ops::Drawn& drawn, bool drafted, ops::Device& device) {
  if (!check_finite(drawn)) return;
  text_.tokens.push_back(drawn.token);
  update_.tokens.push_back(to_generated(drawn, text_.draw.top_logprobs));
  update_.tokens.back().drafted = drafted;
  ++summary_.generated_tokens;
  if (stops_at(drawn.token)) {
    end(FinishReason::Stop);
  } else if (tokens_left() == 0) {
    end(FinishReason::Length);
  } else if (!priors_.empty()) {
    ops::TokenPrior& prior = priors_[drawn.token];
    // Only the frequency penalty tells a second time from the first.
    if (++prior.generated == 1 || text_.draw.frequency_penalty != 0) {
      device.upload(memory.state().priors + drawn.token * sizeof(prior), std::as_bytes(std::span(&prior, 1)));
    }
  }
}

void Sequence::accept(std::span<const ops::Row> rows, std::span<const ops::Drawn> drawn, ops::Device& device) {
  path_length_ = 0;
  for (int row = 0; row < std::ssize(rows);) {
    const ops::Drawn& own = drawn[row];
    path_[path_length_++] = static_cast<std::uint8_t>(row);
    const int parent = row++;
    while (row < std::ssize(rows) && (rows[row].parent != parent || rows[row].token != own.token)) ++row;
    emit(own, row < std::ssize(rows), device);
  }
}

void Sequence::constrain(TokenId token) const {
  if (!ended() && !request_.constraint->accept(token)) {
    throw std::runtime_error("the constraint refused a token that its mask allowed");
  }
}

void Sequence::end(FinishReason reason, const std::string& error) {
  if (std::exchange(ended_, true)) return;
  summary_.reason = reason;
  summary_.error = error;
}

void Sequence::summarise(SpeculationReport report) {
  summary_.speculation = std::move(report);
  summary_.cached_tokens = memory.cached_tokens();
  double& before_decoding = started_ ? summary_.prompt_seconds : summary_.queue_seconds;
  (prefill_left() == 0 ? summary_.decode_seconds : before_decoding) = phase_.lap();
  update_.summary = summary_;
}

void Sequence::deliver() {
  if (!listener_ || (update_.tokens.empty() && update_.prompt_scores.empty() && !update_.summary)) return;
  try {
    listener_(std::exchange(update_, {}));
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

}  // namespace outrider

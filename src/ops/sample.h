#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "ops/handle.h"
#include "ops/portable.h"

namespace outrider::ops {

inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int kMaxRecentTokens = 16;
inline constexpr int kRunnersUp = 3;

// What a request knows about one token id.
struct TokenPrior {
  float bias = 0;
  std::uint32_t generated : 31 = 0;
  std::uint32_t in_prompt : 1 = 0;
};

// One token to choose. In this order:
//   score = adjusted_logit(); tokens that `allowed` leaves out are dropped (one must remain)
//   temperature 0 takes the best score, the lowest column on a tie; otherwise score /= temperature, and then
//   top_k keeps scores at or above the k-th best
//   top_p keeps a score if the probability of strictly better ones, among those top_k kept, is below top_p
//   min_p keeps probabilities of at least min_p times the best
//   the best score + gumbel_noise(seed, position, token) wins. The best score is never dropped.
template <template <class> class Ref>
struct BasicDraw {
  std::int32_t row = 0;
  std::int32_t position = 0;  // of the token being chosen
  std::uint64_t seed = 0;
  float temperature = 0;
  std::int32_t top_k = 0;  // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  std::int32_t top_logprobs = -1;      // -1 asks for no log-probabilities
  Ref<const TokenPrior> priors{};      // by token id; null turns bias and penalties off
  Ref<const std::uint32_t> allowed{};  // bit t % 32 of word t / 32; null allows all
  std::int32_t recent_count = 0;       // generated tokens that `priors` does not count yet
  std::array<std::int32_t, kMaxRecentTokens> recent{};
  bool runners_up = false;        // asks for Drawn::runners_up
  Ref<std::int32_t> token_out{};  // unless null, Sample also stores the token here, for a later Row::token_in
};
using Draw = BasicDraw<ByHandle>;
using BoundDraw = BasicDraw<ByPointer>;

struct RunnerUp {
  std::int32_t token = 0;
  float confidence = 0;  // 0 if too few tokens were in the race
};

struct Drawn {
  std::int32_t token = 0;
  bool finite = true;  // Sample found all the logits finite; otherwise the token means nothing
  // The winner's softmax share of the scores it was chosen by, noise included: a drafter's confidence.
  float confidence = 0;
  // Who came next in the same race, best first, the lower column on a tie. Shares below 1e-4 may be left out.
  std::array<RunnerUp, kRunnersUp> runners_up{};
  // From the logits as the model gave them, best first, the lower column on a tie.
  float logprob = 0;
  std::array<std::int32_t, kMaxTopLogprobs> top_tokens{};
  std::array<float, kMaxTopLogprobs> top_logprobs{};
};

// Makes each draw of the step.
struct Sample {
  const float* logits = nullptr;  // [draws, stride]
  int stride = 0;
  int columns = 0;                       // later columns are padding
  const std::int32_t* tokens = nullptr;  // the token of each column, or -1 for none; null means the column itself
};

OUTRIDER_PORTABLE float adjusted_logit(const BoundDraw& draw, std::int32_t token, float logit) {
  if (draw.priors == nullptr) return logit;
  const TokenPrior prior = draw.priors[token];
  std::uint32_t generated = prior.generated;
  for (int i = 0; i < draw.recent_count; ++i) generated += draw.recent[i] == token ? 1 : 0;
  if (generated > 0 || prior.in_prompt != 0) {
    logit = logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
  }
  if (generated > 0) logit -= fmaf(draw.frequency_penalty, static_cast<float>(generated), draw.presence_penalty);
  return logit + prior.bias;
}

OUTRIDER_PORTABLE std::uint64_t mix_bits(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// No two noises differ by more, so a score this far behind the best cannot win.
inline constexpr float kNoiseRange = 26.0F;

// Uniform between 0 and 1. The smaller it is, the larger the noise.
OUTRIDER_PORTABLE float noise_tail(std::uint64_t seed, std::int32_t position, std::int32_t token) {
  const std::uint64_t key = (static_cast<std::uint64_t>(position) << 32) | static_cast<std::uint32_t>(token);
  const auto bits = static_cast<std::uint32_t>(mix_bits(mix_bits(seed + 0x9e3779b97f4a7c15ULL) ^ mix_bits(key)) >> 32);
  // Floats are densest near zero, and that end decides how often a rare token wins.
  return fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1.0F - 0x1p-24F);
}

OUTRIDER_PORTABLE float gumbel_noise(std::uint64_t seed, std::int32_t position, std::int32_t token) {
  return -logf(-log1pf(-noise_tail(seed, position, token)));
}

}  // namespace outrider::ops

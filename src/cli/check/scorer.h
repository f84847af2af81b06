#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "engine/startup/loaded_model.h"

namespace outrider::cli {

// A log-probability for each token of the vocabulary.
using Logprobs = std::vector<float>;

struct Reading {
  ops::StepKind kind = ops::StepKind::Prefill;
  // From this token on, RoPE's positions are later by `gap`, as if so many tokens lay in between.
  std::size_t gap_start = 0;
  int gap = 0;
  // Gets the prediction that follows each token but the last.
  std::function<void(std::size_t index, Logprobs&& prediction)> visit;
};

// A model, placed as the engine would place it, that reads a text and gives whole distributions. Requests cannot.
class Scorer {
 public:
  static constexpr int kMaxTokens = 4096;

  Scorer(const Checkpoint& checkpoint, const EngineOptions& options, bool with_mtp = false);

  // Minus the log-probability of each token; 0 for the first. Throws if a logit is not finite.
  std::vector<double> losses(std::span<const TokenId> tokens, const Reading& reading = {});
  std::vector<Logprobs> predictions(std::span<const TokenId> tokens);
  // After each token from the second page on: 1 if MTP's first greedy draft is the model's own choice, and else 0.
  std::vector<double> accepted_drafts(std::span<const TokenId> tokens);

 private:
  ops::Handle allocate(std::size_t bytes, std::size_t count = 1);
  void clear_state();

  std::vector<std::string> notes_;
  LoadedModel loaded_;
  std::vector<ops::Buffer> buffers_;
  SequenceHandles memory_;
};

}  // namespace outrider::cli

#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/generator.h"
#include "engine/memory/prefix.h"
#include "engine/memory/request_memory.h"
#include "engine/request_speculation.h"
#include "engine/stopwatch.h"
#include "ops/device.h"
#include "spec/drafters/drafter.h"

namespace outrider {

// How far a request's prefill has come. Only Prefill changes it.
class PrefillProgress {
  friend class Prefill;
  friend class Sequence;

  // A prompt length at which to keep a snapshot.
  struct Cut {
    int position = 0;
    bool fork = false;  // several conversations are likely to part here
  };

  int end_ = 0;                           // of the last chunk
  std::optional<std::vector<Cut>> cuts_;  // still ahead, the nearest last; planned before the first chunk
};

// A request inside the engine: its text and its reply. Only the engine's thread touches it once it is queued.
class Sequence {
 public:
  Sequence(RequestId id, Request request, Generator::Listener listener, int context_tokens, int vocabulary);

  [[nodiscard]] RequestId id() const { return id_; }
  // Its prompt has moved to the text.
  [[nodiscard]] const Request& request() const { return request_; }
  [[nodiscard]] const spec::Text& text() const { return text_; }
  [[nodiscard]] int prompt_tokens() const { return summary_.prompt_tokens; }
  [[nodiscard]] Prefix prompt() const {
    return {std::span(text_.tokens).first(prompt_tokens()), request_.cache_scope, image_keys_};
  }
  // The part of the prompt that may come from the prefix cache.
  [[nodiscard]] Prefix reusable_prefix() const;
  [[nodiscard]] int prefilled() const { return std::max(memory.cached_tokens(), prefill.end_); }
  [[nodiscard]] int prefill_left() const { return prompt_tokens() - prefilled(); }
  [[nodiscard]] int tokens_left() const { return max_length_ - text_.size(); }
  // The KV cache indices that its next round may write.
  [[nodiscard]] int reach() const { return text_.size() + std::min(spec::kMaxDepth, tokens_left()); }
  // The rows that its last tree step accepted, root first.
  [[nodiscard]] std::span<const std::uint8_t> accepted_rows() const { return std::span(path_).first(path_length_); }
  [[nodiscard]] bool stops_at(TokenId token) const;
  [[nodiscard]] bool ended() const { return ended_; }
  [[nodiscard]] bool failed() const { return ended_ && summary_.reason == FinishReason::Failed; }
  // Its logits were not finite, so its KV cache pages may not be either.
  [[nodiscard]] bool poisoned() const { return poisoned_; }
  [[nodiscard]] bool decoding() const { return prefill_left() == 0 && !ended_; }

  // These follow the request through its life, in this order. start() is also called after each pause.
  void start(ops::Device& device);
  void score_prompt_token(const ops::Drawn& drawn);
  void end_prefill();
  // Adds a generated token to the text, the priors and the next update, and ends the request if it is the last.
  // A draw from logits that are not finite fails the request instead.
  void emit(const ops::Drawn& drawn, bool drafted, ops::Device& device);
  // Follows the target's draws down the sequence's rows of a tree step, and emits them for as long as a row holds them.
  void accept(std::span<const ops::Row> rows, std::span<const ops::Drawn> drawn, ops::Device& device);
  // Shows the constraint a token that was drawn under its mask.
  void constrain(TokenId token) const;
  // Only the first call counts.
  void end(FinishReason reason, const std::string& error = {});
  void fail(const std::string& error) { end(FinishReason::Failed, error); }
  void summarise(SpeculationReport report);
  // Gives the listener what is new, if anything.
  void deliver();

  // Each of these has one writer: Residency, Prefill and Speculator.
  RequestMemory memory;
  PrefillProgress prefill;
  RequestSpeculation speculation;

 private:
  bool check_finite(const ops::Drawn& drawn);

  RequestId id_;
  Request request_;
  std::vector<ImageKey> image_keys_;
  Generator::Listener listener_;
  spec::Text text_;
  int max_length_ = 0;                   // of the text
  std::vector<ops::TokenPrior> priors_;  // empty without penalties or bias
  std::array<std::uint8_t, ops::kMaxTreeRows> path_{};
  std::size_t path_length_ = 0;
  Update update_;
  Summary summary_;
  Stopwatch phase_;  // since it was queued, was started or began to decode
  bool started_ = false;
  bool ended_ = false;
  bool poisoned_ = false;
};

// Throws PromptTooLong, or std::invalid_argument naming the field at fault.
void check_request(const Request& request, int context_tokens, int vocabulary);

}  // namespace outrider

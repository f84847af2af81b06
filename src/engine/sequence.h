// A request inside the engine. Only the engine's thread touches it once it is queued.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/generator.h"
#include "engine/speculation_tally.h"
#include "engine/stopwatch.h"
#include "ops/device.h"
#include "spec/drafters/drafter.h"
#include "spec/planner/draft_state.h"

namespace outrider {

// A prompt length at which to keep a snapshot.
struct Cut {
  int position = 0;
  bool fork = false;  // several conversations are likely to part here
};

struct Sequence {
  Sequence(Request from, Generator::Listener to, int context_tokens, int vocabulary);

  [[nodiscard]] bool ended() const { return outcome.has_value(); }
  [[nodiscard]] int unread() const { return summary.prompt_tokens - read; }
  [[nodiscard]] bool decoding() const { return unread() == 0 && !ended(); }
  [[nodiscard]] bool stops_at(TokenId token) const;
  // The cache indices that its next round may write.
  [[nodiscard]] int reach() const;

  // Adds a generated token to the text, the priors and the next update, and ends the request if it is the last.
  void emit(const ops::Drawn& drawn, bool drafted, ops::Device& device);
  // Shows the constraint a token that was drawn under its mask.
  void constrain(TokenId token) const;
  void fail(const std::string& error);

  RequestId id = 0;
  Request request;  // its prompt has moved to the text
  Generator::Listener listener;
  spec::Text text;
  int max_length = 0;  // of the text

  bool admitted = false;
  int read = 0;          // tokens of the prompt
  int replay_count = 0;  // of the last round's rows, those on the accepted path
  std::array<std::uint8_t, ops::kMaxTreeRows> replay{};
  std::optional<std::vector<Cut>> cuts;  // still ahead, the nearest last; planned when reading starts

  std::vector<std::int32_t> pages;
  std::byte* slot = nullptr;
  std::byte* state = nullptr;  // these three are parts of the slot
  std::byte* pending = nullptr;
  std::byte* device_priors = nullptr;
  std::vector<ops::TokenPrior> priors;  // empty without penalties or bias
  std::vector<std::byte> swapped;       // its slot and pages, while it is paused

  std::optional<spec::DraftState> draft_state;  // from its first round
  std::array<std::unique_ptr<spec::Drafter::State>, spec::kSources> drafter_states;
  SpeculationTally tally;

  Update update;
  Summary summary;
  std::optional<FinishReason> outcome;
  Stopwatch phase;  // since it was queued, was admitted or began to decode
};

// Throws PromptTooLong, or std::invalid_argument naming the field at fault.
void check_request(const Request& request, int context_tokens, int vocabulary);

GeneratedToken to_generated(const ops::Drawn& drawn, int top_logprobs);

}  // namespace outrider

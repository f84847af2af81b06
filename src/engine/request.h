// What goes into the engine and what comes out. Everything is in tokens; text is the caller's business.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "text/token.h"

namespace outrider {

namespace vision {
class Image;
class ImageReader;
}  // namespace vision

struct Sampling {
  float temperature = 1;  // 0 is greedy
  int top_k = 0;          // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  std::vector<std::pair<TokenId, float>> logit_bias;
  std::uint64_t seed = 0;
};

enum class SpeculationMode : std::uint8_t { Auto, Always, Never };

// Limits which token may come next. The engine calls it on its own thread, and tries drafts with accept and undo.
class Constraint {
 public:
  Constraint() = default;
  Constraint(const Constraint&) = delete;
  Constraint& operator=(const Constraint&) = delete;
  virtual ~Constraint() = default;

  // Sets bit t % 32 of word t / 32 for each allowed token and clears the rest, or returns false if all are allowed.
  virtual bool fill_mask(std::span<std::uint32_t> mask) = 0;
  // Returns false, and changes nothing, if the token is not allowed.
  virtual bool accept(TokenId token) = 0;
  // Takes back the last accepted tokens, at most 16.
  virtual void undo(int count) = 0;
};

// The image's tokens are placeholders in the prompt, from this index on.
struct PromptImage {
  int first = 0;
  std::shared_ptr<const vision::Image> image;
};

struct Request {
  std::vector<TokenId> prompt;
  Sampling sampling;
  std::optional<int> max_tokens;     // the context's end stops it in any case
  std::vector<TokenId> stop_tokens;  // such a token is delivered, and is the last
  std::optional<int> top_logprobs;   // asks for log-probabilities, with 0 to 20 alternatives
  bool score_prompt = false;         // asks for those of the prompt's tokens too, from the second on
  SpeculationMode speculation = SpeculationMode::Auto;
  std::shared_ptr<Constraint> constraint;
  // Prompt lengths at which a later prompt is likely to part from this one, such as the end of the system turn.
  std::vector<int> branch_points;
  std::string cache_scope;          // requests share cached prefixes only if they have the same
  std::vector<PromptImage> images;  // in order; from Generator::image_reader()
};

struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;
};

struct GeneratedToken {
  TokenId token = 0;
  bool drafted = false;
  float logprob = 0;  // if asked for
  std::vector<TokenLogprob> alternatives;
};

struct DraftCounts {
  std::int64_t drafted = 0;  // verified by the model
  std::int64_t accepted = 0;
};

struct SpeculationReport {
  int rounds = 0;  // after the prompt, which gives the first token
  DraftCounts total;
  std::vector<DraftCounts> by_position;
  std::vector<std::pair<std::string, DraftCounts>> by_drafter;
  // Tokens that ended a round and that the drafter's LM head had left out, so that no draft could have been right.
  int undraftable = 0;
  std::string reason;  // in plain words, whenever nothing was drafted or the request fell back to plain decoding
};

enum class FinishReason : std::uint8_t { Stop, Length, Cancelled, Failed };

struct Summary {
  FinishReason reason = FinishReason::Stop;
  std::string error;  // when it failed
  int prompt_tokens = 0;
  int cached_tokens = 0;  // of the prompt, taken from the prefix cache
  int generated_tokens = 0;
  double queue_seconds = 0;
  double prompt_seconds = 0;
  double decode_seconds = 0;
  SpeculationReport speculation;
};

struct Update {
  std::vector<GeneratedToken> prompt_scores;  // all before the first generated token
  std::vector<GeneratedToken> tokens;
  std::optional<Summary> summary;  // in the last update, which every submitted request gets
};

}  // namespace outrider

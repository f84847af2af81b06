// What a model's makers say about its replies, in generation_config.json or a GGUF's general.sampling keys.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "chat/conversation.h"
#include "engine/request.h"

namespace outrider {

class Checkpoint;

// Each part holds where a request is silent.
struct GenerationConfig {
  std::optional<int> max_tokens;
  std::optional<int> max_length;  // these two count the prompt as well
  int min_length = 0;
  std::vector<std::string> stop;
  TokenRules token_rules;
  std::vector<std::string> notes;  // a line for each setting that would change the output and is not implemented
};

// Also changes the fields of `sampling` that the model states. Throws FileError.
GenerationConfig read_generation_config(const Checkpoint& checkpoint, Sampling& sampling);

// Turns off the samplers that a list of llama.cpp's names or letters for them leaves out. Returns false, and changes
// nothing, if the list has them in an order other than llama.cpp's usual one or the engine's.
bool keep_samplers(std::span<const std::string> names, Sampling& sampling);

bool has_penalties(const Sampling& sampling);
void turn_off_penalties(Sampling& sampling);

}  // namespace outrider

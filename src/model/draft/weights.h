#pragma once

#include <optional>
#include <vector>

#include "model/arena.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "model/forward.h"
#include "ops/drafting.h"

namespace outrider {

// What stands around attention and around the FFN.
struct DraftSublayer {
  const float* norm = nullptr;
  const float* mixer_base = nullptr;  // DFlash2's, [before | after, taps, width]
  ops::Matrix mixer_deltas;
};

// As in LayerWeights, operators have everything but their buffers and their place in a page.
struct DraftLayer {
  DraftSublayer around_attention;
  std::vector<ops::Matrix> attention_in;
  ops::BlockAttention attention;
  ops::Matrix attention_out;
  DraftSublayer around_feed_forward;
  ops::FeedForward feed_forward;
};

struct DraftWeights {
  ops::Matrix fuse;  // of the taps into one state
  const float* context_norm = nullptr;
  ops::Matrix context_in;  // every layer's keys and values once more, for one product
  ops::CacheLayers context;
  std::vector<DraftLayer> layers;
  const float* final_norm = nullptr;
  std::optional<Head> head;
  std::optional<ops::Select> select;
  std::optional<ops::Matrix> features;  // gives Select's factors, or DSpark's confidence logits
};

// With `quantise`, float matrices become Q8_0. Tokens from `token_count` on are never drafted.
DraftWeights load_draft_weights(const DraftCheckpoint& checkpoint, bool quantise, int token_count, Arena& arena);

}  // namespace outrider

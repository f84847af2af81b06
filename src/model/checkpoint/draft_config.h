#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "formats/stored_tensor.h"
#include "model/checkpoint/rope.h"
#include "model/checkpoint/tensor_layout.h"
#include "ops/drafting.h"

namespace outrider {

class Gguf;
class JsonObject;

enum class DraftKind : std::uint8_t { DFlash, DSpark, DFlash2 };

// A block drafter. Its block is the anchor, which is the text's last token, and then mask tokens.
struct DraftConfig {
  DraftKind kind = DraftKind::DFlash;
  int width = 0;
  int feed_forward = 0;
  float epsilon = 0;
  ops::AttentionShape attention;
  Rope rope;
  std::vector<ops::BlockMask> layers;

  std::vector<int> taps;  // the target's layers whose outputs it reads, counted from 0
  int vocabulary = 0;     // of its target; 0 if the file does not say
  int target_layers = 0;  // likewise

  int block_rows = 0;  // at most ops::kMaxTreeRows
  int mask_token = 0;
  bool anchor_draws = false;  // row i drafts the token after its position, not the one at it

  int rank = 0;         // of the Markov head or the selector
  int candidates = 0;   // that they choose among, in each of Select's classes
  int conv_kernel = 0;  // the rows that DFlash2's convolution spans; 0 in the other kinds
  int conv_group = 0;

  [[nodiscard]] std::string_view name() const;
  [[nodiscard]] int first_draw_row() const { return anchor_draws ? 0 : 1; }
  // Gives the rows of a block that yields so many drafts, or as many as it can.
  [[nodiscard]] int rows(int drafts) const { return std::min(block_rows, first_draw_row() + drafts); }
};

// Both throw FileError, naming what is missing, impossible or not supported.
DraftConfig read_draft_config(const Gguf& gguf);
DraftConfig read_draft_config(const JsonObject& file, const StoredTensors& tensors);
// The last two are the rows of its own LM head and the columns of its confidence head, or 0 where it has none.
TensorLayout tensor_layout(const DraftConfig& config, int own_tokens, int confidence_inputs);

}  // namespace outrider

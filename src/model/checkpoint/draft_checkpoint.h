#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <vector>

#include "model/checkpoint/config.h"
#include "model/checkpoint/model_files.h"
#include "ops/drafting.h"

namespace outrider {

enum class DraftKind : std::uint8_t { DFlash, DSpark, DFlash2 };

// A block drafter. Its block is the anchor, which is the text's last token, and then mask tokens.
struct DraftConfig : DecoderConfig {
  DraftKind kind = DraftKind::DFlash;
  std::vector<ops::BlockMask> layers;

  std::vector<int> taps;  // the target's layers whose outputs it reads, counted from 0
  int target_layers = 0;  // 0 if the files do not say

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

// A block drafter's files, mapped and checked against the model that it is to draft for.
class DraftCheckpoint : public ModelFiles {
 public:
  // Throws FileError if anything is missing, corrupt or not supported, or does not fit the target.
  DraftCheckpoint(const std::filesystem::path& location, const ModelConfig& target);

  [[nodiscard]] const DraftConfig& config() const { return config_; }
  // The token of each row of its own LM head. Empty if it uses the target's.
  [[nodiscard]] const std::vector<std::int32_t>& head_tokens() const { return head_tokens_; }

 private:
  void check_fit(const ModelConfig& target);
  void read_head_tokens();

  DraftConfig config_;
  std::vector<std::int32_t> head_tokens_;
};

// Tells whether the files are a block draft's, for whichever model.
bool is_draft(const std::filesystem::path& location);

}  // namespace outrider

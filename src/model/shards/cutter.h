#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "model/checkpoint/config.h"
#include "model/checkpoint/tensor_table.h"
#include "model/shard.h"
#include "ops/tensors.h"

namespace outrider {

inline constexpr std::string_view kDuplicatedKvHeads = "KV heads";

// Says which rows of each tensor a rank has in a tensor split, for a target or a draft. In any other it has them all.
class Cutter {
 public:
  // Throws std::invalid_argument if the shapes do not allow the split. `config` must outlive it.
  Cutter(const DecoderConfig& config, const TensorLayout& layout, const Shard& shard);

  // The rank's own heads.
  [[nodiscard]] ops::AttentionShape attention() const;
  [[nodiscard]] ops::DeltaShape delta() const;

  // It is empty for a tensor that stays whole.
  [[nodiscard]] TensorPart part(Tensor tensor) const;
  [[nodiscard]] ops::MatrixShard shard(Tensor tensor) const;
  [[nodiscard]] std::vector<float> part_of(Tensor tensor, std::vector<float> values) const;
  // For Experts::ranks.
  [[nodiscard]] ops::Collectives* ranks() const { return shard_.cuts_tensors() ? shard_.collectives : nullptr; }
  // What a user would call a matrix that other ranks hold too. It is empty if none does.
  [[nodiscard]] std::string_view duplicate(Tensor tensor) const;

 private:
  [[nodiscard]] int whole_rows(Tensor tensor) const;
  [[nodiscard]] std::vector<IndexRun> value_heads(int first, int head_rows) const;

  const DecoderConfig& config_;
  Dimensions sizes_;
  Shard shard_;
};

// Gives a clause that says why so many ranks cannot share these tensors, or nothing if they can.
std::string why_not_cut(const DecoderConfig& config, const TensorLayout& layout, Split split, int ranks);

}  // namespace outrider

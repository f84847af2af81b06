#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "model/arena.h"
#include "model/checkpoint/tensor_table.h"
#include "model/draft/shortlist.h"
#include "model/forward.h"

namespace outrider {

// The head that drafters share: a shortlist of the target's rows, in Q4_K where that is much smaller. The head is
// most of what a draft reads, and a worse one can only lose drafts.
class DraftHead {
 public:
  // `stored` is the target's head in the checkpoint, which must stay mapped.
  DraftHead(const Head& target, const StoredMatrices& stored, int shortlist_size, Arena& arena);

  [[nodiscard]] const Head& head() const { return head_; }
  void note_tokens(std::span<const TokenId> tokens);

 private:
  // Writes the row of each slot to `rows`, which begins with the row of `first_slot`.
  void convert(std::span<const int> slots, int first_slot, std::span<std::byte> rows) const;
  void write(int first_slot, std::span<const std::byte> rows) const;

  ops::Device& device_;
  MatrixData stored_;
  std::shared_ptr<std::byte[]> assembled_;  // what stored_ points into, if not the checkpoint
  Shortlist shortlist_;
  Head head_;
  std::size_t row_bytes_ = 0;
  std::int32_t* device_tokens_ = nullptr;
  std::vector<std::byte> learned_rows_;  // kept so that a new token costs one row's conversion, not a tile's
};

}  // namespace outrider

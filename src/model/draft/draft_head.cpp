#include "model/draft/draft_head.h"

#include <algorithm>
#include <memory>
#include <span>

#include "model/loader.h"

namespace outrider {
namespace {

WeightType draft_type(const MatrixData& head) {
  const bool fits = head.columns % block_size(WeightType::Q4_K).values == 0;
  const bool is_smaller = row_bytes(WeightType::Q4_K, head.columns) * 9 < row_bytes(head.type, head.columns) * 8;
  return fits && is_smaller ? WeightType::Q4_K : head.type;
}

// It works in chunks, so that the host never holds the whole copy.
void fill(const ops::Matrix& copy, const MatrixData& stored, std::span<const TokenId> tokens, ops::Device& device) {
  constexpr int kChunkRows = 32'768;
  const std::size_t bytes = row_bytes(copy.type, copy.columns);
  // The memory is left unwritten, so that each thread takes its own page faults.
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(std::min(copy.rows, kChunkRows) * bytes);
  for (int first = 0; first < copy.rows; first += kChunkRows) {
    const int rows = std::min(kChunkRows, copy.rows - first);
    const std::span chunk(memory.get(), rows * bytes);
    convert_rows(stored, copy.type, chunk, tokens.subspan(first, rows));
    device.write_matrix(copy, 0, first, {copy.type, rows, copy.columns, chunk});
  }
}

}  // namespace

std::vector<Head> load_draft_heads(const Head& target, const StoredMatrices& stored, const Shortlists& shortlists,
                                   bool whole_copy, Arena& arena) {
  const MatrixData& original = stored.pieces.front();
  const WeightType type = draft_type(original);
  std::vector<Head> heads(shortlists.count(), target);
  if (shortlists.count() == 1 && type == original.type) return heads;

  const int copied = whole_copy && type != original.type ? shortlists.count() : 1;
  std::vector<TokenId> tokens(shortlists.size(copied - 1));
  for (int row = 0; row < std::ssize(tokens); ++row) tokens[row] = shortlists.token_at(row);
  const TokenId* device_tokens = shortlists.count() > 1 ? arena.store(tokens) : nullptr;
  const ops::Matrix copy = arena.take_matrix(type, static_cast<int>(tokens.size()), original.columns);
  if (!arena.is_counting()) fill(copy, original, tokens, arena.device());
  for (int i = 0; i < copied; ++i) {
    heads[i] = {.matrix = copy, .columns = shortlists.size(i), .tokens = device_tokens};
    heads[i].matrix.rows = shortlists.size(i);
  }
  return heads;
}

}  // namespace outrider

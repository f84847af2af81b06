#include "model/draft/draft_head.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <span>

#include "model/loader.h"
#include "ops/shards.h"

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

// Each rank takes kShardUnit rows of the copy in turn, so it has an equal part of every shortlist in its first rows.
void share_copy(std::span<Head> heads, const MatrixData& original, const Shortlists& shortlists, const Shard& shard,
                Arena& arena) {
  const auto tokens_of = [&](int rank, int shortlist) {
    std::vector<TokenId> tokens(ops::part_size(shortlists.size(shortlist), shard.ranks));
    for (int own = 0; own < std::ssize(tokens); ++own) {
      const int row = (own / ops::kShardUnit * shard.ranks + rank) * ops::kShardUnit + own % ops::kShardUnit;
      tokens[own] = row < shortlists.size(shortlist) ? shortlists.token_at(row) : -1;
    }
    return tokens;
  };
  std::vector<TokenId> own = tokens_of(shard.rank, static_cast<int>(heads.size()) - 1);
  std::ranges::replace(own, -1, 0);
  const ops::Matrix copy = arena.take_matrix(draft_type(original), static_cast<int>(own.size()), original.columns);
  if (!arena.is_counting()) fill(copy, original, own, arena.device());
  for (int i = 0; i < std::ssize(heads); ++i) {
    std::vector<TokenId> all;
    for (int rank = 0; rank < shard.ranks; ++rank) std::ranges::copy(tokens_of(rank, i), std::back_inserter(all));
    const int columns = static_cast<int>(all.size());
    heads[i] = {.matrix = copy, .columns = columns, .tokens = arena.store(all)};
    heads[i].matrix.rows = columns / shard.ranks;
    heads[i].matrix.shard = {.whole_rows = columns, .ranks = shard.collectives};
  }
}

}  // namespace

std::vector<Head> load_draft_heads(const Head& target, const StoredMatrices& stored, const Shortlists& shortlists,
                                   bool whole_copy, const Shard& shard, Arena& arena) {
  const MatrixData& original = stored.pieces.front();
  const WeightType type = draft_type(original);
  std::vector<Head> heads(shortlists.count(), target);
  if (shortlists.count() == 1 && type == original.type) return heads;

  const int copied = whole_copy && type != original.type ? shortlists.count() : 1;
  if (shard.cuts_tensors()) {
    share_copy(std::span(heads).first(copied), original, shortlists, shard, arena);
    return heads;
  }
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

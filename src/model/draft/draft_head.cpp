#include "model/draft/draft_head.h"

#include <algorithm>
#include <numeric>

#include "formats/codecs.h"
#include "formats/load_threads.h"

namespace outrider {
namespace {

WeightType draft_type(const MatrixData& head) {
  const bool fits = head.columns % block_size(WeightType::Q4_K).values == 0;
  const bool is_smaller = row_bytes(WeightType::Q4_K, head.columns) * 9 < row_bytes(head.type, head.columns) * 8;
  return fits && is_smaller ? WeightType::Q4_K : head.type;
}

}  // namespace

DraftHead::DraftHead(const Head& target, const StoredMatrices& stored, int shortlist_size, Arena& arena)
    : device_(arena.device()),
      stored_(stored.pieces.front()),
      assembled_(stored.assembled),
      shortlist_(target.columns, shortlist_size),
      head_(target) {
  const WeightType type = draft_type(stored_);
  if (shortlist_.is_complete() && type == stored_.type) return;
  const auto size = static_cast<int>(shortlist_.tokens().size());
  if (!shortlist_.is_complete()) device_tokens_ = arena.store(shortlist_.tokens());
  head_ = {.matrix = arena.take_matrix(type, size, stored_.columns), .columns = size, .tokens = device_tokens_};
  if (arena.is_counting()) return;

  row_bytes_ = row_bytes(type, stored_.columns);
  std::vector<int> slots(size);
  std::iota(slots.begin(), slots.end(), 0);
  // Left unwritten, so that each thread takes its own page faults.
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(size * row_bytes_);
  const std::span rows(memory.get(), size * row_bytes_);
  convert(slots, 0, rows);
  write(0, rows);
  const auto learned = rows.subspan(shortlist_.first_learned() * row_bytes_);
  learned_rows_.assign(learned.begin(), learned.end());
}

void DraftHead::note_tokens(std::span<const TokenId> tokens) {
  const std::vector<int> changed = shortlist_.note(tokens);
  if (changed.empty()) return;
  const int first_learned = shortlist_.first_learned();
  convert(changed, first_learned, learned_rows_);
  constexpr int kTile = Shortlist::kTileRows;
  for (auto slot = changed.begin(); slot != changed.end();) {
    const int begin = *slot / kTile * kTile;
    int end = begin;
    // One write for each run of neighbouring tiles.
    for (; slot != changed.end() && *slot < end + kTile; ++slot) end = ((*slot / kTile) + 1) * kTile;
    write(begin, std::span(learned_rows_).subspan((begin - first_learned) * row_bytes_, (end - begin) * row_bytes_));
  }
  const auto span = std::span(shortlist_.tokens()).subspan(changed.front(), changed.back() + 1 - changed.front());
  device_.upload(reinterpret_cast<std::byte*>(device_tokens_ + changed.front()), std::as_bytes(span));
}

void DraftHead::convert(std::span<const int> slots, int first_slot, std::span<std::byte> rows) const {
  constexpr std::size_t kBatch = 128;  // rows that are worth a thread
  const std::size_t stored_bytes = row_bytes(stored_.type, stored_.columns);
  const auto convert_batch = [&](std::size_t batch) {
    std::vector<float> values(stored_.columns);
    const std::size_t first = batch * kBatch;
    for (const int slot : slots.subspan(first, std::min(kBatch, slots.size() - first))) {
      const auto from = stored_.bytes.subspan(shortlist_.tokens()[slot] * stored_bytes, stored_bytes);
      const auto to = rows.subspan((slot - first_slot) * row_bytes_, row_bytes_);
      if (head_.matrix.type == stored_.type) {
        std::ranges::copy(from, to.begin());
      } else {
        decode_weights(stored_.type, from, values);
        encode_weights(head_.matrix.type, values, to);
      }
    }
  };
  on_load_threads((slots.size() + kBatch - 1) / kBatch, convert_batch, slots.size() / kBatch);
}

void DraftHead::write(int first_slot, std::span<const std::byte> rows) const {
  const MatrixData data{head_.matrix.type, static_cast<int>(rows.size() / row_bytes_), stored_.columns, rows};
  device_.write_matrix(head_.matrix, 0, first_slot, data);
}

}  // namespace outrider

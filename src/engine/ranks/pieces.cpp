#include "engine/ranks/pieces.h"

#include "engine/memory/request_memory.h"

namespace outrider::ranks {
namespace {

// Adds `count` rows of one of the step's sequences, after its first `skipped`.
void add_chunk(const ops::Step& step, int index, int skipped, int count, ops::Step& piece) {
  const ops::StepSequence& whole = step.sequences[index];
  const int first = whole.first_row + skipped;
  const auto own_first = static_cast<int>(piece.rows.size());
  for (int i = 0; i < count; ++i) piece.rows.emplace_back(step.rows[first + i]).parent = i - 1;
  for (const ops::Draw& draw : step.draws) {
    if (draw.row >= first && draw.row < first + count) piece.draws.emplace_back(draw).row += own_first - first;
  }
  for (const auto& [sequence, rows, state] : step.snapshots) {
    if (sequence != index || rows <= skipped || rows > skipped + count) continue;
    piece.snapshots.push_back({static_cast<int>(piece.sequences.size()), rows - skipped, state});
  }
  ops::StepSequence& chunk = piece.sequences.emplace_back(whole);
  chunk.first_row = own_first;
  chunk.row_count = count;
  chunk.start += skipped;
  for (int i = 0; skipped > 0 && i < ops::kPrecedingTokens; ++i) chunk.preceding.at(i) = step.rows[first - 1 - i].token;
}

}  // namespace

std::vector<ops::Step> cut_into_pieces(const ops::Step& step, int most_rows) {
  std::vector<ops::Step> pieces;
  int room = 0;
  for (int index = 0; index < std::ssize(step.sequences); ++index) {
    const int rows = step.sequences[index].row_count;
    for (int done = 0; done < rows;) {
      const int count = rows - done <= room ? rows - done : whole_pages(room);
      if (count == 0) {
        pieces.push_back({.kind = step.kind, .cache = step.cache});
        room = most_rows;
        continue;
      }
      add_chunk(step, index, done, count, pieces.back());
      done += count;
      room -= count;
    }
  }
  return pieces;
}

}  // namespace outrider::ranks

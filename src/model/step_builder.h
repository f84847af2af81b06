#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/step.h"
#include "text/token.h"

namespace outrider {

// A request keeps the hidden states of its latest positions in a ring, for the drafters.
inline constexpr int kHiddenRingRows = 2 * ops::kMaxTreeRows;

// A request's memory on the device.
struct SequenceHandles {
  ops::Handle cache;
  ops::Handle pages;
  ops::Handle state;
  ops::Handle pending;
  ops::Handle hidden;  // null if no drafter reads hidden states
  // Unless null, the host's copy of `pages`, which shows what requests have in common.
  const std::vector<std::int32_t>* page_ids = nullptr;
  int rope_offset = 0;  // of every row that follows the prompt: an image takes fewer positions than cache indices

  [[nodiscard]] ops::Handle hidden_at(int position) const { return hidden.at(position % kHiddenRingRows); }
};

// The rows that a sequence accepted in a tree step, root first.
struct AcceptedPath {
  SequenceHandles memory;
  int start = 0;
  std::span<const std::uint8_t> rows;
};

// Every step that a model runs is put together here, sequence after sequence. It reuses its memory.
class StepBuilder {
 public:
  void start(ops::StepKind kind) {
    step_.kind = kind;
    step_.rows.clear();
    step_.sequences.clear();
    step_.draws.clear();
    step_.snapshots.clear();
    prefixes_.clear();
  }

  // `replay` is the accepted path of the sequence's last tree step.
  void add_sequence(const SequenceHandles& memory, int start, std::span<const std::uint8_t> replay = {}) {
    step_.cache = memory.cache;
    rope_offset_ = memory.rope_offset;
    step_.sequences.push_back({.first_row = row_count(),
                               .start = start,
                               .pages = memory.pages,
                               .state = memory.state,
                               .pending = memory.pending,
                               .replay_count = static_cast<int>(replay.size())});
    std::ranges::copy(replay, step_.sequences.back().replay.begin());
    if (step_.kind == ops::StepKind::Tree && memory.page_ids != nullptr) note_shared_pages(*memory.page_ids);
  }

  // Every step of the target must say this of each sequence: `tokens` begin with those before the newest one's start.
  void follow(std::span<const TokenId> tokens) {
    ops::StepSequence& sequence = step_.sequences.back();
    const int count = std::min(sequence.start, ops::kPrecedingTokens);
    std::ranges::reverse_copy(tokens.subspan(sequence.start - count, count), sequence.preceding.begin());
  }

  // The new row continues the one before it, unless the caller changes its parent.
  ops::Row& add_row(TokenId token) {
    return step_.rows.emplace_back(ops::Row{.token = token,
                                            .parent = step_.sequences.back().row_count++ - 1,
                                            .rope_offsets = {rope_offset_, rope_offset_, rope_offset_}});
  }

  // Chooses a token after the newest row.
  ops::Draw& add_draw(ops::Draw draw = {}) {
    draw.row = row_count() - 1;
    return step_.draws.emplace_back(draw);
  }

  // Copies the recurrent state as it is after so many rows of the newest sequence.
  void add_snapshot(int rows, ops::Handle to) {
    step_.snapshots.push_back({static_cast<int>(step_.sequences.size()) - 1, rows, to});
  }

  [[nodiscard]] int row_count() const { return static_cast<int>(step_.rows.size()); }
  std::span<ops::Row> rows() { return step_.rows; }
  [[nodiscard]] const ops::Step& step() const { return step_; }

 private:
  struct Prefix {
    std::int32_t first_page;
    std::int16_t sequence;  // the first that begins with that page
    std::span<const std::int32_t> pages;
  };

  void note_shared_pages(std::span<const std::int32_t> pages) {
    const auto known = std::ranges::find(prefixes_, pages.front(), &Prefix::first_page);
    if (known == prefixes_.end()) {
      return prefixes_.push_back({pages.front(), static_cast<std::int16_t>(step_.sequences.size() - 1), pages});
    }
    const auto common = std::ranges::mismatch(pages, known->pages).in1 - pages.begin();
    step_.sequences.back().shared_pages = static_cast<std::uint16_t>(common);  // an overflow would only say less
    step_.sequences.back().shared_with = known->sequence;
  }

  ops::Step step_;
  std::vector<Prefix> prefixes_;
  int rope_offset_ = 0;  // of the newest sequence
};

}  // namespace outrider

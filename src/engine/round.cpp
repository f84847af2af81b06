#include "engine/round.h"

#include <algorithm>

namespace outrider {

void Round::Member::walk_back_to(int depth) {
  if (walked > depth) sequence->request.constraint->undo(walked - depth);
  walked = depth;
}

// Under a constraint, it also takes the mask of the draft's row.
bool Round::admits(Member& member, const spec::Tree::Draft& draft) {
  // Nothing follows a stop token, so it needs no row.
  if (member.sequence->stops_at(draft.token)) return false;
  Constraint* constraint = member.sequence->request.constraint.get();
  if (constraint == nullptr) return true;
  member.walk_back_to(draft.depth);
  if (!constraint->accept(draft.token)) return false;
  member.walk[member.walked++] = draft.token;
  // A dead end must fail the request only if the model really goes there.
  const std::optional<const std::uint32_t*> mask = masks_.add(*constraint);
  if (mask) member.masks[member.tree.size + 1] = *mask;
  return mask.has_value();
}

// A draft that is not admitted takes all beneath it along.
void Round::choose_drafts(Member& member) {
  if (const auto& constraint = member.sequence->request.constraint) member.masks[0] = masks_.add_required(*constraint);
  const spec::Tree planned = Speculator::drafts(*member.sequence);
  int deepest = 0;
  for (const spec::Tree::Draft& draft : planned.drafts()) {
    if (draft.depth > deepest) continue;
    deepest = draft.depth;
    if (!admits(member, draft)) continue;
    member.tree.push(draft);
    ++deepest;
  }
}

void Round::add(Sequence& sequence) {
  Member member{.sequence = &sequence};
  try {
    choose_drafts(member);
  } catch (const std::exception& error) {
    sequence.fail(error.what());
    return;
  }

  const spec::Text& text = sequence.text;
  const ops::StepSequence part{.first_row = static_cast<int>(step_.rows.size()),
                               .row_count = member.tree.size + 1,
                               .start = text.size() - 1,
                               .pages = text.pages,
                               .state = sequence.state,
                               .pending = sequence.pending,
                               .replay_count = sequence.replay_count,
                               .replay = sequence.replay};
  const auto add_row = [&](int row, TokenId token, int parent, std::span<const TokenId> drafts) {
    step_.rows.push_back({token, parent, nullptr, text.hidden.at(part.start + row)});
    step_.draws.push_back(text.draw_after(drafts, part.first_row + row));
    step_.draws.back().allowed = member.masks[row];
  };
  add_row(0, text.tokens.back(), -1, {});
  std::array<TokenId, spec::kMaxDepth> path{};
  std::array<int, ops::kMaxTreeRows> path_rows{};
  for (int row = 1; row < part.row_count; ++row) {
    const auto [token, depth] = member.tree.all[row - 1];
    path[depth] = token;
    path_rows[depth + 1] = row;
    add_row(row, token, path_rows[depth], std::span(path).first(depth + 1));
  }
  step_.sequences.push_back(part);
  members_.push_back(member);
}

// Follows the model's tokens down the tree, for as long as a row holds them.
void Round::accept(Sequence& sequence, const ops::StepSequence& part, std::span<const ops::Drawn> drawn) {
  const auto rows = std::span(step_.rows).subspan(part.first_row, part.row_count);
  sequence.replay_count = 0;
  for (int row = 0; row < part.row_count;) {
    const ops::Drawn& own = drawn[part.first_row + row];
    sequence.replay[sequence.replay_count++] = static_cast<std::uint8_t>(row);
    const int parent = row++;
    while (row < part.row_count && (rows[row].parent != parent || rows[row].token != own.token)) ++row;
    sequence.emit(own, row < part.row_count, device_);
  }
}

void Round::keep_path(const Sequence& sequence, int start) {
  const int last = sequence.replay_count - 1;
  if (sequence.replay[last] == last || sequence.ended()) return;
  const spec::Text& text = sequence.text;
  keep_.cache = text.cache;
  keep_.ring_rows = spec::HiddenRing::kRows;
  keep_.ring_row_bytes = static_cast<int>(text.hidden.row_bytes);
  keep_.paths[keep_.path_count++] = {text.pages, text.hidden.data, start, sequence.replay_count, sequence.replay};
}

void Round::commit(Member& member, const ops::StepSequence& part, std::span<const ops::Drawn> drawn) {
  Sequence& sequence = *member.sequence;
  accept(sequence, part, drawn);
  keep_path(sequence, part.start);
  const auto emitted = std::span<const TokenId>(sequence.text.tokens).last(sequence.replay_count);
  stats_.generated_tokens += std::ssize(emitted);
  speculator_.settle(sequence, member.tree, emitted);
  if (!sequence.request.constraint) return;
  try {
    const auto unseen = std::ranges::mismatch(emitted, std::span(member.walk).first(member.walked)).in1;
    member.walk_back_to(static_cast<int>(unseen - emitted.begin()));
    for (const TokenId token : emitted.subspan(member.walked)) sequence.constrain(token);
  } catch (const std::exception& error) {
    sequence.fail(error.what());
  }
}

void Round::run(std::span<Sequence* const> sequences, const std::function<void()>& meanwhile) {
  Stopwatch watch;
  speculator_.plan(sequences);
  stats_.draft_seconds += watch.lap();

  step_.cache = sequences[0]->text.cache;
  step_.rows.clear();
  step_.sequences.clear();
  step_.draws.clear();
  members_.clear();
  masks_.clear();
  for (Sequence* sequence : sequences) add(*sequence);
  if (members_.empty()) return;
  masks_.upload();
  const int recordings = device_.graphs();
  model_.run(step_);
  speculator_.digest();
  meanwhile();
  const std::span<const ops::Drawn> drawn = device_.wait();
  keep_.path_count = 0;
  for (std::size_t i = 0; i < members_.size(); ++i) commit(members_[i], step_.sequences[i], drawn);
  if (keep_.path_count > 0) device_.keep(keep_);

  const double seconds = watch.lap();
  const bool typical = device_.graphs() == recordings && members_.size() == sequences.size();
  speculator_.finish(static_cast<int>(step_.rows.size()), typical ? std::optional(seconds) : std::nullopt);
  stats_.verify_seconds += seconds;
  ++stats_.rounds;
}

}  // namespace outrider

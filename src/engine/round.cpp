#include "engine/round.h"

#include <algorithm>
#include <stdexcept>

namespace outrider {

void Round::Member::walk_back_to(int depth) {
  if (walked > depth) sequence->request().constraint->undo(walked - depth);
  walked = depth;
}

// Under a constraint, this also takes the mask of the draft's row.
bool Round::admits(Member& member, const spec::Tree::Draft& draft) {
  // Nothing follows a stop token, so it needs no row.
  if (member.sequence->stops_at(draft.token)) return false;
  Constraint* constraint = member.sequence->request().constraint.get();
  if (constraint == nullptr) return true;
  member.walk_back_to(draft.depth);
  // A dead end, or a place that is past the constraint's limits, must fail the request only if the model goes there.
  try {
    if (!constraint->accept(draft.token)) return false;
    member.walk[member.walked++] = draft.token;
    const std::optional<ops::Handle> mask = masks_.add(*constraint);
    if (mask) member.masks[member.tree.size + 1] = *mask;
    return mask.has_value();
  } catch (const std::runtime_error&) {
    return false;
  }
}

// A draft that is not admitted takes all beneath it along.
void Round::choose_drafts(Member& member) {
  if (const auto& constraint = member.sequence->request().constraint)
    member.masks[0] = masks_.add_required(*constraint);
  const spec::Tree planned = member.sequence->speculation.drafts();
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

  const spec::Text& text = sequence.text();
  const int start = text.size() - 1;
  builder_.add_sequence(text.memory, start, sequence.accepted_rows());
  builder_.follow(text.tokens);
  const auto add_row = [&](int index, TokenId token, int parent, std::span<const TokenId> drafts) {
    ops::Row& row = builder_.add_row(token);
    row.parent = parent;
    row.hidden_out = text.memory.hidden_at(start + index);
    builder_.add_draw(text.draw_after(drafts)).allowed = member.masks[index];
  };
  add_row(0, text.tokens.back(), -1, {});
  std::array<TokenId, spec::kMaxDepth> path{};
  std::array<int, ops::kMaxTreeRows> path_rows{};
  for (int row = 1; row <= member.tree.size; ++row) {
    const auto [token, depth] = member.tree.all[row - 1];
    path[depth] = token;
    path_rows[depth + 1] = row;
    add_row(row, token, path_rows[depth], std::span(path).first(depth + 1));
  }
  members_.push_back(member);
}

void Round::commit(Member& member, const ops::StepSequence& part, std::span<const ops::Drawn> drawn) {
  Sequence& sequence = *member.sequence;
  sequence.accept(std::span(builder_.step().rows).subspan(part.first_row, part.row_count),
                  drawn.subspan(part.first_row), device_);
  if (sequence.failed()) return;
  const std::span<const std::uint8_t> path = sequence.accepted_rows();
  // The rows of a path along the first branch are already at their positions.
  if (path.back() >= path.size() && !sequence.ended()) branched_.push_back({sequence.text().memory, part.start, path});
  const auto emitted = std::span(sequence.text().tokens).last(path.size());
  stats_.generated_tokens += std::ssize(emitted);
  speculator_.observe_tokens(sequence, member.tree, emitted);
  if (!sequence.request().constraint) return;
  try {
    const auto unseen = std::ranges::mismatch(emitted, std::span(member.walk).first(member.walked)).in1;
    member.walk_back_to(static_cast<int>(unseen - emitted.begin()));
    for (const TokenId token : emitted.subspan(member.walked)) sequence.constrain(token);
  } catch (const std::exception& error) {
    sequence.fail(error.what());
  }
}

void Round::run(std::span<Sequence* const> sequences, std::optional<double> most_seconds,
                const std::function<void()>& meanwhile) {
  Stopwatch watch;
  if (most_seconds) *most_seconds -= draft_seconds_;
  speculator_.plan(sequences, most_seconds);
  draft_seconds_ = watch.lap();
  stats_.draft_seconds += draft_seconds_;

  builder_.start(ops::StepKind::Tree);
  members_.clear();
  masks_.clear();
  for (Sequence* sequence : sequences) add(*sequence);
  if (members_.empty()) return;
  masks_.upload();
  const int graphs = device_.graphs();
  model_.run(builder_.step());
  speculator_.learn();
  meanwhile();
  const std::span<const ops::Drawn> drawn = device_.wait();
  branched_.clear();
  for (std::size_t i = 0; i < members_.size(); ++i) commit(members_[i], builder_.step().sequences[i], drawn);
  model_.keep_paths(branched_);

  const double seconds = watch.lap();
  const bool typical = device_.graphs() == graphs && members_.size() == sequences.size();
  speculator_.observe_verification(builder_.row_count(), typical ? std::optional(seconds) : std::nullopt);
  stats_.verify_seconds += seconds;
  ++stats_.rounds;
}

}  // namespace outrider

#include "engine/prefill.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>

namespace outrider {
namespace {

constexpr std::size_t kBranchPointsAtEachEnd = 2;
// While prompts are read, a stream's tokens are at most a prefill step and a round apart. On a slower device or model,
// that gap grows to the time of a chunk that is long enough to be efficient.
constexpr double kShortestGapSeconds = 0.054;
constexpr double kLongestGapSeconds = 0.25;
constexpr double kLeastPrefillShare = 0.4;  // of that gap, however long a round is
constexpr int kEfficientRows = 2048;
constexpr double kAloneSeconds = 2;  // of a step while nobody decodes; it bounds a new or cancelled request's wait

}  // namespace

Prefill::Prefill(Model& model, ops::Device& device, Residency& residency, Speculator& speculator, Masks& masks,
                 EngineStats& stats, vision::Tower* tower)
    : model_(model),
      device_(device),
      residency_(residency),
      speculator_(speculator),
      masks_(masks),
      stats_(stats),
      images_(tower, model, device, stats),
      pace_(device.traits().batches_cheaply ? Pace{256, 256} : Pace{ops::kPageTokens, ops::kPageTokens}),
      costs_(device.traits().batches_cheaply ? 8000 : 64) {
  // Most experts cross the bus for a chunk of any length, so short chunks would hardly shorten the stall.
  if (model.options().offload) pace_.least_rows = 1024;
}

double Prefill::gap_seconds() const {
  return std::clamp(costs_.chunk_seconds(0, kEfficientRows), kShortestGapSeconds, kLongestGapSeconds);
}

// Gives the seconds that a step may spend on its chunks.
double Prefill::budget(std::optional<double> round_seconds) const {
  if (!round_seconds) return kAloneSeconds;
  const double gap = gap_seconds();
  return std::max(gap - *round_seconds, gap * kLeastPrefillShare) - costs_.fixed_seconds();
}

bool Prefill::overflows(std::span<Sequence* const> prompts, double round_seconds) const {
  double seconds = 0;
  int rows = 0;
  for (const Sequence* sequence : prompts) {
    seconds += costs_.chunk_seconds(sequence->prefilled(), sequence->prefill_left());
    rows += sequence->prefill_left();
  }
  return rows > model_.options().max_prefill_rows || (rows > pace_.least_rows && seconds > budget(round_seconds));
}

// `shared` is the most tokens that the prompt has in common with a cached one.
void Prefill::plan_cuts(Sequence& sequence, int shared, std::span<Sequence* const> prompts) {
  std::vector<Cut>& cuts = sequence.prefill.cuts_.emplace();
  stats_.prompt_tokens += sequence.prompt_tokens();
  stats_.cached_tokens += sequence.prefilled();
  if (!residency_.prefixes().enabled()) return;
  if (shared > sequence.prefilled()) {
    spdlog::debug("request {}: the prompt parts from a cached one at token {} and resumes from {}", sequence.id(),
                  shared, sequence.prefilled());
  }

  const int last = sequence.prompt_tokens() - 1;
  const auto add = [&](int point, bool fork) {
    const int position = whole_pages(std::clamp(point, 0, last));
    if (position <= sequence.prefilled() || position < pace_.shortest_prefix) return;
    const auto place = std::ranges::lower_bound(cuts, position, std::greater(), &Cut::position);
    if (place == cuts.end() || place->position != position) {
      cuts.insert(place, {position, fork});
    } else {
      place->fork = place->fork || fork;
    }
  };
  add(last, false);
  if (!residency_.prefixes().needs_snapshots()) return;
  for (const Sequence* other : prompts) {
    if (!other->prefill.cuts_) shared = std::max(shared, other->prompt().shared_with(sequence.prompt()));
  }
  if (shared >= sequence.prefilled() + pace_.shortest_prefix) add(shared, true);
  std::vector<int> points = sequence.request().branch_points;
  std::ranges::sort(points);
  for (std::size_t i = 0; i < points.size(); ++i) {
    if (i < kBranchPointsAtEachEnd || i + kBranchPointsAtEachEnd >= points.size()) add(points[i], i == 0);
  }
}

// A prompt that shares much with a chunk of this step waits, and then starts from that chunk's snapshot.
bool Prefill::follows_a_chunk(const Sequence& sequence) const {
  return residency_.prefixes().enabled() && std::ranges::any_of(members_, [&](const Sequence* member) {
           const int shared = whole_pages(sequence.reusable_prefix().shared_with(member->prompt()));
           return shared >= sequence.prefilled() + pace_.shortest_prefix && shared > member->prefilled();
         });
}

int Prefill::rows_for(const Sequence& sequence, double seconds) const {
  const ModelOptions& options = model_.options();
  const int draws = options.max_draws - static_cast<int>(builder_.step().draws.size());
  if (draws == 0 || members_.size() == ops::kMaxPrefillSequences) return 0;
  int rows = costs_.rows_within(sequence.prefilled(), seconds);
  if (members_.empty()) rows = std::max(rows, pace_.least_rows);
  rows = std::min(rows, options.max_prefill_rows - builder_.row_count());
  if (sequence.request().score_prompt) rows = std::min(rows, draws);
  return rows >= sequence.prefill_left() ? sequence.prefill_left() : whole_pages(std::max(rows, 0));
}

// Gives the rows of the chunk, which ends a page short of a cut for which there is no room yet.
int Prefill::reserve_snapshots(Sequence& sequence, int rows) {
  PrefixCache& prefixes = residency_.prefixes();
  for (std::vector<Cut>& cuts = *sequence.prefill.cuts_; !cuts.empty(); cuts.pop_back()) {
    const Cut cut = cuts.back();
    const int before = cut.position - sequence.prefilled();
    if (before > rows) break;
    if (!prefixes.can_reserve() || reservations_.size() == ops::kMaxStepSnapshots) return before - ops::kPageTokens;
    if (const auto room = prefixes.reserve(sequence.prompt().first(cut.position), cut.fork)) {
      reservations_.push_back({&sequence, cut, builder_.row_count() + before - 1, *room});
    }
  }
  return rows;
}

void Prefill::add_chunk(Sequence& sequence, int rows, ops::Handle mask) {
  const spec::Text& text = sequence.text();
  const int start = sequence.prefilled();
  builder_.add_sequence(text.memory, start);
  builder_.follow(text.tokens);
  for (int next = start + 1; next <= start + rows; ++next) {
    builder_.add_row(text.tokens[next - 1]);
    // A draw that may only take the prompt's next token gives that token's log-probability.
    if (sequence.request().score_prompt && next < text.size()) {
      builder_.add_draw({.position = next,
                         .top_logprobs = std::max(0, text.draw.top_logprobs),
                         .allowed = masks_.add_only(text.tokens[next])});
    }
  }
  images_.place(sequence, builder_.rows().last(rows));
  if (rows == sequence.prefill_left() && sequence.tokens_left() > 0)
    builder_.add_draw(text.draw_after({})).allowed = mask;
  for (const Reservation& reserved : reservations_) {
    if (reserved.sequence != &sequence || !reserved.room) continue;
    builder_.add_snapshot(reserved.cut.position - start, reserved.room.at(residency_.layout().hidden_row));
  }
}

void Prefill::fill_step(std::span<Sequence* const> prompts, double seconds) {
  for (Sequence* sequence : prompts) {
    if (rows_for(*sequence, seconds) == 0) break;
    if (!sequence->prefill.cuts_) {
      const int shared = residency_.skip_cached(sequence->memory, sequence->reusable_prefix());
      if (follows_a_chunk(*sequence) || !images_.ready(*sequence, rows_for(*sequence, seconds))) continue;
      plan_cuts(*sequence, shared, prompts);
    }
    int rows = rows_for(*sequence, seconds);
    if (!images_.ready(*sequence, rows)) continue;
    ops::Handle mask;
    try {
      Constraint* constraint = sequence->request().constraint.get();
      const bool draws = rows == sequence->prefill_left() && sequence->tokens_left() > 0;
      if (draws && constraint != nullptr) mask = masks_.add_required(*constraint);
    } catch (const std::exception& error) {
      sequence->fail(error.what());
      continue;
    }
    rows = reserve_snapshots(*sequence, rows);
    if (rows == 0) break;
    members_.push_back(sequence);
    add_chunk(*sequence, rows, mask);
    seconds -= costs_.chunk_seconds(sequence->prefilled(), rows);
    // The step is full, or the prefix cache is. This also keeps the masks within the number of draws.
    if (rows < sequence->prefill_left()) break;
  }
}

void Prefill::take_draws(std::span<const ops::Drawn> drawn) {
  const ops::Step& step = builder_.step();
  for (std::size_t i = 0, member = 0; i < drawn.size(); ++i) {
    while (step.draws[i].row >= step.sequences[member].first_row + step.sequences[member].row_count) ++member;
    Sequence& sequence = *members_[member];
    if (step.draws[i].position < sequence.prompt_tokens()) {
      sequence.score_prompt_token(drawn[i]);
      continue;
    }
    sequence.emit(drawn[i], false, device_);
    if (sequence.failed()) continue;
    ++stats_.generated_tokens;
    try {
      if (sequence.request().constraint) sequence.constrain(drawn[i].token);
    } catch (const std::exception& error) {
      sequence.fail(error.what());
    }
  }
}

void Prefill::run_step() {
  const ops::Step& step = builder_.step();
  masks_.upload();
  speculator_.before_prefill(builder_.rows());
  take_draws(device_.wait_for(model_.run(step)));
  const ops::HandleTable& handles = model_.handles();
  const std::size_t hidden_bytes = residency_.layout().hidden_row;
  for (const Reservation& reserved : reservations_) {
    const std::byte* hidden = handles.address(step.rows[reserved.last_row].hidden_out);
    if (hidden != nullptr) device_.copy(handles.address(reserved.room), hidden, hidden_bytes);
  }
  std::vector<const spec::Text*> texts(members_.size());
  std::ranges::transform(members_, texts.begin(), [](const Sequence* member) { return &member->text(); });
  speculator_.after_prefill(step, texts);
  device_.wait();

  for (std::size_t i = 0; i < members_.size(); ++i) {
    if (members_[i]->failed()) continue;
    members_[i]->prefill.end_ = step.sequences[i].start + step.sequences[i].row_count;
    if (members_[i]->prefill_left() == 0) members_[i]->end_prefill();
  }
}

void Prefill::log_progress() {
  const auto now = std::chrono::steady_clock::now();
  // Only a step's last prompt can be unfinished.
  const Sequence& last = *members_.back();
  if (last.prefill_left() == 0 || now < next_progress_line_) return;
  next_progress_line_ = now + std::chrono::seconds(5);
  spdlog::debug("request {}: prefill is at {} of {} tokens ({:.0f}%)", last.id(), last.prefilled(),
                last.prompt_tokens(), std::floor(100.0 * last.prefilled() / last.prompt_tokens()));
}

void Prefill::run(std::span<Sequence* const> prompts, std::optional<double> round_seconds) {
  if (images_.take_turn(prompts)) return;
  builder_.start(ops::StepKind::Prefill);
  masks_.clear();
  members_.clear();
  reservations_.clear();
  try {
    fill_step(prompts, budget(round_seconds));
    if (members_.empty()) {
      images_.take_turn(prompts);
      return;
    }
    const Stopwatch watch;
    run_step();
    costs_.observe(builder_.step(), watch.seconds());
    log_progress();
  } catch (const std::exception& error) {
    for (Sequence* sequence : members_.empty() ? prompts.first(1) : members_) sequence->fail(error.what());
  }
  for (const auto& [sequence, cut, last_row, room] : reservations_) {
    if (sequence->failed() || sequence->prefilled() < cut.position) {
      residency_.prefixes().release(room);
    } else {
      residency_.prefixes().store(sequence->prompt().first(cut.position), sequence->memory.pages(), room, cut.fork);
    }
  }
}

void Prefill::abandon(const Sequence& sequence) {
  images_.forget(sequence);
  if (residency_.prefixes().enabled() && sequence.memory.resident() && sequence.prefill_left() > 0 &&
      sequence.prefilled() >= sequence.memory.cached_tokens() + pace_.shortest_prefix) {
    residency_.remember(sequence.memory, sequence.prompt().first(sequence.prefilled()));
  }
}

}  // namespace outrider

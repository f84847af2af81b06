#include "engine/prefill.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>

namespace outrider {
namespace {

constexpr std::size_t kBranchPointsAtEachEnd = 2;

}  // namespace

Prefill::Prefill(Model& model, ops::Device& device, Residency& residency, Speculator& speculator, Masks& masks,
                 EngineStats& stats)
    : model_(model),
      device_(device),
      residency_(residency),
      speculator_(speculator),
      masks_(masks),
      stats_(stats),
      pace_(device.traits().batches_cheaply ? Pace{0.06, 3, 256, 256}
                                            : Pace{0.25, 2, ops::kPageTokens, ops::kPageTokens}),
      rows_per_second_(device.traits().batches_cheaply ? 8000 : 64),
      midway_(device, residency.layout()) {
  // Most experts cross the bus for a chunk of any length, so short chunks would hardly shorten the stall.
  if (model.options().offload) pace_.least_rows = 1024;
}

int Prefill::rows_in(double seconds) const {
  const int most = model_.options().max_prefill_rows;
  const auto rows = static_cast<int>(std::min<double>(seconds * rows_per_second_, most));
  return std::min(std::max(whole_pages(rows), pace_.least_rows), most);
}

void Prefill::plan_cuts(Sequence& sequence, std::span<const std::unique_ptr<Sequence>> running) {
  std::vector<Cut>& cuts = sequence.prefill.cuts_.emplace();
  int shared = residency_.skip_cached(sequence.memory, sequence.reusable_prefix());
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
  for (const auto& other : running) {
    if (!other->prefill.cuts_) shared = std::max(shared, other->prompt().shared_with(sequence.prompt()));
  }
  if (shared >= sequence.prefilled() + pace_.shortest_prefix) add(shared, true);
  std::vector<int> points = sequence.request().branch_points;
  std::ranges::sort(points);
  for (std::size_t i = 0; i < points.size(); ++i) {
    if (i < kBranchPointsAtEachEnd || i + kBranchPointsAtEachEnd >= points.size()) add(points[i], i == 0);
  }
}

// A snapshot needs the step to end at its cut, unless it can be taken midway.
int Prefill::rows_before_cut(const Sequence& sequence, int rows) {
  midway_.clear();
  if (!residency_.prefixes().needs_snapshots()) return rows;
  for (const Cut& cut : *sequence.prefill.cuts_ | std::views::reverse) {
    const int before = cut.position - sequence.prefilled();
    if (before >= rows || !model_.options().offload || !midway_.add(before)) return std::min(rows, before);
  }
  return rows;
}

void Prefill::build_step(Sequence& sequence, int rows) {
  const spec::Text& text = sequence.text();
  const int start = sequence.prefilled();
  builder_.start(ops::StepKind::Prefill);
  builder_.add_sequence(text.memory, start);
  masks_.clear();
  for (int next = start + 1; next <= start + rows; ++next) {
    builder_.add_row(text.tokens[next - 1]);
    // A draw that may only take the prompt's next token gives that token's log-probability.
    if (sequence.request().score_prompt && next < text.size()) {
      builder_.add_draw({.position = next,
                         .top_logprobs = std::max(0, text.draw.top_logprobs),
                         .allowed = masks_.add_only(text.tokens[next])});
    }
  }
  if (rows == sequence.prefill_left() && sequence.tokens_left() > 0) {
    ops::Draw& draw = builder_.add_draw(text.draw_after({}));
    if (sequence.request().constraint) draw.allowed = masks_.add_required(*sequence.request().constraint);
  }
  masks_.upload();
}

void Prefill::take_draws(Sequence& sequence, std::span<const ops::Drawn> drawn) {
  for (std::size_t i = 0; i < drawn.size(); ++i) {
    if (builder_.step().draws[i].position < sequence.prompt_tokens()) {
      sequence.score_prompt_token(drawn[i]);
      continue;
    }
    sequence.emit(drawn[i], false, device_);
    if (sequence.failed()) return;
    ++stats_.generated_tokens;
    if (sequence.request().constraint) sequence.constrain(drawn[i].token);
  }
}

void Prefill::run_chunk(Sequence& sequence, std::span<const std::unique_ptr<Sequence>> running, bool others_decode) {
  if (!sequence.prefill.cuts_) plan_cuts(sequence, running);
  const int usual_rows = rows_in(others_decode ? pace_.stall_seconds : pace_.alone_seconds);
  int rows = std::min(usual_rows, sequence.prefill_left());
  if (sequence.request().score_prompt) rows = std::min(rows, whole_pages(model_.options().max_draws));
  rows = rows_before_cut(sequence, rows);

  const Stopwatch watch;
  build_step(sequence, rows);
  speculator_.before_prefill(builder_.rows());
  midway_.before_step();
  take_draws(sequence, device_.wait_for(model_.run(builder_.step())));
  if (sequence.failed()) return;
  midway_.after_step(builder_.step(), model_.handles());
  speculator_.after_prefill(sequence.text(), sequence.prefilled(), rows);
  device_.wait();
  // A short chunk is mostly fixed cost, so it can only show that more rows would have been in time.
  const double rate = rows / watch.seconds();
  if (2 * rows >= usual_rows || rate > rows_per_second_) rows_per_second_ = rate;

  sequence.prefill.end_ = sequence.prefilled() + rows;
  std::vector<Cut>& cuts = *sequence.prefill.cuts_;
  for (std::size_t i = 0; !cuts.empty() && cuts.back().position <= sequence.prefilled(); cuts.pop_back(), ++i) {
    residency_.remember(sequence.memory, sequence.prompt().first(cuts.back().position), cuts.back().fork,
                        i < midway_.size() ? midway_.snapshot(i) : nullptr);
  }
  if (sequence.prefill_left() == 0) sequence.end_prefill();
}

void Prefill::abandon(const Sequence& sequence) {
  if (residency_.prefixes().enabled() && sequence.memory.resident() && sequence.prefill_left() > 0 &&
      sequence.prefilled() >= sequence.memory.cached_tokens() + pace_.shortest_prefix) {
    residency_.remember(sequence.memory, sequence.prompt().first(sequence.prefilled()), false);
  }
}

}  // namespace outrider

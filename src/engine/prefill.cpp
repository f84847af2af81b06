#include "engine/prefill.h"

#include <spdlog/spdlog.h>

#include <algorithm>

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
      pace_(device.is_gpu() ? Pace{0.06, 3, 256, 256} : Pace{0.25, 2, ops::kPageTokens, ops::kPageTokens}),
      rows_per_second_(device.is_gpu() ? 8000 : 64),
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
  std::vector<Cut>& cuts = sequence.cuts.emplace();
  int shared = residency_.skip_cached(sequence);
  stats_.prompt_tokens += sequence.summary.prompt_tokens;
  stats_.cached_tokens += sequence.read;
  if (!residency_.prefixes().enabled()) return;
  if (shared > sequence.read) {
    spdlog::debug("request {}: the prompt parts from a cached one at token {} and resumes from {}", sequence.id, shared,
                  sequence.read);
  }

  const int last = sequence.summary.prompt_tokens - 1;
  const auto add = [&](int point, bool fork) {
    const int position = whole_pages(std::clamp(point, 0, last));
    if (position <= sequence.read || position < pace_.shortest_prefix) return;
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
    if (!other->cuts) shared = std::max(shared, common_length(other->text.tokens, sequence.text.tokens));
  }
  if (shared >= sequence.read + pace_.shortest_prefix) add(shared, true);
  std::vector<int>& points = sequence.request.branch_points;
  std::ranges::sort(points);
  for (std::size_t i = 0; i < points.size(); ++i) {
    if (i < kBranchPointsAtEachEnd || i + kBranchPointsAtEachEnd >= points.size()) add(points[i], i == 0);
  }
}

void Prefill::build_step(Sequence& sequence, int rows) {
  const spec::Text& text = sequence.text;
  step_.kind = ops::StepKind::Prefill;
  step_.cache = text.cache;
  step_.sequences = {{.row_count = rows,
                      .start = sequence.read,
                      .pages = text.pages,
                      .state = sequence.state,
                      .pending = sequence.pending}};
  step_.rows.clear();
  step_.draws.clear();
  masks_.clear();
  for (int row = 0; row < rows; ++row) {
    const int next = sequence.read + row + 1;
    step_.rows.push_back({text.tokens[next - 1], row - 1});
    // A draw that may only take the prompt's next token gives that token's log-probability.
    if (sequence.request.score_prompt && next < text.size()) {
      step_.draws.push_back({.row = row,
                             .position = next,
                             .top_logprobs = std::max(0, text.draw.top_logprobs),
                             .allowed = masks_.add_only(text.tokens[next])});
    }
  }
  if (rows == sequence.unread() && text.size() < sequence.max_length) {
    step_.draws.push_back(text.draw_after({}, rows - 1));
    if (sequence.request.constraint) step_.draws.back().allowed = masks_.add_required(*sequence.request.constraint);
  }
  masks_.upload();
}

void Prefill::take_draws(Sequence& sequence, std::span<const ops::Drawn> drawn) {
  for (std::size_t i = 0; i < step_.draws.size(); ++i) {
    if (step_.draws[i].position < sequence.summary.prompt_tokens) {
      sequence.update.prompt_scores.push_back(to_generated(drawn[i], step_.draws[i].top_logprobs));
      continue;
    }
    sequence.emit(drawn[i], false, device_);
    ++stats_.generated_tokens;
    if (sequence.request.constraint) sequence.constrain(drawn[i].token);
  }
}

void Prefill::read(Sequence& sequence, std::span<const std::unique_ptr<Sequence>> running, bool others_decode) {
  if (!sequence.cuts) plan_cuts(sequence, running);
  std::vector<Cut>& cuts = *sequence.cuts;
  const int usual_rows = rows_in(others_decode ? pace_.stall_seconds : pace_.alone_seconds);
  int rows = std::min(usual_rows, sequence.unread());
  if (sequence.request.score_prompt) rows = std::min(rows, whole_pages(model_.options().max_draws));
  const bool snapshots = residency_.prefixes().needs_snapshots();
  const std::size_t passed = snapshots && model_.options().offload ? midway_.plan(sequence, rows) : 0;
  if (snapshots && cuts.size() > passed) rows = std::min(rows, cuts[cuts.size() - 1 - passed].position - sequence.read);

  const Stopwatch watch;
  build_step(sequence, rows);
  speculator_.before_prompt(step_);
  midway_.before_step();
  model_.run(step_);
  take_draws(sequence, device_.wait());
  midway_.after_step(step_);
  speculator_.after_prompt(step_, sequence.text);
  device_.wait();
  // A short chunk is mostly fixed cost, so it can only show that more rows would have been in time.
  const double rate = rows / watch.seconds();
  if (2 * rows >= usual_rows || rate > rows_per_second_) rows_per_second_ = rate;

  sequence.read += rows;
  for (std::size_t i = 0; !cuts.empty() && cuts.back().position <= sequence.read; cuts.pop_back(), ++i) {
    residency_.remember(sequence, cuts.back(), i < passed ? midway_.snapshot(i) : nullptr);
  }
  if (sequence.unread() > 0) return;
  sequence.summary.prompt_seconds = sequence.phase.lap();
  if (!sequence.ended() && sequence.text.size() == sequence.max_length) sequence.outcome = FinishReason::Length;
}

void Prefill::abandon(const Sequence& sequence) {
  if (residency_.prefixes().enabled() && sequence.slot != nullptr && sequence.unread() > 0 &&
      sequence.read >= sequence.summary.cached_tokens + pace_.shortest_prefix) {
    residency_.remember(sequence, {sequence.read});
  }
}

}  // namespace outrider

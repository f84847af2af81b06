#include "engine/speculator.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

namespace outrider {
namespace {

using spec::DrafterKind;

std::string_view option_of(DrafterChoice choice) {
  return std::array{"auto", "off", "mtp", "lookup", "draft"}.at(static_cast<int>(choice));
}

std::vector<DrafterKind> kinds_of(std::span<const std::unique_ptr<spec::Drafter>> drafters) {
  std::vector<DrafterKind> kinds(drafters.size());
  std::ranges::transform(drafters, kinds.begin(), [](const auto& drafter) { return drafter->traits().kind; });
  return kinds;
}

}  // namespace

static_assert(kMaxDraftTokens == spec::kMaxDepth && kMaxDraftTokens < ops::kMaxTreeRows);
static_assert(spec::kRunnersUp == ops::kRunnersUp);
static_assert(spec::kMaxRows == ops::kMaxStepRows && kMaxRequests == ops::kMaxStepSequences);

void check_speculation(const SpeculationOptions& options, bool has_mtp, bool has_block_drafter) {
  if (options.drafters == DrafterChoice::Draft && !has_block_drafter) {
    throw std::invalid_argument("--spec draft needs a draft model; name one with --draft");
  }
  if (options.drafters == DrafterChoice::Mtp && !has_mtp) {
    throw std::invalid_argument("--spec mtp needs MTP weights, and this model has none; use --spec auto or lookup");
  }
  if (options.draft_tokens && (*options.draft_tokens < 1 || *options.draft_tokens > kMaxDraftTokens)) {
    throw std::invalid_argument(fmt::format("--draft-tokens must be from 1 to {}", kMaxDraftTokens));
  }
  if (options.draft_tokens && !options.ladder.empty()) {
    throw std::invalid_argument("--draft-tokens and --draft-ladder both fix the depth; give only one");
  }
  if (options.tree_nodes && (*options.tree_nodes < 0 || *options.tree_nodes > kMaxDraftTokens)) {
    throw std::invalid_argument(fmt::format("--draft-tree must be from 0 to {}", kMaxDraftTokens));
  }
  int below = 0;
  for (const LadderRung& rung : options.ladder) {
    if (rung.requests <= below || rung.drafts < 0 || rung.drafts > kMaxDraftTokens) {
      throw std::invalid_argument(
          fmt::format("--draft-ladder needs rising request counts, each with 0 to {} drafts", kMaxDraftTokens));
    }
    below = rung.requests;
  }
}

Speculator::Speculator(Model& model, ops::Device& device, SpeculationOptions options, EngineStats& stats,
                       std::vector<std::unique_ptr<spec::Drafter>> drafters)
    : shortlists_(model.shortlists()),
      device_(device),
      stats_(stats),
      planner_(kinds_of(drafters), model.options().max_tree_rows) {
  for (auto& drafter : drafters) {
    const spec::Drafter::Traits traits = drafter->traits();
    drafters_.push_back({.drafter = std::move(drafter), .traits = traits});
    stats_.by_drafter.emplace_back(traits.name, DraftCounts{});
  }
  stats_.rounds_by_depth.resize(kMaxDraftTokens + 1);
  set_options(std::move(options));
}

void Speculator::set_options(SpeculationOptions options) {
  options_ = std::move(options);
  // With a fixed shape nothing weighs one drafter against another, so one of the strongest kind works alone.
  const auto strongest = std::ranges::max_element(drafters_, {}, [](const Loaded& loaded) {
    return std::pair(loaded.traits.kind == DrafterKind::Block, loaded.traits.kind == DrafterKind::Autoregressive);
  });
  for (Loaded& loaded : drafters_) {
    const bool chosen = loaded.traits.option == option_of(options_.drafters);
    loaded.in_use = options_.drafters == DrafterChoice::Auto ? !shape(1).fixed() || &loaded == &*strongest : chosen;
  }
}

std::vector<std::string> Speculator::names_in_use() const {
  std::vector<std::string> names;
  for (const Loaded& loaded : drafters_) {
    if (loaded.in_use) names.emplace_back(loaded.traits.name);
  }
  return names;
}

spec::CostModel& Speculator::drafter_costs(DrafterChoice choice) {
  const auto found = std::ranges::find(drafters_, option_of(choice), [](auto& loaded) { return loaded.traits.option; });
  return planner_.drafter_costs(static_cast<int>(found - drafters_.begin()));
}

spec::DraftShape Speculator::shape(int requests) const {
  if (options_.drafters == DrafterChoice::Off) return {.depth = 0};
  if (options_.ladder.empty()) return {options_.draft_tokens, options_.tree_nodes};
  const auto rung = std::ranges::lower_bound(options_.ladder, requests, {}, &LadderRung::requests);
  return {rung == options_.ladder.end() ? 0 : rung->drafts, options_.tree_nodes};
}

void Speculator::prepare(Sequence& sequence) {
  RequestSpeculation& own = sequence.speculation;
  const spec::Text& text = sequence.text();
  const SpeculationMode mode = sequence.request().speculation;
  if (!own.plan_) {
    own.plan_ = planner_.open();
    for (const Loaded& loaded : drafters_) {
      own.states_.push_back(loaded.in_use && mode != SpeculationMode::Never ? loaded.drafter->open(text) : nullptr);
      own.counts_.by_drafter.emplace_back(loaded.traits.name, DraftCounts{});
    }
  }
  // A drafter that has missed a round cannot join again, since the hidden states that it needs are gone.
  for (std::size_t drafter = 0; drafter < drafters_.size(); ++drafter) {
    if (!drafters_[drafter].in_use) own.states_[drafter].reset();
  }
  own.shortlist_ = shortlists_.choose(text.tokens, own.plan_->written);
  requests_.push_back(
      {.state = &*own.plan_,
       .max_drafts = std::min({spec::kMaxDepth, sequence.tokens_left() - 1, sequence.memory.state().tree_rows - 1}),
       .context = text.size(),
       .always = mode == SpeculationMode::Always,
       .sampled = text.draw.temperature > 0});
}

spec::Drafter::Job Speculator::job_of(Sequence& sequence, int drafter) {
  RequestSpeculation& own = sequence.speculation;
  return {&sequence.text(), own.states_[drafter].get(), &own.plan_->proposals[drafter].chain, own.plan_->max_depth,
          own.shortlist_};
}

std::optional<int> Speculator::backlog(int drafter, int request) const {
  const auto& state = sequences_[request]->speculation.states_[drafter];
  return state ? std::optional(drafters_[drafter].drafter->backlog(sequences_[request]->text(), *state)) : std::nullopt;
}

void Speculator::start(int drafter, std::span<const int> requests) {
  Loaded& loaded = drafters_[drafter];
  loaded.jobs.clear();
  for (const int request : requests) loaded.jobs.push_back(job_of(*sequences_[request], drafter));
  if (loaded.traits.kind == DrafterKind::ModelFree) return loaded.drafter->launch(loaded.jobs);
  *planning_seconds_ += planning_watch_.lap();
  step_watch_ = planning_watch_;
  graphs_before_step_ = device_.graphs();
  loaded.drafter->launch(loaded.jobs);
  planning_watch_.lap();
}

spec::DraftRunner::Measured Speculator::finish(int drafter) {
  Loaded& loaded = drafters_[drafter];
  if (loaded.traits.kind == DrafterKind::ModelFree) return {loaded.drafter->extend(loaded.jobs)};
  *planning_seconds_ += planning_watch_.lap();
  const int rows = loaded.drafter->extend(loaded.jobs);
  const double seconds = step_watch_.lap() + std::exchange(loaded.planning_seconds, 0);
  planning_watch_ = step_watch_;
  planning_seconds_ = &loaded.planning_seconds;
  // A step that captured a CUDA graph was slower than later ones will be.
  return {rows, device_.graphs() == graphs_before_step_ ? std::optional(seconds) : std::nullopt};
}

void Speculator::plan(std::span<Sequence* const> sequences, std::optional<double> most_verify_seconds) {
  sequences_ = sequences;
  requests_.clear();
  for (Sequence* sequence : sequences) prepare(*sequence);
  const double hideable_seconds = device_.traits().asynchronous ? std::exchange(opening_seconds_, 0) : 0;
  planning_seconds_ = &opening_seconds_;
  planning_watch_.lap();
  spec::DraftShape wanted = shape(static_cast<int>(sequences.size()));
  wanted.most_seconds = most_verify_seconds;
  planner_.draft(requests_, *this, wanted, hideable_seconds);
  *planning_seconds_ += planning_watch_.lap();
  planner_.choose();

  for (int drafter = 0; drafter < std::ssize(drafters_); ++drafter) {
    std::vector<spec::Drafter::Job>& jobs = drafters_[drafter].jobs;
    jobs.clear();
    for (Sequence* sequence : sequences) {
      if (sequence->speculation.states_[drafter]) jobs.push_back(job_of(*sequence, drafter));
    }
    if (!jobs.empty()) drafters_[drafter].drafter->keep_up(jobs);
  }
}

void Speculator::learn() {
  planner_.learn();
  stats_.calibration = planner_.deciles();
}

RequestSpeculation::Cause Speculator::plain_cause(const Sequence& sequence) const {
  using enum RequestSpeculation::Cause;
  const spec::DraftState& plan = *sequence.speculation.plan_;
  if (sequence.request().speculation == SpeculationMode::Never) return Never;
  if (std::ranges::none_of(plan.proposals, &spec::Proposal::available)) return Off;
  if (plan.count > 0) return sequence.stops_at(plan.tree().all[0].token) ? Ending : Refused;
  if (plan.max_depth == 0) return shape(static_cast<int>(requests_.size())).depth == 0 ? Ladder : Ending;
  const auto could_draft = [](const spec::Proposal& p) {
    return p.kind == DrafterKind::ModelFree ? p.chain.size > 0 : p.available;
  };
  return std::ranges::any_of(plan.proposals, could_draft) ? NotPaying : NoMatch;
}

void Speculator::observe_tokens(Sequence& sequence, const spec::Tree& verified, std::span<const TokenId> emitted) {
  constexpr int kRoundsToJudge = 48;
  RequestSpeculation& own = sequence.speculation;
  spec::DraftState& plan = *own.plan_;
  planner_.observe_tokens(plan, emitted);
  for (int drafter = 0; Loaded& loaded : drafters_) {
    const spec::Chain& chain = plan.proposals[drafter++].chain;
    if (chain.size == 0 || loaded.traits.kind == DrafterKind::ModelFree || sequence.request().constraint) continue;
    loaded.first_drafts.accepted += chain.tokens[0] == emitted[0] ? 1 : 0;
    if (++loaded.first_drafts.drafted == kRoundsToJudge && loaded.first_drafts.accepted <= 2) {
      spdlog::warn("the {} drafter was right {} times in {}; its weights may not belong to this model",
                   loaded.traits.name, loaded.first_drafts.accepted, kRoundsToJudge);
    }
  }
  const spec::Drafter::Job job = job_of(sequence, plan.drafter);
  if (job.chain->size > 0 && drafters_[plan.drafter].drafter->leaves_out(job, emitted.back()))
    ++own.counts_.undraftable;
  ++own.counts_.rounds;
  ++stats_.rounds_by_depth[verified.size];
  if (verified.size == 0) ++own.plain_rounds_[plain_cause(sequence)];
  const int accepted = static_cast<int>(emitted.size()) - 1;
  own.count_drafts(verified, accepted);
  stats_.by_drafter[plan.drafter].second.drafted += verified.size;
  stats_.by_drafter[plan.drafter].second.accepted += accepted;
}

}  // namespace outrider

#include "engine/speculator.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "spec/drafters/lookup_drafter.h"

namespace outrider {

using spec::kBlock;
using spec::kInstant;
using spec::kStepwise;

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
                       std::unique_ptr<spec::Drafter> block_drafter)
    : shortlists_(model.shortlists()), device_(device), options_(std::move(options)), stats_(stats) {
  if (model.has_mtp()) {
    auto mtp = std::make_unique<spec::MtpDrafter>(model, device);
    mtp_ = mtp.get();
    drafters_[kStepwise] = std::move(mtp);
  }
  drafters_[kInstant] = std::make_unique<spec::LookupDrafter>();
  drafters_[kBlock] = std::move(block_drafter);
  for (int source = 0; source < spec::kSources; ++source) {
    if (!drafters_[source]) continue;
    names_[source] = drafters_[source]->name();
    places_[source] = static_cast<int>(stats_.by_drafter.size());
    stats_.by_drafter.emplace_back(names_[source], DraftCounts{});
  }
  stats_.rounds_by_depth.resize(kMaxDraftTokens + 1);
}

bool Speculator::uses(int source) const {
  constexpr std::array<DrafterChoice, spec::kSources> kAlone{DrafterChoice::Mtp, DrafterChoice::Lookup,
                                                             DrafterChoice::Draft};
  if (!drafters_[source]) return false;
  if (options_.drafters != DrafterChoice::Auto) return options_.drafters == kAlone[source];
  if (!orders(1).fixed()) return true;
  // With a fixed size nothing weighs one drafter against another, so the strongest that is loaded works alone.
  return source == (drafters_[kBlock] ? kBlock : (drafters_[kStepwise] ? kStepwise : kInstant));
}

std::vector<std::string> Speculator::names_in_use() const {
  std::vector<std::string> names;
  for (int source = 0; source < spec::kSources; ++source) {
    if (uses(source)) names.push_back(names_[source]);
  }
  return names;
}

spec::Orders Speculator::orders(int requests) const {
  if (options_.drafters == DrafterChoice::Off) return {.depth = 0};
  if (options_.ladder.empty()) return {options_.draft_tokens, options_.tree_nodes};
  const auto rung = std::ranges::lower_bound(options_.ladder, requests, {}, &LadderRung::requests);
  return {rung == options_.ladder.end() ? 0 : rung->drafts, options_.tree_nodes};
}

void Speculator::before_prefill(std::span<ops::Row> rows) {
  for (const auto& drafter : drafters_) {
    if (drafter) drafter->before_prefill(rows);
  }
}

void Speculator::after_prefill(const spec::Text& text, int start, int rows) {
  for (const auto& drafter : drafters_) {
    if (drafter) drafter->after_prefill(text, start, rows);
  }
}

void Speculator::prepare(Sequence& sequence) {
  const bool first_round = !sequence.draft_state;
  if (first_round) sequence.draft_state = planner_.open();
  spec::DraftState& draft_state = *sequence.draft_state;
  for (int source = 0; source < spec::kSources; ++source) {
    // A drafter that has missed a round cannot join again: the hidden states are gone.
    if (!uses(source) || sequence.request().speculation == SpeculationMode::Never) {
      sequence.drafter_states[source].reset();
    } else if (first_round) {
      sequence.drafter_states[source] = drafters_[source]->open(sequence.text());
    }
    draft_state.sources[source].chain.size = 0;
  }
  draft_state.can_step = sequence.drafter_states[kStepwise] != nullptr;
  if (draft_state.can_step)
    draft_state.backlog = drafters_[kStepwise]->rows_behind(sequence.text(), *sequence.drafter_states[kStepwise]);
  draft_state.can_block = sequence.drafter_states[kBlock] != nullptr;
  draft_state.context = sequence.text().size();
  draft_state.shortlist = shortlists_.choose(sequence.text().tokens, draft_state.written);
  draft_state.limit = std::min(spec::kMaxDepth, sequence.tokens_left() - 1);
  draft_state.always = sequence.request().speculation == SpeculationMode::Always;
  draft_state.sampled = sequence.text().draw.temperature > 0;
  draft_states_.push_back(&draft_state);
}

spec::Drafter::Job Speculator::job_of(Sequence& sequence, int source) {
  return {&sequence.text(), sequence.drafter_states[source].get(), &sequence.draft_state->sources[source].chain,
          sequence.draft_state->limit, sequence.draft_state->shortlist};
}

void Speculator::gather_jobs(std::span<Sequence* const> sequences, int source) {
  jobs_.clear();
  for (Sequence* sequence : sequences) {
    if (sequence->drafter_states[source]) jobs_.push_back(job_of(*sequence, source));
  }
}

// A run's price includes the planning that it brings after it, which is known only from the run before.
template <typename Run>
std::span<const int> Speculator::time_drafter(int source, Run run) {
  Stopwatch watch;
  const int recordings = device_.graphs();
  const int rows = run();
  const double seconds = watch.lap() + planning_seconds_[source];
  planner_.drafted(rows, device_.graphs() == recordings ? std::optional(seconds) : std::nullopt);
  const std::span<const int> next = planner_.next_drafters();
  planning_seconds_[source] = watch.lap();
  return next;
}

std::span<const int> Speculator::run_drafter(std::span<Sequence* const> sequences, std::span<const int> drafting,
                                             int source) {
  jobs_.clear();
  for (const int index : drafting) jobs_.push_back(job_of(*sequences[index], source));
  return time_drafter(source, [&] { return drafters_[source]->extend(jobs_); });
}

void Speculator::begin_plan(std::span<Sequence* const> sequences) {
  gather_jobs(sequences, kInstant);
  drafters_[kInstant]->extend(jobs_);
  planner_.begin(draft_states_, orders_);
}

std::span<const int> Speculator::plan_then_draft(std::span<Sequence* const> sequences) {
  const Stopwatch watch;
  begin_plan(sequences);
  if (const auto passing = planner_.block_drafters(); !passing.empty()) return run_drafter(sequences, passing, kBlock);
  const std::span<const int> stepping = planner_.next_drafters();
  opening_seconds_ = watch.seconds();
  return stepping;
}

std::span<const int> Speculator::plan_while_drafting(std::span<Sequence* const> sequences) {
  return time_drafter(kStepwise, [&] {
    const int rows = mtp_->start_step(early_jobs_);
    const Stopwatch watch;
    begin_plan(sequences);
    planner_.step_all();
    opening_seconds_ = watch.seconds();
    mtp_->finish_step(early_jobs_);
    return rows;
  });
}

// A step for all is started unplanned where what it wastes is less than the planning that it hides.
bool Speculator::gather_early_jobs(std::span<Sequence* const> sequences) {
  early_jobs_.clear();
  if (!device_.traits().asynchronous || orders_.fixed() || uses(kBlock) || planner_.verify_costs().empty() ||
      planner_.needless_step_seconds() >= opening_seconds_) {
    return false;
  }
  for (Sequence* sequence : sequences) {
    if (sequence->draft_state->can_step && sequence->draft_state->limit > 0)
      early_jobs_.push_back(job_of(*sequence, kStepwise));
  }
  return !early_jobs_.empty();
}

void Speculator::plan(std::span<Sequence* const> sequences) {
  draft_states_.clear();
  for (Sequence* sequence : sequences) prepare(*sequence);
  orders_ = orders(static_cast<int>(sequences.size()));
  std::span<const int> drafting =
      gather_early_jobs(sequences) ? plan_while_drafting(sequences) : plan_then_draft(sequences);
  while (!drafting.empty()) drafting = run_drafter(sequences, drafting, kStepwise);
  planner_.choose();

  for (int source = 0; source < spec::kSources; ++source) {
    gather_jobs(sequences, source);
    if (!jobs_.empty()) drafters_[source]->keep_up(jobs_);
  }
}

PlainCause Speculator::plain_cause(const Sequence& sequence) const {
  const spec::DraftState& draft_state = *sequence.draft_state;
  if (sequence.request().speculation == SpeculationMode::Never) return PlainCause::Never;
  if (!draft_state.can_step && !draft_state.can_block && !sequence.drafter_states[kInstant]) return PlainCause::Off;
  if (draft_state.count > 0)
    return sequence.stops_at(drafts(sequence).all[0].token) ? PlainCause::Ending : PlainCause::Refused;
  if (draft_state.limit == 0) return orders_.depth == 0 ? PlainCause::Ladder : PlainCause::Ending;
  return draft_state.can_step || draft_state.can_block || draft_state.sources[kInstant].chain.size > 0
             ? PlainCause::NotPaying
             : PlainCause::NoMatch;
}

void Speculator::watch_acceptance(const Sequence& sequence, int source, TokenId emitted) {
  constexpr int kEnough = 48;
  const spec::Chain& chain = sequence.draft_state->sources[source].chain;
  if (chain.size == 0 || sequence.request().constraint) return;
  DraftCounts& counts = first_drafts_[source];
  counts.accepted += chain.tokens[0] == emitted ? 1 : 0;
  if (++counts.drafted == kEnough && counts.accepted <= 2) {
    spdlog::warn("the {} drafter was right {} times in {}; its weights may not belong to this model", names_[source],
                 counts.accepted, kEnough);
  }
}

void Speculator::settle(Sequence& sequence, const spec::Tree& verified, std::span<const TokenId> emitted) {
  planner_.judge(*sequence.draft_state, emitted);
  for (const int source : {kStepwise, kBlock}) watch_acceptance(sequence, source, emitted[0]);
  const int source = sequence.draft_state->source;
  const spec::Drafter::Job job = job_of(sequence, source);
  if (job.chain->size > 0 && drafters_[source]->leaves_out(job, emitted.back())) sequence.tally.add_undraftable();
  ++stats_.rounds_by_depth[verified.size];
  if (verified.size == 0) {
    sequence.tally.add_plain(plain_cause(sequence));
    return;
  }
  const int accepted = static_cast<int>(emitted.size()) - 1;
  sequence.tally.add_drafted(source, verified, accepted);
  DraftCounts& counts = stats_.by_drafter[places_[source]].second;
  counts.drafted += verified.size;
  counts.accepted += accepted;
}

void Speculator::digest() {
  planner_.digest();
  stats_.calibration = planner_.deciles();
}

}  // namespace outrider

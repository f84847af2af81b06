#include "engine/ranks/loaded_ranks.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <list>
#include <utility>

#include "engine/ranks/all_ranks.h"
#include "engine/ranks/follower.h"
#include "engine/ranks/join.h"
#include "engine/ranks/settings.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "ops/collectives.h"

namespace outrider {

struct LoadedRanks::Several {
  explicit Several(const RankOptions& options)
      : team(0, ranks::rank_count(options), std::chrono::seconds(options.timeout_seconds)) {}

  ranks::Way gather_team(const std::filesystem::path& path, const EngineOptions& options) {
    ranks::Way way;
    if (ranks::in_one_process(options)) way.threads.emplace(team.ranks());
    if (options.ranks.nodes > 1) way.address = ranks::admit_nodes(options.ranks, team);
    for (int rank = 1; rank < std::ssize(options.ranks.devices); ++rank) {
      auto [ours, theirs] = ranks::Socket::pair();
      const ranks::Seat seat{.model = path, .options = ranks::for_rank(options, rank), .rank = rank, .way = way};
      followers.emplace_back(seat, std::move(theirs));
      team.add(rank, seat.options.gpu_index ? fmt::format("GPU {}", *seat.options.gpu_index) : "", std::move(ours));
    }
    ranks::Writer settings;
    settings(ranks::Topic::Note);
    ranks::shared_fields(options, settings);
    team.post(settings.bytes);
    return way;
  }

  void start(const std::filesystem::path& path, const EngineOptions& options, std::vector<std::string>& notes) {
    own.emplace(path, ranks::for_rank(options, 0), team, gather_team(path, options), notes);
    device.emplace(team, *own);

    LoadedModel& loaded = own->loaded();
    const Checkpoint checkpoint(path, options.rope_scale);
    const ModelConfig& config = checkpoint.config();
    ModelOptions limits = loaded.model().options();
    std::optional<DraftCheckpoint> draft;
    if (limits.draft != nullptr) limits.draft = &draft.emplace(options.draft, config);
    limits.tuning = {};
    model.emplace(checkpoint, loaded.device(), limits, own->common_sizes(), *device);
    layout.emplace(own->common_sizes(), limits.mtp, config.vocabulary, options.context_tokens.value_or(config.context));
    if (loaded.tower().tower() != nullptr) device->expect_images(*model);
  }

  // The followers end when the team's connections do.
  std::list<ranks::Follower> followers;
  ranks::Team team;
  std::optional<ranks::Rank> own;
  std::optional<ranks::AllRanks> device;
  std::optional<Model> model;
  std::optional<RequestStateLayout> layout;
};

LoadedRanks::LoadedRanks(const std::filesystem::path& path, const EngineOptions& options,
                         std::vector<std::string>& notes)
    : notes_(notes) {
  const EngineOptions chosen = ranks::choose_ranks(path, options, notes);
  if (ranks::rank_count(chosen.ranks) == 1) {
    alone_.emplace(path, ranks::for_rank(chosen, 0), notes);
    return;
  }
  several_ = std::make_unique<Several>(chosen.ranks);
  try {
    several_->start(path, chosen, notes);
  } catch (const ops::ExchangeFailed& error) {
    several_->team.fail(error);
    several_->team.check();
  } catch (const std::exception& error) {
    several_->team.fail(error);
    throw;
  }
}

// Every rank ends its work before any closes its collectives.
LoadedRanks::~LoadedRanks() {
  if (!several_) return;
  try {
    if (std::uncaught_exceptions() > 0) several_->team.fail("the leader could not start");
    several_->device->finish();
    several_->team.dismiss();
  } catch (const ops::DeviceLost&) {  // NOLINT(bugprone-empty-catch)
    // The followers have heard of it, and end by themselves.
  }
}

void LoadedRanks::check(const std::filesystem::path& path, const EngineOptions& options) {
  std::vector<std::string> notes;
  const EngineOptions chosen = ranks::choose_ranks(path, options, notes);
  if (ranks::rank_count(chosen.ranks) == 1) {
    LoadedModel::check(path, ranks::for_rank(chosen, 0));
    return;
  }
  const Checkpoint checkpoint(path, options.rope_scale);
  if (!options.draft.empty()) const DraftCheckpoint draft(options.draft, checkpoint.config());
}

LoadedModel& LoadedRanks::own() { return several_ ? several_->own->loaded() : *alone_; }
ops::Device& LoadedRanks::device() { return several_ ? *several_->device : alone_->device(); }
Model& LoadedRanks::model() { return several_ ? *several_->model : alone_->model(); }
const RequestStateLayout& LoadedRanks::layout() { return several_ ? *several_->layout : alone_->layout(); }

LoadedRanks::Room LoadedRanks::fill_shared_block() {
  if (several_) {
    several_->device->tell_and_wait(ranks::Topic::FillSharedBlock);
    return {several_->own->room().bytes, several_->own->room().requests};
  }
  alone_->fill_shared_block(notes_);
  const MemoryFacts facts = alone_->facts();
  return {facts.available - alone_->shared_page_bytes(),
          std::min(alone_->options().requests_at_once(), facts.most_requests)};
}

MemoryPlan LoadedRanks::plan() {
  if (!several_) return plan_memory(alone_->facts(), alone_->options(), notes_);
  several_->device->tell_and_wait(ranks::Topic::Plan);
  return several_->own->plan();
}

std::optional<std::string> LoadedRanks::failure() const { return several_ ? several_->team.failure() : std::nullopt; }

}  // namespace outrider

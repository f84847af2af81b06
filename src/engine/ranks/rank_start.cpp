// How a rank starts with the others: they compare what they are, divide the model, and agree on one memory plan.
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "engine/ranks/rank.h"
#include "engine/ranks/settings.h"
#include "engine/startup/cache_identity.h"
#include "engine/startup/limit_notes.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "ops/cpu/machine.h"
#include "ops/cuda/cards.h"
#include "ops/ranks/launch_queue.h"

namespace outrider::ranks {
namespace {

constexpr int kCopyThreads = 2;  // on a GPU
constexpr Share kHostShare{7, 8};

struct PartSizes {
  std::size_t page = 0;
  std::size_t state = 0;
  std::size_t pending = 0;
  int pending_layers = 0;
};

struct StepLimits {
  int prefill_rows = 0;
  int tree_rows = 0;
  int draws = 0;
  bool whole_draft_head = false;
  bool offload = false;
};

// Devices of one kind give the same bits.
std::string kind_of(const ops::Device& device, const EngineOptions& options) {
  if (options.device == DeviceChoice::Cpu) {
    const std::string name = device.name();
    return fmt::format("a {})", name.substr(0, name.find(',')));
  }
  const std::vector<ops::CardInfo> cards = ops::list_cards();
  const ops::CardInfo& card = ops::choose_card(cards, options.gpu_index);
  return fmt::format("a GPU of compute capability {}.{}", card.major, card.minor);
}

template <class Item, class Field>
Field least(const std::vector<Item>& items, Field Item::* field) {
  return std::ranges::min(items, {}, field).*field;
}

template <class Item, class Field>
Field most(const std::vector<Item>& items, Field Item::* field) {
  return std::ranges::max(items, {}, field).*field;
}

// What follows a part stays aligned.
std::size_t aligned_gap(std::size_t common, std::size_t own) { return (common - own) / 256 * 256; }

}  // namespace

Rank::Rank(const std::filesystem::path& model, const EngineOptions& options, Team& team, Way way,
           std::vector<std::string>& notes)
    : team_(team), way_(std::move(way)), notes_(notes), neighbours_(static_cast<int>(options.ranks.devices.size())) {
  const Checkpoint checkpoint(model, options.rope_scale);
  if (options.ranks.nodes > 1) check_files(checkpoint, options);
  loaded_.emplace(checkpoint, options, notes, static_cast<Peers&>(*this));
  ops::Device& device = loaded_->device();
  copier_.emplace(device, common_.page, device.traits().shares_host_memory ? 1 : kCopyThreads);
  // The engine's first step must not be timed while another rank still reads its weights.
  team_.gather("");
}

// Only the leader says what differs, and the others then hear it.
void Rank::require_same(const std::string& own, std::string_view difference, bool show) {
  const std::vector<std::string> all = team_.gather(own);
  for (int rank = 1; rank < std::ssize(all); ++rank) {
    if (all[rank] == own) continue;
    throw std::runtime_error(fmt::format("{} has {}{}", team_.name(rank), difference,
                                         show ? fmt::format(": {}, and the leader {}", all[rank], own) : ""));
  }
  team_.swap("");
}

void Rank::check_files(const Checkpoint& checkpoint, const EngineOptions& options) {
  require_same(pack(sample_files(checkpoint)), "another model than the leader", false);
  const std::string draft =
      options.draft.empty() ? "" : pack(sample_files(DraftCheckpoint(options.draft, checkpoint.config())));
  require_same(draft, "another --draft than the leader", false);
}

void Rank::open_collectives(ops::Device& device) {
  const ops::Rendezvous rendezvous{.rank = team_.rank(),
                                   .ranks = team_.ranks(),
                                   .address = way_.address,
                                   .swap_notes = [this](const std::string& own) { return team_.swap(own); },
                                   .check = [this] { team_.check(); }};
  if (way_.threads) {
    collectives_ = way_.threads->open(team_.rank(), device);
  } else {
    collectives_ =
        ops::LaunchQueue::of(device) != nullptr ? ops::open_nccl(rendezvous, device) : ops::open_gloo(rendezvous);
  }
  // A follower's process ends instead. Aborted, NCCL might pass on meaningless data that the leader would take for
  // good.
  if (team_.rank() != 0 && !way_.threads) return;
  aborts_.reset(&team_);
  team_.on_failure([this](const std::string& why) {
    if (team_.rank() == 0 && team_.is_warm()) spdlog::error("{}", why);
    collectives_->abort();
  });
  team_.check();
}

std::size_t Rank::connect(ops::Device& device, EngineOptions& options) {
  require_same(kind_of(device, options), "another kind of device, which would change the text", true);
  const std::size_t before = device.memory().free;
  open_collectives(device);
  {
    // NCCL connects, and takes its buffers, at the first exchange.
    const Team::Busy busy(team_);
    const ops::Buffer bytes = device.allocate(team_.ranks());
    collectives_->all_gather(bytes.get(), bytes.get() + team_.rank(), 1);
    device.wait();
  }
  const std::size_t free = device.memory().free;
  if (device.traits().shares_host_memory) return free / neighbours_;
  on_card_ = static_cast<int>(std::ranges::count(options.ranks.devices, options.gpu_index));
  if (std::optional<std::size_t>& limit = options.gpu_memory_bytes; limit && on_card_ == 1) {
    *limit -= std::min(*limit, before - std::min(before, free));
  }
  return free;
}

void Rank::divide(const Checkpoint& checkpoint, ops::Device& device, std::size_t available, ModelOptions& model,
                  EngineOptions& options) {
  const std::size_t host = kHostShare.of(ops::cpu::usable_memory().free);
  const std::vector<std::size_t> all = team_.swap_values(available);
  const Split split = split_of(options.ranks);
  model.shard = plan_shard(checkpoint, device, model, split, team_.rank(), all);
  model.shard.collectives = collectives_.get();
  if (neighbours_ == 1 || device.offload() == nullptr || options.expert_host_bytes) return;
  // Neighbours would each count on all the host's memory for their experts. A larger card has more layers.
  const auto here = std::span(all).subspan(team_.rank() - team_.rank() % neighbours_, neighbours_);
  const double part =
      split == Split::Layers ? (available + 1.0) / std::accumulate(here.begin(), here.end(), 1.0) : 1.0 / neighbours_;
  options.expert_host_bytes = static_cast<std::size_t>(part * static_cast<double>(host));
}

std::size_t Rank::agree(const Checkpoint& checkpoint, ops::Device& device, ModelOptions& model) {
  const std::vector<StepLimits> asked = team_.swap_values(
      StepLimits{model.max_prefill_rows, model.max_tree_rows, model.max_draws, model.whole_draft_head, model.offload});
  const int prefill_rows = least(asked, &StepLimits::prefill_rows);
  if (prefill_rows < model.max_prefill_rows) std::erase(notes_, shorter_chunks(model.max_prefill_rows));
  model.max_prefill_rows = prefill_rows;
  model.max_tree_rows = least(asked, &StepLimits::tree_rows);
  model.max_draws = least(asked, &StepLimits::draws);
  model.whole_draft_head = least(asked, &StepLimits::whole_draft_head);
  any_offloads_ = most(asked, &StepLimits::offload);

  const ModelSizes own = Model::sizes(checkpoint, device, model);
  share_ = describe(model.shard, checkpoint.config(), own);
  const std::vector<PartSizes> all = team_.swap_values(PartSizes{own.page, own.state, own.pending, own.pending_layers});
  common_ = own;
  common_.page = most(all, &PartSizes::page);
  common_.state = most(all, &PartSizes::state);
  common_.pending = most(all, &PartSizes::pending);
  common_.pending_layers = most(all, &PartSizes::pending_layers);
  if (own.pending * common_.pending_layers != common_.pending * own.pending_layers) {
    throw std::invalid_argument("the ranks' recurrent layers differ in size");
  }
  gaps_ = {common_.page - own.page, aligned_gap(common_.state, own.state), aligned_gap(common_.pending, own.pending)};
  return own.loaded;
}

MemoryFacts Rank::facts() const {
  MemoryFacts facts = loaded_->facts();
  facts.available /= on_card_;
  facts.host_total /= neighbours_;
  // Whether snapshots are needed is the same for all.
  if (common_.state > 0) facts.snapshot = std::max(facts.snapshot, aligned(1));
  return facts;
}

void Rank::fill_shared_block() {
  loaded_->fill_shared_block(notes_);
  // Ranks that share a card measure what is free when all have taken theirs.
  team_.swap("");
  const MemoryFacts own = facts();
  const int requests = std::min(loaded_->options().requests_at_once(), own.most_requests);
  const std::vector<Room> all = team_.swap_values(Room{own.available, requests});
  room_ = {least(all, &Room::bytes), least(all, &Room::requests)};
}

// Each rank plans as if it were alone. The smallest of each count then fits them all.
void Rank::make_plan() {
  const MemoryFacts known = facts();
  MemoryPlan own = plan_memory(known, loaded_->options(), notes_);
  const std::vector<MemoryPlan> all = team_.swap_values(own);
  const bool only_snapshots = own.prefix_host == own.host_snapshots * known.snapshot;
  own.context_tokens = least(all, &MemoryPlan::context_tokens);
  own.max_requests = least(all, &MemoryPlan::max_requests);
  own.cache_tokens = least(all, &MemoryPlan::cache_tokens);
  own.device_snapshots = least(all, &MemoryPlan::device_snapshots);
  own.host_snapshots = least(all, &MemoryPlan::host_snapshots);
  own.cache = pages_for(own.cache_tokens) * known.page;
  own.request_states = std::min(own.request_states, own.max_requests * known.state);
  own.prefix_device = own.device_snapshots * known.snapshot;
  own.prefix_host = only_snapshots ? own.host_snapshots * known.snapshot : least(all, &MemoryPlan::prefix_host);
  withdraw_looser_limits(known, loaded_->options(), all[team_.rank()], own, notes_);
  report(own);
  plan_ = own;
  // The engine counts host memory by the common sizes.
  if (only_snapshots) plan_.prefix_host = own.host_snapshots * (loaded_->layout().hidden_row + common_.state);
  team_.end_warm_up();
}

// The leader's notes get a line for every rank, and whatever the others have noted besides.
void Rank::report(const MemoryPlan& own) {
  if (team_.rank() != 0) notes_.insert(notes_.begin(), describe(own));
  const std::vector<std::string> all = team_.gather(pack(share_, notes_));
  const std::vector<std::string> known = notes_;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    Reader reader(all[rank]);
    notes_.push_back(reader.next<std::string>());
    for (const std::string& note : reader.next<std::vector<std::string>>()) {
      if (std::ranges::count(known, note) == 0) notes_.push_back(fmt::format("{}: {}", team_.name(rank), note));
    }
  }
}

}  // namespace outrider::ranks

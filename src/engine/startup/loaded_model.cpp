#include "engine/startup/loaded_model.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "engine/speculator.h"
#include "engine/startup/cache_identity.h"
#include "engine/startup/limit_notes.h"
#include "engine/startup/offload_plan.h"
#include "engine/startup/peers.h"
#include "engine/startup/shared_block.h"
#include "engine/startup/streaming_plan.h"
#include "engine/startup/tuning_file.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "ops/cpu/machine.h"
#include "ops/cpu/open.h"
#include "ops/cuda/open.h"
#include "ops/offload.h"

namespace outrider {
namespace {

constexpr std::size_t kMebibyte = std::size_t{1} << 20;
constexpr std::size_t kHeadroom = 256 * kMebibyte;    // for later CUDA graphs, the display and other programs
constexpr std::size_t kOwnHeadroom = 64 * kMebibyte;  // the part of it that counts against a limit
constexpr int kLongestContext = 1 << 24;              // positions beyond it are not exact in a float
constexpr int kShortPrefillRows = 512;                // where a longer chunk would be no quicker for each row

// These estimates decide whether a model is loaded at all. The memory plan then uses what was really taken.
constexpr std::size_t kPrefillScratchBytes = 256;  // for each row of a chunk and each column of the residual stream
constexpr std::size_t kDrawBytes = 12;  // for each token of the vocabulary: its logit, its score and their summaries
constexpr int kScratchPriceBesideExperts = 3;  // makes chunks shorter sooner, since cached experts can use the memory

void check_options(const EngineOptions& options) {
  if (options.requests_at_once() < 1 || options.requests_at_once() > kMaxRequests) {
    throw std::invalid_argument(fmt::format("--max-requests must be from 1 to {}", kMaxRequests));
  }
  if (options.max_waiting < 0) throw std::invalid_argument("the queue's length must be 0 or more");
  const int context = options.context_tokens.value_or(2);
  if (context < 2 || context > kLongestContext) {
    throw std::invalid_argument(fmt::format("--ctx must be from 2 to {}", kLongestContext));
  }
  if (options.cache_tokens.value_or(context) < context) {
    throw std::invalid_argument("the cache must hold at least one request's context");
  }
}

// Threads that cannot all run at once only hold each other up.
int runnable_threads(int asked, std::vector<std::string>& notes) {
  const int most = ops::cpu::usable_threads();
  if (asked > most) {
    notes.push_back(fmt::format("--threads is {}, not {}: no more can run at once here", most, asked));
  }
  return std::min(asked, most);
}

std::vector<ops::TunedCodec> find_tuning(const EngineOptions& options, const ops::Device& device,
                                         std::vector<std::string>& notes) {
  if (!device.traits().has_crossovers || options.tuning_file.empty()) return {};
  try {
    std::vector<ops::TunedCodec> codecs = read_tuning(options.tuning_file, device.name());
    if (!codecs.empty()) notes.push_back("expert schedules are tuned, from " + options.tuning_file);
    return codecs;
  } catch (const std::runtime_error& error) {
    notes.push_back(fmt::format("expert schedules are the defaults: {}", error.what()));
    return {};
  }
}

std::optional<DraftCheckpoint> open_draft(const EngineOptions& options, const ModelConfig& config,
                                          std::vector<std::string>& notes) {
  if (options.draft.empty()) return std::nullopt;
  DraftCheckpoint draft(options.draft, config);
  const DrafterChoice drafters = options.speculation.drafters;
  if (drafters == DrafterChoice::Auto || drafters == DrafterChoice::Draft) return draft;
  notes.emplace_back("the draft is not loaded: only --spec auto and --spec draft use it");
  return std::nullopt;
}

// Scoring a prompt takes a draw for each row of a page.
void size_trees(ModelOptions& options, int requests, int most_rows = ops::kUsualStepRows) {
  options.max_tree_rows = ops::padded_rows(std::min(requests * ops::kMaxTreeRows, most_rows));
  options.max_draws = std::max(options.max_tree_rows, ops::kPageTokens);
}

int longest_context(const EngineOptions& options, const ModelConfig& config) {
  return options.context_tokens.value_or(std::min(config.context, kLongestContext));
}

bool offloads(const ModelConfig& config, ops::Device& device) {
  return config.experts > 0 && device.offload() != nullptr;
}

// A GPU with the host's memory has nowhere to stream from.
bool streams(const ModelConfig& config, ops::Device& device) {
  return config.experts == 0 && !device.traits().shares_host_memory &&
         dynamic_cast<ops::CopyStreams*>(&device) != nullptr;
}

void note_unmet_options(const EngineOptions& options, const Checkpoint& checkpoint, ops::Device& device,
                        std::vector<std::string>& notes) {
  const ModelConfig& config = checkpoint.config();
  std::ranges::copy(checkpoint.notes(), std::back_inserter(notes));
  const DrafterChoice drafters = options.speculation.drafters;
  if (drafters == DrafterChoice::Off) notes.emplace_back("speculation is off, as asked");
  if (drafters == DrafterChoice::Auto && !config.has_mtp && options.draft.empty()) {
    notes.push_back(fmt::format("MTP drafting is off: {}, so only lookup drafts", checkpoint.why_no_mtp()));
  }
  const int context = longest_context(options, config);
  if (context > config.context) {
    notes.push_back(
        fmt::format("the context of {} tokens is longer than the {} that the model was trained for; see --rope-scale",
                    context, config.context));
  }
  if (options.expert_cache_bytes && !offloads(config, device)) {
    notes.emplace_back("--expert-cache-mb has no effect: it is for a mixture of experts on a GPU");
  }
  if (options.expert_host_bytes && !offloads(config, device)) {
    notes.emplace_back("--expert-host-mb has no effect: it is for a mixture of experts on a GPU");
  }
  if (!options.cpu_experts && !offloads(config, device)) {
    notes.emplace_back("--no-cpu-experts has no effect: it is for a mixture of experts on a GPU");
  }
  if (const std::size_t display = device.memory().display; display > 0) {
    notes.push_back(fmt::format("{} more stays free on the GPU, since it drives a display", format_bytes(display)));
  }
  if (options.gpu_memory_bytes && !device.traits().commits_memory)
    notes.emplace_back("--gpu-memory has no effect on a CPU");
}

// The table may have nearly all the host memory that offloaded experts leave, since the file cache gives way to others.
void place_ngram_table(Model& model, const ModelSizes& sizes, std::vector<std::string>& notes) {
  if (sizes.ngram_table == 0) return;
  const std::size_t free = less(ops::cpu::usable_memory().free, model.options().offload ? sizes.routed : 0);
  const bool fits = sizes.ngram_table <= free / 5 * 4;
  if (fits) model.preload_ngram_table();
  notes.push_back(fmt::format("the n-gram table of {} {}", format_bytes(sizes.ngram_table),
                              fits ? "is being read into the file cache"
                                   : fmt::format("is read from its file as needed, since only {} of host memory is "
                                                 "free; keep it on a fast SSD",
                                                 format_bytes(free))));
}

// The buffers are sized for one request, until it is known how many fit.
ModelOptions asked_model_options(const EngineOptions& options, const ModelConfig& config, ops::DeviceTraits device) {
  const DrafterChoice drafters = options.speculation.drafters;
  ModelOptions asked{.max_prefill_rows = std::min(device.batches_cheaply ? ops::kMaxPrefillRows : kShortPrefillRows,
                                                  pages_for(longest_context(options, config)) * ops::kPageTokens),
                     .token_count = std::min(options.token_count, config.vocabulary),
                     .mtp = config.has_mtp && (drafters == DrafterChoice::Auto || drafters == DrafterChoice::Mtp),
                     .whole_draft_head = false,
                     .cache_type = std::array{ops::CacheType::F16, ops::CacheType::Q8, ops::CacheType::Q4}.at(
                         static_cast<int>(options.cache_type)),
                     .max_context = longest_context(options, config)};
  size_trees(asked, 1);
  return asked;
}

}  // namespace

std::unique_ptr<ops::Device> open_device(const EngineOptions& options, std::vector<std::string>& notes) {
  if (options.device == DeviceChoice::Cuda)
    return ops::open_cuda({.index = options.gpu_index, .pinned_limit = options.pinned_memory_bytes});
  if (options.device == DeviceChoice::Auto) {
    try {
      return ops::open_cuda({.index = options.gpu_index, .pinned_limit = options.pinned_memory_bytes});
    } catch (const std::runtime_error& error) {
      notes.push_back(fmt::format("running on the CPU: {}", error.what()));
    }
  }
  return ops::open_cpu({.threads = runnable_threads(options.threads, notes)});
}

LoadedModel::LoadedModel(const std::filesystem::path& path, const EngineOptions& options,
                         std::vector<std::string>& notes)
    : LoadedModel(Checkpoint(path, options.rope_scale), options, notes) {}

LoadedModel::Fit LoadedModel::check(const std::filesystem::path& path, const EngineOptions& options) {
  std::vector<std::string> notes;
  const LoadedModel planned(Checkpoint(path, options.rope_scale), options, notes, false);
  const MemoryFacts& facts = planned.facts_;
  if (facts.streaming.most == 0) return {.whole = facts.experts.count == 0};
  const std::size_t weights = facts.weights + facts.streaming.most + facts.streaming.on_host;
  return {.to_end_streaming = weights + unstreamed_memory(facts, options)};
}

LoadedModel::LoadedModel(const Checkpoint& checkpoint, const EngineOptions& options, std::vector<std::string>& notes,
                         bool loads, Peers* peers)
    : options_(options), is_rank_(peers != nullptr) {
  check_options(options);
  const ModelConfig& config = checkpoint.config();
  if (options.speculation.drafters == DrafterChoice::Mtp && !config.has_mtp) {
    throw std::invalid_argument(
        fmt::format("--spec mtp needs MTP weights, but {}; use --spec auto or lookup", checkpoint.why_no_mtp()));
  }
  check_speculation(options.speculation, config.has_mtp, !options.draft.empty());
  const std::optional<DraftCheckpoint> draft = open_draft(options, config, notes);
  tower_.emplace(checkpoint, options, notes);
  device_ = open_device(options, notes);
  free_at_start_ = peers != nullptr ? peers->connect(*device_, options_) : device_->memory().free;
  display_ = device_->memory().display;
  note_unmet_options(options, checkpoint, *device_, notes);

  const std::vector<ops::TunedCodec> tuning = find_tuning(options, *device_, notes);
  ModelOptions model_options = asked_model_options(options, config, device_->traits());
  model_options.tuning = tuning;
  model_options.draft = draft ? &*draft : nullptr;
  measure(checkpoint, model_options);
  if (peers != nullptr) {
    peers->divide(checkpoint, *device_, available(), model_options, options_);
    measure(checkpoint, model_options);
  }
  fit_weights(checkpoint, model_options, notes);
  fit_tower(model_options, notes);
  fit_requests(checkpoint, model_options);
  fit_draft_head(checkpoint, model_options, notes);
  if (peers != nullptr) facts_.weights = peers->agree(checkpoint, *device_, model_options);
  if (loads) model_.emplace(checkpoint, *device_, model_options);
  if (loads) tower_->load(*device_);
  if (loads) place_ngram_table(*model_, Model::sizes(checkpoint, *device_, model_options), notes);
  if (loads && !options.cache_dir.empty()) {
    files_digest_ =
        digest_files(std::to_array<const ModelFiles*>({&checkpoint, model_options.draft}), tower_->mmproj());
  }
}

void LoadedModel::measure(const Checkpoint& checkpoint, const ModelOptions& model_options) {
  const ModelConfig& config = checkpoint.config();
  const ModelSizes sizes = Model::sizes(checkpoint, *device_, model_options);
  layout_.emplace(sizes, model_options.mtp, config.vocabulary, longest_context(options_, config));
  facts_ = {.device = device_->name(),
            .own_memory = !device_->traits().shares_host_memory,
            .host_total = ops::cpu::usable_memory().total,
            .driver = device_->memory().context,
            .page = std::max<std::size_t>(sizes.page, 1),  // a rank may have no attention layer
            .state = layout_->bytes,
            .pending = sizes.pending,
            .snapshot = layout_->snapshot_bytes(),
            .model_context = std::min(config.context, kLongestContext),
            .token_reads = {.dense = sizes.token_dense, .experts = sizes.token_experts}};
}

// Smaller prefill chunks are tried first, and then weights in host memory.
void LoadedModel::fit_weights(const Checkpoint& checkpoint, ModelOptions& model_options,
                              std::vector<std::string>& notes) {
  const bool can_offload = offloads(checkpoint.config(), *device_);
  const bool can_stream = !is_rank_ && streams(checkpoint.config(), *device_);
  const int usual_rows = model_options.max_prefill_rows;
  const auto offload = [&] {
    model_options.offload = true;
    model_options.max_prefill_rows = usual_rows;
    // The leader fills the MTP steps of all ranks, and does not know which of them offload.
    if (is_rank_) return;
    model_options.max_mtp_rows = std::max(ops::kMaxTreeRows, options_.max_requests.value_or(kRequestsBesideExperts));
  };
  if (can_offload && (options_.expert_cache_bytes || options_.shared_block_bytes)) offload();
  bool fits = fit_prefill_rows(checkpoint, model_options);
  if (!fits && can_offload && !model_options.offload) {
    offload();
    fits = fit_prefill_rows(checkpoint, model_options);
  }
  if (can_stream && (!fits || options_.shared_block_bytes)) {
    model_options.stream = true;
    model_options.max_prefill_rows = std::min(usual_rows, kStreamedPrefillRows);
    fits = fit_prefill_rows(checkpoint, model_options);
  }
  if (fits && facts_.weights_on_host() > 0 && !can_pin_beside_weights(*device_, facts_, facts_.weights_on_host())) {
    notes.emplace_back("the embedding is on the GPU, since too little host memory can be pinned");
    model_options.offload_embedding = false;
    fits = fit_prefill_rows(checkpoint, model_options);
  }
  MemoryFacts before = facts_;
  before.available = available();
  if (!fits) throw ops::OutOfMemory(explain_refusal(before, options_));
  if (model_options.max_prefill_rows < usual_rows) notes.push_back(shorter_chunks(model_options.max_prefill_rows));
  before.available -= facts_.weights;
  if (model_options.offload) options_ = sparing_options(before, options_, "experts", kRequestsBesideExperts, notes);
  if (model_options.stream) options_ = sparing_options(before, options_, "weights", kRequestsBesideStreaming, notes);
}

// The device's scratch grows with the rows of a prefill step, so a tight fit takes shorter chunks.
bool LoadedModel::fit_prefill_rows(const Checkpoint& checkpoint, ModelOptions& model_options) {
  const std::size_t scratch_per_row = kPrefillScratchBytes * checkpoint.config().width;
  for (int& rows = model_options.max_prefill_rows;; rows = whole_pages(rows / 2)) {
    const ModelSizes sizes = Model::sizes(checkpoint, *device_, model_options);
    facts_.weights = sizes.loaded;
    facts_.scratch = rows * scratch_per_row;
    if (model_options.offload) {
      facts_.experts = {.count = sizes.experts, .on_host = sizes.on_host, .mapped = sizes.routed};
      facts_.weights += sizes.step_experts + sizes.routed / checkpoint.config().experts;
    }
    if (model_options.stream) {
      matrices_ = sizes.streamed;
      facts_.streaming = {.most = matrices_.levels().back().streamed_bytes, .on_host = sizes.on_host};
      facts_.weights += matrices_.levels().back().held;
    }
    const bool could_offload = !model_options.offload && offloads(checkpoint.config(), *device_);
    const bool could_stream = !model_options.stream && !is_rank_ && streams(checkpoint.config(), *device_);
    const auto beside = could_offload ? resident_memory : (could_stream ? unstreamed_memory : least_memory);
    const std::size_t needed = facts_.weights + beside(facts_, options_);
    if (rows <= ops::kUsualStepRows) {
      facts_.scratch = device_->traits().commits_memory ? facts_.scratch : 0;
      return needed + facts_.scratch <= available();
    }
    if (needed + facts_.scratch * (model_options.offload ? kScratchPriceBesideExperts : 1) <= available()) return true;
  }
}

void LoadedModel::fit_tower(const ModelOptions& model_options, std::vector<std::string>& notes) {
  const std::size_t spare = less(available(), facts_.weights + facts_.scratch + least_memory(facts_, options_));
  tower_->fit(*device_, model_options, spare, less(ops::cpu::usable_memory().free, facts_.weights_on_host()), notes);
  facts_.tower = tower_->plan();
}

// Each request also widens the largest step, whose logits and scratch grow with the vocabulary.
void LoadedModel::fit_requests(const Checkpoint& checkpoint, ModelOptions& model_options) {
  const std::size_t per_request = facts_.state + kDrawBytes * ops::kMaxTreeRows * checkpoint.config().vocabulary;
  const std::size_t spare = less(available(), facts_.weights + facts_.scratch + least_memory(facts_, options_));
  const int requests =
      static_cast<int>(std::min<std::size_t>(options_.requests_at_once(), 1 + kStateShare.of(spare) / per_request));
  // Only a crowd needs the largest steps, and elsewhere their buffers would be taken from the KV cache.
  const bool crowd = requests > kUsualRequests && requests_within(facts_, options_, spare) > kUsualRequests;
  const int most_rows = Model::sizes(checkpoint, *device_, model_options).max_tree_rows;
  size_trees(model_options, requests, std::min(most_rows, crowd ? ops::kMaxStepRows : ops::kUsualStepRows));
  if (model_options.max_tree_rows < ops::kUsualStepRows) facts_.most_requests = std::min(requests, most_rows);
  facts_.weights = Model::sizes(checkpoint, *device_, model_options).loaded;
}

// The drafters' copy of the LM head gets all its rows only where the KV cache and the experts can spare the room.
void LoadedModel::fit_draft_head(const Checkpoint& checkpoint, ModelOptions& model_options,
                                 std::vector<std::string>& notes) {
  constexpr std::size_t kSpareShare = 10;  // the rows may take one part in so many of the spare memory
  model_options.whole_draft_head = true;
  const std::size_t extra = Model::sizes(checkpoint, *device_, model_options).loaded - facts_.weights;
  const std::size_t spare = less(available(), facts_.weights + facts_.scratch + least_memory(facts_, options_));
  if (extra == 0 || (!model_options.offload && !model_options.stream && extra <= spare / kSpareShare)) {
    facts_.weights += extra;
    return;
  }
  model_options.whole_draft_head = false;
  notes.push_back(fmt::format("to save {}, drafts in languages other than English use the model's own, slower LM head",
                              format_bytes(extra)));
}

void LoadedModel::fill_shared_block(std::vector<std::string>& notes) {
  if (model_->options().stream) {
    facts_.available = available();
    page_space_ = &load_streamed(*model_, *device_, matrices_, facts_, options_, notes);
    shared_page_bytes_ = pages_for(options_.cache_tokens.value()) * facts_.page;
  }
  if (!model_->options().offload) return;
  facts_.available = available();
  shared_page_bytes_ = load_experts(*device_, model_->config().experts, is_rank_, facts_, options_, notes);
  if (!is_rank_) page_space_ = device_->offload()->page_space();
}

// The host's free memory also moves with other programs, so it is heeded only where a GPU's scratch must be found.
std::size_t LoadedModel::taken() const {
  if (!model_) return facts_.tower.held;
  const std::size_t known = facts_.own_memory ? 0 : facts_.weights + facts_.tower.held;
  return device_->traits().commits_memory ? std::max(known, less(free_at_start_, device_->memory().free)) : known;
}

std::size_t LoadedModel::available() const {
  const std::size_t used = taken() + facts_.tower.while_running;
  const std::size_t free = less(free_at_start_, used + kHeadroom + display_);
  if (!device_->traits().commits_memory || !options_.gpu_memory_bytes) return free;
  return std::min(free, less(*options_.gpu_memory_bytes, facts_.driver + used + kOwnHeadroom));
}

MemoryFacts LoadedModel::facts() const {
  MemoryFacts facts = facts_;
  facts.available = available() + shared_page_bytes_;
  if (facts_.shared_block() > 0) {
    // The weights left just enough, and a little more taken since then must not cost a request or the start.
    facts.available = std::clamp(asked_memory(facts_, options_), facts.available, facts.available + kOwnHeadroom / 2);
  }
  facts.scratch = less(taken(), facts_.weights + facts_.shared_block() + facts_.tower.held);
  return facts;
}

}  // namespace outrider

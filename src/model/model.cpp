#include "model/model.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <stdexcept>

#include "model/arena.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "model/checkpoint/tensor_table.h"
#include "model/draft/block_model.h"
#include "model/draft/draft_head.h"
#include "model/forward.h"
#include "model/loader.h"
#include "model/ngram_table.h"
#include "model/shards/lookup.h"
#include "model/step_runner.h"
#include "model/streamed_weights.h"
#include "model/weights.h"
#include "ops/bind.h"
#include "ops/collectives.h"
#include "ops/keep_paths.h"
#include "ops/offload.h"

namespace outrider {
namespace {

constexpr int kTargetProgram = 0;
constexpr int kFromNgramsProgram = 7;
int mtp_program(int shortlist) { return 1 + 2 * shortlist; }
int block_program(int shortlist) { return 2 + 2 * shortlist; }

void require_within(std::string_view what, std::int64_t value, int lowest, int highest) {
  if (value < lowest || value > highest) {
    throw std::invalid_argument(fmt::format("{} is {}, but must be from {} to {}", what, value, lowest, highest));
  }
}

ModelOptions resolved(ModelOptions options, const ModelConfig& config) {
  if (options.token_count == 0) options.token_count = config.vocabulary;
  options.mtp = options.mtp && config.has_mtp;
  // Start-up runs the largest chunk at any context, and a tree may reach past a context's end.
  options.max_context =
      std::max(options.max_context > 0 ? options.max_context : config.context, ops::kMaxPrefillRows) + ops::kPageTokens;
  require_within("max_prefill_rows", options.max_prefill_rows, 1, ops::kMaxPrefillRows);
  require_within("max_tree_rows", options.max_tree_rows, 1, ops::kMaxStepRows);
  require_within("max_draws", options.max_draws, 1, ops::kMaxStepRows);
  require_within("max_mtp_rows", options.max_mtp_rows, ops::kMaxTreeRows, ops::kMaxPrefillRows);
  require_within("the tokenizer's token count", options.token_count, 1, config.vocabulary);
  const bool is_share = options.shortlist_share > 0 && options.shortlist_share <= 1;
  if (!is_share) throw std::invalid_argument("the shortlist's share must be above 0 and at most 1");
  if (options.offload && options.shard.cuts_tensors() && options.shard.split == Split::Experts) {
    throw std::invalid_argument("--expert-parallel keeps every expert in GPU memory; leave it out to offload experts");
  }
  return options;
}

void check_limits(const Checkpoint& checkpoint, const ModelOptions& options, const ops::Device& device) {
  const auto require = [&](int needed, int limit, std::string_view what) {
    if (limit == 0 || needed <= limit) return;
    throw FileError(checkpoint.path(), fmt::format("the model has {} {}, and the {} takes at most {}; use --device cpu",
                                                   needed, what, device.name(), limit));
  };
  const ops::AttentionShape& shape = checkpoint.config().attention;
  require(shape.heads / shape.kv_heads, device.traits().max_query_group, "query heads for each KV head");
  require(options.token_count, device.traits().max_vocabulary, "tokens");
}

int shortest_shortlist(const ModelOptions& options) {
  const auto share = static_cast<int>(options.shortlist_share * static_cast<float>(options.token_count));
  return std::max(share, options.min_shortlist);
}

void add_layer(const LayerWeights& layer, bool is_target, int rows, const ops::Device& device, ModelSizes& sizes) {
  const auto bytes_of = [&](const std::vector<ops::Matrix>& matrices) {
    std::size_t bytes = 0;
    for (const ops::Matrix& matrix : matrices) bytes += device.matrix_bytes(matrix);
    return bytes;
  };
  std::size_t dense = bytes_of(layer.mixer_in) + bytes_of({layer.mixer_out});
  for (const ops::StreamMixer& mixer : {layer.around_mixer.streams, layer.around_feed_forward.streams}) {
    if (mixer.down.rows > 0) dense += bytes_of({mixer.down, mixer.up, mixer.inject});
  }
  if (const auto* op = std::get_if<ops::Experts>(&layer.feed_forward)) {
    const std::size_t routed = bytes_of({op->routed.gate, op->routed.up, op->routed.down});
    dense += bytes_of({op->router, op->shared_gate, op->shared.gate, op->shared.up, op->shared.down});
    sizes.experts += op->router.rows;
    sizes.max_tree_rows = std::min(sizes.max_tree_rows, device.max_tree_rows(*op));
    sizes.routed += routed;
    const std::size_t for_a_row = routed / op->router.rows * op->active;
    sizes.step_experts = std::max(sizes.step_experts, std::min(routed, rows * for_a_row));
    if (is_target) sizes.token_experts += for_a_row;
  } else {
    const auto& weights = std::get<ops::FeedForward>(layer.feed_forward);
    dense += bytes_of({weights.gate, weights.up, weights.down});
  }
  if (is_target) sizes.token_dense += dense;
}

ops::Buffer allocate_host(ops::Device& device, const ModelSizes& sizes) {
  if (sizes.on_host == 0) return {nullptr, nullptr};
  if (device.offload() == nullptr) throw std::invalid_argument("only a GPU can leave weights in host memory");
  return device.allocate_host(sizes.on_host);
}

}  // namespace

struct Model::Parts {
  // With a null block, it measures.
  Parts(Checkpoint opened, ops::Device& device, const ModelOptions& asked, ops::Buffer memory, ops::Buffer host_memory)
      : checkpoint(std::move(opened)),
        options(resolved(asked, checkpoint.config())),
        host_block(std::move(host_memory)),
        block(std::move(memory)),
        arena(device, block.get()),
        host_arena(device, host_block.get()),
        weights(load_weights(checkpoint, options, arena, host_arena)),
        forward(checkpoint.config(), weights, options, arena),
        head{.matrix = weights.head, .columns = options.token_count},
        shortlists(options.token_count, shortest_shortlist(options)) {
    if (options.stream) streamed.emplace(device, weights.layers);
    if (streamed && !arena.is_counting()) streamed->stand_in();
    if (options.shard.cuts_tensors()) {
      lookup.emplace(weights.embedding, options.shard, std::max(options.max_prefill_rows, options.max_tree_rows),
                     arena);
    }
    if (weights.ngram && !arena.is_counting()) {
      ngrams.emplace(checkpoint.config().ngram, weights.ngram->table,
                     std::max(options.max_prefill_rows, options.max_tree_rows), device);
    }
    if (options.draft != nullptr) draft_config = options.draft->config();
    if (!options.shard.draws()) return;
    if (options.draft != nullptr) {
      block_model = std::make_unique<BlockModel>(weights, options, arena);
      block_head_tokens = options.draft->head_tokens();
      std::ranges::sort(block_head_tokens);
    }
    if (!options.mtp && (!block_model || block_model->own_head() != nullptr)) return;
    TensorTable table(checkpoint);
    const StoredMatrices stored = arena.is_counting() ? table.shapes(Tensor::LmHead) : table.matrices(Tensor::LmHead);
    draft_heads = load_draft_heads(head, stored, shortlists, options.whole_draft_head, options.shard, arena);
  }

  [[nodiscard]] int program(int number) const {
    const ops::Collectives* ranks = options.shard.collectives;
    return ranks == nullptr || ranks->recordable() ? number : ops::Device::kUnrecorded;
  }

  Checkpoint checkpoint;
  ModelOptions options;
  std::optional<NgramTable> ngrams;
  ops::Buffer host_block;  // like `ngrams`, it outlasts `block`, whose release waits for the device
  ops::Buffer block;
  Arena arena;
  Arena host_arena;
  Weights weights;
  Forward forward;
  Head head;
  Shortlists shortlists;
  std::vector<Head> draft_heads;            // one for each shortlist
  std::vector<TokenId> block_head_tokens;   // sorted; empty unless the block drafter has its own head
  std::optional<DraftConfig> draft_config;  // also on a rank that only passes its taps on
  std::unique_ptr<BlockModel> block_model;
  std::optional<SharedLookup> lookup;
  std::optional<StreamedWeights> streamed;
  const Head* last_head = &head;
};

ModelSizes Model::sizes(const Checkpoint& checkpoint, ops::Device& device, const ModelOptions& options) {
  const Parts parts(checkpoint, device, options, {nullptr, nullptr}, {nullptr, nullptr});
  check_limits(checkpoint, parts.options, device);
  ModelSizes sizes{.loaded = parts.arena.used(),
                   .state = parts.weights.state.bytes().state,
                   .pending = parts.weights.state.bytes().pending,
                   .pending_layers = parts.weights.state.pending_layers(),
                   .page = parts.weights.state.bytes().page,
                   .hidden = checkpoint.config().residual_width() * sizeof(float),
                   .on_host = parts.host_arena.used(),
                   .token_dense = device.matrix_bytes(parts.weights.head),
                   .max_tree_rows = device.traits().max_tree_rows};
  if (const auto& ngram = parts.weights.ngram) {
    sizes.ngram_table = ngram->table.bytes();
    sizes.token_dense += device.matrix_bytes(ngram->op.key) + device.matrix_bytes(ngram->op.value);
  }
  if (options.shard.ranks > 1) sizes.duplicated = parts.arena.duplicates();
  for (const LayerWeights& layer : parts.weights.layers) add_layer(layer, true, ops::kMaxPrefillRows, device, sizes);
  if (parts.weights.mtp) add_layer(parts.weights.mtp->layer, false, options.max_mtp_rows, device, sizes);
  if (parts.streamed) sizes.streamed = parts.streamed->plan();
  return sizes;
}

Model::Model(const Checkpoint& checkpoint, ops::Device& device, const ModelOptions& options)
    : sizes_(sizes(checkpoint, device, options)),
      parts_(std::make_unique<Parts>(checkpoint, device, options, device.allocate(sizes_.loaded),
                                     allocate_host(device, sizes_))) {}

Model::Model(const Checkpoint& checkpoint, ops::Device& device, const ModelOptions& options, ModelSizes sizes,
             StepRunner& runner)
    : sizes_(std::move(sizes)),
      parts_(std::make_unique<Parts>(checkpoint, device, options, ops::Buffer(nullptr, nullptr),
                                     ops::Buffer(nullptr, nullptr))),
      runner_(&runner) {}

Model::~Model() = default;

const ModelConfig& Model::config() const { return parts_->checkpoint.config(); }
const ModelOptions& Model::options() const { return parts_->options; }
const DraftConfig* Model::block_draft() const { return parts_->draft_config ? &*parts_->draft_config : nullptr; }

bool Model::lacks_experts() const {
  return runner_ == nullptr && options().offload && parts_->arena.device().offload()->kept_experts() < sizes_.experts;
}

StreamedWeights& Model::load_streamed(std::size_t bytes, std::size_t page_bytes,
                                      std::unique_ptr<ops::CopyStream> copies) {
  if (!parts_->streamed) throw std::invalid_argument("the model streams no weights");
  TensorTable table(parts_->checkpoint);
  const Cutter cutter(config(), parts_->checkpoint.layout(), options().shard);
  parts_->streamed->load(bytes, page_bytes, std::move(copies), [&](Tensor role, int layer, const ops::Matrix& to) {
    const StoredMatrices from = table.matrices(role, options().shard.first_layer + layer, cutter.part(role));
    write_matrices(parts_->arena.device(), to, from);
    std::ranges::for_each(from.mapped, release_pages);
  });
  return *parts_->streamed;
}

const ops::BoundStep& Model::bind(const ops::Step& step) {
  const int max_rows = step.kind == ops::StepKind::Prefill ? options().max_prefill_rows : options().max_tree_rows;
  require_within("a step's row count", std::ssize(step.rows), 1, max_rows);
  require_within("a step's draw count", std::ssize(step.draws), 0, options().max_draws);
  for (const ops::Row& row : step.rows) require_within("a token id", row.token, 0, config().vocabulary - 1);
  for (const ops::StepSequence& part : step.sequences) {
    if (config().indexer.heads == 0) break;
    require_within("a sequence's length", part.start + part.row_count, 1, options().max_context);
  }
  ops::bind(step, handles_, bound_);
  parts_->forward.hand_over().begin(step);
  if (parts_->lookup) parts_->lookup->embed(bound_);
  return bound_;
}

ops::StepId Model::run(const ops::Step& step) {
  if (runner_ != nullptr) return runner_->run(StepRunner::Network::Target, step, 0, handles_);
  Parts& parts = *parts_;
  parts.last_head = &parts.head;
  ops::Device& device = parts.arena.device();
  const ops::BoundStep& bound = bind(step);
  const auto begin = [&] { parts.forward.begin_target(parts.block_model.get()); };
  const auto end = [&](const float* ngrams) {
    parts.forward.end_target(ngrams, parts.head, !step.draws.empty(), parts.block_model.get());
  };
  const bool streams = parts.streamed && !parts.streamed->all_resident();
  const auto program = [&](int own) { return streams ? ops::Device::kUnrecorded : parts.program(own); };
  if (!parts.ngrams) return device.run(bound, program(kTargetProgram), [&] { begin(), end(nullptr); });
  return parts.ngrams->feed(
      step, [&] { return device.run(bound, program(kTargetProgram), begin); },
      [&](const float* ngrams) { return device.run(bound, program(kFromNgramsProgram), [&] { end(ngrams); }); });
}

void Model::preload_ngram_table() {
  if (parts_->ngrams) parts_->ngrams->preload();
}

ops::StepId Model::run_mtp(const ops::Step& step, int shortlist) {
  if (runner_ != nullptr) return runner_->run(StepRunner::Network::Mtp, step, shortlist, handles_);
  Parts& parts = *parts_;
  if (!parts.options.shard.draws()) return {};
  if (!parts.weights.mtp) throw std::invalid_argument("the MTP layer is not loaded");
  const bool has_draws = !step.draws.empty();
  if (has_draws && std::ranges::count(step.sequences, 0, &ops::StepSequence::start) > 0) {
    throw std::invalid_argument("an MTP step with draws cannot start at position 0");
  }
  if (has_draws) require_within("an MTP step's row count", std::ssize(step.rows), 1, parts.options.max_mtp_rows);
  const MtpWeights& weights = *parts.weights.mtp;
  parts.last_head = &parts.draft_heads.at(shortlist);
  return parts.arena.device().run(bind(step), parts.program(mtp_program(shortlist)),
                                  [&] { parts.forward.mtp(weights, *parts.last_head, has_draws); });
}

ops::StepId Model::run_block(const ops::Step& step, int shortlist) {
  if (runner_ != nullptr) return runner_->run(StepRunner::Network::Block, step, shortlist, handles_);
  Parts& parts = *parts_;
  if (!parts.options.shard.draws()) return {};
  if (!parts.block_model) throw std::invalid_argument("no block drafter is loaded");
  if (step.kind != ops::StepKind::Tree) throw std::invalid_argument("blocks are drafted in a tree step");
  BlockModel& draft = *parts.block_model;
  for (const ops::StepSequence& block : step.sequences) {
    require_within("a block's row count", block.row_count, 1, draft.config().block_rows);
  }
  if (draft.own_head() != nullptr) shortlist = 0;
  parts.last_head = draft.own_head() != nullptr ? draft.own_head() : &parts.draft_heads.at(shortlist);
  return parts.arena.device().run(bind(step), parts.program(block_program(shortlist)),
                                  [&] { draft.draft(*parts.last_head, parts.forward.logits()); });
}

void Model::keep_paths(std::span<const AcceptedPath> paths) {
  if (paths.empty()) return;
  if (runner_ != nullptr) return runner_->keep_paths(paths, handles_);
  if (paths.size() > ops::KeepPaths::kMaxPaths) {
    keep_paths(paths.subspan(ops::KeepPaths::kMaxPaths));
    paths = paths.first(ops::KeepPaths::kMaxPaths);
  }
  ops::KeepPaths op = parts_->weights.state.path_keeper();
  op.cache = handles_.address(paths[0].memory.cache);
  op.ring_rows = kHiddenRingRows;
  op.ring_row_bytes = paths[0].memory.hidden ? static_cast<int>(sizes_.hidden) : 0;
  for (const auto& [memory, start, rows] : paths) {
    ops::KeptPath& path = op.paths.at(op.path_count++);
    path = {handles_.address<std::int32_t>(memory.pages), handles_.address(memory.hidden), start,
            static_cast<int>(rows.size())};
    std::ranges::copy(rows, path.rows.begin());
  }
  parts_->arena.device().keep(op);
}

const Shortlists& Model::shortlists() const { return parts_->shortlists; }

bool Model::block_head_has(TokenId token, int shortlist) const {
  const std::vector<TokenId>& own = parts_->block_head_tokens;
  return own.empty() ? shortlists().first_with(token) <= shortlist : std::ranges::binary_search(own, token);
}

std::vector<float> Model::logits(int draw) {
  require_within("the draw", draw, 0, static_cast<int>(bound_.draws.size()) - 1);
  const Head& head = *parts_->last_head;
  const auto download = [&](auto& to, const auto* from) {
    parts_->arena.device().download(std::as_writable_bytes(std::span(to)), reinterpret_cast<const std::byte*>(from));
  };
  std::vector<float> columns(head.columns);
  download(columns, parts_->forward.logits() + (static_cast<std::size_t>(draw) * head.matrix.outputs()));
  if (head.tokens == nullptr) return columns;
  std::vector<TokenId> tokens(head.columns);
  download(tokens, head.tokens);
  std::vector<float> by_token(parts_->options.token_count, -std::numeric_limits<float>::infinity());
  for (int column = 0; column < head.columns; ++column) {
    if (tokens[column] >= 0) by_token[tokens[column]] = columns[column];
  }
  return by_token;
}

}  // namespace outrider

#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/config.h"
#include "model/draft/shortlist.h"
#include "model/shard.h"
#include "model/step_builder.h"
#include "model/stream_plan.h"
#include "ops/copy_stream.h"
#include "ops/device.h"
#include "text/token.h"

namespace outrider {

class DraftCheckpoint;
class StepRunner;
struct DraftConfig;
class StreamedWeights;

struct ModelOptions {
  int max_prefill_rows = 2048;
  int max_tree_rows = ops::kMaxStepRows;
  int max_draws = ops::kMaxStepRows;  // in a step of either kind
  // In an MTP step with draws. Offloaded experts need room for as many as so many rows can choose.
  int max_mtp_rows = ops::kMaxPrefillRows;
  int token_count = 0;           // the tokenizer's; later rows of the head are never drawn. 0 allows all
  bool mtp = true;               // load the MTP layer if the checkpoint has one
  float shortlist_share = 0.4F;  // of the vocabulary, in the drafters' first shortlist; 1 turns shortlists off
  // A head of this many tokens is cheap anyway, and leaving any of so few out loses drafts.
  int min_shortlist = 32'768;
  bool whole_draft_head = true;  // spends memory on faster drafts from the longer shortlists; see load_draft_heads()
  ops::CacheType cache_type = ops::CacheType::F16;
  int max_context = 0;  // of a sequence, which sizes the scratch of sparse attention; 0 for the model's own
  std::span<const ops::TunedCodec> tuning;  // read only while loading
  const DraftCheckpoint* draft = nullptr;   // likewise; a block drafter to load with the model
  bool quantise_draft = true;               // its float matrices, to 8 bits
  // Leaves the routed experts to ops::Offload, whose keep_experts() must follow, and the embedding in host memory.
  bool offload = false;
  bool offload_embedding = true;
  Shard shard;  // every rank must be given the same steps; see plan_shard()
  // Leaves a dense model's large matrices to StreamedWeights; Model::load_streamed() must then follow.
  bool stream = false;
};

// In bytes, of device memory unless said otherwise.
struct ModelSizes {
  std::size_t loaded = 0;        // weights and buffers: all that a Model allocates. The device's scratch comes on top
  std::size_t state = 0;         // StepSequence::state; 0 without DeltaNet layers
  std::size_t pending = 0;       // StepSequence::pending; likewise
  int pending_layers = 0;        // which have equal parts of it
  std::size_t page = 0;          // one cache page, which holds every attention layer's part, MTP's and the draft's
  std::size_t hidden = 0;        // Row::hidden_in and Row::hidden_out
  std::size_t on_host = 0;       // weights, with ModelOptions::offload or stream
  std::size_t ngram_table = 0;   // in its mapped files
  int experts = 0;               // routed ones, in all layers
  std::size_t routed = 0;        // their bytes, which are in neither `loaded` nor `on_host` if they are offloaded
  std::size_t step_experts = 0;  // the most of them that one layer can need in a step
  // The weights that decoding one token reads.
  std::size_t token_dense = 0;
  std::size_t token_experts = 0;
  int max_tree_rows = ops::kMaxStepRows;               // that the device can take of this model; a count, not bytes
  std::map<std::string_view, std::size_t> duplicated;  // with several ranks, what of `loaded` others hold too, by name
  StreamPlan streamed;  // with ModelOptions::stream; its matrices are not part of `loaded`
};

// A checkpoint's weights on a device, and the forward pass. It must not outlive the device, but may outlive the
// checkpoint. It uses the device's programs 0 to 7, so a device serves one model.
class Model {
 public:
  // This is quick, since it allocates nothing and reads no matrix. It throws FileError for a model past the device's
  // limits.
  static ModelSizes sizes(const Checkpoint& checkpoint, ops::Device& device, const ModelOptions& options = {});

  // Throws ops::OutOfMemory.
  Model(const Checkpoint& checkpoint, ops::Device& device, const ModelOptions& options = {});
  // Loads nothing, and gives its steps to `runner`, whose ranks hold the weights. It has no logits().
  Model(const Checkpoint& checkpoint, ops::Device& device, const ModelOptions& options, ModelSizes sizes,
        StepRunner& runner);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  ~Model();

  [[nodiscard]] const ModelConfig& config() const;
  // With token_count filled in, and `mtp` saying whether the layer was loaded.
  [[nodiscard]] const ModelOptions& options() const;
  [[nodiscard]] bool has_mtp() const { return options().mtp; }
  // Null if none was loaded.
  [[nodiscard]] const DraftConfig* block_draft() const;
  [[nodiscard]] std::size_t state_bytes() const { return sizes_.state; }
  [[nodiscard]] std::size_t pending_bytes() const { return sizes_.pending; }
  [[nodiscard]] std::size_t page_bytes() const { return sizes_.page; }
  [[nodiscard]] std::size_t hidden_bytes() const { return sizes_.hidden; }
  // Whether some experts are in host memory now, so that each row of a step costs time of its own.
  [[nodiscard]] bool lacks_experts() const;

  // Starts to bring the n-gram table, if there is one, into the file cache.
  void preload_ngram_table();
  // With ModelOptions::stream, steps compute nonsense until this is called. See StreamedWeights::load().
  StreamedWeights& load_streamed(std::size_t bytes, std::size_t page_bytes, std::unique_ptr<ops::CopyStream> copies);

  // Steps name device memory by the handles of this table.
  ops::HandleTable& handles() { return handles_; }

  // These queue a step, whose draws the device gives. They throw std::invalid_argument if it is past the limits.

  // The target model. Each row's state after the final norm, or all its residual streams before the last mixer, go to
  // its hidden_out, and the block drafter's keys and values for it go to the cache. A model with an n-gram layer queues
  // two steps and gives the second. It needs each sequence's preceding tokens, and takes no row with a token_in.
  ops::StepId run(const ops::Step& step);

  // The MTP layer. The row made from the state of position t (hidden_in) and token t + 1 is at position t + 1, so a
  // page depends only on the tokens in and before it; its draw predicts token t + 2, and its hidden_out feeds the
  // next draft. The row at position 0 has no state and is never attended to. A step without draws only fills the
  // cache and writes no hidden_out; one with draws must start at position 1 or later. State and replay are unused.
  ops::StepId run_mtp(const ops::Step& step, int shortlist = 0);

  // The block drafter. Each sequence is a chain of the anchor and mask tokens that starts where the target's next step
  // will, with a draw on every row from DraftConfig::first_draw_row() on. State and replay are unused.
  ops::StepId run_block(const ops::Step& step, int shortlist = 0);

  // After a tree step, moves what the accepted rows left in the KV cache and the hidden ring to their positions.
  void keep_paths(std::span<const AcceptedPath> paths);

  // What run_mtp() and run_block() may draw from. The choice changes no token of the target's.
  [[nodiscard]] const Shortlists& shortlists() const;
  // Whether run_block() can draw the token. A block drafter with an LM head of its own ignores the shortlist.
  [[nodiscard]] bool block_head_has(TokenId token, int shortlist) const;

  // The logits of one draw of the last step, by token id; minus infinity where the drafters' shortlist leaves a token
  // out.
  [[nodiscard]] std::vector<float> logits(int draw);

 private:
  struct Parts;

  const ops::BoundStep& bind(const ops::Step& step);

  ops::HandleTable handles_;
  ops::BoundStep bound_;
  ModelSizes sizes_;
  std::unique_ptr<Parts> parts_;
  StepRunner* runner_ = nullptr;
};

}  // namespace outrider

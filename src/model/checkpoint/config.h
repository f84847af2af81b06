#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "model/checkpoint/rope.h"
#include "model/checkpoint/tensor_layout.h"
#include "ops/attention.h"
#include "ops/delta_rule.h"

namespace outrider {

class ModelFiles;

// What every model of an architecture has, and its files therefore do not say.
struct Traits {
  bool gated_attention = false;
  bool qk_norms = false;             // RMSNorm on each head's query and key
  bool norms_less_one = false;       // see TensorLayout
  bool gguf_interleaves_qk = false;  // the converter permutes a head's rows, so that RoPE pairs neighbours
  bool may_have_mtp = false;
  bool may_have_tower = false;
  // These stand in where the files are silent.
  int head_size = 0;  // 0 divides the width among the heads
  double rotary_share = 1;
  int top_k = 0;
  float top_p = 1;
  std::string_view chat_template;  // for a GGUF
};

enum class Mixer : std::uint8_t { Attention, DeltaNet };

// Several residual streams of the model's width (hyper-connections). They take the place of every layer norm.
struct StreamConfig {
  int count = 0;  // 0 is the plain residual
  int rank = 0;   // of the product that gates them
};

// The indexer of sparse attention, which has one key head and rotates as the main attention does.
struct IndexerConfig {
  int heads = 0;  // 0 if attention is dense
  int head_size = 0;
  int block = 0;   // the tokens that share a key
  int budget = 0;  // the tokens of the chosen blocks, a multiple of `block`
};

// The layer that adds rows of a table to the streams, by hashes of the last tokens.
struct NgramConfig {
  int layer = -1;  // it runs before this DeltaNet layer; -1 if the model has no table
  int size = 0;    // n-grams have from 2 to this many tokens; it is also the convolution's dilation
  int heads_per_size = 0;
  int head_width = 0;  // of a row of the table
  int kernel = 0;
  int boundary_token = 0;  // stands for the tokens before the start, and for those before itself
  int image_token = -1;    // stands for an image's row; -1 if the files do not say
  // One for each place of an n-gram, the newest first. No product with a token overflows.
  std::vector<std::int64_t> multipliers;
  // Head j reads row head_offsets[j] + hash % head_rows[j]. The heads of the shortest n-grams come first.
  std::vector<std::int64_t> head_offsets;
  std::vector<std::int64_t> head_rows;

  [[nodiscard]] int heads() const { return (size - 1) * heads_per_size; }
};

// What targets and drafts say alike of their layers.
struct DecoderConfig {
  int width = 0;
  int vocabulary = 0;  // rows of the embedding, padding included; 0 if a draft's files do not say
  float epsilon = 0;
  Rope rope;
  ops::AttentionShape attention;
  ops::DeltaShape delta;
  int feed_forward = 0;  // the width of the dense FFN, or of the shared expert
  int experts = 0;       // 0 in a dense model
  int active_experts = 0;
  int expert_width = 0;
  StreamConfig streams;
  IndexerConfig indexer;
  NgramConfig ngram;

  // Of all streams together.
  [[nodiscard]] int residual_width() const { return streams.count > 0 ? streams.count * width : width; }
};

struct ModelConfig : DecoderConfig {
  std::string architecture;  // as GGUF names it, such as qwen35moe
  Traits traits;
  int context = 0;            // the positions that it was trained for, or that YaRN stretches it to
  std::vector<Mixer> layers;  // without the MTP layer
  ZeroPoints zero_points = ZeroPoints::Unstated;
  bool tied_head = false;
  int mtp_layers = 0;            // that the settings claim; the first drafts at every depth
  bool has_mtp = false;          // Checkpoint sets it by the tensors, since fine-tunes drop them and keep the key
  bool mtp_has_indexer = false;  // likewise; some MTP files of a sparse model attend densely
  // With streams, MTP takes one RMS over all of them, as vLLM and SGLang do. llama.cpp takes one over each.
  bool mtp_norms_each_stream = false;
};

// Throws FileError, naming what is missing, impossible or not supported.
ModelConfig read_config(const ModelFiles& files);
TensorLayout tensor_layout(const ModelConfig& config);

}  // namespace outrider

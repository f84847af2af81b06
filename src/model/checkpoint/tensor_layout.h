// How an architecture says which tensors a model has. tensor_names.cpp gives their names and shapes.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "formats/quantisation_config.h"

namespace outrider {

// A tensor by its role. A layer's mixer is its attention or its DeltaNet.
// clang-format off
enum class Tensor : std::uint8_t {
  Embedding, FinalNorm, LmHead, MixerNorm, FeedForwardNorm,
  Query, Key, Value, AttentionOut, QueryNorm, KeyNorm,
  DeltaQkv, DeltaZ, DeltaA, DeltaB, Convolution, Decay, DtBias, DeltaNorm, DeltaOut,
  Gate, Up, Down,
  Router, ExpertGate, ExpertUp, ExpertDown, SharedWeight, SharedGate, SharedUp, SharedDown,
  MtpInput, MtpTokenNorm, MtpHiddenNorm, MtpFinalNorm,
  // With several residual streams, the norms above span them all, and each has these beside it.
  MixerStreamDown, MixerStreamUp, MixerStreamInject, FeedForwardStreamDown, FeedForwardStreamUp, FeedForwardStreamInject,
  FinalStreamDown, FinalStreamUp, MtpFinalStreamDown, MtpFinalStreamUp,
  MtpTokenInput, MtpHiddenInput,  // the halves that TensorTable joins into MtpInput
  IndexQuery, IndexKey, IndexQueryNorm, IndexKeyNorm,
  NgramKey, NgramValue, NgramKeyNorm, NgramQueryNorm, NgramConvNorm, NgramConvolution,
  // Only block drafts have these.
  ContextInput, ContextNorm, Predecessors, Successors, Factors, Confidence, ConfidenceBias,
  MixerConvBase, MixerConvDeltas, FeedForwardConvBase, FeedForwardConvDeltas,
};

// A group of tensors that a model, or one of its layers, has whole or not at all.
enum class Part : std::uint8_t {
  Embedding, FinalNorm, LmHead, Context, Selector, Markov, Confidence, FinalStreams,
  // Layers have these.
  Norms, Attention, QkNorms, DeltaNet, Dense, Moe, Experts, Mtp, BlockConv, Streams, Indexer, Ngram,
  PlainMtp, StreamMtp,  // what Mtp leaves open
};
// clang-format on

// The sizes that the table's shapes are made of.
struct Dimensions {
  int one = 1;
  int two = 2;
  int width = 0;
  int vocabulary = 0;
  int head_rows = 0;  // of the LM head
  int head_size = 0;
  int queries = 0;  // with their gates
  int keys = 0;
  int attended = 0;
  int channels = 0;  // DeltaNet's q, k and v together
  int delta_values = 0;
  int value_heads = 0;
  int delta_head = 0;
  int kernel = 0;  // the length of a convolution
  int inner = 0;   // of the dense FFN, or of the shared expert
  int experts = 0;
  int expert_inner = 0;
  int inputs = 0;  // the columns of MtpInput or ContextInput
  int rank = 0;
  int confidence_inputs = 0;
  int conv_deltas = 0;
  int key_heads = 0;
  int streams = 0;
  int residual = 0;  // all streams together
  int stream_rank = 0;
  int index_queries = 0;
  int index_head = 0;
  int ngram_values = 0;  // a token's rows of the table together
  int ngram_kernel = 0;
  int table_columns = 0;
  std::int64_t table_rows = 0;  // that the hashes reach; the files may have more
};

struct TensorLayout {
  Dimensions sizes;
  std::set<Part> parts;
  std::vector<std::set<Part>> layers;  // the MTP layer comes last
  bool norms_less_one = false;         // safetensors hold w where RMSNorm multiplies by 1 + w
  ZeroPoints zero_points = ZeroPoints::Unstated;
  std::vector<std::string> skipped;  // a tensor is passed over if its name begins or ends with one of these
  std::string refusal;               // is said of any other tensor, after its name
};

}  // namespace outrider

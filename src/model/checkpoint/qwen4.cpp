// Qwen3.8-Flash-Next and Qwen4: the layers of Qwen3.5 on several residual streams, with sparse attention and, in some,
// a table of n-gram embeddings.
#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "model/checkpoint/architecture.h"
#include "model/checkpoint/qwen_traits.h"

namespace outrider {
namespace {

constexpr int kMaxStreams = 8;
constexpr int kMaxIndexValues = 4096;
constexpr int kUsualBlock = 4;
constexpr int kMaxNgram = 5;
constexpr int kMaxTaps = 8;
constexpr int kMaxNgramHeads = 64;
constexpr int kMaxTableWidth = 4096;
constexpr std::int64_t kMaxTableRows = std::numeric_limits<std::int32_t>::max();

// Gives -1 for an empty list. `first` is what the format calls layer 0.
template <typename Source>
int read_ngram_layer(const Settings<Source>& settings, std::string_view key, int first, const ModelConfig& config) {
  const std::vector<std::int64_t> layers = settings.integers(key);
  if (layers.empty()) return -1;
  if (layers.size() > 1) settings.fail(key, "names several n-gram layers, but only one is supported");
  const std::int64_t layer = layers[0];
  if (layer < first || layer - first >= std::ssize(config.layers) || config.layers[layer - first] != Mixer::DeltaNet) {
    settings.fail(key, fmt::format("is {}, which is not a DeltaNet layer", layer));
  }
  return static_cast<int>(layer - first);
}

template <typename Source>
int checked_token(const Settings<Source>& settings, std::string_view key, std::optional<std::int64_t> token,
                  const ModelConfig& config) {
  if (!token) settings.fail(key, "is missing, and the n-gram layer needs it");
  if (*token < 0 || *token >= config.vocabulary) settings.fail(key, "is not a token of the vocabulary");
  return static_cast<int>(*token);
}

// A model without a vision tower may have the library's default, whatever its vocabulary.
int image_token(std::int64_t stated, const ModelConfig& config) {
  return stated >= 0 && stated < config.vocabulary ? static_cast<int>(stated) : -1;
}

void read_ngram(const Settings<Gguf>& settings, ModelConfig& config) {
  NgramConfig& ngram = config.ngram;
  ngram.layer = read_ngram_layer(settings, "ple.layers", 0, config);
  if (ngram.layer < 0) return;
  ngram.size = settings.size("ple.ngram_size", kMaxNgram);
  ngram.heads_per_size = settings.size("ple.heads_per_ngram", kMaxNgramHeads);
  ngram.head_width = settings.size("embedding_length_per_layer_input", kMaxTableWidth);
  ngram.kernel = settings.size("ple.conv_kernel", kMaxTaps);
  ngram.boundary_token = checked_token(settings, "ple.eos_token_id", settings.integer("ple.eos_token_id"), config);
  if (const auto token = settings.integer("ple.image_token_id")) {
    ngram.image_token = image_token(*token, config);
  } else {
    const auto tokens = settings.source().strings("tokenizer.ggml.tokens");
    const auto found = std::ranges::find(tokens, "<|image_pad|>");
    if (found != tokens.end()) ngram.image_token = static_cast<int>(found - tokens.begin());
  }
  ngram.multipliers = settings.integers("ple.layer_multipliers");
  ngram.head_offsets = settings.integers("ple.head_offsets");
  ngram.head_rows = settings.integers("ple.head_vocab_sizes");
}

void read_ngram(const Settings<JsonObject>& settings, ModelConfig& config) {
  NgramConfig& ngram = config.ngram;
  ngram.layer = read_ngram_layer(settings, "ple_layer_ids", 1, config);
  // These say how the hashes and the shards were made, and the tensors hold the results.
  settings.ignore({"ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "split_ngram_parts", "seed"});
  if (ngram.layer < 0) {
    settings.ignore({"ngram_size", "heads_per_ngram", "ple_embed_dim", "ple_conv_kernel_size"});
    return;
  }
  ngram.size = settings.size("ngram_size", kMaxNgram, 3);
  ngram.heads_per_size = settings.size("heads_per_ngram", kMaxNgramHeads, 8);
  ngram.kernel = settings.size("ple_conv_kernel_size", kMaxTaps, 4);
  const int values = settings.size("ple_embed_dim", kMaxWidth, config.width);
  if (ngram.heads() == 0 || values % ngram.heads() != 0) {
    settings.fail("ple_embed_dim", fmt::format("cannot be divided among {} heads", ngram.heads()));
  }
  ngram.head_width = values / ngram.heads();
  const std::vector<std::int64_t> ends = settings.integers("eos_token_id");
  ngram.boundary_token =
      checked_token(settings, "eos_token_id", ends.empty() ? std::nullopt : std::optional(ends[0]), config);
}

// llama.cpp's converter writes 0, which means dense, for the layers that a newer transformers has renamed. No attention
// layer of this architecture is dense, and the indexers' weights are still there.
int read_block(const Settings<Gguf>& settings) {
  constexpr std::string_view kKey = "attention.compress_ratios";
  const bool is_unstated = settings.source().is_array(settings.key(kKey)) &&
                           std::ranges::all_of(settings.integers(kKey), [](std::int64_t ratio) { return ratio == 0; });
  return is_unstated ? kUsualBlock : settings.size(kKey, kMaxCount);
}

void read_gguf(const Settings<Gguf>& settings, ModelConfig& config) {
  (settings.integer("expert_count").value_or(0) > 0 ? kQwen35Moe : kQwen35).read_gguf(settings, config);
  config.delta.sigmoid_gate = true;  // GGUF has no key for it
  config.streams = {.count = settings.size("hyper_connection.count", kMaxStreams),
                    .rank = settings.size("hyper_connection.low_rank", kMaxWidth)};
  config.indexer = {.heads = settings.size("attention.indexer.head_count", kMaxCount),
                    .head_size = settings.size("attention.indexer.key_length", kMaxCount),
                    .block = read_block(settings),
                    .budget = settings.size("attention.indexer.top_k", kMaxContext)};
  read_ngram(settings, config);
}

// The arguments are transformers' defaults for the architecture, of which Qwen4-Exp has none for its indexer.
void read_json(const Settings<JsonObject>& settings, ModelConfig& config, const Architecture& layers,
               std::optional<int> index_heads) {
  const auto usual = [&](int value) { return index_heads ? std::optional(value) : std::nullopt; };
  config.streams = {.count = settings.size("hc_count", kMaxStreams, 4),
                    .rank = settings.size("hc_lowrank", kMaxWidth, 320)};
  layers.read_json(settings, config);
  if (settings.has("num_mtp_layers") && settings.integer("num_mtp_layers") != 0) {
    config.mtp_layers = settings.size("num_mtp_layers", kMaxCount);
  }
  config.indexer = {.heads = settings.size("indexer_n_heads", kMaxCount, index_heads),
                    .head_size = settings.size("indexer_head_dim", kMaxCount, usual(256)),
                    .block = settings.size("indexer_compress_ratio", kMaxCount, usual(kUsualBlock)),
                    .budget = settings.size("indexer_budget", kMaxContext, usual(2048))};
  settings.expect_number("indexer_kv_heads", 1);
  settings.ignore({"number_of_conv_states"});
  read_ngram(settings, config);
}

void read_exp(const Settings<JsonObject>& settings, ModelConfig& config) {
  read_json(settings, config, kQwen35Moe, std::nullopt);
}
void read_moe(const Settings<JsonObject>& settings, ModelConfig& config) { read_json(settings, config, kQwen35Moe, 4); }
void read_dense(const Settings<JsonObject>& settings, ModelConfig& config) { read_json(settings, config, kQwen35, 16); }

void check_ngram(const ModelConfig& config, const std::filesystem::path& path) {
  const NgramConfig& ngram = config.ngram;
  require(ngram.size >= 2, path, "n-grams must have 2 tokens or more");
  const int values = ngram.heads() * ngram.head_width;
  require(values % 32 == 0 && values <= kMaxWidth, path,
          fmt::format("{} values from the n-gram table are not supported (multiples of 32 are)", values));
  require(std::ssize(ngram.multipliers) == ngram.size && std::ssize(ngram.head_offsets) == ngram.heads() &&
              std::ssize(ngram.head_rows) == ngram.heads(),
          path,
          fmt::format("the n-gram hash needs {} multipliers, and {} offsets and sizes of heads", ngram.size,
                      ngram.heads()));
  for (const std::int64_t multiplier : ngram.multipliers) {
    // A pass through floats makes it even, and the text would stay fluent.
    require(multiplier > 0 && multiplier % 2 == 1 &&
                multiplier <= std::numeric_limits<std::int64_t>::max() / std::max(config.vocabulary - 1, 1),
            path, fmt::format("corrupt n-gram hash: the multiplier {} is even or out of range", multiplier));
  }
  for (int head = 0; head < ngram.heads(); ++head) {
    const std::int64_t rows = ngram.head_rows[head];
    require(rows > 0 && ngram.head_offsets[head] >= 0 && ngram.head_offsets[head] <= kMaxTableRows - rows, path,
            fmt::format("the rows of n-gram head {} are not within 0 and {}", head, kMaxTableRows));
  }
}

}  // namespace

void read_ngram_hash(const StoredTensors& tensors, const std::filesystem::path& path, const JsonObject& file,
                     ModelConfig& config) {
  NgramConfig& ngram = config.ngram;
  ngram.image_token = image_token(file.integer("image_token_id").value_or(-1), config);
  const std::array lists = {&ngram.multipliers, &ngram.head_offsets, &ngram.head_rows};
  for (std::size_t i = 0; i < lists.size(); ++i) {
    const std::string name = fmt::format("layers.{}.{}", ngram.layer, kNgramHashTensors[i]);
    const auto found = tensors.find(name);
    require(found != tensors.end(), path, fmt::format("tensor {} is missing", name));
    const StoredTensor& tensor = found->second;
    require(
        tensor.type_name == "I64" && tensor.bytes.size() >= sizeof(std::int64_t), path,
        fmt::format("tensor {} is {}, but only a list of I64 holds the n-gram hash exactly", name, tensor.type_name));
    lists[i]->resize(tensor.bytes.size() / sizeof(std::int64_t));
    std::memcpy(lists[i]->data(), tensor.bytes.data(), lists[i]->size() * sizeof(std::int64_t));
  }
}

void check_qwen4(const ModelConfig& config, const std::filesystem::path& path) {
  require(config.streams.count > 1, path, "hyper-connections need 2 streams or more");
  require(config.streams.rank % 32 == 0, path,
          fmt::format("hyper-connections of rank {} are not supported (multiples of 32 are)", config.streams.rank));
  const IndexerConfig& indexer = config.indexer;
  require(std::has_single_bit<unsigned>(indexer.head_size) && indexer.head_size >= 32 && indexer.head_size <= 256 &&
              indexer.heads * indexer.head_size <= kMaxIndexValues,
          path,
          fmt::format("{} indexer heads of size {} are not supported (32, 64, 128 and 256 are, to {} values in all)",
                      indexer.heads, indexer.head_size, kMaxIndexValues));
  require(std::has_single_bit<unsigned>(indexer.block) && indexer.block <= 16, path,
          fmt::format("the indexer's blocks of {} tokens are not supported (1, 2, 4, 8 and 16 are)", indexer.block));
  require(config.attention.rotary_size <= indexer.head_size, path,
          fmt::format("{} of an indexer head's {} dimensions cannot be rotated", config.attention.rotary_size,
                      indexer.head_size));
  require(indexer.budget % indexer.block == 0, path,
          fmt::format("the indexer's budget of {} tokens is not whole blocks of {}", indexer.budget, indexer.block));
  if (config.ngram.layer >= 0) check_ngram(config, path);
}

const Architecture kQwen4Exp{"qwen4exp", "qwen4_exp", kQwenTraits, read_gguf, read_exp};
const Architecture kQwen4Moe{"qwen4moe", "qwen4_moe", kQwenTraits, nullptr, read_moe};
const Architecture kQwen4{"qwen4", "qwen4", kQwenTraits, nullptr, read_dense};

}  // namespace outrider

// The block drafts DFlash, DSpark and DFlash2, which GGUF counts as one architecture.
#include <fmt/core.h>

#include <array>

#include "formats/gguf.h"
#include "formats/json_object.h"
#include "model/checkpoint/draft_config.h"
#include "model/checkpoint/settings.h"

namespace outrider {
namespace {

using JsonSettings = Settings<JsonObject>;

constexpr int kUsualBlock = 16;

// `shift` is what the file has added to each.
template <typename Source>
std::vector<int> read_taps(const Source& source, const std::string& key, int shift) {
  std::vector<int> taps;
  for (const std::int64_t id : source.integers(key)) {
    if (id < shift || id > kMaxCount) Settings(source).fail(key, fmt::format("holds {}, which is no layer", id));
    taps.push_back(static_cast<int>(id) - shift);
  }
  if (taps.empty() || taps.size() > kMaxCount) Settings(source).fail(key, "does not list the target's layers");
  return taps;
}

template <typename Source>
int read_token(const Source& source, const std::string& key) {
  return source.integer(key) == 0 ? 0 : Settings(source).size(key, kMaxVocabulary);
}

// GGUF and both JSON layouts have the same names for these.
template <typename Source>
void read_selector(const Settings<Source>& settings, DraftConfig& config) {
  config.kind = DraftKind::DFlash2;
  config.rank = settings.size("selector_rank", ops::kMaxSelectRank);
  config.candidates = settings.size("selector_top_k", ops::kMaxCandidates);
  config.conv_kernel = settings.size("conv_kernel_size", ops::kMaxTreeRows);
  config.conv_group = settings.size("conv_group_size", kMaxWidth);
}

// The authors add the Markov head to every logit. Here it is added to the best of them alone.
void set_markov_head(std::int64_t rank, DraftConfig& config) {
  config.kind = DraftKind::DSpark;
  config.rank = static_cast<int>(std::clamp<std::int64_t>(rank, 0, kMaxWidth));
  config.candidates = ops::kMaxCandidates;
}

DraftConfig checked(DraftConfig config, const std::filesystem::path& path) {
  const auto require = [&](bool holds, const std::string& problem) {
    if (!holds) throw FileError(path, problem);
  };
  config.attention.rotary_size = config.attention.head_size;
  check_attention(config.attention, path);
  require(config.feed_forward % 32 == 0,
          fmt::format("a layer width of {} is not supported (multiples of 32 are)", config.feed_forward));
  require(config.rank % 8 == 0 && config.rank <= ops::kMaxSelectRank,
          fmt::format("a rank of {} is not supported (multiples of 8 up to {} are)", config.rank, ops::kMaxSelectRank));
  require(config.conv_kernel == 0 || config.width % config.conv_group == 0,
          fmt::format("conv_group_size {} does not divide the width of {}", config.conv_group, config.width));
  require(config.block_rows > config.first_draw_row(), "a block of 1 drafts nothing");
  for (const ops::BlockMask& mask : config.layers) {
    require(mask.window == 0 || mask.window >= ops::kMaxTreeRows,
            fmt::format("a sliding window of {} is not supported (at least {} is)", mask.window, ops::kMaxTreeRows));
  }
  config.block_rows = std::min(config.block_rows, ops::kMaxTreeRows);
  return config;
}

// Gives every layer of the sliding kind the mask `sliding`, with the file's window.
void read_backbone(const JsonObject& backbone, ops::BlockMask sliding, ops::BlockMask full, DraftConfig& config) {
  const JsonSettings settings(backbone);
  settings.expect_flag("attention_bias", false);
  settings.expect_flag("rope_is_neox_style", true);
  settings.expect_string("hidden_act", {"silu", "swish"}, "activation");
  config.width = settings.size("hidden_size", kMaxWidth);
  config.feed_forward = settings.size("intermediate_size", kMaxWidth);
  config.vocabulary = settings.size("vocab_size", kMaxVocabulary, 0);
  config.target_layers = settings.size("num_target_layers", kMaxCount, 0);
  config.epsilon = static_cast<float>(settings.positive("rms_norm_eps", 1e-6));
  config.attention.heads = settings.size("num_attention_heads", kMaxCount);
  config.attention.kv_heads = settings.size("num_key_value_heads", kMaxCount, config.attention.heads);
  config.attention.head_size = settings.size("head_dim", kMaxWidth, 128);
  config.rope = read_rope(settings, settings.size("max_position_embeddings", kMaxContext, kMaxContext));

  if (backbone.flag("use_sliding_window") != false) sliding.window = settings.size("sliding_window", kMaxContext, 0);
  config.layers.assign(settings.size("num_hidden_layers", kMaxCount), full);
  const std::vector<bool> slides = read_layer_types(settings, config.layers.size(), "sliding_attention");
  for (std::size_t i = 0; i < slides.size(); ++i) {
    if (slides[i]) config.layers[i] = sliding;
  }
}

void read_heads(const JsonObject& own, DraftConfig& config) {
  const JsonSettings settings(own);
  if (config.kind == DraftKind::DFlash2) read_selector(settings, config);
  if (config.kind != DraftKind::DSpark) return;
  settings.expect_string("markov_head_type", {"vanilla"}, "Markov head");
  set_markov_head(own.integer("markov_rank").value_or(0), config);
}

DraftConfig read_speculators(const JsonObject& file) {
  const JsonSettings settings(file);
  settings.expect_string("speculators_model_type", {"dflash", "dflash2", "dspark"}, "kind of draft");
  const auto backbone = file.object("transformer_layer_config");
  if (!backbone) settings.fail("transformer_layer_config", "is missing");
  DraftConfig config;
  if (file.string("speculators_model_type") == "dspark") config.kind = DraftKind::DSpark;
  if (file.string("speculators_model_type") == "dflash2") config.kind = DraftKind::DFlash2;
  const bool causal = !file.flag("sliding_window_non_causal").value_or(config.kind == DraftKind::DFlash2);
  read_backbone(*backbone, {.causal = causal, .window_from_start = true}, {.causal = false}, config);
  settings.expect_number("target_hidden_size", config.width);
  config.taps = read_taps(file, "aux_hidden_state_layer_ids", 1);
  config.block_rows = settings.size("block_size", kMaxCount, 8);
  config.mask_token = read_token(file, "mask_token_id");
  config.anchor_draws = file.flag("sample_from_anchor").value_or(config.kind == DraftKind::DSpark);
  read_heads(file, config);
  return config;
}

// Newer kinds of draft keep the architecture's name and add keys.
void refuse_other_kinds(const JsonObject& own) {
  // clang-format off
  constexpr auto kKnown = std::to_array<std::string_view>({
      "target_layer_ids", "num_target_layers", "mask_token_id", "block_size", "causal", "sample_from_anchor",
      "input_embedding_scale", "output_multiplier", "final_logit_softcapping", "projector_type", "attention_mode",
      "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k", "markov_rank", "markov_head_type",
      "enable_confidence_head", "confidence_head_with_markov", "confidence_head_alpha", "use_swa",
      "swa_window_size"});
  // clang-format on
  for (const std::string_view key : own.keys()) {
    if (std::ranges::count(kKnown, key) > 0 || !own.has(key)) continue;
    throw FileError(own.path(), fmt::format("dflash_config.{} belongs to a kind of draft that is not supported", key));
  }
}

// With use_swa, every layer has a window unless layer_types singles some out. vLLM then lets a block see all its rows.
void read_swa(const JsonObject& file, const JsonObject& own, std::optional<bool> causal, DraftConfig& config) {
  const int window = own.has("swa_window_size") ? JsonSettings(own).size("swa_window_size", kMaxContext)
                                                : JsonSettings(file).size("sliding_window", kMaxContext);
  const std::vector<bool> slides = read_layer_types(JsonSettings(file), config.layers.size(), "sliding_attention");
  const bool all = std::ranges::count(slides, true) == 0;
  for (std::size_t i = 0; i < config.layers.size(); ++i) {
    if (all || slides[i]) config.layers[i] = {.causal = causal.value_or(!all), .window = window};
  }
}

// z-lab and SpecForge nest the draft's own keys in dflash_config. DeepSpec has them beside the others.
DraftConfig read_z_lab(const JsonObject& file, const StoredTensors& tensors) {
  const auto nested = file.object("dflash_config");
  if (nested) refuse_other_kinds(*nested);
  const auto holder = [&](std::string_view key) -> const JsonObject& {
    return nested && nested->has(key) ? *nested : file;
  };
  if (!holder("mask_token_id").has("mask_token_id")) {
    throw FileError(file.path(), "this is not a DFlash, DFlash2 or DSpark draft: it has no mask_token_id");
  }
  for (const char* key : {"input_embedding_scale", "output_multiplier"})
    JsonSettings(holder(key)).expect_number(key, 1);
  JsonSettings(holder("final_logit_softcapping")).expect_number("final_logit_softcapping", 0);

  DraftConfig config;
  const auto names_dspark = [](std::string_view name) { return name.find("DSpark") != std::string_view::npos; };
  if (std::ranges::any_of(file.strings("architectures"), names_dspark) || holder("markov_rank").has("markov_rank")) {
    config.kind = DraftKind::DSpark;
  }
  if (tensors.contains("candidate_selector.hidden_projection.weight")) config.kind = DraftKind::DFlash2;
  const std::optional<bool> causal = file.has("is_causal") ? file.flag("is_causal") : holder("causal").flag("causal");
  read_backbone(file, {.causal = causal.value_or(true)}, {.causal = causal.value_or(false)}, config);
  if (nested && nested->flag("use_swa") == true) read_swa(file, *nested, causal, config);
  config.taps = read_taps(holder("target_layer_ids"), "target_layer_ids", 0);
  config.block_rows = JsonSettings(holder("block_size")).size("block_size", kMaxCount, kUsualBlock);
  config.mask_token = read_token(holder("mask_token_id"), "mask_token_id");
  config.anchor_draws =
      holder("sample_from_anchor").flag("sample_from_anchor").value_or(config.kind == DraftKind::DSpark);
  read_heads(holder(config.kind == DraftKind::DSpark ? "markov_rank" : "selector_rank"), config);
  return config;
}

void read_masks(const Settings<Gguf>& settings, DraftConfig& config) {
  const std::optional<bool> causal = settings.flag("attention.causal");
  config.layers.assign(settings.size("block_count", kMaxCount), {.causal = causal.value_or(false)});
  if (settings.integer("attention.sliding_window").value_or(0) == 0) return;
  const ops::BlockMask sliding{.causal = causal.value_or(config.kind != DraftKind::DFlash2),
                               .window = settings.size("attention.sliding_window", kMaxContext)};
  const auto pattern = settings.integers("attention.sliding_window_pattern");
  if (pattern.size() != config.layers.size()) {
    settings.fail("attention.sliding_window_pattern", "does not list every layer");
  }
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] != 0) config.layers[i] = sliding;
  }
}

}  // namespace

std::string_view DraftConfig::name() const {
  constexpr std::array<std::string_view, 3> kNames = {"dflash", "dspark", "dflash2"};
  return kNames[static_cast<int>(kind)];
}

DraftConfig read_draft_config(const Gguf& gguf) {
  const std::string_view architecture = gguf.string("general.architecture").value_or("");
  if (architecture != "dflash") {
    throw FileError(gguf.path(), fmt::format("this is not a DFlash, DFlash2 or DSpark draft: its architecture is "
                                             "\"{}\", not \"dflash\"",
                                             architecture));
  }
  const Settings settings(gguf, "dflash.");
  settings.expect_number("logit_scale", 1);
  settings.expect_number("embedding_scale", 1);
  settings.expect_number("final_logit_softcapping", 0);
  DraftConfig config{.width = settings.size("embedding_length", kMaxWidth),
                     .feed_forward = settings.size("feed_forward_length", kMaxWidth),
                     .epsilon = static_cast<float>(settings.positive("attention.layer_norm_rms_epsilon", 1e-6)),
                     .taps = read_taps(gguf, "dflash.target_layers", 1),
                     .vocabulary = static_cast<int>(gguf.strings("tokenizer.ggml.tokens").size()),
                     .block_rows = settings.size("block_size", kMaxCount, kUsualBlock),
                     .mask_token = read_token(gguf, "tokenizer.ggml.mask_token_id")};
  ops::AttentionShape& attention = config.attention;
  attention.heads = settings.size("attention.head_count", kMaxCount);
  attention.kv_heads = settings.size("attention.head_count_kv", kMaxCount, attention.heads);
  attention.head_size = settings.size("attention.key_length", kMaxWidth, config.width / attention.heads);
  settings.expect_number("rope.dimension_count", attention.head_size);
  config.rope = read_rope(settings, settings.size("context_length", kMaxContext, kMaxContext));

  if (const auto markov = gguf.tensors().find("markov_w1.weight"); markov != gguf.tensors().end()) {
    set_markov_head(markov->second.shape.empty() ? 0 : markov->second.shape.back(), config);
  }
  if (gguf.tensors().contains("selector_hidden.weight")) read_selector(settings, config);
  config.anchor_draws = settings.flag("sample_from_anchor").value_or(config.kind == DraftKind::DSpark);
  read_masks(settings, config);
  settings.expect_number("attention.value_length", attention.head_size);
  settings.expect_number("attention.value_scale", 1);
  settings.expect_number("target_hidden_size", config.width);
  settings.ignore({"target_layers", "vocab_size", "has_confidence_head", "attention.sliding_window_pattern"});
  settings.refuse_unknown_keys([](std::string_view) { return true; });
  return checked(std::move(config), gguf.path());
}

DraftConfig read_draft_config(const JsonObject& file, const StoredTensors& tensors) {
  return checked(file.has("speculators_model_type") ? read_speculators(file) : read_z_lab(file, tensors), file.path());
}

TensorLayout tensor_layout(const DraftConfig& config, int own_tokens, int confidence_inputs) {
  TensorLayout layout{.sizes = layer_dimensions(config.width, config.attention, config.feed_forward),
                      .parts = {Part::Context, Part::FinalNorm},
                      // These are copies of the target's tensors, and the maps between the two vocabularies.
                      .skipped = {"embed_tokens.", "token_embd.", "lm_head.", "output.", "verifier_", "t2d", "d2t"},
                      .refusal = "belongs to a kind of draft that is not supported"};
  Dimensions& sizes = layout.sizes;
  sizes.vocabulary = config.vocabulary;
  sizes.head_rows = own_tokens > 0 ? own_tokens : config.vocabulary;
  sizes.inputs = static_cast<int>(config.taps.size()) * config.width;
  sizes.rank = config.rank;
  // The confidence head may leave the previous token out of account.
  sizes.confidence_inputs = config.width + (confidence_inputs != config.width ? config.rank : 0);
  if (own_tokens > 0) layout.parts.insert(Part::LmHead);
  if (config.rank > 0) layout.parts.insert(config.kind == DraftKind::DSpark ? Part::Markov : Part::Selector);
  if (config.kind == DraftKind::DSpark && confidence_inputs > 0) layout.parts.insert(Part::Confidence);
  std::set layer = {Part::Norms, Part::Attention, Part::QkNorms, Part::Dense};
  if (config.conv_kernel > 0) {
    layer.insert(Part::BlockConv);
    sizes.kernel = config.conv_kernel;
    sizes.conv_deltas = 2 * config.conv_kernel * (config.width / config.conv_group);
  }
  layout.layers.assign(config.layers.size(), layer);
  return layout;
}

}  // namespace outrider

// The block drafts DFlash, DSpark and DFlash2, which GGUF counts as one architecture.
#include <array>
#include <cstring>

#include "model/checkpoint/draft_checkpoint.h"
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
  check_decoder(config, path);
  require(config.rank % 8 == 0 && config.rank <= ops::kMaxSelectRank, path,
          fmt::format("a rank of {} is not supported (multiples of 8 up to {} are)", config.rank, ops::kMaxSelectRank));
  require(config.conv_kernel == 0 || config.width % config.conv_group == 0, path,
          fmt::format("conv_group_size {} does not divide the width of {}", config.conv_group, config.width));
  require(config.block_rows > config.first_draw_row(), path, "a block of 1 drafts nothing");
  for (const ops::BlockMask& mask : config.layers) {
    require(mask.window == 0 || mask.window >= ops::kMaxTreeRows, path,
            fmt::format("a sliding window of {} is not supported (at least {} is)", mask.window, ops::kMaxTreeRows));
  }
  config.block_rows = std::min(config.block_rows, ops::kMaxTreeRows);
  return config;
}

// Gives every layer of the sliding kind the mask `sliding`, with the file's window.
void read_backbone(const JsonObject& backbone, ops::BlockMask sliding, ops::BlockMask full, DraftConfig& config) {
  const JsonSettings settings(backbone);
  read_decoder(settings, settings.size("max_position_embeddings", kMaxContext, kMaxContext), 128, config);
  settings.expect_flag("rope_is_neox_style", true);
  config.feed_forward = settings.size("intermediate_size", kMaxWidth);
  config.vocabulary = settings.size("vocab_size", kMaxVocabulary, 0);
  config.target_layers = settings.size("num_target_layers", kMaxCount, 0);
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
    require(std::ranges::count(kKnown, key) > 0 || !own.has(key), own.path(),
            fmt::format("dflash_config.{} belongs to a kind of draft that is not supported", key));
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
  require(holder("mask_token_id").has("mask_token_id"), file.path(),
          "this is not a DFlash, DFlash2 or DSpark draft: it has no mask_token_id");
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

DraftConfig read_gguf(const Gguf& gguf) {
  const std::string_view architecture = gguf.string("general.architecture").value_or("");
  require(architecture == "dflash", gguf.path(),
          fmt::format(R"(this is not a DFlash, DFlash2 or DSpark draft: its architecture is "{}", not "dflash")",
                      architecture));
  const Settings settings(gguf, "dflash.");
  settings.expect_number("logit_scale", 1);
  settings.expect_number("embedding_scale", 1);
  settings.expect_number("final_logit_softcapping", 0);
  DraftConfig config;
  read_decoder(settings, settings.size("context_length", kMaxContext, kMaxContext), config);
  settings.expect_number("rope.dimension_count", config.attention.head_size);
  config.feed_forward = settings.size("feed_forward_length", kMaxWidth);
  config.taps = read_taps(gguf, "dflash.target_layers", 1);
  config.vocabulary = static_cast<int>(gguf.strings("tokenizer.ggml.tokens").size());
  config.block_rows = settings.size("block_size", kMaxCount, kUsualBlock);
  config.mask_token = read_token(gguf, "tokenizer.ggml.mask_token_id");
  if (const auto markov = gguf.tensors().find("markov_w1.weight"); markov != gguf.tensors().end()) {
    set_markov_head(markov->second.shape.empty() ? 0 : markov->second.shape.back(), config);
  }
  if (gguf.tensors().contains("selector_hidden.weight")) read_selector(settings, config);
  config.anchor_draws = settings.flag("sample_from_anchor").value_or(config.kind == DraftKind::DSpark);
  read_masks(settings, config);
  settings.expect_number("attention.value_scale", 1);
  settings.expect_number("target_hidden_size", config.width);
  settings.ignore({"target_layers", "vocab_size", "has_confidence_head", "attention.sliding_window_pattern"});
  settings.refuse_unknown_keys([](std::string_view) { return true; });
  return config;
}

DraftConfig read_draft(const ModelFiles& files) {
  if (files.gguf() != nullptr) return read_gguf(*files.gguf());
  const JsonObject file(files.path() / "config.json");
  return file.has("speculators_model_type") ? read_speculators(file) : read_z_lab(file, files.tensors());
}

// The last two are the rows of its own LM head and the columns of its confidence head, or 0 where it has none.
TensorLayout tensor_layout(const DraftConfig& config, int own_tokens, int confidence_inputs) {
  TensorLayout layout{.sizes = dimensions(config),
                      .parts = {Part::Context, Part::FinalNorm},
                      // These are copies of the target's tensors, and the maps between the two vocabularies.
                      .skipped = {"embed_tokens.", "token_embd.", "lm_head.", "output.", "verifier_", "t2d", "d2t"},
                      .refusal = "belongs to a kind of draft that is not supported"};
  Dimensions& sizes = layout.sizes;
  if (own_tokens > 0) sizes.head_rows = own_tokens;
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

}  // namespace

std::string_view DraftConfig::name() const { return std::array{"dflash", "dspark", "dflash2"}[static_cast<int>(kind)]; }

bool is_draft(const std::filesystem::path& location) {
  struct Opened : ModelFiles {
    explicit Opened(const std::filesystem::path& where) : ModelFiles(where) {}
  };
  try {
    checked(read_draft(Opened(location)), location);
    return true;
  } catch (const FileError&) {
    return false;
  }
}

DraftCheckpoint::DraftCheckpoint(const std::filesystem::path& location, const ModelConfig& target)
    : ModelFiles(location), config_(checked(read_draft(*this), path())) {
  check_fit(target);
  read_head_tokens();
  const auto confidence = tensors().find(gguf() != nullptr ? "conf_proj.weight" : "confidence_head.proj.weight");
  const bool has_confidence = confidence != tensors().end() && !confidence->second.shape.empty();
  expect(tensor_layout(config_, static_cast<int>(head_tokens_.size()),
                       has_confidence ? static_cast<int>(confidence->second.shape.back()) : 0));
}

void DraftCheckpoint::check_fit(const ModelConfig& target) {
  const auto refuse = [&](const std::string& mismatch) {
    throw FileError(path(), "this draft is for another model: " + mismatch);
  };
  const auto compare = [&](std::string_view what, int own, int targets) {
    if (own != 0 && own != targets) refuse(fmt::format("it needs {} {}, and the model has {}", what, own, targets));
  };
  if (target.streams.count > 0) {
    refuse(fmt::format("a block draft reads one residual stream, and {} has {}; leave out --draft to use its MTP",
                       target.architecture, target.streams.count));
  }
  const int layers = static_cast<int>(target.layers.size());
  compare("a hidden size of", config_.width, target.width);
  compare("a layer count of", config_.target_layers, layers);
  compare("a vocabulary of", config_.vocabulary, target.vocabulary);
  config_.vocabulary = target.vocabulary;
  const int last_tap = std::ranges::max(config_.taps);
  if (last_tap >= layers) refuse(fmt::format("it reads layer {}, and the model's last is {}", last_tap, layers - 1));
  // transformers gives that one after the final norm and serving engines before it, and no file says which it means.
  if (last_tap == layers - 1) throw FileError(path(), "a draft that reads the model's last layer is not supported");
  if (config_.mask_token >= target.vocabulary) {
    refuse(fmt::format("its mask token is {}, and the model has {} tokens", config_.mask_token, target.vocabulary));
  }
}

// safetensors hold each row's distance to its token, and GGUF the token.
void DraftCheckpoint::read_head_tokens() {
  if (!tensors().contains("d2t")) return;
  const StoredTensor* stored = &tensors().at("d2t");
  const std::int64_t count = stored->shape.size() == 1 ? stored->shape[0] : 0;
  require(
      stored->type_name == "I64" && count >= 1 && count <= config_.vocabulary && std::ssize(stored->bytes) == 8 * count,
      path(), "tensor d2t is not a whole list of 64-bit integers, at most one for each token");
  std::vector<std::int64_t> values(count);
  std::memcpy(values.data(), stored->bytes.data(), stored->bytes.size());
  for (const std::int64_t value : values) {
    const std::int64_t offset = gguf() != nullptr ? 0 : std::ssize(head_tokens_);
    require(value >= -offset && value < config_.vocabulary - offset, path(),
            fmt::format("tensor d2t leads row {} outside the vocabulary", head_tokens_.size()));
    head_tokens_.push_back(static_cast<std::int32_t>(value + offset));
  }
}

}  // namespace outrider

#include "model/checkpoint/draft_checkpoint.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <cstring>
#include <set>

#include "formats/codecs.h"
#include "formats/gguf.h"
#include "formats/json_object.h"
#include "formats/safetensors.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;
using enum DraftTensor;

struct Names {
  std::string_view safetensors;
  std::string_view gguf;
};

// In the order of DraftTensor.
constexpr auto kNames = std::to_array<Names>({
    {"fc.weight", "fc.weight"},
    {"hidden_norm.weight", "enc.output_norm.weight"},
    {"norm.weight", "output_norm.weight"},
    {"lm_head.weight", "output.weight"},
    {"d2t", "d2t"},
    {"candidate_selector.predecessor_codebook", "selector_predecessor.weight"},
    {"candidate_selector.successor_codebook", "selector_successor.weight"},
    {"candidate_selector.hidden_projection.weight", "selector_hidden.weight"},
    {"confidence_head.proj.weight", "conf_proj.weight"},
    {"confidence_head.proj.bias", "conf_proj.bias"},
    {"input_layernorm.weight", "attn_norm.weight"},
    {"self_attn.q_proj.weight", "attn_q.weight"},
    {"self_attn.k_proj.weight", "attn_k.weight"},
    {"self_attn.v_proj.weight", "attn_v.weight"},
    {"self_attn.o_proj.weight", "attn_output.weight"},
    {"self_attn.q_norm.weight", "attn_q_norm.weight"},
    {"self_attn.k_norm.weight", "attn_k_norm.weight"},
    {"post_attention_layernorm.weight", "ffn_norm.weight"},
    {"mlp.gate_proj.weight", "ffn_gate.weight"},
    {"mlp.up_proj.weight", "ffn_up.weight"},
    {"mlp.down_proj.weight", "ffn_down.weight"},
    {"attention_conv.base_kernel", "attn_conv_base"},
    {"attention_conv.kernel_projection.weight", "attn_conv_proj.weight"},
    {"mlp_conv.base_kernel", "ffn_conv_base"},
    {"mlp_conv.kernel_projection.weight", "ffn_conv_proj.weight"},
});
static_assert(kNames.size() == static_cast<int>(FeedForwardDeltas) + 1);

// DSpark's Predecessors and Successors.
constexpr Names kMarkovIn = {"markov_head.markov_w1.weight", "markov_w1.weight"};
constexpr Names kMarkovOut = {"markov_head.markov_w2.weight", "markov_w2.weight"};

// Copies of the target's tensors, and the inverse of d2t.
constexpr auto kUnneeded =
    std::to_array<std::string_view>({"embed_tokens.weight", "token_embd.weight", "t2d", "lm_head.weight",
                                     "output.weight", "verifier_norm.weight", "verifier_lm_head.weight"});

}  // namespace

DraftCheckpoint::DraftCheckpoint(fs::path path, const ModelConfig& target) : path_(std::move(path)) {
  open();
  check_fit(target);
  read_head_tokens();
  check_tensors();
}

void DraftCheckpoint::open() {
  std::error_code unreadable;
  if (path_.extension() == ".safetensors" && fs::is_regular_file(path_, unreadable)) {
    path_ = path_.has_parent_path() ? path_.parent_path() : ".";
  }
  is_gguf_ = !fs::is_directory(path_, unreadable);
  if (is_gguf_) {
    const auto gguf = std::make_shared<const Gguf>(path_);
    tensors_ = {gguf, &gguf->tensors()};
    config_ = read_draft_config(*gguf);
    return;
  }
  if (!fs::exists(path_ / "config.json", unreadable)) {
    throw FileError(path_, "the folder has no config.json; for a GGUF draft, name the file itself");
  }
  const auto safetensors = std::make_shared<const Safetensors>(path_);
  tensors_ = {safetensors, &safetensors->tensors()};
  config_ = read_draft_config(JsonObject(path_ / "config.json"), *tensors_);
}

void DraftCheckpoint::check_fit(const ModelConfig& target) {
  const auto refuse = [&](const std::string& mismatch) {
    throw FileError(path_, "this draft is for another model: " + mismatch);
  };
  const auto expect = [&](std::string_view what, int own, int targets) {
    if (own != 0 && own != targets) refuse(fmt::format("it needs {} {}, and the model has {}", what, own, targets));
  };
  const int layers = static_cast<int>(target.layers.size());
  expect("a hidden size of", config_.width, target.width);
  expect("a layer count of", config_.target_layers, layers);
  expect("a vocabulary of", config_.vocabulary, target.vocabulary);
  config_.vocabulary = target.vocabulary;
  const int last_tap = std::ranges::max(config_.taps);
  if (last_tap >= layers) refuse(fmt::format("it reads layer {}, and the model's last is {}", last_tap, layers - 1));
  // transformers gives that one after the final norm and serving engines before it, and no file says which it means.
  if (last_tap == layers - 1) throw FileError(path_, "a draft that reads the model's last layer is not supported");
  if (config_.mask_token >= target.vocabulary) {
    refuse(fmt::format("its mask token is {}, and the model has {} tokens", config_.mask_token, target.vocabulary));
  }
}

// safetensors hold each row's distance to its token, and GGUF the token.
void DraftCheckpoint::read_head_tokens() {
  const StoredTensor* stored = find(HeadTokens);
  if (stored == nullptr) return;
  if (stored->type_name != "I64" || stored->shape.size() != 1 || stored->shape[0] < 1 ||
      stored->shape[0] > config_.vocabulary || std::ssize(stored->bytes) != 8 * stored->shape[0]) {
    throw FileError(path_, "tensor d2t is not a whole list of 64-bit integers, at most one for each token");
  }
  std::vector<std::int64_t> values(stored->shape[0]);
  std::memcpy(values.data(), stored->bytes.data(), stored->bytes.size());
  for (const std::int64_t value : values) {
    const std::int64_t offset = is_gguf_ ? 0 : std::ssize(head_tokens_);
    if (value < -offset || value >= config_.vocabulary - offset) {
      throw FileError(path_, fmt::format("tensor d2t leads row {} outside the vocabulary", head_tokens_.size()));
    }
    head_tokens_.push_back(static_cast<std::int32_t>(value + offset));
  }
}

void DraftCheckpoint::check_tensors() const {
  std::set<const StoredTensor*> used = {find(HeadTokens)};
  for (std::size_t index = 0; index < kNames.size(); ++index) {
    const auto tensor = static_cast<DraftTensor>(index);
    const int layers = tensor >= AttentionNorm ? static_cast<int>(config_.layers.size()) : 1;
    for (int layer = 0; layer < layers && has(tensor); ++layer) {
      const auto fail = [&](const std::string& problem) {
        throw FileError(path_, fmt::format("tensor {} {}", name(tensor, layer), problem));
      };
      const StoredTensor* stored = find(tensor, layer);
      if (stored == nullptr) fail("is missing");
      if (!stored->type) fail(fmt::format("has the type {}, which is not supported in a draft", stored->type_name));
      // GGUF leaves out leading dimensions of 1.
      const auto trimmed = [](std::vector<std::int64_t> sizes) {
        while (sizes.size() > 1 && sizes.front() == 1) sizes.erase(sizes.begin());
        return sizes;
      };
      if (trimmed(stored->shape) != trimmed(shape(tensor))) {
        fail(fmt::format("has the shape {}, but the configuration and the model call for {}", stored->shape,
                         shape(tensor)));
      }
      used.insert(stored);
    }
  }
  for (const auto& [stored_name, stored] : *tensors_) {
    if (used.contains(&stored) || std::ranges::count(kUnneeded, stored_name) > 0) continue;
    throw FileError(path_, fmt::format("tensor {} belongs to a kind of draft that is not supported", stored_name));
  }
}

std::string DraftCheckpoint::name(DraftTensor tensor, int layer) const {
  Names names = kNames[static_cast<int>(tensor)];
  if (config_.kind == DraftKind::DSpark && tensor == Predecessors) names = kMarkovIn;
  if (config_.kind == DraftKind::DSpark && tensor == Successors) names = kMarkovOut;
  const std::string_view own = is_gguf_ ? names.gguf : names.safetensors;
  if (tensor < AttentionNorm) return std::string(own);
  return fmt::format("{}.{}.{}", is_gguf_ ? "blk" : "layers", layer, own);
}

// The dflash package saves the codebooks with a suffix that the published files lack.
const StoredTensor* DraftCheckpoint::find(DraftTensor tensor, int layer) const {
  for (const char* suffix : {"", ".weight"}) {
    if (const auto found = tensors_->find(name(tensor, layer) + suffix); found != tensors_->end())
      return &found->second;
  }
  return nullptr;
}

std::vector<std::int64_t> DraftCheckpoint::shape(DraftTensor tensor) const {
  using Shape = std::vector<std::int64_t>;
  const auto only_if = [](bool wanted, const Shape& sizes) { return wanted ? sizes : Shape{}; };
  const std::int64_t width = config_.width;
  const std::int64_t head = config_.attention.head_size;
  const std::int64_t taps = config_.mixer_taps;
  const std::int64_t own_tokens = std::ssize(head_tokens_);
  const bool is_dspark = config_.kind == DraftKind::DSpark;
  const StoredTensor* confidence = is_dspark ? find(Confidence) : nullptr;
  // The confidence head may leave the token before out of account.
  const bool reads_token = confidence != nullptr && !confidence->shape.empty() && confidence->shape.back() != width;
  // clang-format off
  switch (tensor) {
    case Fuse:           return {width, std::ssize(config_.taps) * width};
    case Head:           return only_if(own_tokens > 0, {own_tokens, width});
    case HeadTokens:     return {};
    case Predecessors:   return only_if(config_.rank > 0, {config_.vocabulary, config_.rank});
    case Successors:     return only_if(config_.rank > 0,
                                        {is_dspark && own_tokens > 0 ? own_tokens : config_.vocabulary, config_.rank});
    case Factors:        return only_if(config_.kind == DraftKind::DFlash2, {config_.rank, width});
    case Confidence:     return only_if(confidence != nullptr, {1, width + (reads_token ? config_.rank : 0)});
    case ConfidenceBias: return only_if(confidence != nullptr, {1});
    case Query:          return {config_.attention.heads * head, width};
    case AttentionOut:   return {width, config_.attention.heads * head};
    case Down:           return {width, config_.feed_forward};
    case Key: case Value:         return {config_.attention.kv_heads * head, width};
    case Gate: case Up:           return {config_.feed_forward, width};
    case QueryNorm: case KeyNorm: return {head};
    case ContextNorm: case FinalNorm: case AttentionNorm: case FeedForwardNorm: return {width};
    case AttentionBase: case FeedForwardBase: return only_if(taps > 0, {2, taps, width});
    case AttentionDeltas: case FeedForwardDeltas:
      return taps > 0 ? Shape{2 * taps * (width / config_.mixer_group), width} : Shape{};
  }
  // clang-format on
  return {};
}

MatrixData DraftCheckpoint::matrix(DraftTensor tensor, int layer) const {
  const StoredTensor& stored = *find(tensor, layer);
  const std::vector<std::int64_t> sizes = shape(tensor);
  std::int64_t rows = 1;
  for (const std::int64_t size : std::span(sizes).first(sizes.size() - 1)) rows *= size;
  return {stored.type.value_or(WeightType::F32), static_cast<int>(rows), static_cast<int>(sizes.back()), stored.bytes};
}

std::vector<float> DraftCheckpoint::values(DraftTensor tensor, int layer) const {
  const MatrixData stored = matrix(tensor, layer);
  std::vector<float> result(static_cast<std::size_t>(stored.rows) * stored.columns);
  decode_weights(stored.type, stored.bytes, result);
  return result;
}

}  // namespace outrider

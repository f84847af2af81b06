#include "model/test_models.h"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "formats/gguf.h"

namespace outrider {
namespace {

using Shape = std::vector<std::int64_t>;
using Values = std::vector<float>;

constexpr int kDeltaHead = 128;
constexpr int kActiveExperts = 2;
constexpr std::array kOutlierChannels = {5, 77, 130};

struct Named {
  std::string name;
  std::string gguf;
  Shape shape;
};

bool is_hybrid(const TestModel& m) { return m.key_heads > 0; }
bool has(const Named& tensor, std::string_view part) { return tensor.gguf.find(part) != std::string::npos; }
bool is_norm(const Named& tensor) { return has(tensor, "norm"); }
bool is_stored_less_one(const TestModel& m, const Named& t) {
  return is_hybrid(m) && is_norm(t) && !has(t, "ssm_norm");
}

std::vector<Named> layer_tensors(const TestModel& m, bool attends) {
  const std::int64_t w = m.width;
  const std::int64_t head = m.head_size;
  const std::int64_t values = std::int64_t{m.value_heads} * kDeltaHead;
  const std::int64_t channels = (std::int64_t{2} * m.key_heads * kDeltaHead) + values;
  std::vector<Named> all;
  const auto weight = [&](const std::string& name, const std::string& gguf, const Shape& shape) {
    all.push_back({name + ".weight", gguf + ".weight", shape});
  };
  weight("input_layernorm", "attn_norm", {w});
  weight("post_attention_layernorm", is_hybrid(m) ? "post_attention_norm" : "ffn_norm", {w});
  if (attends) {
    weight("self_attn.q_proj", "attn_q", {m.heads * head * (is_hybrid(m) ? 2 : 1), w});
    weight("self_attn.k_proj", "attn_k", {m.kv_heads * head, w});
    weight("self_attn.v_proj", "attn_v", {m.kv_heads * head, w});
    weight("self_attn.o_proj", "attn_output", {w, m.heads * head});
    if (is_hybrid(m)) {
      weight("self_attn.q_norm", "attn_q_norm", {head});
      weight("self_attn.k_norm", "attn_k_norm", {head});
    }
  } else {
    weight("linear_attn.in_proj_qkv", "attn_qkv", {channels, w});
    weight("linear_attn.in_proj_z", "attn_gate", {values, w});
    weight("linear_attn.in_proj_a", "ssm_alpha", {m.value_heads, w});
    weight("linear_attn.in_proj_b", "ssm_beta", {m.value_heads, w});
    weight("linear_attn.conv1d", "ssm_conv1d", {channels, 1, 4});
    weight("linear_attn.norm", "ssm_norm", {kDeltaHead});
    weight("linear_attn.out_proj", "ssm_out", {w, values});
    all.push_back({"linear_attn.A_log", "ssm_a", {m.value_heads}});
    all.push_back({"linear_attn.dt_bias", "ssm_dt.bias", {m.value_heads}});
  }
  const std::string mlp = m.experts > 0 ? "mlp.shared_expert." : "mlp.";
  const std::string suffix = m.experts > 0 ? "_shexp" : "";
  weight(mlp + "gate_proj", "ffn_gate" + suffix, {m.feed_forward, w});
  weight(mlp + "up_proj", "ffn_up" + suffix, {m.feed_forward, w});
  weight(mlp + "down_proj", "ffn_down" + suffix, {w, m.feed_forward});
  if (m.experts > 0) {
    weight("mlp.gate", "ffn_gate_inp", {m.experts, w});
    weight("mlp.shared_expert_gate", "ffn_gate_inp_shexp", {1, w});
    all.push_back({"mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight", {m.experts, 2L * m.expert_width, w}});
    all.push_back({"mlp.experts.down_proj", "ffn_down_exps.weight", {m.experts, w, m.expert_width}});
  }
  return all;
}

std::vector<Named> named_tensors(const TestModel& m) {
  const std::string root = is_hybrid(m) ? "model.language_model." : "model.";
  std::vector<Named> all = {{root + "embed_tokens.weight", "token_embd.weight", {m.vocabulary, m.width}},
                            {root + "norm.weight", "output_norm.weight", {m.width}}};
  if (!m.tied_head) all.push_back({"lm_head.weight", "output.weight", {m.vocabulary, m.width}});
  for (int i = 0; i < m.layers + (m.mtp ? 1 : 0); ++i) {
    const std::string prefix = i == m.layers ? "mtp.layers.0." : fmt::format("{}layers.{}.", root, i);
    for (const Named& tensor : layer_tensors(m, !is_hybrid(m) || i % 4 == 3 || i == m.layers)) {
      all.push_back({prefix + tensor.name, fmt::format("blk.{}.{}", i, tensor.gguf), tensor.shape});
    }
  }
  if (m.mtp) {
    const std::string next = fmt::format("blk.{}.nextn.", m.layers);
    all.push_back({"mtp.fc.weight", next + "eh_proj.weight", {m.width, 2L * m.width}});
    all.push_back({"mtp.pre_fc_norm_embedding.weight", next + "enorm.weight", {m.width}});
    all.push_back({"mtp.pre_fc_norm_hidden.weight", next + "hnorm.weight", {m.width}});
    all.push_back({"mtp.norm.weight", next + "shared_head_norm.weight", {m.width}});
  }
  return all;
}

void add_outliers(const TestModel& m, const Named& tensor, Values& values) {
  if (has(tensor, "token_embd")) {
    for (int token = 0; token < m.vocabulary; token += m.outliers == Outliers::AllTokens ? 1 : 4) {
      for (const int channel : kOutlierChannels) values[(token * m.width) + channel] = channel % 2 ? 26'112 : -26'112;
    }
  }
  const bool norms_residual = has(tensor, "attn_norm") || has(tensor, "attention_norm") || has(tensor, "output_norm");
  if (m.outliers == Outliers::AllTokens && norms_residual) {
    for (float& value : values) value = (value + 1) * 1024;
    for (const int channel : kOutlierChannels) values[channel] = -0.875F;
  }
}

// As safetensors stores them. They have so few bits that BF16 and FP16 both hold them exactly.
Values make_values(const TestModel& m, const Named& tensor) {
  std::seed_seq seed(tensor.name.begin(), tensor.name.end());
  std::mt19937 random(seed);
  float spread = std::ldexp(2.0F, -(std::ilogb(tensor.shape.back()) + 1) / 2);  // outputs about as large as inputs
  float centre = 0;
  if (is_norm(tensor)) {
    spread = 0.5F;
    centre = is_stored_less_one(m, tensor) ? 0 : 1;
  } else if (tensor.gguf.ends_with("ssm_a") || has(tensor, "token_embd")) {
    spread = 2;
  } else if (has(tensor, "ssm_dt")) {  // from heads that forget within a few tokens to ones that hardly do
    spread = 2;
    centre = -4;
  }
  Values values(std::reduce(tensor.shape.begin(), tensor.shape.end(), std::int64_t{1}, std::multiplies{}));
  for (float& value : values) value = centre + (spread * (static_cast<float>(random() >> 25) - 64) / 64);
  if (m.outliers != Outliers::None) add_outliers(m, tensor, values);
  return values;
}

// Takes the end of each run of `period` values as [outer][inner][unit], and makes it [inner][outer][unit].
void transpose(Values& values, std::size_t period, std::size_t outer, std::size_t inner, std::size_t unit) {
  const Values old = values;
  for (std::size_t start = period - (outer * inner * unit); start < values.size(); start += period) {
    for (std::size_t i = 0; i < outer * inner; ++i) {
      std::copy_n(&old[start + (i * unit)], unit, &values[start + (((i % inner * outer) + (i / inner)) * unit)]);
    }
  }
}

// With `back`, it undoes that for a hybrid.
void convert_for_gguf(const TestModel& m, const Named& tensor, Values& values, bool back = false) {
  if (is_stored_less_one(m, tensor)) {
    for (float& value : values) value += back ? -1 : 1;
  }
  const auto tile_heads = [&](std::size_t period, int unit) {
    const int outer = back ? m.value_heads / m.key_heads : m.key_heads;
    transpose(values, period, outer, m.value_heads / outer, unit);
  };
  if (tensor.gguf.ends_with("ssm_a")) {
    for (float& value : values) value = back ? std::log(-value) : -std::exp(value);
  }
  if (has(tensor, "attn_qkv") || has(tensor, "attn_gate")) tile_heads(values.size(), kDeltaHead * m.width);
  if (has(tensor, "ssm_alpha") || has(tensor, "ssm_beta")) tile_heads(values.size(), m.width);
  if (has(tensor, "ssm_conv1d")) tile_heads(values.size(), kDeltaHead * 4);
  if (tensor.gguf.ends_with("ssm_a") || has(tensor, "ssm_dt")) tile_heads(values.size(), 1);
  if (has(tensor, "ssm_out")) tile_heads(tensor.shape.back(), kDeltaHead);
  if (!is_hybrid(m) && (has(tensor, "attn_q") || has(tensor, "attn_k"))) {
    transpose(values, static_cast<std::size_t>(m.head_size) * m.width, 2, m.head_size / 2, m.width);
  }
}

// The tensor's bytes in `count` equal parts.
std::vector<std::string> parts(const FileTensor& tensor, std::size_t count) {
  const std::size_t size = tensor.bytes.size() / count;
  std::vector<std::string> result(count);
  for (std::size_t i = 0; i < count; ++i) result[i] = tensor.bytes.substr(i * size, size);
  return result;
}

// Qwen3.5 stores the experts of its MTP layer one by one.
void unstack_mtp_experts(const TestModel& m, FileTensors& tensors) {
  const std::string prefix = "mtp.layers.0.mlp.experts.";
  const auto gate_up = parts(tensors.extract(prefix + "gate_up_proj").mapped(), 2UL * m.experts);
  const auto down = parts(tensors.extract(prefix + "down_proj").mapped(), m.experts);
  for (std::size_t e = 0; e < down.size(); ++e) {
    tensors[fmt::format("{}{}.gate_proj.weight", prefix, e)] = {"BF16", {m.expert_width, m.width}, gate_up[2 * e]};
    tensors[fmt::format("{}{}.up_proj.weight", prefix, e)] = {"BF16", {m.expert_width, m.width}, gate_up[(2 * e) + 1]};
    tensors[fmt::format("{}{}.down_proj.weight", prefix, e)] = {"BF16", {m.width, m.expert_width}, down[e]};
  }
}

void split_gate_and_up(const TestModel& m, int layer, FileTensors& tensors) {
  const FileTensor fused = tensors.extract(fmt::format("blk.{}.ffn_gate_up_exps.weight", layer)).mapped();
  const auto halves = parts(fused, 2UL * m.experts);
  for (std::size_t i = 0; i < halves.size(); ++i) {
    FileTensor& tensor = tensors[fmt::format("blk.{}.ffn_{}_exps.weight", layer, i % 2 == 0 ? "gate" : "up")];
    tensor = {fused.type, {m.experts, m.expert_width, m.width}, tensor.bytes + halves[i]};
  }
}

std::string json_object(const std::map<std::string, std::string>& members) {
  std::vector<std::string> lines;
  lines.reserve(members.size());
  for (const auto& [key, value] : members) lines.push_back(fmt::format("\"{}\": {}", key, value));
  return fmt::format("{{{}}}", fmt::join(lines, ",\n"));
}

}  // namespace

const std::vector<TestModel>& test_models() {
  static const std::vector<TestModel> kModels = {
      {.name = "dense", .tied_head = true, .mtp = true},
      {.name = "moe", .layers = 5, .value_heads = 4, .experts = 8, .mtp = true},
      {.name = "llama", .width = 192, .heads = 3, .kv_heads = 1, .head_size = 64, .key_heads = 0, .tied_head = true},
      {.name = "moe_outliers", .value_heads = 4, .experts = 8, .outliers = Outliers::AllTokens},
      {.name = "llama_outliers", .head_size = 128, .key_heads = 0, .outliers = Outliers::SomeTokens},
      {.name = "yarn", .width = 64, .value_heads = 2, .mtp = true, .yarn = true}};
  return kModels;
}

const TestModel& test_model(const std::string& name) {
  return test_models().at(std::ranges::find(test_models(), name, &TestModel::name) - test_models().begin());
}

std::map<std::string, Shape> tensor_shapes(const TestModel& model) {
  std::map<std::string, Shape> shapes;
  for (const Named& tensor : named_tensors(model)) shapes[tensor.name] = tensor.shape;
  return shapes;
}

FolderModel as_folder(const TestModel& model) {
  FolderModel folder;
  const auto set = [&](const std::string& key, int value) { folder.settings[key] = std::to_string(value); };
  const char* const type = !is_hybrid(model) ? "llama" : model.experts > 0 ? "qwen3_5_moe" : "qwen3_5";
  folder.outer_settings = {{"model_type", fmt::format("\"{}\"", type)},
                           {"tie_word_embeddings", fmt::format("{}", model.tied_head)}};
  set("hidden_size", model.width);
  set("num_hidden_layers", model.layers);
  set("vocab_size", model.vocabulary);
  set("num_attention_heads", model.heads);
  set("num_key_value_heads", model.kv_heads);
  set("head_dim", model.head_size);
  set("max_position_embeddings", 4096);
  set(model.experts > 0 ? "shared_expert_intermediate_size" : "intermediate_size", model.feed_forward);
  if (is_hybrid(model)) {
    set("linear_num_key_heads", model.key_heads);
    set("linear_num_value_heads", model.value_heads);
    folder.settings["rope_parameters"] = R"({"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                                             "mrope_section": [11, 11, 10], "mrope_interleaved": true})";
    if (model.yarn) {
      folder.settings["rope_parameters"] = R"({"rope_type": "yarn", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                                               "factor": 4.0, "original_max_position_embeddings": 1024})";
    }
    folder.tensors["model.visual.pos_embed.weight"] = {"F8_E4M3", {2}, "ab"};
  } else {
    set("rope_theta", 100'000);
    folder.settings["rms_norm_eps"] = "1e-5";
  }
  if (model.experts > 0) {
    set("num_experts", model.experts);
    set("num_experts_per_tok", kActiveExperts);
    set("moe_intermediate_size", model.expert_width);
  }
  for (const Named& tensor : named_tensors(model)) {
    folder.tensors[tensor.name] = encoded_tensor(WeightType::BF16, tensor.shape, make_values(model, tensor));
  }
  if (model.mtp && model.experts > 0) unstack_mtp_experts(model, folder.tensors);
  return folder;
}

GgufModel as_gguf(const TestModel& model) {
  const std::string architecture = !is_hybrid(model) ? "llama" : model.experts > 0 ? "qwen35moe" : "qwen35";
  GgufModel file{.values = {{"general.architecture", architecture}}};
  const auto set = [&](const std::string& key, auto value) { file.values[architecture + "." + key] = value; };
  const int blocks = model.layers + (model.mtp ? 1 : 0);
  set("block_count", blocks);
  if (model.mtp) set("nextn_predict_layers", 1);
  set("embedding_length", model.width);
  set("context_length", 4096);
  set("attention.head_count", model.heads);
  set("attention.head_count_kv", model.kv_heads);
  set("attention.key_length", model.head_size);
  set("attention.layer_norm_rms_epsilon", is_hybrid(model) ? 1e-6F : 1e-5F);
  set("rope.freq_base", is_hybrid(model) ? 1e7F : 1e5F);
  set(model.experts > 0 ? "expert_shared_feed_forward_length" : "feed_forward_length", model.feed_forward);
  if (is_hybrid(model)) {
    set("rope.dimension_count", model.head_size / 4);
    set("ssm.group_count", model.key_heads);
    set("ssm.time_step_rank", model.value_heads);
  }
  if (model.yarn) {
    set("rope.scaling.type", std::string("yarn"));
    set("rope.scaling.factor", 4.0F);
    set("rope.scaling.original_context_length", 1024);
  }
  for (const Named& tensor : named_tensors(model)) {
    Values values = make_values(model, tensor);
    convert_for_gguf(model, tensor, values);
    Shape shape = tensor.shape;
    std::erase(shape, 1);
    const bool is_small = shape.size() == 1 || has(tensor, "ffn_gate_inp") || has(tensor, "ssm_alpha");
    file.tensors[tensor.gguf] = encoded_tensor(is_small ? WeightType::F32 : WeightType::F16, shape, values);
  }
  if (model.experts > 0) {
    set("expert_count", model.experts);
    set("expert_used_count", kActiveExperts);
    set("expert_feed_forward_length", model.expert_width);
    for (int layer = 1; layer < blocks; ++layer)
      split_gate_and_up(model, layer, file.tensors);  // the first stays fused
  }
  return file;
}

std::filesystem::path write_pocket_folder(const std::filesystem::path& folder) {
  const Gguf gguf("tests/data/pocket/pocket-Q4_K_M.gguf");
  const TestModel m{.layers = 8,
                    .vocabulary = 4096,
                    .heads = 2,
                    .kv_heads = 1,
                    .value_heads = 4,
                    .feed_forward = 256,
                    .experts = 8,
                    .expert_width = 256,
                    .mtp = true};
  const auto read = [&](const std::string& name) { return decoded(gguf.tensors().at(name)); };
  FileTensors tensors;
  for (const Named& tensor : named_tensors(m)) {
    const std::size_t fused = tensor.gguf.find("gate_up_exps");
    Values values = read(fused == std::string::npos ? tensor.gguf : tensor.gguf.substr(0, fused) + "gate_exps.weight");
    if (fused != std::string::npos) {
      std::ranges::copy(read(tensor.gguf.substr(0, fused) + "up_exps.weight"), std::back_inserter(values));
      transpose(values, values.size(), 2, m.experts, static_cast<std::size_t>(m.expert_width) * m.width);
    }
    convert_for_gguf(m, tensor, values, true);
    tensors[tensor.name] = encoded_tensor(WeightType::BF16, tensor.shape, values);
  }
  unstack_mtp_experts(m, tensors);
  write_file(folder / "model.safetensors", safetensors_bytes(tensors));
  write_file(folder / "chat_template.jinja", gguf.string("tokenizer.chat_template").value());
  std::filesystem::copy("tests/data/pocket/folder", folder);
  return folder;
}

const std::filesystem::path& pocket_folder() {
  static const TemporaryFolder kFolder;
  static const std::filesystem::path kPath = write_pocket_folder(kFolder.path() / "pocket");
  return kPath;
}

std::filesystem::path FolderModel::write(const std::filesystem::path& folder) const {
  auto members = outer_settings;
  if (members["model_type"] == "\"llama\"") {
    members.insert(settings.begin(), settings.end());
  } else {
    members["text_config"] = json_object(settings);
  }
  write_file(folder / "config.json", json_object(members));
  write_file(folder / "model.safetensors", safetensors_bytes(tensors));
  return folder;
}

std::filesystem::path GgufModel::write(const std::filesystem::path& folder) const {
  write_file(folder / "model.gguf", gguf_bytes(values, tensors));
  return folder / "model.gguf";
}

}  // namespace outrider

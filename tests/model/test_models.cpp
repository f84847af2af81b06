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
// The primes from 101 on, and multipliers that no float holds.
const Shape kHeadRows = {101, 103, 107, 109};
const Shape kHeadOffsets = {0, 101, 204, 311};
const Shape kMultipliers = {23'703'573'157'769, 20'109'073'645'365, 8'052'911'324'071};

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

std::vector<Named> stream_tensors(const TestModel& m, const std::string& name, const std::string& gguf, bool injects) {
  const std::int64_t residual = std::int64_t{m.streams} * m.width;
  std::vector<Named> all = {{name + ".hc_norm.weight", gguf + "_norm.weight", {residual}},
                            {name + ".input_mix_weight_down.weight", gguf + "_down.weight", {m.stream_rank, residual}},
                            {name + ".input_mix_weight_up.weight", gguf + "_up.weight", {residual, m.stream_rank}}};
  if (injects) all.push_back({name + ".block_inject_weight.weight", gguf + "_inject.weight", {m.streams, residual}});
  return all;
}

std::vector<Named> ngram_tensors(const TestModel& m, const std::string& root) {
  const std::string name = fmt::format("{}layers.{}.ple.", root, m.ngram_layer);
  const std::string gguf = fmt::format("blk.{}.ple_", m.ngram_layer);
  const std::int64_t residual = std::int64_t{m.streams} * m.width;
  const std::int64_t values = std::ssize(kHeadRows) * kTestTableColumns;
  std::vector<Named> all = {{name + "ple_embedding.ngram_embedding.weight",
                             "per_layer_token_embd.weight",
                             {kTestTableRows, kTestTableColumns}},
                            {name + "key_proj.weight", gguf + "key.weight", {residual, values}},
                            {name + "value_proj.weight", gguf + "value.weight", {m.width, values}},
                            {name + "conv1d.weight", gguf + "conv1d.weight", {residual, 1, 4}}};
  for (const std::string norm : {"norm_key.weight", "norm_query.weight", "norm_conv.weight"}) {
    all.push_back({name + norm, gguf + norm, {residual}});
  }
  return all;
}

void append(std::vector<Named>& all, const std::vector<Named>& more) {
  all.insert(all.end(), more.begin(), more.end());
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
  if (m.streams > 0) {
    append(all, stream_tensors(m, "attn_hyper_connection", "hc_attn", true));
    append(all, stream_tensors(m, "mlp_hyper_connection", "hc_ffn", true));
  } else {
    weight("input_layernorm", "attn_norm", {w});
    weight("post_attention_layernorm", is_hybrid(m) ? "post_attention_norm" : "ffn_norm", {w});
  }
  if (attends && m.streams > 0) {
    weight("self_attn.indexer.index_qk_proj", "indexer.qk_proj", {(m.index_heads + 1L) * m.index_head_size, w});
    weight("self_attn.indexer.q_layernorm", "indexer.q_norm", {m.index_head_size});
    weight("self_attn.indexer.k_layernorm", "indexer.k_norm", {m.index_head_size});
  }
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
  const std::string root = is_hybrid(m) && !m.next ? "model.language_model." : "model.";
  std::vector<Named> all = {{root + "embed_tokens.weight", "token_embd.weight", {m.vocabulary, m.width}}};
  if (m.streams == 0) all.push_back({root + "norm.weight", "output_norm.weight", {m.width}});
  if (m.streams > 0) append(all, stream_tensors(m, root + "hyper_connection_mixer", "output_hc", false));
  if (m.ngram_layer >= 0) append(all, ngram_tensors(m, root));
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
    all.push_back(
        {"mtp.pre_fc_norm_hidden.weight", next + "hnorm.weight", {std::max(m.streams, 1) * std::int64_t{m.width}}});
    if (m.streams == 0) all.push_back({"mtp.norm.weight", next + "shared_head_norm.weight", {m.width}});
    if (m.streams > 0) append(all, stream_tensors(m, "mtp.hyper_connection_mixer", next + "hc_head", false));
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
  } else if (has(tensor, "hc_") && !has(tensor, "_up")) {  // their products are divided by the number of streams
    spread *= 4;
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
    if (m.next) return;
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

// Stores the experts one by one, in the layers whose names begin with `prefix`.
void unstack_experts(FileTensors& tensors, std::string_view prefix) {
  for (const auto& [name, stack] : FileTensors(tensors)) {
    if (!name.starts_with(prefix) || name.find(".experts.") == std::string::npos || stack.shape.size() != 3) continue;
    tensors.erase(name);
    const auto roles = name.ends_with("down_proj") ? std::vector{"down"} : std::vector{"gate", "up"};
    const auto matrices = parts(stack, stack.shape[0] * roles.size());
    for (std::size_t i = 0; i < matrices.size(); ++i) {
      const std::string own = fmt::format("{}.{}.{}_proj.weight", name.substr(0, name.rfind('.')), i / roles.size(),
                                          roles[i % roles.size()]);
      tensors[own] = {stack.type, {stack.shape[1] / std::ssize(roles), stack.shape[2]}, matrices[i]};
    }
  }
}

// Takes the first rows away from a matrix.
FileTensor take_rows(FileTensor& matrix, std::int64_t rows) {
  const std::size_t size = matrix.bytes.size() / matrix.shape[0] * rows;
  FileTensor first{matrix.type, {rows, matrix.shape[1]}, matrix.bytes.substr(0, size)};
  matrix.bytes.erase(0, size);
  matrix.shape[0] -= rows;
  return first;
}

// One matrix in which each key head has its rows of every given one.
FileTensor by_key_head(const TestModel& m, const std::vector<FileTensor>& matrices) {
  FileTensor result{matrices[0].type, {0, m.width}};
  for (const FileTensor& matrix : matrices) result.shape[0] += matrix.shape[0];
  for (int head = 0; head < m.key_heads; ++head) {
    for (const FileTensor& matrix : matrices) result.bytes += parts(matrix, m.key_heads)[head];
  }
  return result;
}

void lay_out_as_next(const TestModel& m, FolderModel& folder) {
  folder.outer_settings["model_type"] = R"("qwen3_next")";
  folder.settings["rope_parameters"] = R"({"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25})";
  folder.tensors.erase("model.visual.pos_embed.weight");
  unstack_experts(folder.tensors, "");
  for (int layer = 0; layer < m.layers; ++layer) {
    if (layer % 4 == 3) continue;
    const auto name = [&](const char* part) {
      return fmt::format("model.layers.{}.linear_attn.in_proj_{}.weight", layer, part);
    };
    const auto take = [&](const char* part) { return folder.tensors.extract(name(part)).mapped(); };
    FileTensor rest = take("qkv");
    const std::int64_t keys = std::int64_t{m.key_heads} * kDeltaHead;
    folder.tensors[name("qkvz")] = by_key_head(m, {take_rows(rest, keys), take_rows(rest, keys), rest, take("z")});
    folder.tensors[name("ba")] = by_key_head(m, {take("b"), take("a")});
  }
}

void lay_out_as_qwen4(const TestModel& m, FolderModel& folder) {
  const auto set = [&](const std::string& key, int value) { folder.settings[key] = std::to_string(value); };
  folder.outer_settings["model_type"] = m.experts > 0 ? R"("qwen4_exp")" : R"("qwen4")";
  folder.settings["output_gate_type"] = m.sigmoid_gate ? R"("sigmoid")" : R"("silu")";
  set("hc_count", m.streams);
  set("hc_lowrank", m.stream_rank);
  set("indexer_n_heads", m.index_heads);
  set("indexer_kv_heads", 1);
  set("indexer_head_dim", m.index_head_size);
  set("indexer_compress_ratio", m.index_block);
  set("indexer_budget", m.index_budget);
  if (m.mtp) {
    const auto halves = parts(folder.tensors.extract("mtp.fc.weight").mapped(), 2UL * m.width);
    for (std::size_t i = 0; i < halves.size(); ++i) {
      FileTensor& half = folder.tensors[i % 2 == 0 ? "mtp.fc_embedding.weight" : "mtp.fc_hidden.weight"];
      half = {"BF16", {m.width, m.width}, half.bytes + halves[i]};
    }
  }
  if (m.ngram_layer < 0) return;
  set("eos_token_id", kTestBoundaryToken);
  folder.settings["ple_layer_ids"] = fmt::format("[{}]", m.ngram_layer + 1);
  set("heads_per_ngram", 2);
  set("ple_embed_dim", 4 * kTestTableColumns);
  set("ngram_vocab_size_base", 100);
  set("make_ngram_vocab_size_divisible_by", 32);
  set("split_ngram_parts", kTestTableShards);
  const std::string stem = fmt::format("model.language_model.layers.{}.ple.ple_embedding.", m.ngram_layer);
  for (const auto& [name, list] : {std::pair{"layer_multipliers", kMultipliers},
                                   {"ngram_heads_offsets", kHeadOffsets},
                                   {"ngram_heads_vocab_sizes", kHeadRows}}) {
    folder.tensors[stem + name] = {
        "I64", {std::ssize(list)}, {reinterpret_cast<const char*>(list.data()), 8 * list.size()}};
  }
  FileTensor table = folder.tensors.extract(stem + "ngram_embedding.weight").mapped();
  for (int shard = 0; shard < kTestTableShards; ++shard) {
    folder.tensors[fmt::format("{}ngram_embedding.shard_{}.weight", stem, shard)] =
        take_rows(table, kTestTableRows / kTestTableShards);
  }
}

void lay_out_as_next(const TestModel& m, GgufModel& file) {
  for (int layer = 0; layer < m.layers; ++layer) {
    if (layer % 4 == 3) continue;
    const auto name = [&](const char* part) { return fmt::format("blk.{}.ssm_{}.weight", layer, part); };
    file.tensors[name("ba")] =
        by_key_head(m, {file.tensors.extract(name("beta")).mapped(), file.tensors.extract(name("alpha")).mapped()});
  }
}

void lay_out_as_qwen4(const TestModel& m, GgufModel& file) {
  const auto set = [&](const std::string& key, auto value) { file.values["qwen4exp." + key] = value; };
  set("hyper_connection.count", m.streams);
  set("hyper_connection.low_rank", m.stream_rank);
  set("attention.indexer.head_count", m.index_heads);
  set("attention.indexer.key_length", m.index_head_size);
  set("attention.indexer.top_k", m.index_budget);
  std::vector<int> ratios;
  for (int layer = 0; layer < m.layers + (m.mtp ? 1 : 0); ++layer) {
    const std::string stem = fmt::format("blk.{}.indexer.", layer);
    auto both = file.tensors.extract(stem + "qk_proj.weight");
    ratios.push_back(both ? m.index_block : 0);
    if (!both) continue;
    file.tensors[stem + "q_proj.weight"] = take_rows(both.mapped(), std::int64_t{m.index_heads} * m.index_head_size);
    file.tensors[stem + "k_proj.weight"] = both.mapped();
  }
  set("attention.compress_ratios", ratios);
  // The converter merges these unless the checkpoint is quantised, so the first layer has that form.
  for (const std::string stem : {"blk.0.hc_attn_", "blk.0.hc_ffn_"}) {
    FileTensor merged = file.tensors.extract(stem + "down.weight").mapped();
    merged.bytes += file.tensors.extract(stem + "inject.weight").mapped().bytes;
    merged.shape[0] += m.streams;
    file.tensors[stem + "down_inject.weight"] = merged;
  }
  if (m.ngram_layer < 0) return;
  set("ple.layers", std::vector{m.ngram_layer});
  set("ple.ngram_size", 3);
  set("ple.heads_per_ngram", 2);
  set("ple.conv_kernel", 4);
  set("ple.eos_token_id", kTestBoundaryToken);
  set("embedding_length_per_layer_input", kTestTableColumns);
  set("ple.layer_multipliers", kMultipliers);
  set("ple.head_offsets", kHeadOffsets);
  set("ple.head_vocab_sizes", kHeadRows);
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
      {.name = "yarn", .width = 64, .value_heads = 2, .mtp = true, .yarn = true},
      {.name = "next", .width = 64, .value_heads = 4, .experts = 4, .mtp = true, .next = true},
      {.name = "qwen4", .layers = 5, .experts = 8, .mtp = true, .streams = 4, .ngram_layer = 1},
      {.name = "qwen4_dense",
       .width = 128,
       .tied_head = true,
       .streams = 3,
       .stream_rank = 32,
       .index_heads = 16,
       .index_head_size = 256,
       .index_block = 2,
       .index_budget = 48,
       .sigmoid_gate = false}};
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
  if (model.streams > 0) {
    lay_out_as_qwen4(model, folder);
  } else if (model.next) {
    lay_out_as_next(model, folder);
  } else {
    unstack_experts(folder.tensors, "mtp.");  // as in Qwen3.5
  }
  return folder;
}

GgufModel as_gguf(const TestModel& model) {
  std::string architecture = !is_hybrid(model) ? "llama" : model.experts > 0 ? "qwen35moe" : "qwen35";
  if (model.next) architecture = "qwen3next";
  if (model.streams > 0) architecture = "qwen4exp";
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
    const bool is_small = shape.size() == 1 || has(tensor, "ffn_gate_inp") || (has(tensor, "ssm_alpha") && !model.next);
    file.tensors[tensor.gguf] = encoded_tensor(is_small ? WeightType::F32 : WeightType::F16, shape, values);
  }
  if (model.experts > 0) {
    set("expert_count", model.experts);
    set("expert_used_count", kActiveExperts);
    set("expert_feed_forward_length", model.expert_width);
    for (int layer = 1; layer < blocks; ++layer)
      split_gate_and_up(model, layer, file.tensors);  // the first stays fused
  }
  if (model.next) lay_out_as_next(model, file);
  if (model.streams > 0) lay_out_as_qwen4(model, file);
  return file;
}

void unstack_experts(FolderModel& folder) { unstack_experts(folder.tensors, ""); }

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
  unstack_experts(tensors, "mtp.");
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
  if (members["model_type"] == "\"llama\"" || members["model_type"] == "\"qwen3_next\"") {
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

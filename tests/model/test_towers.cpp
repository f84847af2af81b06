#include "model/test_towers.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

namespace outrider {
namespace {

using Shape = std::vector<std::int64_t>;

struct Named {
  std::string name;
  std::string gguf;
  Shape shape;
};

std::vector<Named> named_tensors(const TestTower& tower) {
  const std::int64_t w = tower.width;
  std::vector<Named> all{{"pos_embed.weight", "v.position_embd.weight", {2304, w}}};
  const auto add = [&](const std::string& name, const std::string& gguf, const Shape& shape) {
    all.push_back({name + ".weight", gguf + ".weight", shape});
    all.push_back({name + ".bias", gguf + ".bias", {shape[0]}});
  };
  add("patch_embed.proj", "v.patch_embd", {w, 3, 2, 16, 16});
  for (int i = 0; i < tower.blocks; ++i) {
    const std::string name = fmt::format("blocks.{}.", i);
    const std::string gguf = fmt::format("v.blk.{}.", i);
    add(name + "norm1", gguf + "ln1", {w});
    add(name + "norm2", gguf + "ln2", {w});
    add(name + "attn.qkv", gguf + "attn_qkv", {3 * w, w});
    add(name + "attn.proj", gguf + "attn_out", {w, w});
    add(name + "mlp.linear_fc1", gguf + "ffn_up", {tower.feed_forward, w});
    add(name + "mlp.linear_fc2", gguf + "ffn_down", {w, tower.feed_forward});
  }
  add("merger.norm", "v.post_ln", {w});
  add("merger.linear_fc1", "mm.0", {4 * w, 4 * w});
  add("merger.linear_fc2", "mm.2", {tower.output, 4 * w});
  return all;
}

// The values are among 128 levels, which BF16 and FP16 both hold exactly.
FileTensor make_tensor(const Named& tensor, WeightType type) {
  const std::int64_t count = std::reduce(tensor.shape.begin(), tensor.shape.end(), std::int64_t{1}, std::multiplies{});
  float spread = 0.5F;
  if (tensor.shape.size() > 1 && !tensor.name.starts_with("pos_embed")) {
    // Outputs are about as large as inputs. Queries and keys are larger, so that attention depends on positions.
    spread =
        std::ldexp(tensor.name.ends_with("qkv.weight") ? 4.0F : 2.0F, -(std::ilogb(count / tensor.shape[0]) + 1) / 2);
  }
  const float centre = tensor.shape.size() == 1 && tensor.name.ends_with("weight") ? 1 : 0;
  std::array<float, 128> levels{};
  for (int i = 0; i < 128; ++i) levels[i] = centre + spread * static_cast<float>(i - 64) / 64;
  FileTensor result = encoded_tensor(type, {128}, levels);
  const std::string encoded = result.bytes;
  const std::size_t size = encoded.size() / levels.size();
  result.shape = tensor.shape;
  result.bytes.resize(count * size);
  std::seed_seq seed(tensor.name.begin(), tensor.name.end());
  std::uint64_t state = std::mt19937_64(seed)();
  const char* from = encoded.data();
  for (char *to = result.bytes.data(), *end = to + result.bytes.size(); to != end; to += size) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    std::memcpy(to, from + (state >> 57) * size, size);
  }
  return result;
}

}  // namespace

const TestTower& test_tower(const std::string& name) {
  static const std::vector<TestTower> kTowers{
      {"tiny", 128, 2, 80}, {"small", 768, 12, 3072}, {"medium", 1024, 16, 4096}, {"large", 1152, 16, 4304}};
  return kTowers.at(std::ranges::find(kTowers, name, &TestTower::name) - kTowers.begin());
}

FolderModel with_tower(FolderModel model, const TestTower& tower) {
  model.outer_settings["vision_config"] = fmt::format(
      R"({{"depth": {}, "hidden_size": {}, "num_heads": {}, "intermediate_size": {}, "out_hidden_size": {},
           "num_position_embeddings": 2304, "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2,
           "hidden_act": "gelu_pytorch_tanh", "deepstack_visual_indexes": []}})",
      tower.blocks, tower.width, tower.heads, tower.feed_forward, tower.output);
  for (const Named& tensor : named_tensors(tower)) {
    model.tensors["model.visual." + tensor.name] = make_tensor(tensor, WeightType::BF16);
  }
  return model;
}

GgufModel as_mmproj(const TestTower& tower) {
  GgufModel file{.values = {{"general.architecture", std::string("clip")},
                            {"clip.projector_type", std::string("qwen3vl_merger")},
                            {"clip.vision.block_count", tower.blocks},
                            {"clip.vision.embedding_length", tower.width},
                            {"clip.vision.feed_forward_length", tower.feed_forward},
                            {"clip.vision.attention.head_count", tower.heads},
                            {"clip.vision.attention.layer_norm_epsilon", 1e-6F},
                            {"clip.vision.projection_dim", tower.output},
                            {"clip.vision.image_size", 768},
                            {"clip.vision.patch_size", 16},
                            {"clip.vision.spatial_merge_size", 2}}};
  for (const Named& tensor : named_tensors(tower)) {
    file.tensors[tensor.gguf] = make_tensor(tensor, tensor.shape.size() == 1 ? WeightType::F32 : WeightType::F16);
  }
  constexpr std::size_t kFrameBytes = 2 * 16 * 16;
  const std::string both = file.tensors["v.patch_embd.weight"].bytes;
  for (std::size_t frame = 0; frame < 2; ++frame) {
    FileTensor& own = file.tensors[frame == 0 ? "v.patch_embd.weight" : "v.patch_embd.weight.1"];
    own = {"F16", {tower.width, 3, 16, 16}};
    for (std::size_t at = frame * kFrameBytes; at < both.size(); at += 2 * kFrameBytes) {
      own.bytes += both.substr(at, kFrameBytes);
    }
  }
  return file;
}

}  // namespace outrider

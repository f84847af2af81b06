#include "vision/tower_files.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <functional>
#include <numeric>

#include "formats/codecs.h"
#include "formats/companions.h"
#include "formats/load_threads.h"
#include "formats/scaled_tensor.h"
#include "model/checkpoint/settings.h"
#include "ops/vision.h"

namespace outrider::vision {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxTowerWidth = 2048;  // with it, every product of sizes stays within an int
constexpr int kMaxFeedForward = 16'384;
constexpr int kMaxTableSide = 256;
constexpr int kFrameValues = ops::kPatchSide * ops::kPatchSide;

// In a folder and in an mmproj, by Part.
constexpr std::array<std::array<const char*, 2>, 11> kNames{{{"patch_embed.proj", "v.patch_embd"},
                                                             {"pos_embed", "v.position_embd"},
                                                             {"blocks.{}.norm1", "v.blk.{}.ln1"},
                                                             {"blocks.{}.attn.qkv", "v.blk.{}.attn_qkv"},
                                                             {"blocks.{}.attn.proj", "v.blk.{}.attn_out"},
                                                             {"blocks.{}.norm2", "v.blk.{}.ln2"},
                                                             {"blocks.{}.mlp.linear_fc1", "v.blk.{}.ffn_up"},
                                                             {"blocks.{}.mlp.linear_fc2", "v.blk.{}.ffn_down"},
                                                             {"merger.norm", "v.post_ln"},
                                                             {"merger.linear_fc1", "mm.0"},
                                                             {"merger.linear_fc2", "mm.2"}}};

TowerConfig read_config(const Gguf& file) {
  const Settings clip(file, "clip.");
  const auto projector = clip.string(clip.has("projector_type") ? "projector_type" : "vision.projector_type");
  if (projector != "qwen3vl_merger") throw FileError(file.path(), "this is not the mmproj file of a Qwen3.5 model");
  const Settings settings(file, "clip.vision.");
  settings.expect_number("patch_size", ops::kPatchSide);
  settings.expect_number("spatial_merge_size", ops::kCellSide);
  if (std::ranges::count(settings.integers("is_deepstack_layers"), 1) > 0) {
    settings.fail("is_deepstack_layers", "is set, which is not supported");
  }
  return {.blocks = settings.size("block_count", kMaxCount),
          .width = settings.size("embedding_length", kMaxTowerWidth),
          .heads = settings.size("attention.head_count", kMaxCount),
          .feed_forward = settings.size("feed_forward_length", kMaxFeedForward),
          .output = settings.size("projection_dim", kMaxFeedForward),
          .table_side = settings.size("image_size", kMaxTableSide * ops::kPatchSide) / ops::kPatchSide,
          .epsilon = static_cast<float>(settings.positive("attention.layer_norm_epsilon", 1e-6))};
}

TowerConfig read_config(const JsonObject& object) {
  const Settings settings(object);
  settings.expect_number("patch_size", ops::kPatchSide);
  settings.expect_number("spatial_merge_size", ops::kCellSide);
  settings.expect_number("temporal_patch_size", 2);
  settings.expect_string("hidden_act", {"gelu_pytorch_tanh"}, "activation");
  if (settings.has("deepstack_visual_indexes")) {
    settings.fail("deepstack_visual_indexes", "is not empty, which is not supported");
  }
  const int positions = settings.size("num_position_embeddings", kMaxTableSide * kMaxTableSide);
  return {.blocks = settings.size("depth", kMaxCount),
          .width = settings.size("hidden_size", kMaxTowerWidth),
          .heads = settings.size("num_heads", kMaxCount),
          .feed_forward = settings.size("intermediate_size", kMaxFeedForward),
          .output = settings.size("out_hidden_size", kMaxFeedForward),
          .table_side = static_cast<int>(std::sqrt(positions))};
}

// A step turns RoPE's pair p by axis p % 3, which is what interleaved sections of these sizes say.
void check_rope_sections(const Checkpoint& model) {
  std::vector<std::int64_t> sections;
  if (const Gguf* file = model.gguf()) {
    sections = file->integers(fmt::format("{}.rope.dimension_sections", *file->string("general.architecture")));
  } else {
    const JsonObject config(model.path() / "config.json");
    if (const auto rope = config.object("text_config").value_or(config).object("rope_parameters")) {
      sections = rope->integers("mrope_section");
    }
  }
  std::erase(sections, 0);
  const std::int64_t pairs = model.config().attention.rotary_size / 2;
  if (!sections.empty() && sections != std::vector{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3}) {
    throw FileError(model.path(), fmt::format("M-RoPE sections of {} are not supported", fmt::join(sections, ", ")));
  }
}

bool has_own_tower(const Checkpoint& model) {
  return model.holds("visual.patch_embed.proj.weight") &&
         JsonObject(model.path() / "config.json").has_object("vision_config");
}

}  // namespace

PartShape shape_of(Part part, const TowerConfig& config) {
  const int cell = ops::kCellPatches * config.width;
  switch (part) {
    case Part::Patches:
      return {config.width, ops::kPatchValues};
    case Part::Table:
      return {config.table_side * config.table_side, config.width};
    case Part::Qkv:
      return {3 * config.width, config.width};
    case Part::Out:
      return {config.width, config.width};
    case Part::Up:
      return {config.feed_forward, config.width};
    case Part::Down:
      return {config.width, config.feed_forward};
    case Part::MergerUp:
      return {cell, cell};
    case Part::MergerDown:
      return {config.output, cell};
    default:
      return {config.width, 0};
  }
}

// A tensor as a matrix, whether it is plain or has its scales in other tensors.
struct TowerFiles::Rows {
  std::string name;
  MatrixData data;
  std::optional<ScaledTensor> scaled;

  // Calls take(row, values) for each row, on several threads. The values are within FP16's range.
  void read(const fs::path& path, const std::function<void(int, std::span<const float>)>& take) const {
    constexpr int kRowsPerTask = 256;
    const std::size_t bytes = row_bytes(data.type, data.columns);
    std::vector<std::byte> assembled(scaled ? bytes * data.rows : 0);
    if (scaled) assemble(path, std::array{ScaledRows{*scaled, 0, data.rows}}, assembled.data());
    const std::span<const std::byte> all = scaled ? assembled : data.bytes;
    std::atomic<bool> in_range = true;
    on_load_threads((data.rows + kRowsPerTask - 1) / kRowsPerTask, [&](std::size_t task) {
      const int unit = block_size(data.type).values;
      std::vector<float> values((data.columns + unit - 1) / unit * unit);
      const int first = static_cast<int>(task) * kRowsPerTask;
      for (int row = first; row < std::min(data.rows, first + kRowsPerTask); ++row) {
        decode_weights(data.type, all.subspan(row * bytes, bytes), values);
        const float* own = values.data();
        int within = 0;
        for (int i = 0; i < data.columns; ++i) within += own[i] >= -65'504 && own[i] <= 65'504 ? 1 : 0;
        if (within < data.columns) in_range = false;
        take(row, {own, own + data.columns});
      }
    });
    if (!in_range) throw FileError(path, fmt::format("corrupt weights: tensor {} is not finite in FP16", name));
  }

  [[nodiscard]] std::vector<float> floats(const fs::path& path) const {
    std::vector<float> all(static_cast<std::size_t>(data.rows) * data.columns);
    read(path, [&](int row, std::span<const float> values) { std::ranges::copy(values, &all[row * values.size()]); });
    return all;
  }
};

std::optional<TowerFiles> TowerFiles::find(const Checkpoint& model, const fs::path& mmproj) {
  if (!mmproj.empty()) return TowerFiles(model, mmproj);
  if (model.gguf() == nullptr) return has_own_tower(model) ? std::optional(TowerFiles(model, {})) : std::nullopt;
  // A folder of many models may hold towers for several, which names alone cannot tell apart.
  std::optional<FileError> first_problem;
  for (const fs::path& file : tower_companions(model.path())) {
    try {
      return TowerFiles(model, file);
    } catch (const FileError& problem) {
      if (!first_problem) first_problem = problem;
    }
  }
  if (first_problem) throw FileError(*first_problem);
  return std::nullopt;
}

TowerFiles::TowerFiles(const Checkpoint& model, const fs::path& mmproj)
    : path_(mmproj.empty() ? model.path() : mmproj),
      gguf_(mmproj.empty() ? nullptr : std::make_shared<const Gguf>(mmproj)),
      tensors_(gguf_ ? &gguf_->tensors() : &model.tensors()),
      config_(gguf_ ? read_config(*gguf_) : read_config(*JsonObject(path_ / "config.json").object("vision_config"))) {
  if (config_.output != model.config().width) {
    throw FileError(path_, fmt::format("its vision tower is for a model of width {}, and this one has {}",
                                       config_.output, model.config().width));
  }
  if ((config_.width != config_.heads * 64 && config_.width != config_.heads * 72) ||
      config_.width % ops::kLinearColumnUnit != 0 || config_.table_side == 0) {
    throw FileError(path_, fmt::format("a vision tower of width {} with {} heads and {} positions is not supported",
                                       config_.width, config_.heads, config_.table_side * config_.table_side));
  }
  check_rope_sections(model);
  for (std::size_t index = 0; index < kNames.size(); ++index) {
    const auto part = static_cast<Part>(index);
    for (int block = 0; block < (part >= Part::Norm1 && part <= Part::Down ? config_.blocks : 1); ++block) {
      static_cast<void>(find_weights(part, block));
      if (part != Part::Table) static_cast<void>(find_rows(name(part, block, "bias"), 1, shape_of(part, config_).rows));
    }
  }
}

std::string TowerFiles::name(Part part, int block, const char* suffix) const {
  const char* pattern = kNames[static_cast<int>(part)][gguf_ ? 1 : 0];
  return fmt::format("{}{}.{}", gguf_ ? "" : "visual.", fmt::format(fmt::runtime(pattern), block), suffix);
}

TowerFiles::Rows TowerFiles::find_rows(const std::string& name, int rows, int columns) const {
  const auto fail = [&](const std::string& problem) { return FileError(path_, "tensor " + name + problem); };
  const auto check_shape = [&](const std::vector<std::int64_t>& shape) {
    const std::int64_t values = std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
    if (values == std::int64_t{rows} * columns && (rows == 1 || shape.front() == rows)) return;
    throw fail(fmt::format(" has shape [{}], not [{}, {}]", fmt::join(shape, ", "), rows, columns));
  };
  if (const auto scaled = find_scaled(path_, *tensors_, name)) {
    check_shape(scaled->shape);
    return {name, {scaled->type, rows, columns}, scaled};
  }
  const auto found = tensors_->find(name);
  if (found == tensors_->end()) throw fail(" is missing");
  const StoredTensor& tensor = found->second;
  if (!tensor.type) throw fail(fmt::format(" has type {}, which is not supported", tensor.type_name));
  check_shape(tensor.shape);
  return {name, {*tensor.type, rows, columns, tensor.bytes}};
}

std::vector<TowerFiles::Rows> TowerFiles::find_weights(Part part, int block) const {
  const auto [rows, columns] = shape_of(part, config_);
  const std::string own = name(part, block, "weight");
  if (part == Part::Patches && gguf_)
    return {find_rows(own, rows, columns / 2), find_rows(own + ".1", rows, columns / 2)};
  return {columns > 0 ? find_rows(own, rows, columns) : find_rows(own, 1, rows)};
}

std::vector<std::uint16_t> TowerFiles::matrix(Part part, int block, PartShape padded) const {
  std::vector<std::uint16_t> halves(static_cast<std::size_t>(padded.rows) * padded.columns);
  const std::vector<Rows> frames = find_weights(part, block);
  for (std::size_t frame = 0; frame < frames.size(); ++frame) {
    frames[frame].read(path_, [&](int row, std::span<const float> values) {
      // The frames take turns within each channel.
      const std::size_t run = frames.size() > 1 ? kFrameValues : values.size();
      std::uint16_t* to = &halves[static_cast<std::size_t>(row) * padded.columns + frame * run];
      for (std::size_t start = 0; start < values.size(); start += run, to += frames.size() * run) {
        encode_weights(WeightType::F16, values.subspan(start, run), std::as_writable_bytes(std::span(to, run)));
      }
    });
  }
  return halves;
}

std::vector<float> TowerFiles::weights(Part part, int block) const {
  return find_weights(part, block).front().floats(path_);
}

std::vector<float> TowerFiles::bias(Part part, int block) const {
  return find_rows(name(part, block, "bias"), 1, shape_of(part, config_).rows).floats(path_);
}

}  // namespace outrider::vision

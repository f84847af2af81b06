#include "vision/tower_weights.h"

#include <algorithm>
#include <span>
#include <utility>

#include "ops/vision.h"

namespace outrider::vision {
namespace {

constexpr std::size_t kAlignment = 256;

std::vector<Part> parts_of(int stage, const TowerConfig& config) {
  using enum Part;
  if (stage == 0) return {Patches, Table};
  if (stage <= config.blocks) return {Norm1, Qkv, Out, Norm2, Up, Down};
  return {MergerNorm, MergerUp, MergerDown};
}

bool is_matrix(Part part, PartShape shape) { return part != Part::Table && shape.columns > 0; }

}  // namespace

std::vector<Stage> lay_out_stages(const TowerConfig& config) {
  // The added columns of the MLP are zeros, and the GELU keeps them so.
  TowerConfig padded = config;
  padded.feed_forward += -config.feed_forward & (ops::kLinearColumnUnit - 1);
  std::vector<Stage> stages(config.blocks + 2);
  for (int index = 0; index < std::ssize(stages); ++index) {
    Stage& stage = stages[index];
    if (index > 0) stage.start = stages[index - 1].start + stages[index - 1].bytes;
    const auto take = [&](std::size_t bytes) {
      return std::exchange(stage.bytes, stage.bytes + (bytes + kAlignment - 1) / kAlignment * kAlignment);
    };
    for (const Part part : parts_of(index, config)) {
      const PartShape shape = shape_of(part, padded);
      const std::size_t value_bytes = is_matrix(part, shape) ? sizeof(std::uint16_t) : sizeof(float);
      stage.parts[static_cast<int>(part)] = {shape, take(value_bytes * shape.rows * std::max(shape.columns, 1)),
                                             take(sizeof(float) * shape.rows)};
    }
  }
  return stages;
}

void write_stages(const TowerFiles& files, const std::vector<Stage>& stages, ops::Device& device, std::byte* block,
                  bool on_host) {
  for (int index = 0; index < std::ssize(stages); ++index) {
    std::byte* start = block + stages[index].start;
    const auto write = [&](std::size_t offset, const std::vector<float>& values) {
      const auto bytes = std::as_bytes(std::span(values));
      if (on_host) {
        std::ranges::copy(bytes, start + offset);
      } else {
        device.upload(start + offset, bytes);
      }
    };
    for (const Part part : parts_of(index, files.config())) {
      const StoredPart& stored = stages[index][part];
      if (is_matrix(part, stored.shape)) {
        device.vision()->write_weights(start + stored.weights, files.matrix(part, index - 1, stored.shape),
                                       stored.shape.columns);
      } else {
        write(stored.weights, files.weights(part, index - 1));
      }
      if (part == Part::Table) continue;
      std::vector<float> bias = files.bias(part, index - 1);
      bias.resize(stored.shape.rows);
      write(stored.bias, bias);
    }
  }
  device.wait();
}

}  // namespace outrider::vision

// The published models at their full size, as folders whose tensors take no room on the disk.
#pragma once

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "formats/mapped_file.h"
#include "model/test_models.h"

namespace outrider {

struct PublishedModel {
  TestModel model;
  std::size_t cache_kib_per_token;  // with the MTP layer's
  std::size_t state_mib;
};

inline std::vector<PublishedModel> published_models() {
  const auto sized = [](TestModel model) {
    model.vocabulary = 248'320;
    model.key_heads = 16;
    model.expert_width = model.feed_forward;
    model.mtp = true;
    return model;
  };
  // clang-format off
  return {{sized({.name = "Qwen3.5-27B", .width = 5120, .layers = 64, .heads = 24, .kv_heads = 4, .value_heads = 48,
                  .feed_forward = 17'408}), 68, 144},
          {sized({.name = "Qwen3.5-35B-A3B", .width = 2048, .layers = 40, .heads = 16, .value_heads = 32,
                  .feed_forward = 512, .experts = 256}), 22, 60},
          {sized({.name = "Qwen3.5-122B-A10B", .width = 3072, .layers = 48, .heads = 32, .value_heads = 64,
                  .feed_forward = 1024, .experts = 256}), 26, 144}};
  // clang-format on
}

// Writes the published configuration and BF16 tensors, and gives their bytes.
inline std::size_t write_hollow(const TestModel& model, TemporaryFolder& folder) {
  std::vector<std::string> entries;
  std::size_t bytes = 0;
  for (const auto& [name, shape] : tensor_shapes(model)) {
    const std::size_t begin = std::exchange(bytes, bytes + tensor_bytes(WeightType::BF16, shape).value());
    entries.push_back(
        fmt::format(R"("{}":{{"dtype":"BF16","shape":{},"data_offsets":[{},{}]}})", name, shape, begin, bytes));
  }
  const std::filesystem::path file =
      folder.write("model.safetensors", safetensors_bytes(fmt::format("{{{}}}", fmt::join(entries, ",")), ""));
  std::filesystem::resize_file(file, std::filesystem::file_size(file) + bytes);
  folder.write("config.json", MappedFile("tests/data/configs/" + model.name + ".json").text());
  return bytes;
}

}  // namespace outrider

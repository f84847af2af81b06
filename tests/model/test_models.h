// Small models with made-up weights, which are the same on every machine.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "formats/test_files.h"

namespace outrider {

// Which tokens bring 26,000 into three channels of the residual stream.
enum class Outliers : std::uint8_t {
  None,
  SomeTokens,
  AllTokens,  // the norms then favour the other channels, as trained ones do, so that those still decide the logits
};

struct TestModel {
  std::string name;
  int width = 256;
  int layers = 4;
  int vocabulary = 200;
  int heads = 4;
  int kv_heads = 2;
  int head_size = 256;
  int key_heads = 2;  // 0 makes a llama
  int value_heads = 6;
  int feed_forward = 96;
  int experts = 0;
  int expert_width = 64;
  bool tied_head = false;
  bool mtp = false;
  Outliers outliers = Outliers::None;
  bool yarn = false;  // a hybrid's context is 1,024, stretched by 4
  bool next = false;  // Qwen3-Next's layout
  int streams = 0;    // any makes a Qwen4, and the rest is of that
  int stream_rank = 64;
  int index_heads = 4;
  int index_head_size = 128;
  int index_block = 4;
  int index_budget = 32;
  bool sigmoid_gate = true;  // a GGUF cannot say otherwise
  int ngram_layer = -1;
};

// The n-gram table of a test model has 4 heads of rows as wide as the real ones.
inline constexpr int kTestBoundaryToken = 7;
inline constexpr int kTestTableRows = 448;
inline constexpr int kTestTableColumns = 160;
inline constexpr int kTestTableShards = 14;

// "dense", "moe", "llama", "moe_outliers", "llama_outliers", "yarn", "next", "qwen4" and "qwen4_dense". A change needs
// tests/data/logits made again.
const std::vector<TestModel>& test_models();
const TestModel& test_model(const std::string& name);

// By their names in a published folder.
std::map<std::string, std::vector<std::int64_t>> tensor_shapes(const TestModel& model);

struct FolderModel {
  // Of config.json, as JSON texts. A hybrid has the second in `text_config`.
  std::map<std::string, std::string> outer_settings;
  std::map<std::string, std::string> settings;
  FileTensors tensors;

  [[nodiscard]] std::filesystem::path write(const std::filesystem::path& folder) const;
};

struct GgufModel {
  GgufValues values;
  FileTensors tensors;

  [[nodiscard]] std::filesystem::path write(const std::filesystem::path& folder) const;
};

// The same weights exactly, as Qwen publishes them and as llama.cpp's converter rewrites them.
FolderModel as_folder(const TestModel& model);
GgufModel as_gguf(const TestModel& model);

// As quantised folders hold them.
void unstack_experts(FolderModel& folder);

// Writes the pocket model as a BF16 folder, by dequantising its GGUF. tests/data/pocket/folder_cases.json is for it.
std::filesystem::path write_pocket_folder(const std::filesystem::path& folder);
// The same, written once into a folder that lasts as long as the process.
const std::filesystem::path& pocket_folder();

}  // namespace outrider

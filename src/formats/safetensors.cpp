#include "formats/safetensors.h"

#include <fmt/core.h>

#include <cstring>
#include <exception>
#include <nlohmann/json.hpp>

#include "formats/codecs.h"
#include "formats/companions.h"
#include "formats/json_file.h"
#include "formats/load_threads.h"
#include "formats/shard_index.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// Empty unless the entry holds a short list of sizes under the key.
std::optional<std::vector<std::int64_t>> sizes(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || list->size() > kMaxTensorRank) return std::nullopt;
  std::vector<std::int64_t> result;
  for (const json& size : *list) {
    if (!size.is_number_unsigned() || size.get<std::int64_t>() < 0) return std::nullopt;
    result.push_back(size.get<std::int64_t>());
  }
  return result;
}

StoredTensor read_entry(const fs::path& path, const std::string& name, const json& entry,
                        std::span<const std::byte> data) {
  const auto shape = sizes(entry, "shape");
  const auto offsets = sizes(entry, "data_offsets");
  const auto dtype = entry.find("dtype");
  if (!shape || !offsets || offsets->size() != 2 || offsets->front() > offsets->back() || dtype == entry.end() ||
      !dtype->is_string()) {
    throw FileError(path, fmt::format("corrupt header: tensor {} has no valid dtype, shape and data_offsets", name));
  }
  const auto begin = static_cast<std::size_t>(offsets->front());
  const auto end = static_cast<std::size_t>(offsets->back());
  if (end > data.size()) {
    throw FileError(path, fmt::format("the file is truncated: tensor {} ends past its end; download it again", name));
  }
  StoredTensor tensor{.type_name = dtype->get<std::string>(), .shape = *shape};
  if (tensor.type_name == "I64") tensor.bytes = data.subspan(begin, end - begin);
  for (const WeightType type : {WeightType::F32, WeightType::F16, WeightType::BF16}) {
    if (tensor.type_name == type_name(type)) tensor.type = type;
  }
  const bool holds_bytes = tensor.type_name == "U8" || tensor.type_name == "F8_E4M3" || tensor.type_name == "F8_E8M0";
  if (!tensor.type && !holds_bytes && tensor.type_name != "I32" && tensor.type_name != "U32") return tensor;
  if (tensor_bytes(tensor.type ? block_size(*tensor.type) : BlockSize{1, holds_bytes ? 1 : 4}, *shape) != end - begin) {
    throw FileError(path, fmt::format("corrupt header: the shape of tensor {} does not match its size", name));
  }
  tensor.bytes = data.subspan(begin, end - begin);
  return tensor;
}

std::set<std::string> shards_of(const fs::path& folder) {
  std::error_code unreadable;
  const bool has_index = fs::exists(folder / kShardIndex, unreadable);
  const std::string single(kSingleShard);
  if (!fs::exists(folder / single, unreadable)) {
    if (has_index) return shard_names(folder / kShardIndex);
    throw FileError(folder, "the folder has neither model.safetensors nor model.safetensors.index.json");
  }
  // An index that does not name the single file is left over from other weights, so even a corrupt one does no harm.
  try {
    std::set<std::string> indexed = has_index ? shard_names(folder / kShardIndex) : std::set<std::string>();
    return indexed.contains(single) ? indexed : std::set{single};
  } catch (const FileError&) {
    return {single};
  }
}

}  // namespace

Safetensors::Safetensors(const fs::path& folder) : Safetensors(folder, shards_of(folder)) {}

// A model whose experts are stored singly has hundreds of thousands of tensors, so the headers are read side by side.
Safetensors::Safetensors(const fs::path& folder, const std::set<std::string>& shards) {
  std::vector<fs::path> paths;
  for (const std::string& name : shards) {
    std::error_code unreadable;
    if (fs::exists(folder / name, unreadable)) {
      files_.emplace_back(paths.emplace_back(folder / name));
    } else if (is_mtp_shard(name)) {
      absent_mtp_shard_ = name;
    } else {
      throw FileError(folder / name, "this shard of the model is missing");
    }
  }
  std::vector<StoredTensors> found(paths.size());
  std::vector<std::exception_ptr> faults(paths.size());
  on_load_threads(paths.size(), [&](std::size_t i) {
    try {
      found[i] = read_shard(paths[i], files_[i]);
    } catch (...) {
      faults[i] = std::current_exception();
    }
  });
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (faults[i]) std::rethrow_exception(faults[i]);
    tensors_.merge(found[i]);
    if (found[i].empty()) continue;
    throw FileError(paths[i], fmt::format("tensor {} is also in another shard", found[i].begin()->first));
  }
}

StoredTensors Safetensors::read_shard(const fs::path& path, const MappedFile& file) {
  std::uint64_t length = 0;
  if (file.bytes().size() <= sizeof length || file.text()[sizeof length] != '{') {
    throw FileError(path, "not a safetensors file");
  }
  std::memcpy(&length, file.bytes().data(), sizeof length);
  if (length > file.bytes().size() - sizeof length) {
    throw FileError(path, "the file is truncated or corrupt: it ends inside its header; download it again");
  }
  const json header = parse_json(file.text().substr(sizeof length, length), path);
  const auto data = file.bytes().subspan(sizeof length + length);
  StoredTensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") tensors.emplace_hint(tensors.end(), name, read_entry(path, name, entry, data));
  }
  return tensors;
}

}  // namespace outrider

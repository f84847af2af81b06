#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "formats/mapped_file.h"
#include "formats/stored_tensor.h"

namespace outrider {

// The tensors of a folder: those of the shards that model.safetensors.index.json names, or of model.safetensors.
// Limits: those of parse_json() for the index and each header, and tensors of rank 8.
class Safetensors {
 public:
  // Throws FileError.
  explicit Safetensors(const std::filesystem::path& folder);
  Safetensors(const std::filesystem::path& folder, const std::set<std::string>& shards);

  [[nodiscard]] const StoredTensors& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<MappedFile>& files() const { return files_; }
  // The name of a shard of MTP weights that the index lists and the folder lacks, if there is one.
  [[nodiscard]] const std::string& absent_mtp_shard() const { return absent_mtp_shard_; }

 private:
  static StoredTensors read_shard(const std::filesystem::path& path, const MappedFile& file);

  std::vector<MappedFile> files_;
  StoredTensors tensors_;
  std::string absent_mtp_shard_;
};

}  // namespace outrider

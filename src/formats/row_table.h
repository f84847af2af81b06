#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "formats/mapped_file.h"
#include "formats/stored_tensor.h"

namespace outrider {

// A matrix that is too large to load, whose rows are read where they lie in the mapped files. It keeps those files
// mapped, and so do its copies. Any thread may read it.
class RowTable {
 public:
  RowTable() = default;
  // The matrix is the tensor `stem`weight, or `stem`shard_0.weight and so on in numeric order. It may have any plain
  // type, FP8 with one scale, or ModelOpt's NVFP4. `parts` gets all its tensors. Throws FileError.
  RowTable(const std::filesystem::path& path, const StoredTensors& tensors, const std::string& stem,
           std::span<const MappedFile> files, std::vector<const StoredTensor*>& parts);

  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] int columns() const { return columns_; }
  [[nodiscard]] WeightType type() const { return shards_.front().type; }
  // The parts of the files that hold it, and their size.
  [[nodiscard]] std::vector<std::span<const std::byte>> mapped() const;
  [[nodiscard]] std::size_t bytes() const;

  // Writes columns() values for each of the rows, which must exist.
  void read(std::span<const std::int64_t> rows, std::span<float> out) const;
  // Asks the kernel for all these rows at once, so that a disk reads them side by side. It costs a system call or two
  // for each row, and gains nothing if they are in memory.
  void request(std::span<const std::int64_t> rows) const;

 private:
  struct Shard {
    WeightType type = WeightType::F32;
    std::int64_t first_row = 0;
    std::span<const std::byte> codes;
    std::span<const std::byte> scales;  // only NVFP4 has them
    std::size_t code_stride = 0;
    std::size_t scale_stride = 0;
    float factor = 1;
  };
  struct Row {
    const Shard* shard;
    std::span<const std::byte> codes;
    std::span<const std::byte> scales;
  };

  void add_shard(const std::filesystem::path& path, const StoredTensors& tensors, const std::string& table_stem,
                 const std::string& stem, std::vector<const StoredTensor*>& parts);
  [[nodiscard]] Row locate(std::int64_t row) const;

  std::vector<Shard> shards_;
  std::vector<MappedFile> files_;
  std::int64_t rows_ = 0;
  int columns_ = 0;
};

}  // namespace outrider

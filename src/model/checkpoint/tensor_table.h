#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/row_table.h"
#include "formats/scaled_tensor.h"
#include "model/checkpoint/model_files.h"

namespace outrider {

// `count` matrices of one shape and type. The pieces hold whole matrices, in order. They point into the mapped files,
// or into `assembled` if the files keep the scales apart.
struct StoredMatrices {
  int rows = 0;
  int count = 1;
  std::vector<MatrixData> pieces;
  std::vector<std::span<const std::byte>> mapped;  // the parts of the files that hold them
  std::shared_ptr<std::byte[]> assembled;
};

struct IndexRun {
  int first = 0;
  int count = 0;
};

// What one rank has of a tensor: these rising runs of the rows of each of these matrices. Either may be empty, for all.
struct TensorPart {
  std::vector<IndexRun> rows;
  IndexRun matrices;
};

// Finds the tensors of a target or a draft by their role, whatever the format calls them and however it stores them.
// Every call throws FileError if a tensor is missing or does not fit.
class TensorTable {
 public:
  explicit TensorTable(const ModelFiles& files) : files_(files), layout_(files.layout()) {}

  // Looks up all that the layout calls for, and refuses any other tensor that could change the result.
  void check();

  // Tells whether the layout calls for the tensor.
  [[nodiscard]] bool has(Tensor tensor, int layer = 0) const;
  [[nodiscard]] StoredMatrices matrices(Tensor tensor, int layer = 0, const TensorPart& part = {}) {
    return gather(tensor, layer, true, part);
  }
  // The same, but it reads no weights, so the pieces may lack their bytes.
  [[nodiscard]] StoredMatrices shapes(Tensor tensor, int layer = 0, const TensorPart& part = {}) {
    return gather(tensor, layer, false, part);
  }
  // In the form that the operators take: a norm as a plain factor, the decay as -exp(A_log).
  [[nodiscard]] std::vector<float> values(Tensor tensor, int layer = 0);
  // The table of the layer that has Tensor::NgramKey. It has every row that the hashes reach.
  [[nodiscard]] RowTable ngram_table(int layer);

 private:
  // Rows of one tensor, counted on through a stack.
  struct Slice {
    MatrixData data;
    std::optional<ScaledRows> scaled;
    const StoredTensor* factors = nullptr;  // one for each matrix, beside a type that has no place for them
  };

  [[nodiscard]] bool is_under_mtp(int layer) const;
  [[nodiscard]] Tensor stand_in(Tensor tensor, int layer) const;
  [[nodiscard]] std::string layer_prefix(int layer) const;
  [[nodiscard]] std::string name(Tensor tensor, int layer) const;
  Slice find(const std::string& name, const std::vector<std::int64_t>& shape, int first_row, int rows);
  const StoredTensor* find_factors(const std::string& name, std::int64_t count);
  std::vector<Slice> slices(Tensor tensor, int layer);
  static void narrow(const TensorPart& part, std::vector<Slice>& slices, StoredMatrices& shape);
  StoredMatrices gather(Tensor tensor, int layer, bool reads, const TensorPart& wanted = {});
  StoredMatrices joined_mtp_input(int layer, bool reads);
  std::byte* take_room(MatrixData& matrix, StoredMatrices& owner);

  const ModelFiles& files_;
  const TensorLayout& layout_;
  std::set<const StoredTensor*> used_;
  std::size_t widened_bytes_ = 0;
  // This buffer is reused once the last matrices in it are dropped, since fresh pages cost more than filling them.
  std::shared_ptr<std::byte[]> room_;
  std::size_t room_bytes_ = 0;
};

}  // namespace outrider

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/scaled_tensor.h"
#include "formats/weight_type.h"
#include "model/checkpoint/checkpoint.h"

namespace outrider {

enum class Tensor : std::uint8_t {
  Embedding,
  FinalNorm,
  Head,
  MixerNorm,
  FeedForwardNorm,
  Query,
  Key,
  Value,
  AttentionOut,
  QueryNorm,
  KeyNorm,
  DeltaQkv,
  DeltaZ,
  DeltaA,
  DeltaB,
  Convolution,
  Decay,
  DtBias,
  DeltaNorm,
  DeltaOut,
  Gate,
  Up,
  Down,
  Router,
  ExpertGate,
  ExpertUp,
  ExpertDown,
  SharedWeight,
  SharedGate,
  SharedUp,
  SharedDown,
  MtpJoin,
  MtpTokenNorm,
  MtpHiddenNorm,
  MtpFinalNorm,
};

// `count` matrices of one shape and type. The pieces hold whole matrices, in order, and point into the mapped files,
// or into `assembled` for such a type.
struct StoredMatrices {
  int rows = 0;
  int count = 1;
  std::vector<MatrixData> pieces;
  std::vector<std::span<const std::byte>> mapped;  // the parts of the files that hold them
  std::shared_ptr<std::byte[]> assembled;
};

// Finds a checkpoint's tensors by their role, whatever the format calls them and however it stores them.
// The MTP layer is the one after the last. Every call throws FileError if a tensor is missing or does not fit.
class TensorTable {
 public:
  explicit TensorTable(const Checkpoint& checkpoint);

  // Looks up all that the configuration calls for, and refuses any other tensor that could change the result.
  void check();

  [[nodiscard]] StoredMatrices matrices(Tensor tensor, int layer = 0);
  // The same, but reads no weights, so the pieces may lack their bytes.
  [[nodiscard]] StoredMatrices shapes(Tensor tensor, int layer = 0);
  // In the form that the operators take: a norm as a plain factor, the decay as -exp(A_log).
  [[nodiscard]] std::vector<float> values(Tensor tensor, int layer = 0);

 private:
  [[nodiscard]] std::string name(Tensor tensor, int layer) const;
  [[nodiscard]] std::string layer_prefix(int layer) const;
  // Rows of one tensor, counted on through a stack.
  struct Slice {
    MatrixData data;
    std::optional<ScaledRows> scaled;
  };

  [[nodiscard]] bool contains(const std::string& name) const;
  Slice find(const std::string& name, const std::vector<std::int64_t>& shape, int first_row, int rows);
  std::vector<Slice> experts(Tensor tensor, int layer, int rows, int columns);
  StoredMatrices gather(Tensor tensor, int layer, std::vector<ScaledRows>& scaled);
  void refuse_unused() const;

  const Checkpoint& checkpoint_;
  const ModelConfig& config_;
  bool is_gguf_;
  std::string model_prefix_;
  std::set<const StoredTensor*> used_;
  // Taken again once the last matrices in it are dropped: fresh pages cost more than filling them.
  std::shared_ptr<std::byte[]> room_;
  std::size_t room_bytes_ = 0;
};

}  // namespace outrider

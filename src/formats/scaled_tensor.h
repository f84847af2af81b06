// Weights that a file spreads over several tensors: NVFP4, FP8 and MXFP8, as ModelOpt, compressed-tensors, transformers
// and GGUF store them, and integers in groups, as GPTQ, AWQ, AutoRound and compressed-tensors do. Each form is known by
// its tensors' names, types and shapes. Loading assembles the parts into blocks that hold their own scales.
#pragma once

#include <array>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/quantisation_config.h"
#include "formats/stored_tensor.h"

namespace outrider {

// How the integers of a matrix of N rows, K columns and G groups lie in 32-bit words. A "packed" dimension is a stream
// of bits, the lowest first. A weight is scale * (integer - zero point).
enum class Packing : std::uint8_t {
  None,        // the weights are not integers
  Gptq,        // integers [K packed, N], zero points [G, N packed], scales [G, N]
  Awq,         // the same but for integers [K, N packed], and a word holds rows 0, 2, 4, 6, 1, 3, 5, 7
  Compressed,  // integers [N, K packed], zero points [N packed, G] or none for the middle of the range, scales [N, G]
};

struct IntegerLayout {
  Packing packing = Packing::None;
  int bits = 4;
  int group = 0;  // the columns that share a scale; the last group may have fewer
  bool zero_points_less_one = false;
  const StoredTensor* zero_points = nullptr;
  const StoredTensor* column_groups = nullptr;  // g_idx, which must say what `group` does
  const StoredTensor* stated_shape = nullptr;
};

inline constexpr int kCompressedScaleRows = 16;
inline constexpr int kScalePositionBits = 24;

struct ScaledTensor {
  std::string name;
  WeightType type = WeightType::NVFP4;
  std::vector<std::int64_t> shape;
  const StoredTensor* codes = nullptr;
  const StoredTensor* scales = nullptr;  // one for each group of columns; GGUF has them among the codes
  // With these, NVFP4's scales are compressed. Each 16 rows have 16 base bytes, and then row by row a nibble for each
  // group, the low one first, which is added to the base. Each exception is a word, whose high byte replaces the scale
  // that its low 24 bits count to. They ascend.
  const StoredTensor* scale_exceptions = nullptr;
  const StoredTensor* factors = nullptr;  // floats, of which GGUF may have none
  std::int64_t factor_rows = 0;           // that share a factor
  int factors_across = 1;                 // if more than one, each is for 128 columns
  bool factors_divide = false;
  IntegerLayout integers;

  // Those that the form lacks are null.
  [[nodiscard]] std::array<const StoredTensor*, 7> parts() const {
    return {
        codes, scales, scale_exceptions, factors, integers.zero_points, integers.column_groups, integers.stated_shape};
  }
};

// In both functions `name` is what the tensor would be called if it were plain.
bool has_weight(const StoredTensors& tensors, const std::string& name);
// Empty if the tensor is plain or missing. Throws FileError if a part is missing or does not fit. `columns` is what the
// caller expects, for when a header alone is checked before a download.
std::optional<ScaledTensor> find_scaled(const std::filesystem::path& path, const StoredTensors& tensors,
                                        const std::string& name, ZeroPoints zero_points = ZeroPoints::Unstated,
                                        int columns = 0);

// Scales for activations and the KV cache, which Outrider does not narrow in that way.
bool is_activation_scale(std::string_view name);

// Rows are counted on through a stack of matrices.
struct ScaledRows {
  ScaledTensor tensor;
  int first = 0;
  int count = 0;
};

// Writes the rows of all parts as blocks of their type, on several threads. Every weight keeps its exact value.
// Throws FileError if one is not finite, or if the blocks cannot hold it.
void assemble(const std::filesystem::path& path, std::span<const ScaledRows> parts, std::byte* out);

}  // namespace outrider

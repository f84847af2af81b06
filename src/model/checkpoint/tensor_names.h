// What each format calls a tensor, and the shape that it must have.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "model/checkpoint/tensor_layout.h"

namespace outrider {

struct TensorEntry {
  // How safetensors differs from GGUF, which stores what the operators take.
  enum Storage : std::uint8_t { Plain, Norm, Logarithm };

  Tensor tensor;
  Part part;
  // A name is empty if the format has only the halves of the tensor, or only the whole that it is a half of.
  std::string_view gguf;
  std::string_view safetensors;
  int Dimensions::* rows;
  int Dimensions::* columns;
  Storage storage = Plain;
  int Dimensions::* count = &Dimensions::one;
};

// A tensor with several entries may have the names of any.
std::span<const TensorEntry> tensor_entries();

// A tensor that holds the rows of several others in turn. For experts, each one's rows stand together.
struct MergedTensor {
  std::string_view name;
  std::vector<Tensor> parts;
  bool by_key_head = false;  // as in Qwen3-Next, the rows of each of DeltaNet's key heads stand together
};

const std::vector<MergedTensor>& merged_tensors();

}  // namespace outrider

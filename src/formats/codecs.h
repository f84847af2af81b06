// Dequantises and quantises rows on the host, for loading and as the reference for the kernels.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "formats/weight_type.h"

namespace outrider {

std::string_view type_name(WeightType type);

// Both take one row, or whole blocks: bytes.size() == row_bytes(type, values.size()).
void decode_weights(WeightType type, std::span<const std::byte> bytes, std::span<float> values);
// Rounds to the nearest quant without a search, which is enough for drafters and tests. Not for generic types.
void encode_weights(WeightType type, std::span<const float> values, std::span<std::byte> bytes);

}  // namespace outrider

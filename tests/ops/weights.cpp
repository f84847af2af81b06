#include "ops/weights.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>

#include "formats/codecs.h"
#include "formats/half.h"

namespace outrider::ops {
namespace {

using enum WeightType;

void put_half(std::byte* to, double value) {
  const std::uint16_t half = f16_from_float(static_cast<float>(value));
  std::memcpy(to, &half, sizeof half);
}

void put_float(std::byte* to, double value) {
  const auto single = static_cast<float>(value);
  std::memcpy(to, &single, sizeof single);
}

std::byte power_of_two(double value) { return static_cast<std::byte>(127 + std::lround(std::log2(value))); }

// Where a type has one FP16 factor, and the typical size of a random block's weights under a factor of 1.
const std::map<WeightType, std::pair<int, double>> kLoneFactors = {
    {Q8_0, {0, 74}},   {Q6_K, {208, 1370}}, {Q4_0, {0, 4.6}},  {Q5_0, {0, 9.2}},    {Q3_K, {108, 43}},
    {IQ4_NL, {0, 68}}, {IQ4_XS, {0, 1260}}, {IQ3_S, {0, 150}}, {IQ3_XXS, {0, 150}}, {IQ2_S, {0, 50}},
    {IQ2_XS, {0, 50}}, {IQ2_XXS, {0, 50}},  {IQ1_S, {0, 7}},   {TQ1_0, {52, 0.8}},  {TQ2_0, {64, 1.2}},
    {Q1_0, {0, 1}},    {Q2_0, {0, 1.2}}};

// `columns` of the block are within the row.
void make_valid(Random& random, WeightType type, double size, std::byte* block, int columns) {
  if (type != NVFP4) size *= random.between(0.3, 1.6);
  const int bytes = block_size(type).bytes;
  if (const auto lone = kLoneFactors.find(type); lone != kLoneFactors.end()) {
    put_half(block + lone->second.first, (type == Q6_K || random.below(2) == 0 ? size : -size) / lone->second.second);
  } else if (type == Q4_K || type == Q5_K) {
    const double middle_quant = type == Q4_K ? 7.5 : 15.5;
    put_half(block, size / (35 * middle_quant));
    put_half(block + 2, size / 35 * random.between(0.8, 1.2));
  } else if (type == Q4_1 || type == Q5_1) {
    put_half(block, size / (type == Q4_1 ? 4.6 : 9.2));
    put_half(block + 2, size * -random.between(1.4, 1.9));
  } else if (type == Q2_K) {
    put_half(block + 80, size / 14);
    put_half(block + 82, size / 14 * random.between(1.2, 1.8));
  } else if (type == IQ1_M) {
    const std::uint16_t half = f16_from_float(static_cast<float>((random.below(2) == 0 ? size : -size) / 7));
    for (int i = 0; i < 4; ++i) {
      block[49 + 2 * i] = (block[49 + 2 * i] & std::byte{15}) | static_cast<std::byte>(half >> (4 * i) << 4);
    }
  } else if (type == INT4_G32 || type == INT4_G128) {
    const int zero_point = random.below(4) == 0 ? random.below(16) : 7 + random.below(2);
    const float scale = float_from_f16(f16_from_float(static_cast<float>((random.below(2) == 0 ? size : -size) / 5)));
    const std::uint32_t head = std::bit_cast<std::uint32_t>(scale) >> 8 | zero_point;
    std::memcpy(block, &head, 3);
    std::fill(block + 3 + columns / 2, block + bytes, static_cast<std::byte>(zero_point * 0x11));
  } else if (type == MXFP4) {
    *block = power_of_two(size / 3);
  } else if (type == NVFP4) {
    put_float(block, size / 500);
    for (int i = 0; i < 8; ++i)
      block[4 + i] = static_cast<std::byte>(i == 5 ? random.below(127) : 96 + random.below(31));
    std::fill(block + 12 + columns / 2, block + bytes, std::byte{0});
  } else {
    std::byte* codes = block + bytes - block_size(type).values;
    std::replace_if(codes, block + bytes, [](std::byte code) { return code << 1 == std::byte{0xfe}; }, std::byte{0});
    std::fill(codes + columns, block + bytes, std::byte{0});
    type == FP8 ? put_float(block, size / 100) : void(*block = power_of_two(size / 100));
  }
}

}  // namespace

MatrixData Weights::data(int first_row, int row_count) const {
  const std::size_t stride = row_bytes(type, columns);
  return {type, row_count, columns, std::span(bytes).subspan(first_row * stride, row_count * stride)};
}

Grid Weights::decoded(int index) const {
  std::vector<float> row_values(columns);
  Grid grid(rows, columns);
  for (int row = 0; row < rows; ++row) {
    decode_weights(type, data(index * rows + row, 1).bytes, row_values);
    std::ranges::copy(row_values, grid[row]);
  }
  return grid;
}

Grid Weights::times(const Grid& in, int index) const {
  std::vector<float> stored(columns);
  std::vector<double> weights(columns);
  Grid out(in.rows, rows);
  for (int output = 0; output < rows; ++output) {
    decode_weights(type, data(index * rows + output, 1).bytes, stored);
    std::ranges::copy(stored, weights.begin());
    for (int row = 0; row < in.rows; ++row) out[row][output] = dot(weights.data(), in[row], columns);
  }
  return out;
}

std::string Weights::describe() const { return fmt::format("{} {}x{}", type_name(type), rows, columns); }

Weights random_weights(Random& random, WeightType type, int rows, int columns, int count) {
  Weights weights{type, rows, columns, count, std::vector<std::byte>(row_bytes(type, columns) * rows * count)};
  std::vector<std::byte>& bytes = weights.bytes;
  const double size = 1 / std::sqrt(columns);
  if (block_size(type).values == 1) {
    std::vector<float> values(static_cast<std::size_t>(rows) * count * columns);
    for (float& value : values) value = static_cast<float>(random.bell() * size);
    encode_weights(type, values, bytes);
    return weights;
  }
  for (std::size_t i = 0; i + 8 <= bytes.size(); i += 8) {
    const std::uint64_t bits = random.bits();
    std::memcpy(&bytes[i], &bits, sizeof bits);
  }
  const BlockSize block = block_size(type);
  for (std::size_t i = 0, column = 0; i < bytes.size(); i += block.bytes) {
    const int count = std::min<int>(block.values, columns - column);
    // NVFP4 has one factor for each matrix.
    const std::size_t matrix = i / (bytes.size() / weights.count);
    make_valid(random, type, type == NVFP4 ? size * (1 + 0.1 * (matrix % 5)) : size, &bytes[i], count);
    column = (column + count) % columns;
  }
  return weights;
}

Weights encoded_weights(WeightType type, const Grid& values) {
  Weights weights{type, values.rows, values.columns, 1,
                  std::vector<std::byte>(row_bytes(type, values.columns) * values.rows)};
  encode_weights(type, std::vector<float>(values.values.begin(), values.values.end()), weights.bytes);
  return weights;
}

}  // namespace outrider::ops

#include "ops/cpu/panels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "formats/codecs.h"
#include "formats/generic_blocks.h"
#include "ops/cpu/regrouped.h"

namespace outrider::ops::cpu {
namespace {

// A row repeats every `period` bytes. Those between the two marks move as words, and the rest as pairs, after
// one byte if the first mark is odd.
struct Pattern {
  std::size_t period;
  std::size_t words_begin;
  std::size_t words_end;
};

Pattern pattern_of(WeightType type) {
  constexpr std::size_t kShortestRow = 64;
  const std::size_t block = block_size(type).bytes;
  if (is_generic(type)) {
    Units units{};
    with_format(type, [&]<class Format>(Format) { units = Format::kUnits; });
    return {block, static_cast<std::size_t>(units.words_begin), static_cast<std::size_t>(units.words_end)};
  }
  switch (type) {
    case WeightType::F16:
      return {kShortestRow, 0, 0};
    case WeightType::Q8_0:
      return {block, 2, block};
    case WeightType::Q4_K:
    case WeightType::Q5_K:
      return {block, 4, block};
    case WeightType::Q6_K:
      return {block, 0, block - 2};
    default:
      return {kShortestRow, 0, kShortestRow};
  }
}

// Calls move(offset in the row, size) for each unit of `bytes` bytes of a row.
template <class Move>
void for_each_unit(WeightType type, std::size_t bytes, const Move& move) {
  constexpr std::integral_constant<std::size_t, 1> kByte;
  constexpr std::integral_constant<std::size_t, 2> kHalf;
  constexpr std::integral_constant<std::size_t, 4> kWord;
  const Pattern pattern = pattern_of(type);
  for (std::size_t start = 0, at = 0; start < bytes; start += pattern.period) {
    if (pattern.words_begin % 2 == 1) move(at++, kByte);
    for (; at < start + pattern.words_begin; at += kHalf) move(at, kHalf);
    for (; at < start + pattern.words_end; at += kWord) move(at, kWord);
    for (; at < start + pattern.period; at += kHalf) move(at, kHalf);
  }
}

}  // namespace

std::size_t packed_bytes(const Kernels& kernels, const Matrix& matrix) {
  const int height = kernels.panel_rows;
  return row_bytes(matrix.type, matrix.columns) * divide_up(matrix.rows, height) * height * matrix.count;
}

std::byte* panel_of(const Kernels& kernels, const Matrix& matrix, int index, int row) {
  const int height = kernels.panel_rows;
  const std::size_t panel = static_cast<std::size_t>(index) * divide_up(matrix.rows, height) + row / height;
  return matrix.data + panel * height * row_bytes(matrix.type, matrix.columns);
}

void pack(Context& context, const Matrix& to, int index, int first_row, const MatrixData& from) {
  const std::size_t bytes = row_bytes(to.type, to.columns);
  if (from.type != to.type || from.columns != to.columns || from.bytes.size() < bytes * from.rows ||
      first_row + from.rows > static_cast<std::ptrdiff_t>(to.count - index) * to.rows) {
    throw std::invalid_argument("the weights do not fit the matrix they are written to");
  }
  const int height = context.kernels.panel_rows;
  context.pool.run(divide_up(from.rows, kTallestPanel), [&](int task) {
    const int end = std::min(from.rows, (task + 1) * kTallestPanel);
    std::vector<std::byte> regrouped;
    for (int done = task * kTallestPanel; done < end;) {
      const int row = (first_row + done) % to.rows;
      const int first_lane = row % height;
      const int count = std::min({end - done, height - first_lane, to.rows - row});
      std::byte* panel = panel_of(context.kernels, to, index + (first_row + done) / to.rows, row);
      const std::byte* source = from.bytes.data() + done * bytes;
      if (is_regrouped(to.type)) {
        regrouped.assign(source, source + count * bytes);
        regroup(to.type, regrouped);
        source = regrouped.data();
      }
      for_each_unit(to.type, bytes, [=](std::size_t at, auto size) {
        std::byte* lanes = panel + at * height + first_lane * size;
        for (int i = 0; i < count; ++i) std::memcpy(lanes + i * size, source + i * bytes + at, size);
      });
      done += count;
    }
  });
}

void unpack_row(const Kernels& kernels, const Matrix& matrix, int row, float* out) {
  constexpr int kPieceColumns = 256;
  std::array<std::byte, kPieceColumns * sizeof(float)> piece;
  const int height = kernels.panel_rows;
  const int lane = row % height;
  const std::byte* panel = panel_of(kernels, matrix, 0, row);
  for (int first = 0; first < matrix.columns; first += kPieceColumns) {
    const std::size_t columns = std::min(kPieceColumns, matrix.columns - first);
    const std::size_t bytes = row_bytes(matrix.type, columns);
    for_each_unit(matrix.type, bytes,
                  [&](std::size_t at, auto size) { std::memcpy(&piece[at], panel + at * height + lane * size, size); });
    ungroup(matrix.type, std::span(piece).first(bytes));
    decode_weights(matrix.type, std::span(piece).first(bytes), std::span(out + first, columns));
    panel += bytes * height;
  }
}

}  // namespace outrider::ops::cpu

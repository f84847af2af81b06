#include "ops/cpu/vision.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <numbers>

#include "ops/cpu/panels.h"
#include "ops/cpu/products.h"

namespace outrider::ops::cpu {
namespace {

constexpr int kHeadUnit = 32;  // the attention kernel takes whole tiles, so a head is padded with zeros
constexpr int kWidestHead = 96;
constexpr int kTaskQueries = 64;

float* floats(std::byte* data) { return reinterpret_cast<float*>(data); }

// FP32 queries, then FP16 keys and values, each as [head][patch][padded size] with whole pages of patches.
struct HeadLayout {
  HeadLayout(const PatchHeads& heads, int patches)
      : data(heads.data),
        size(divide_up(heads.size, kHeadUnit) * kHeadUnit),
        head_values(static_cast<std::size_t>(divide_up(patches, kPageTokens)) * kPageTokens * size),
        values(head_values * heads.count) {}

  [[nodiscard]] std::size_t offset(int head, int patch) const { return head * head_values + patch * size; }
  [[nodiscard]] float* query(int head, int patch) const { return floats(data) + offset(head, patch); }
  [[nodiscard]] Half* key(int head, int patch) const {
    return reinterpret_cast<Half*>(floats(data) + values) + offset(head, patch);
  }
  [[nodiscard]] Half* value(int head, int patch) const { return key(head, patch) + values; }

  std::byte* data;
  int size;
  std::size_t head_values;
  std::size_t values;
};

// 0.5 x (1 + tanh u) is x sigmoid(2u).
void gelu_tanh(const Kernels& kernels, float* x, int count) {
  constexpr float kScale = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  for (float* run = x; run < x + count; run += kLinearRowUnit) {
    std::array<float, kLinearRowUnit> gate;
    for (int i = 0; i < kLinearRowUnit; ++i) gate[i] = kScale * (run[i] + 0.044715F * run[i] * run[i] * run[i]);
    kernels.sigmoid_gate(gate.data(), run, kLinearRowUnit, run);
  }
}

void gelu_erf(float* x, int count) {
  for (int i = 0; i < count; ++i) x[i] *= 0.5F * (1 + std::erf(x[i] / std::numbers::sqrt2_v<float>));
}

}  // namespace

std::size_t CpuVision::heads_bytes(const PatchHeads& heads, int patches) const {
  return HeadLayout(heads, patches).values * (sizeof(float) + 2 * sizeof(Half));
}

void CpuVision::write_weights(std::byte* to, std::span<const std::uint16_t> from, int columns) {
  const int rows = static_cast<int>(from.size() / columns);
  pack(context_, {to, WeightType::F16, rows, columns}, 0, 0, {WeightType::F16, rows, columns, std::as_bytes(from)});
}

void CpuVision::apply(const CutPatches& op) {
  const PatchGrid grid = op.range.grid;
  context_.for_each(op.range.count, kPatchValues + op.width, [&](int row) {
    const PatchPlace place = grid.place(op.range.first + row);
    float* out = Rows{floats(op.out), kPatchValues}[row];
    for (int i = 0; i < kPatchValues; ++i) out[i] = patch_value(op.pixels, grid, place, i);
    const TableSample y = sample_table(place.y, grid.rows, op.side);
    const TableSample x = sample_table(place.x, grid.columns, op.side);
    const ConstRows table{op.table, op.width};
    float* residual = Rows{op.residual, op.width}[row];
    const auto add = [&](int at_y, int at_x, float share) {
      context_.kernels.add_scaled(table[at_y * op.side + at_x], share, op.width, residual);
    };
    std::fill_n(residual, op.width, 0.0F);
    add(y.low, x.low, (1 - y.share) * (1 - x.share));
    add(y.low, x.high, (1 - y.share) * x.share);
    add(y.high, x.low, y.share * (1 - x.share));
    add(y.high, x.high, y.share * x.share);
  });
}

void CpuVision::apply(const LayerNorm& op) {
  context_.for_each(op.count, op.width, [&](int row) {
    const float* in = ConstRows{op.in, op.width}[row];
    float* out = Rows{floats(op.out), op.width}[row];
    double sum = 0;
    for (int i = 0; i < op.width; ++i) sum += in[i];
    const auto mean = static_cast<float>(sum / op.width);
    for (int i = 0; i < op.width; ++i) out[i] = in[i] - mean;
    context_.kernels.rms_norm(out, op.weights, op.epsilon, op.width, out);
    context_.kernels.add_scaled(op.bias, 1, op.width, out);
  });
}

void CpuVision::apply(const Linear& op) {
  const Rows out{floats(op.out), op.rows};
  const Matrix matrix{const_cast<std::byte*>(op.weights), WeightType::F16, op.rows, op.columns};
  const Product product{.matrix = &matrix,
                        .in = {.values = floats(op.in)},
                        .rows = op.count,
                        .out = out,
                        .accumulate = op.output == LinearOutput::AddedFloats};
  multiply(context_, {&product, 1});
  context_.for_each(op.count, op.rows, [&](int row) {
    context_.kernels.add_scaled(op.bias, 1, op.rows, out[row]);
    if (op.output == LinearOutput::GeluTanh) gelu_tanh(context_.kernels, out[row], op.rows);
    if (op.output == LinearOutput::GeluErf) gelu_erf(out[row], op.rows);
  });
}

void CpuVision::apply(const StoreHeads& op) {
  const HeadLayout layout(op.heads, op.range.grid.count());
  const int size = op.heads.size;
  const int width = op.heads.count * size;
  const int quarter = size / 4;
  context_.for_each(op.range.count, 3 * width, [&](int row) {
    const int patch = op.range.first + row;
    const PatchPlace place = op.range.grid.place(patch);
    std::array<float, kWidestHead / 2> cosines;
    std::array<float, kWidestHead / 2> sines;
    for (int pair = 0; pair < size / 2; ++pair) {
      const double frequency = std::pow(kPatchRopeBase, -static_cast<double>(pair % quarter) / quarter);
      const double angle = (pair < quarter ? place.y : place.x) * frequency;
      cosines[pair] = static_cast<float>(std::cos(angle));
      sines[pair] = static_cast<float>(std::sin(angle));
    }
    std::array<float, kWidestHead> padded{};
    const auto rotate = [&](const float* from, float scale) {
      for (int pair = 0; pair < size / 2; ++pair) {
        padded[pair] = scale * (from[pair] * cosines[pair] - from[pair + size / 2] * sines[pair]);
        padded[pair + size / 2] = scale * (from[pair + size / 2] * cosines[pair] + from[pair] * sines[pair]);
      }
    };
    for (int head = 0; head < op.heads.count; ++head) {
      const float* query = Rows{floats(op.projected), 3 * width}[row] + head * size;
      rotate(query, 1 / std::sqrt(static_cast<float>(size)));
      std::copy_n(padded.data(), layout.size, layout.query(head, patch));
      rotate(query + width, 1);
      context_.kernels.to_halves(padded.data(), layout.size, layout.key(head, patch));
      std::copy_n(query + 2 * width, size, padded.data());
      context_.kernels.to_halves(padded.data(), layout.size, layout.value(head, patch));
    }
  });
}

void CpuVision::apply(const AttendPatches& op) {
  const int patches = op.range.grid.count();
  const HeadLayout layout(op.heads, patches);
  const Rows out{floats(op.out), op.heads.count * op.heads.size};
  const int runs = divide_up(op.range.count, kTaskQueries);
  context_.pool.run(runs * op.heads.count, [&](int task) {
    const int head = task / runs;
    const int first = task % runs * kTaskQueries;
    const int count = std::min(kTaskQueries, op.range.count - first);
    std::array<int, kTaskQueries> ends;
    std::array<float, kTaskQueries> peaks;
    std::array<float, kTaskQueries> totals{};
    alignas(64) std::array<float, kTaskQueries * kWidestHead> sums{};
    peaks.fill(kNoScore);
    for (int key = 0; key < patches; key += kPageTokens) {
      ends.fill(std::min(kPageTokens, patches - key));
      context_.kernels.attend_page({.head_size = layout.size,
                                    .keys = layout.key(head, key),
                                    .values = layout.value(head, key),
                                    .count = count,
                                    .queries = layout.query(head, op.range.first + first),
                                    .ends = ends.data(),
                                    .peaks = peaks.data(),
                                    .totals = totals.data(),
                                    .sums = sums.data()});
    }
    for (int query = 0; query < count; ++query) {
      float* to = out[first + query] + head * op.heads.size;
      for (int i = 0; i < op.heads.size; ++i) to[i] = sums[query * layout.size + i] / totals[query];
    }
  });
}

}  // namespace outrider::ops::cpu

// Cuts GEMMs into tasks of whole panels (see panels.h), sized for the L2 cache and for an even load on the threads.
#include "ops/cpu/products.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

#include "ops/cpu/panels.h"
#include "ops/cpu/shards.h"

namespace outrider::ops::cpu {
namespace {

constexpr int kTasksPerThread = 8;
constexpr std::size_t kLeastTaskWork = 32 << 10;   // in bytes of weights; less is not worth handing over
constexpr std::size_t kMostTaskBytes = 192 << 10;  // they stay in L2 while the rows pass
constexpr int kGatedRows = 80;                     // this many share each dequantisation of a panel
constexpr int kGatedValues = kGatedRows * kPatchOutputs;

struct Task {
  const Product* product;
  int first;
  int outputs;
};

std::size_t bytes_per_output(const Product& product) {
  const auto bytes = [](const Matrix* matrix) {
    return matrix != nullptr ? row_bytes(matrix->type, matrix->columns) : 0;
  };
  return bytes(product.matrix) + bytes(product.up);
}

// Reading the weights costs about as much as multiplying four rows.
std::size_t work_per_output(const Product& product) { return bytes_per_output(product) * divide_up(product.rows, 4); }

std::size_t most_outputs(const Product& product) {
  const bool patched = product.rows >= kLeastPatchedRows && is_quantised(product.matrix->type);
  if (patched) return kPatchOutputs;
  // Few rows pass over the weights once, and a long run of them keeps the prefetcher ahead.
  const std::size_t most = (product.rows <= 4 ? 8 : 1) * kMostTaskBytes / bytes_per_output(product);
  return product.up != nullptr ? std::min<std::size_t>(most, kGatedValues / std::min(product.rows, kGatedRows)) : most;
}

// Tasks shrink as the work runs out, so that the threads end together.
std::vector<Task> split(std::span<const Product> products, int threads) {
  std::size_t work_left = 0;
  for (const Product& product : products) work_left += work_per_output(product) * product.matrix->rows;
  const std::size_t least_work = std::max(kLeastTaskWork, work_left / threads / kTasksPerThread / 4);
  std::vector<Task> tasks;
  for (const Product& product : products) {
    if (product.rows == 0) continue;
    const std::size_t work = work_per_output(product);
    const std::size_t most = most_outputs(product);
    for (int first = 0; first < product.matrix->rows;) {
      const auto wanted = static_cast<int>(std::min(most, std::max(least_work, work_left / threads / 2) / work));
      const int outputs = std::min(std::max(1, wanted / kTallestPanel) * kTallestPanel, product.matrix->rows - first);
      tasks.push_back({&product, first, outputs});
      first += outputs;
      work_left -= work * outputs;
    }
  }
  return tasks;
}

void multiply_rows(const Kernels& kernels, const Task& task, const Matrix& matrix, int first_row, int rows, Rows out) {
  const Product& product = *task.product;
  PanelProduct panels{.panels = panel_of(kernels, matrix, product.index, task.first),
                      .type = matrix.type,
                      .columns = matrix.columns,
                      .outputs = task.outputs,
                      .sources = product.sources != nullptr ? product.sources + first_row : nullptr,
                      .rows = rows,
                      .partial_sums = product.partial_sums,
                      .out = out.data,
                      .out_stride = static_cast<std::size_t>(out.width),
                      .accumulate = product.accumulate};
  const std::size_t skipped = product.sources != nullptr ? 0 : static_cast<std::size_t>(first_row) * matrix.columns;
  if (is_quantised(matrix.type)) {
    panels.blocks = product.in.blocks + skipped / kInputBlock;
    panels.bits = product.in.bits;
    kernels.multiply_quantised(panels);
  } else {
    panels.values = product.in.values + skipped;
    kernels.multiply_floats(panels);
  }
}

void run_gated(const Kernels& kernels, const Task& task) {
  const Product& product = *task.product;
  alignas(64) std::array<float, kGatedValues> gate_values;
  const Rows gate{gate_values.data(), task.outputs};
  for (int first = 0; first < product.rows; first += kGatedRows) {
    const int rows = std::min(kGatedRows, product.rows - first);
    const Rows out{product.out[first] + task.first, product.out.width};
    multiply_rows(kernels, task, *product.matrix, first, rows, gate);
    multiply_rows(kernels, task, *product.up, first, rows, out);
    for (int r = 0; r < rows; ++r) kernels.silu_gate(gate[r], out[r], task.outputs, out[r]);
  }
}

}  // namespace

Inputs prepare_inputs(Context& context, const float* values, int rows, std::span<const Matrix> readers, InputBits bits,
                      Scratch<InputBlock>& scratch) {
  if (std::ranges::none_of(readers, is_quantised, &Matrix::type)) return {.values = values};
  const ConstRows in{values, readers[0].columns};
  const int row_blocks = in.width / kInputBlock;
  const RowsOf<InputBlock> blocks{scratch.take(static_cast<std::size_t>(rows) * row_blocks), row_blocks};
  context.for_each(rows, in.width, [&](int row) { context.kernels.quantise(in[row], in.width, bits, blocks[row]); });
  return {.values = values, .blocks = blocks.data, .bits = bits};
}

void multiply(Context& context, std::span<const Product> products) {
  const std::vector<Task> tasks = split(products, context.pool.threads());
  context.pool.run(static_cast<int>(tasks.size()), [&](int index) {
    const Task& task = tasks[index];
    const Product& product = *task.product;
    if (product.up != nullptr) {
      run_gated(context.kernels, task);
    } else {
      const int first = first_output(*product.matrix, product.matrix->shard.ranks) + task.first;
      multiply_rows(context.kernels, task, *product.matrix, 0, product.rows,
                    {product.out.data + first, product.out.width});
    }
  });
  for (const Product& product : products) {
    const MatrixShard& shard = product.matrix->shard;
    if (shard.ranks != nullptr) gather_columns(context, *shard.ranks, product.out, product.rows, shard.whole_rows);
  }
}

}  // namespace outrider::ops::cpu

#include "ops/workbench.h"

#include <algorithm>
#include <stdexcept>

#include "gpu.h"
#include "ops/cpu/open.h"

namespace outrider::ops {
namespace {

std::unique_ptr<Device> open_named_cpu(const std::string& name) {
  const InstructionSet instructions = name == "cpu_neon"     ? InstructionSet::Neon
                                      : name == "cpu_vnni"   ? InstructionSet::Avx512Vnni
                                      : name == "cpu_avx512" ? InstructionSet::Avx512
                                      : name == "cpu_avx2"   ? InstructionSet::Avx2
                                                             : InstructionSet::Portable;
  return open_cpu({.threads = 3, .instructions = instructions});
}

}  // namespace

Grid Observer::seen(const Grid& operand_values) const {
  const int outputs = columns();
  Grid folded(operand_values.rows, outputs);
  for (int row = 0; row < folded.rows; ++row) {
    for (int column = 0; column < operand.width; ++column) folded[row][column % outputs] += operand_values[row][column];
  }
  return folded;
}

std::byte* Workbench::allocate(std::size_t bytes) { return buffers_.emplace_back(device.allocate(bytes)).get(); }

float* Workbench::upload(const Grid& values) {
  return upload(std::vector<float>(values.values.begin(), values.values.end()));
}

float* Workbench::floats(int rows, int columns) {
  return reinterpret_cast<float*>(allocate(sizeof(float) * padded_rows(rows) * columns));
}

void Workbench::write(float* to, const Grid& values) {
  const std::vector<float> narrowed(values.values.begin(), values.values.end());
  device.upload(reinterpret_cast<std::byte*>(to), std::as_bytes(std::span(narrowed)));
}

Grid Workbench::read(const float* from, int rows, int columns) {
  Grid grid(rows, columns);
  std::vector<float> values(grid.values.size());
  device.download(std::as_writable_bytes(std::span(values)), reinterpret_cast<const std::byte*>(from));
  std::ranges::copy(values, grid.values.begin());
  return grid;
}

Matrix Workbench::empty_matrix(const Weights& weights) {
  Matrix matrix{.type = weights.type, .rows = weights.rows, .columns = weights.columns, .count = weights.count};
  matrix.data = allocate(device.matrix_bytes(matrix));
  return matrix;
}

Matrix Workbench::matrix(const Weights& weights) {
  const Matrix matrix = empty_matrix(weights);
  device.write_matrix(matrix, 0, 0, weights.data(0, weights.rows * weights.count));
  return matrix;
}

Operand Workbench::operand(int rows, int width) {
  return {.data = allocate(device.operand_bytes(padded_rows(rows), width)), .width = width};
}

Residual Workbench::residual(int rows, const Grid& norm, float epsilon) {
  Residual residual{.values = floats(rows, norm.columns), .normed = operand(rows, norm.columns), .norm = upload(norm)};
  residual.normed.squares = reinterpret_cast<float*>(allocate(device.squares_bytes(norm.columns)));
  residual.normed.epsilon = epsilon;
  return residual;
}

Observer Workbench::observer(int rows, int width) {
  const int outputs = on_gpu() ? width : std::min(width, 61);
  std::vector<float> ones(static_cast<std::size_t>(outputs) * width);
  for (int column = 0; column < width; ++column) ones[column % outputs * width + column] = 1;
  const Matrix identity = empty_matrix({.rows = outputs, .columns = width});
  device.write_matrix(identity, 0, 0, {WeightType::F32, outputs, width, std::as_bytes(std::span(ones))});
  const Operand in = operand(rows, width);
  return {.operand = in, .project = {.in = in, .matrices = {identity}, .out = floats(rows, outputs)}};
}

Tolerance Workbench::tolerance(double scale) const {
  return on_gpu() ? Tolerance{.rms = 1.5e-3 * scale, .slope = 3e-4} : Tolerance{.rms = 1e-4 * scale, .slope = 2e-5};
}

void add_sequence(BoundStep& step, BoundSequence sequence, std::span<const int> parents) {
  sequence.first_row = static_cast<int>(step.rows.size());
  sequence.row_count = static_cast<int>(parents.size());
  step.sequences.push_back(sequence);
  for (const int parent : parents) step.rows.push_back({.parent = parent});
}

void set_replay(BoundSequence& sequence, std::span<const int> path) {
  sequence.replay_count = static_cast<int>(path.size());
  std::ranges::copy(path, sequence.replay.begin());
}

Findings::~Findings() {
  if (count_ > 0) ADD_FAILURE() << subject_ << ": " << count_ << " problems" << details_;
}

void Findings::add(const std::string& where, const std::string& problem) {
  constexpr int kDescribed = 3;
  constexpr int kNamed = 14;
  if (problem.empty()) return;
  if (count_ < kDescribed) {
    details_ += "\n  " + where + ": " + problem;
  } else if (count_ < kNamed) {
    details_ += (count_ == kDescribed ? "\n  also " : "; ") + where;
  }
  ++count_;
}

std::unique_ptr<Device> DeviceTest::open() {
  if (GetParam().starts_with("cuda")) {
    return open_gpu_or_skip({.portable = GetParam() == "cuda_portable", .always_large_m = true});
  }
  try {
    return open_named_cpu(GetParam());
  } catch (const std::runtime_error& lacks_instructions) {
    [&] { GTEST_SKIP() << lacks_instructions.what(); }();
    return nullptr;
  }
}

void DeviceTest::SetUp() {
  if (std::unique_ptr<Device> device = open()) bench_ = std::make_unique<Workbench>(std::move(device));
}

}  // namespace outrider::ops

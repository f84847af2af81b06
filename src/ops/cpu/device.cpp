#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <vector>

#include "ops/cpu/drafting.h"
#include "ops/cpu/indexer.h"
#include "ops/cpu/instruction_set.h"
#include "ops/cpu/machine.h"
#include "ops/cpu/open.h"
#include "ops/cpu/operators.h"
#include "ops/cpu/panels.h"
#include "ops/cpu/products.h"
#include "ops/cpu/shards.h"
#include "ops/cpu/streams.h"
#include "ops/cpu/vision.h"
#include "ops/keep_paths.h"

namespace outrider::ops {
namespace cpu {
namespace {

constexpr std::size_t kAlignment = 256;
constexpr std::size_t kHugePage = 2 << 20;

// calloc() leaves the pages of a large block untouched until they are used. Its pointer is kept before the data.
Buffer allocate_zeroed(std::size_t bytes) {
  auto* block = static_cast<std::byte*>(std::calloc(bytes + kAlignment, 1));
  std::byte* data = nullptr;
  if (block != nullptr) {
    data = block + (kAlignment - reinterpret_cast<std::uintptr_t>(block) % kAlignment);
    reinterpret_cast<std::byte**>(data)[-1] = block;
    const std::size_t to_boundary = -reinterpret_cast<std::uintptr_t>(data) % kHugePage;
    if (bytes >= to_boundary + kHugePage) {
      madvise(data + to_boundary, (bytes - to_boundary) / kHugePage * kHugePage, MADV_HUGEPAGE);
    }
  }
  return {data, [](std::byte* aligned) { std::free(reinterpret_cast<std::byte**>(aligned)[-1]); }};
}

class CpuDevice final : public Device, public SparseMixer {
 public:
  CpuDevice(const Kernels& kernels, int threads) : context_{.kernels = kernels, .pool = ThreadPool(threads)} {}

  [[nodiscard]] std::string name() const override {
    const int threads = context_.pool.threads();
    return fmt::format("CPU ({}, {} thread{})", context_.kernels.name, threads, threads == 1 ? "" : "s");
  }
  [[nodiscard]] DeviceTraits traits() const override { return {.shares_host_memory = true}; }
  [[nodiscard]] MemoryInfo memory() const override { return usable_memory(); }

  Buffer allocate(std::size_t bytes) override {
    if (bytes <= total_memory_) {
      if (Buffer buffer = allocate_zeroed(bytes)) return buffer;
    }
    throw OutOfMemory(
        fmt::format("out of memory: {} MiB are needed and {} MiB are free", bytes >> 20, memory().free >> 20));
  }
  Buffer allocate_host(std::size_t bytes) override { return allocate(bytes); }
  void upload(std::byte* to, std::span<const std::byte> from) override { std::ranges::copy(from, to); }
  void download(std::span<std::byte> to, const std::byte* from) override { std::copy_n(from, to.size(), to.data()); }
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override { std::copy_n(from, bytes, to); }
  void zero(std::byte* to, std::size_t bytes) override { std::fill_n(to, bytes, std::byte{0}); }
  void keep(const KeepPaths& op) override {
    const int words = op.words();
    for (const KeptPath& path : std::span(op.paths).first(op.path_count)) {
      for (int word = 0; word < words; ++word) keep_word(op, path, word);
    }
  }

  [[nodiscard]] std::size_t matrix_bytes(const Matrix& matrix) const override {
    return packed_bytes(context_.kernels, matrix);
  }
  void write_matrix(const Matrix& to, int index, int first_row, const MatrixData& from) override {
    pack(context_, to, index, first_row, from);
  }
  [[nodiscard]] std::size_t operand_bytes(int rows, int width) const override { return sizeof(float) * rows * width; }
  [[nodiscard]] std::size_t squares_bytes(int /*width*/) const override { return 0; }
  [[nodiscard]] DeltaBytes delta_bytes(const DeltaShape& shape) const override { return delta_rule_bytes(shape); }

  StepId run(const BoundStep& step, int /*program*/, const std::function<void()>& operators) override {
    context_.step = &step;
    drawn_.clear();
    attention_.rope.clear();
    if (!step.rows.empty()) operators();
    results_[steps_ % kMaxQueuedSteps] = drawn_;
    return steps_++;
  }
  std::span<const Drawn> wait_for(StepId step) override { return results_[step % kMaxQueuedSteps]; }
  std::span<const Drawn> wait() override { return drawn_; }
  [[nodiscard]] int graphs() const override { return 0; }

  void apply(const Embed& op) override {
    context_.for_each(context_.rows(), 4 * op.table.columns, [&](int row) {
      embed(op.table, context_.step->rows[row], rows_of(op.residual)[row]);
      context_.refresh_norm(op.residual, row);
    });
  }

  void apply(const MtpInput& op) override {
    const int width = op.table.columns;
    context_.for_each(context_.rows(), 4 * width, [&](int index) {
      const BoundRow& row = context_.step->rows[index];
      float* out = rows_of(op.out)[index];
      embed(op.table, row, out);
      context_.kernels.rms_norm(out, op.token_norm, op.epsilon, width, out);
      if (row.hidden_in != nullptr) {
        context_.kernels.rms_norm(row.hidden_in, op.hidden_norm, op.epsilon, width, out + width);
      } else {
        std::fill_n(out + width, width, 0.0F);
      }
    });
  }

  void apply(const Project& op) override {
    const Inputs in = inputs(op.in, op.matrices);
    Rows out{op.out, 0};
    for (const Matrix& matrix : op.matrices) out.width += matrix.outputs();
    std::vector<Product> products;
    for (const Matrix& matrix : op.matrices) {
      products.push_back({.matrix = &matrix, .in = in, .rows = context_.rows(), .out = out});
      out.data += matrix.rows;
    }
    multiply(context_, products);
  }

  void apply(const ProjectGated& op) override {
    const Product product{.matrix = &op.gate,
                          .up = &op.up,
                          .in = inputs(op.in, std::array{op.gate, op.up}),
                          .rows = context_.rows(),
                          .out = rows_of(op.out)};
    multiply(context_, {&product, 1});
  }

  void apply(const ProjectResidual& op) override {
    const Product product{.matrix = &op.matrix,
                          .in = inputs(op.in, {&op.matrix, 1}),
                          .rows = context_.rows(),
                          .out = rows_of(op.residual),
                          .accumulate = !op.overwrite};
    multiply(context_, {&product, 1});
    context_.for_each(context_.rows(), op.matrix.rows, [&](int row) { context_.refresh_norm(op.residual, row); });
  }

  void apply(const Attention& op) override { attend(context_, op, attention_); }
  void apply(const SparseAttention& op) override {
    const ChosenKeys chosen = choose_keys(context_, op, indexer_);
    attend(context_, op.attention, attention_, {}, &chosen);
  }
  void apply(const DeltaRule& op) override { run_delta_rule(context_, op, values_); }
  void apply(const Experts& op) override { run_experts(context_, op, experts_); }

  void apply(const LmHead& op) override {
    const BoundStep& step = *context_.step;
    const int width = op.head.columns;
    const auto rms_norm = [&](int row, float* out) {
      context_.kernels.rms_norm(ConstRows{op.residual, width}[row], op.norm, op.epsilon, width, out);
    };
    context_.for_each(context_.rows(), width, [&](int row) {
      if (step.rows[row].hidden_out != nullptr) rms_norm(row, step.rows[row].hidden_out);
    });
    const int draws = static_cast<int>(step.draws.size());
    const Rows hidden{values_.take(step.draws.size() * width), width};
    context_.for_each(draws, width, [&](int draw) { rms_norm(step.draws[draw].row, hidden[draw]); });
    const Product product{
        .matrix = &op.head,
        .in = prepare_inputs(context_, hidden.data, draws, {&op.head, 1}, InputBits::Sixteen, blocks_),
        .rows = draws,
        .out = {op.logits, op.head.outputs()}};
    multiply(context_, {&product, 1});
  }

  void apply(const Sample& op) override { drawn_ = sample(context_, op); }
  Drafting* drafting() override { return &drafting_; }
  Streams* streams() override { return &streams_; }
  Vision* vision() override { return &vision_; }

 private:
  void embed(const Matrix& table, const BoundRow& row, float* out) const {
    if (row.embedding == nullptr) return unpack_row(context_.kernels, table, input_token(row), out);
    std::copy_n(row.embedding, table.columns, out);
  }

  Inputs inputs(const Operand& operand, std::span<const Matrix> readers) {
    const float* values = whole_input(context_, operand, readers.front());
    return prepare_inputs(context_, values, context_.rows(), readers, InputBits::Sixteen, blocks_);
  }

  Context context_;
  std::size_t total_memory_ = usable_memory().total;
  Scratch<float> values_;
  Scratch<InputBlock> blocks_;
  AttentionScratch attention_;
  IndexerScratch indexer_;
  ExpertScratch experts_;
  std::vector<Drawn> drawn_;
  std::array<std::vector<Drawn>, kMaxQueuedSteps> results_;
  StepId steps_ = 0;
  CpuDrafting drafting_{context_, attention_, drawn_};
  CpuStreams streams_{context_};
  CpuVision vision_{context_};
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Device> open_cpu(const CpuOptions& options) {
  return std::make_unique<cpu::CpuDevice>(cpu::kernels_for(options.instructions),
                                          options.threads > 0 ? options.threads : cpu::default_threads());
}

}  // namespace outrider::ops

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ops/cpu/open.h"

namespace outrider {

enum class Fault : std::uint8_t { Project, ProjectResidual, Attention, DeltaRule, Experts, LmHead };

// The CPU, with one operator off by 0.1%.
class FaultyDevice : public ops::Device {
 public:
  explicit FaultyDevice(Fault fault) : fault_(fault) {}

  void apply(const ops::Project& op) override {
    cpu_->apply(op);
    if (fault_ != Fault::Project) return;
    int width = 0;
    for (const ops::Matrix& matrix : op.matrices) width += matrix.rows;
    for (float& value : std::span(op.out, rows_ * width)) value *= kError;
  }
  void apply(const ops::ProjectResidual& op) override {
    ops::ProjectResidual wrong = op;
    spoil(Fault::ProjectResidual, wrong.residual.norm, op.residual.normed.width);
    cpu_->apply(wrong);
  }
  void apply(const ops::Attention& op) override {
    ops::Attention wrong = op;
    spoil(Fault::Attention, wrong.frequencies, op.shape.rotary_size / 2);
    cpu_->apply(wrong);
  }
  void apply(const ops::DeltaRule& op) override {
    ops::DeltaRule wrong = op;
    spoil(Fault::DeltaRule, wrong.norm, ops::kDeltaHeadSize);
    cpu_->apply(wrong);
  }
  void apply(const ops::Experts& op) override {
    ops::Experts wrong = op;
    spoil(Fault::Experts, wrong.residual.norm, op.residual.normed.width);
    cpu_->apply(wrong);
  }
  void apply(const ops::LmHead& op) override {
    ops::LmHead wrong = op;
    spoil(Fault::LmHead, wrong.norm, op.head.columns);
    cpu_->apply(wrong);
  }
  void apply(const ops::Embed& op) override { cpu_->apply(op); }
  void apply(const ops::MtpInput& op) override { cpu_->apply(op); }
  void apply(const ops::ProjectGated& op) override { cpu_->apply(op); }
  void apply(const ops::Sample& op) override { cpu_->apply(op); }

  ops::StepId run(const ops::BoundStep& step, int program, const std::function<void()>& operators) override {
    rows_ = step.rows.size();
    return cpu_->run(step, program, operators);
  }
  std::span<const ops::Drawn> wait_for(ops::StepId step) override { return cpu_->wait_for(step); }
  std::span<const ops::Drawn> wait() override { return cpu_->wait(); }
  [[nodiscard]] int graphs() const override { return cpu_->graphs(); }

  [[nodiscard]] std::string name() const override { return "faulty " + cpu_->name(); }
  [[nodiscard]] ops::DeviceTraits traits() const override { return cpu_->traits(); }
  [[nodiscard]] ops::MemoryInfo memory() const override { return cpu_->memory(); }
  ops::Buffer allocate(std::size_t bytes) override { return cpu_->allocate(bytes); }
  ops::Buffer allocate_host(std::size_t bytes) override { return cpu_->allocate_host(bytes); }
  void upload(std::byte* to, std::span<const std::byte> from) override { cpu_->upload(to, from); }
  void download(std::span<std::byte> to, const std::byte* from) override { cpu_->download(to, from); }
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override { cpu_->copy(to, from, bytes); }
  void zero(std::byte* to, std::size_t bytes) override { cpu_->zero(to, bytes); }
  void keep(const ops::KeepPaths& op) override { cpu_->keep(op); }
  [[nodiscard]] std::size_t matrix_bytes(const ops::Matrix& matrix) const override {
    return cpu_->matrix_bytes(matrix);
  }
  void write_matrix(const ops::Matrix& to, int index, int first_row, const MatrixData& from) override {
    cpu_->write_matrix(to, index, first_row, from);
  }
  [[nodiscard]] std::size_t operand_bytes(int rows, int width) const override {
    return cpu_->operand_bytes(rows, width);
  }
  [[nodiscard]] std::size_t squares_bytes(int width) const override { return cpu_->squares_bytes(width); }
  [[nodiscard]] ops::DeltaBytes delta_bytes(const ops::DeltaShape& shape) const override {
    return cpu_->delta_bytes(shape);
  }

 private:
  static constexpr float kError = 1.001F;

  void spoil(Fault fault, const float*& factors, int count) {
    if (fault != fault_) return;
    spoiled_.assign(factors, factors + count);
    for (float& value : spoiled_) value *= kError;
    factors = spoiled_.data();
  }

  Fault fault_;
  std::unique_ptr<ops::Device> cpu_ = ops::open_cpu({.threads = 2});
  std::size_t rows_ = 0;
  std::vector<float> spoiled_;
};

}  // namespace outrider

// A device with an error planted in one operator, to show that the comparisons with reference code would notice it.
#pragma once

#include <gtest/gtest-spi.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "formats/codecs.h"
#include "ops/device.h"
#include "ops/drafting.h"
#include "ops/sparse_attention.h"
#include "ops/streams.h"

namespace outrider {

// Wraps a device of either kind. The operator named `fault` reads one of its inputs multiplied by 1 + `error`.
class FaultyDevice : public ops::Device, public ops::Drafting, public ops::Streams, public ops::SparseMixer {
 public:
  FaultyDevice(std::unique_ptr<ops::Device> device, std::string fault, float error)
      : device_(std::move(device)), fault_(std::move(fault)), factor_(1 + error) {}

  void apply(const ops::Embed& op) override {
    pass_on(*device_, "Embed", op, [&](auto& wrong) { spoil(wrong.table); });
  }
  void apply(const ops::MtpInput& op) override {
    pass_on(*device_, "MtpInput", op, [&](auto& wrong) { spoil(wrong.hidden_norm, op.table.columns); });
  }
  void apply(const ops::Project& op) override {
    pass_on(*device_, "Project", op, [&](auto& wrong) {
      for (ops::Matrix& matrix : wrong.matrices) spoil(matrix);
    });
  }
  void apply(const ops::ProjectGated& op) override {
    pass_on(*device_, "ProjectGated", op, [&](auto& wrong) { spoil(wrong.gate); });
  }
  void apply(const ops::ProjectResidual& op) override {
    pass_on(*device_, "ProjectResidual", op, [&](auto& wrong) { spoil(wrong.matrix); });
  }
  void apply(const ops::Attention& op) override {
    pass_on(*device_, "Attention", op, [&](auto& wrong) { spoil(wrong.frequencies, op.shape.rotary_size / 2); });
  }
  void apply(const ops::SparseAttention& op) override {
    // A small error in the scores may change no choice, so a faulty indexer chooses one block too few.
    ops::SparseAttention own = op;
    if (fault_ == "Indexer") --own.indexer.shape.budget;
    pass_on(*ops::SparseMixer::of(*device_), "SparseAttention", own,
            [&](auto& wrong) { spoil(wrong.attention.frequencies, op.attention.shape.rotary_size / 2); });
  }
  void apply(const ops::DeltaRule& op) override {
    pass_on(*device_, "DeltaRule", op, [&](auto& wrong) { spoil(wrong.norm, ops::kDeltaHeadSize); });
  }
  void apply(const ops::Experts& op) override {
    pass_on(*device_, "Experts", op, [&](auto& wrong) { spoil(wrong.residual.norm, op.residual.normed.width); });
  }
  void apply(const ops::LmHead& op) override {
    pass_on(*device_, "LmHead", op, [&](auto& wrong) { spoil(wrong.head); });
  }
  void apply(const ops::Sample& op) override {
    pass_on(*device_, "Sample", op, [&](auto& wrong) { spoil(wrong.logits, draws_ * op.stride); });
  }

  void apply(const ops::Tap& op) override {
    // An error in all taps alike would vanish in the norm that follows.
    pass_on(*device_->drafting(), "Tap", op, [&](auto& wrong) {
      if (op.first_column == 0) spoil(wrong.residual, rows_ * op.width);
    });
  }
  void apply(const ops::CacheLayers& op) override {
    pass_on(*device_->drafting(), "CacheLayers", op,
            [&](auto& wrong) { spoil(wrong.first.frequencies, op.first.shape.rotary_size / 2); });
  }
  void apply(const ops::BlockAttention& op) override {
    pass_on(*device_->drafting(), "BlockAttention", op,
            [&](auto& wrong) { spoil(wrong.attention.frequencies, op.attention.shape.rotary_size / 2); });
  }
  void apply(const ops::MixInput& op) override {
    pass_on(*device_->drafting(), "MixInput", op,
            [&](auto& wrong) { spoil(wrong.mixer.base, op.mixer.taps * op.out.width); });
  }
  void apply(const ops::MixResidual& op) override {
    pass_on(*device_->drafting(), "MixResidual", op,
            [&](auto& wrong) { spoil(wrong.in, rows_ * op.residual.normed.width); });
  }
  void apply(const ops::Select& op) override {
    pass_on(*device_->drafting(), "Select", op, [&](auto& wrong) {
      spoil(wrong.from.logits, draws_ * op.from.stride);
      if (op.factors != nullptr) spoil(wrong.factors, rows_ * op.rank);
    });
  }

  void apply(const ops::UpdateStreams& op) override {
    pass_on(*device_->streams(), "UpdateStreams", op,
            [&](auto& wrong) { spoil(wrong.update.output, rows_ * op.streams.width); });
  }
  void apply(const ops::MixStreams& op) override {
    ops::MixStreams wrong = op;
    if (fault_ == "MixerDown") spoil(wrong.mixer.down);
    if (fault_ == "MixerUp") spoil(wrong.mixer.up);
    if (fault_ == "MixerInject" && op.mixer.inject.rows > 0) spoil(wrong.mixer.inject);
    device_->streams()->apply(wrong);
  }
  void apply(const ops::StreamsHead& op) override {
    pass_on(*device_->streams(), "StreamsHead", op, [&](auto& wrong) { spoil(wrong.head); });
  }
  void apply(const ops::MtpStreams& op) override {
    pass_on(*device_->streams(), "MtpStreams", op,
            [&](auto& wrong) { spoil(wrong.hidden_norm, op.streams.row_values()); });
  }
  void apply(const ops::NgramLayer& op) override {
    ops::NgramLayer wrong = op;
    if (fault_ == "NgramGate") spoil(wrong.key_norm, op.key.rows);
    if (fault_ == "NgramValue") spoil(wrong.value);
    if (fault_ == "NgramConvolution") spoil(wrong.convolution, op.key.rows * op.taps);
    device_->streams()->apply(wrong);
  }

  // No CUDA graph is used, since spoil() reads device memory in the middle of a step.
  ops::StepId run(const ops::BoundStep& step, int /*program*/, const std::function<void()>& operators) override {
    rows_ = static_cast<int>(step.rows.size());
    draws_ = static_cast<int>(step.draws.size());
    return device_->run(step, kUnrecorded, operators);
  }

  void write_matrix(const ops::Matrix& to, int index, int first_row, const MatrixData& from) override {
    device_->write_matrix(to, index, first_row, from);
    ops::Matrix& twin = twins_[to.data];
    if (twin.data == nullptr) {
      twin = to;
      twin.type = WeightType::F32;
      twin.data = buffers_.emplace_back(allocate(matrix_bytes(twin))).get();
    }
    std::vector<float> values(static_cast<std::size_t>(from.rows) * from.columns);
    decode_weights(from.type, from.bytes, values);
    for (float& value : values) value *= factor_;
    device_->write_matrix(twin, index, first_row, {twin.type, from.rows, from.columns, as_bytes(std::span(values))});
  }

  ops::Drafting* drafting() override { return this; }
  ops::Streams* streams() override { return this; }
  [[nodiscard]] std::string name() const override { return "faulty " + device_->name(); }
  [[nodiscard]] ops::DeviceTraits traits() const override { return device_->traits(); }
  [[nodiscard]] ops::MemoryInfo memory() const override { return device_->memory(); }
  [[nodiscard]] int graphs() const override { return device_->graphs(); }
  std::span<const ops::Drawn> wait_for(ops::StepId step) override { return device_->wait_for(step); }
  std::span<const ops::Drawn> wait() override { return device_->wait(); }
  ops::Buffer allocate(std::size_t bytes) override { return device_->allocate(bytes); }
  ops::Buffer allocate_host(std::size_t bytes) override { return device_->allocate_host(bytes); }
  void upload(std::byte* to, std::span<const std::byte> from) override { device_->upload(to, from); }
  void download(std::span<std::byte> to, const std::byte* from) override { device_->download(to, from); }
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override { device_->copy(to, from, bytes); }
  void zero(std::byte* to, std::size_t bytes) override { device_->zero(to, bytes); }
  void keep(const ops::KeepPaths& op) override { device_->keep(op); }
  [[nodiscard]] std::size_t matrix_bytes(const ops::Matrix& matrix) const override {
    return device_->matrix_bytes(matrix);
  }
  [[nodiscard]] std::size_t operand_bytes(int rows, int width) const override {
    return device_->operand_bytes(rows, width);
  }
  [[nodiscard]] std::size_t squares_bytes(int width) const override { return device_->squares_bytes(width); }
  [[nodiscard]] ops::DeltaBytes delta_bytes(const ops::DeltaShape& shape) const override {
    return device_->delta_bytes(shape);
  }

 private:
  void pass_on(auto& receiver, std::string_view name, auto op, const auto& plant) {
    if (name == fault_) plant(op);
    receiver.apply(op);
  }

  void spoil(ops::Matrix& matrix) const { matrix = twins_.at(matrix.data); }

  void spoil(const float*& from, int count) {
    std::vector<float> values(count);
    download(as_writable_bytes(std::span(values)), reinterpret_cast<const std::byte*>(from));
    for (float& value : values) value *= factor_;
    // A kernel may read the padded rows of a step too, which are fewer than the real ones.
    std::byte* to = buffers_.emplace_back(allocate(2 * sizeof(float) * count)).get();
    upload(to, as_bytes(std::span(values)));
    wait();
    from = reinterpret_cast<const float*>(to);
  }

  std::unique_ptr<ops::Device> device_;
  std::string fault_;
  float factor_;
  int rows_ = 0;
  int draws_ = 0;
  std::vector<ops::Buffer> buffers_;
  std::map<const std::byte*, ops::Matrix> twins_;  // each matrix's wrong values, in FP32
};

// Runs `comparison`, and tells whether one of its expectations failed. The test itself does not fail by that.
inline bool finds_a_difference(const std::function<void()>& comparison) {
  testing::TestPartResultArray results;
  const testing::ScopedFakeTestPartResultReporter reporter(&results);
  comparison();
  return results.size() > 0;
}

}  // namespace outrider

// The CPU's operators for the vision tower (ops/vision.h). Activations are FP32.
#pragma once

#include "ops/cpu/context.h"
#include "ops/vision.h"

namespace outrider::ops::cpu {

class CpuVision final : public Vision {
 public:
  explicit CpuVision(Context& context) : context_(context) {}

  [[nodiscard]] std::size_t activation_bytes() const override { return sizeof(float); }
  [[nodiscard]] std::size_t heads_bytes(const PatchHeads& heads, int patches) const override;
  void write_weights(std::byte* to, std::span<const std::uint16_t> from, int columns) override;

  void apply(const CutPatches& op) override;
  void apply(const LayerNorm& op) override;
  void apply(const Linear& op) override;
  void apply(const StoreHeads& op) override;
  void apply(const AttendPatches& op) override;

 private:
  Context& context_;
};

}  // namespace outrider::ops::cpu

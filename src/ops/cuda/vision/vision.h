// The GPU's operators for the vision tower (ops/vision.h). Each is defined beside its kernels. Activations are FP16,
// weights lie row by row, and heads as [queries | keys | values][head][patch][size] in FP16.
#pragma once

#include "ops/cuda/runtime/context.h"
#include "ops/vision.h"

namespace outrider::ops::cuda {

class CudaVision final : public Vision {
 public:
  explicit CudaVision(Context& context) : context_(context) {}

  [[nodiscard]] std::size_t activation_bytes() const override { return sizeof(std::uint16_t); }
  [[nodiscard]] std::size_t heads_bytes(const PatchHeads& heads, int patches) const override {
    return 3 * activation_bytes() * heads.count * patches * heads.size;
  }
  void write_weights(std::byte* to, std::span<const std::uint16_t> from, int columns) override;

  void apply(const CutPatches& op) override;
  void apply(const LayerNorm& op) override;
  void apply(const Linear& op) override;
  void apply(const StoreHeads& op) override;
  void apply(const AttendPatches& op) override;

 private:
  // These kernels are long, so they gain nothing from PDL and go without it.
  template <class Arguments>
  void launch(void (*kernel)(Arguments), const Grid& grid, const Arguments& arguments) {
    context_.separate();
    context_.launch(kernel, grid, arguments);
    context_.separate();
  }

  Context& context_;
};

}  // namespace outrider::ops::cuda

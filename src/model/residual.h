#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "model/arena.h"
#include "ops/streams.h"

namespace outrider {

// What a sublayer (a mixer or an FFN) needs to read the residual stream and to add to it.
struct ResidualWeights {
  const float* norm = nullptr;
  const float* conv_base = nullptr;  // DFlash2's, [before | after, kernel, width]
  ops::Matrix conv_deltas;
  ops::StreamMixer streams;  // if the model has several
};

// The policy by which sublayers meet the residual stream. This is the usual one, x += sublayer(RMSNorm(x)), in which
// the operator that adds to x also applies the next sublayer's norm. Other policies override enter() and leave().
class ResidualStream {
 public:
  ResidualStream(int rows, int width, float epsilon, Arena& arena)
      : device_(arena.device()),
        values_(arena.take<float>(static_cast<std::size_t>(rows) * width)),
        normed_(arena.take_operand(rows, width)) {
    normed_.squares = reinterpret_cast<float*>(arena.take<std::byte>(device_.squares_bytes(width)));
    normed_.epsilon = epsilon;
  }
  virtual ~ResidualStream() = default;

  // Gives the sublayer's input.
  virtual ops::Operand enter(const ResidualWeights& /*own*/) { return normed_; }
  // Adds the sublayer's output, which is its last matrix times `in`.
  virtual void leave(const ResidualWeights& /*own*/, const ops::Operand& in, const ops::Matrix& matrix,
                     const float* next_norm) {
    device_.apply(ops::ProjectResidual{.in = in, .matrix = matrix, .residual = fused(next_norm)});
  }
  // Runs a whole MoE sublayer, whose operator reads and writes the stream itself.
  virtual void apply(const ResidualWeights& own, ops::Experts op, const float* next_norm) {
    op.in_norm = own.norm;
    op.residual = fused(next_norm);
    device_.apply(op);
  }

  // Gives the memory that holds the stream between two layers, for so many rows, when the next is on another rank.
  virtual std::vector<std::span<std::byte>> carried(int rows, ops::StepKind kind) {
    const std::size_t squares =
        kind == ops::StepKind::Tree ? device_.squares_bytes(normed_.width) / ops::kMaxStepRows : 0;
    return {std::as_writable_bytes(std::span(values_, static_cast<std::size_t>(rows) * normed_.width)),
            {normed_.data, device_.operand_bytes(rows, normed_.width)},
            {reinterpret_cast<std::byte*>(normed_.squares), rows * squares}};
  }

  [[nodiscard]] ops::Residual fused(const float* next_norm) const { return {values_, normed_, next_norm}; }
  [[nodiscard]] const float* values() const { return values_; }
  [[nodiscard]] const ops::Operand& normed() const { return normed_; }

 private:
  ops::Device& device_;
  float* values_;
  ops::Operand normed_;
};

}  // namespace outrider

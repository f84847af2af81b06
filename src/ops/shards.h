// How ranks share a matrix. Each takes some of its rows, so every sum stays whole on one rank and keeps its bits.
//
// A matrix with MatrixShard::ranks is cut into runs of part_size() rows, in the order of the ranks. Project (as its
// only matrix), ProjectResidual and LmHead then give every rank the whole result. If their input is narrower than the
// matrix, it is the rank's part too, and they gather it first. A matrix without `ranks` gives only its own rows.
#pragma once

#include <algorithm>

#include "ops/collectives.h"
#include "ops/experts.h"

namespace outrider::ops {

// Operands, tiles, panels and blocks of quantised inputs can all be cut at multiples of this.
inline constexpr int kShardUnit = 32;

// Only the last rank may have less.
constexpr int part_size(int whole, int ranks) {
  return (whole + ranks * kShardUnit - 1) / (ranks * kShardUnit) * kShardUnit;
}
constexpr int own_size(int whole, int rank, int ranks) {
  return std::clamp(whole - rank * part_size(whole, ranks), 0, part_size(whole, ranks));
}

// Which of the whole result's columns is this rank's first. It is 0 without ranks.
inline int first_output(const Matrix& matrix, const Collectives* ranks) {
  return ranks != nullptr ? ranks->rank() * part_size(matrix.shard.whole_rows, ranks->ranks()) : 0;
}

// Ranks share routed experts in one of two ways; the router and the shared expert's gate and up are always whole.
// Either each has an equal run of the rows of every other matrix, and they exchange the hidden values and the sums.
inline bool cuts_experts(const Experts& op) { return op.ranks != nullptr && op.routed.gate.shard.whole_rows > 0; }
// Or each has an equal run of whole experts, and they exchange every chosen expert's result before it is added.
inline bool places_experts(const Experts& op) { return op.ranks != nullptr && !cuts_experts(op); }
inline int first_expert(const Experts& op) { return places_experts(op) ? op.ranks->rank() * op.routed.gate.count : 0; }

}  // namespace outrider::ops

#pragma once

#include <bit>

#include "ops/step.h"

namespace outrider::ops {

// Handles and pointers have one size, so each item is copied whole, and then its handles are looked up.
inline void bind(const Step& step, const HandleTable& table, BoundStep& bound) {
  const auto bind_all = [&]<class Bound>(const auto& items, std::vector<Bound>& to, auto... fields) {
    to.clear();
    for (const auto& item : items) {
      Bound& copy = to.emplace_back(std::bit_cast<Bound>(item));
      const auto look_up = [&]<class T>(T*& field) { field = table.address<T>(std::bit_cast<Handle>(field)); };
      (look_up(copy.*fields), ...);
    }
  };
  bound.kind = step.kind;
  bound.cache = table.address(step.cache);
  bind_all(step.rows, bound.rows, &BoundRow::hidden_in, &BoundRow::hidden_out, &BoundRow::token_in,
           &BoundRow::embedding);
  bind_all(step.sequences, bound.sequences, &BoundSequence::pages, &BoundSequence::state, &BoundSequence::pending);
  bind_all(step.draws, bound.draws, &BoundDraw::priors, &BoundDraw::allowed, &BoundDraw::token_out);
  bind_all(step.snapshots, bound.snapshots, &BoundSnapshot::state);
}

}  // namespace outrider::ops

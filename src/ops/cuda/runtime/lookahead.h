// Tells a kernel which weights the next dense GEMM of its step will read, so that it can prefetch them into L2.
#pragma once

#include <array>
#include <deque>
#include <functional>

#include "ops/tiles/layout.h"

namespace outrider::ops::cuda {

using MainWeights = std::array<Tiles, 2>;  // the first two matrices of a launch

class Lookahead {
 public:
  // Goes through a step without launching anything, to learn the order of its weights for the next pass.
  void rehearse(const std::function<void()>& launches) {
    upcoming_.clear();
    rehearsing_ = true;
    try {
      launches();
    } catch (...) {
      *this = {};
      throw;
    }
    rehearsing_ = false;
  }
  [[nodiscard]] bool rehearsing() const { return rehearsing_; }

  // Each launch of dense GEMMs calls this once.
  void note_launch(const MainWeights& own) {
    if (rehearsing_) return upcoming_.push_back(own);
    if (!upcoming_.empty()) upcoming_.pop_front();
  }
  // The matrices are empty after the last such launch, and if there was no rehearsal.
  [[nodiscard]] MainWeights next_weights() const {
    return rehearsing_ || upcoming_.empty() ? MainWeights{} : upcoming_.front();
  }

 private:
  std::deque<MainWeights> upcoming_;
  bool rehearsing_ = false;
};

}  // namespace outrider::ops::cuda

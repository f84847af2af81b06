// Tells a kernel which weights the next dense GEMM of its step will read, so that it can prefetch them into L2.
#pragma once

#include <array>
#include <deque>
#include <functional>

#include "ops/cuda/runtime/card.h"
#include "ops/tiles/layout.h"

namespace outrider::ops::cuda {

// The first two matrices of a launch. A small-M launch also says how its blocks share them.
struct MainWeights {
  std::array<Tiles, 2> matrices;
  std::array<int, 2> blocks{};  // each has a range of tiles, and the first ranges are longer by one
  int early_bytes = 0;          // a block loads so much of its range before pdl_wait()
};

// What a half-occupancy kernel prefetches into L2 while it waits: more of each range of the next GEMM launch.
struct RangePrefetch {
  MainWeights next;
  int skipped_bytes = 0;
  int warp_bytes = 0;
  int pace = 0;  // cycles from one warp's request to the next one's
};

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
    prefetched_bytes_ = 0;
  }
  // The matrices are empty after the last such launch, and if there was no rehearsal.
  [[nodiscard]] MainWeights next_weights() const {
    return rehearsing_ || upcoming_.empty() ? MainWeights{} : upcoming_.front();
  }
  // Plans a kernel's prefetch, which goes on where the last one for the same launch stopped.
  RangePrefetch take_prefetch(const Card& card);

 private:
  std::deque<MainWeights> upcoming_;
  int prefetched_bytes_ = 0;
  bool rehearsing_ = false;
};

}  // namespace outrider::ops::cuda

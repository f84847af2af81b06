// What every operator of the CPU device works with.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>

#include "ops/cpu/kernels.h"
#include "ops/cpu/thread_pool.h"
#include "ops/step.h"
#include "ops/tensors.h"

namespace outrider::ops::cpu {

// Memory that lasts for one operator. It keeps its largest size, and is not initialised.
template <class T>
class Scratch {
 public:
  T* take(std::size_t count) {
    if (count > capacity_) {
      const std::size_t capacity = std::max(count, capacity_ + capacity_ / 2);
      data_.reset();
      capacity_ = 0;
      data_.reset(static_cast<T*>(::operator new(capacity * sizeof(T), kAlignment)));
      capacity_ = capacity;
    }
    return data_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Release {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<T, Release> data_;
  std::size_t capacity_ = 0;
};

// Rows without gaps. On the CPU an Operand is such rows of FP32, and its RMSNorm is never deferred.
template <class T>
struct RowsOf {
  T* data = nullptr;
  int width = 0;

  T* operator[](std::size_t row) const { return data + row * width; }
};
using Rows = RowsOf<float>;
using ConstRows = RowsOf<const float>;

inline Rows rows_of(const Operand& operand) { return {reinterpret_cast<float*>(operand.data), operand.width}; }
inline Rows rows_of(const Residual& residual) { return {residual.values, residual.normed.width}; }

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

struct Context {
  const Kernels& kernels;
  ThreadPool pool;
  const BoundStep* step = nullptr;
  Scratch<float> exchanged{};  // these two are for shards.h
  Scratch<float> gathered{};

  [[nodiscard]] int rows() const { return static_cast<int>(step->rows.size()); }

  // Calls task(i) for each of `count` light pieces of work on about `values` numbers each.
  template <class Task>
  void for_each(int count, int values, const Task& task) {
    constexpr int kValuesWorthAThread = 8192;
    const int group = std::max(1, kValuesWorthAThread / values);
    pool.run(divide_up(count, group), [&](int index) {
      for (int i = index * group; i < std::min(count, (index + 1) * group); ++i) task(i);
    });
  }

  void refresh_norm(const Residual& residual, int row) const {
    kernels.rms_norm(rows_of(residual)[row], residual.norm, residual.normed.epsilon, residual.normed.width,
                     rows_of(residual.normed)[row]);
  }
};

}  // namespace outrider::ops::cpu

#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "ops/device.h"

namespace outrider {

// Hands out parts of one block of device memory. Without a block it only counts, so that the code that loads a model
// also measures it.
class Arena {
 public:
  Arena(ops::Device& device, std::byte* block) : device_(device), block_(block) {}

  [[nodiscard]] ops::Device& device() const { return device_; }
  [[nodiscard]] bool is_counting() const { return block_ == nullptr; }
  [[nodiscard]] std::size_t used() const { return used_; }

  template <typename T>
  T* take(std::size_t count) {
    constexpr std::size_t kAlignment = 256;
    std::byte* const start = is_counting() ? nullptr : block_ + used_;
    used_ += ((count * sizeof(T)) + kAlignment - 1) / kAlignment * kAlignment;
    return reinterpret_cast<T*>(start);
  }

  template <typename T>
  T* store(const std::vector<T>& values) {
    T* const start = take<T>(values.size());
    if (!is_counting()) device_.upload(reinterpret_cast<std::byte*>(start), std::as_bytes(std::span(values)));
    return start;
  }

  ops::Matrix take_matrix(WeightType type, int rows, int columns, int count = 1) {
    ops::Matrix matrix{.type = type, .rows = rows, .columns = columns, .count = count};
    matrix.data = take<std::byte>(device_.matrix_bytes(matrix));
    matrix_bytes_ += device_.matrix_bytes(matrix);
    return matrix;
  }

  ops::Operand take_operand(int rows, int width) {
    return {.data = take<std::byte>(device_.operand_bytes(rows, width)), .width = width};
  }

  // What other ranks hold too, by a name that lasts. Every rank needs buffers and norms like these of its own.
  void note_duplicate(std::string_view what, const ops::Matrix& matrix) {
    if (!what.empty()) duplicates_[what] += device_.matrix_bytes(matrix);
  }
  [[nodiscard]] std::map<std::string_view, std::size_t> duplicates() const {
    auto all = duplicates_;
    all["a step's buffers"] = used_ - matrix_bytes_;
    return all;
  }

 private:
  ops::Device& device_;
  std::byte* block_;
  std::size_t used_ = 0;
  std::size_t matrix_bytes_ = 0;
  std::map<std::string_view, std::size_t> duplicates_;
};

}  // namespace outrider

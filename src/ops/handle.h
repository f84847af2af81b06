// Names for device memory that mean the same in every process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace outrider::ops {

// An element of an array in a HandleTable. The default handle stands for a null pointer, and so do its neighbours.
struct alignas(void*) Handle {
  std::int32_t array = 0;
  std::int32_t index = 0;

  [[nodiscard]] Handle at(int offset) const { return {array, index + offset}; }
  explicit operator bool() const { return array != 0; }
};

// The types of a step take one of these: the engine describes a step by handles, and operators read it by pointers.
template <class>
using ByHandle = Handle;
template <class T>
using ByPointer = T*;

// Processes that add their arrays in the same order agree on the handles, though their elements may differ in size.
class HandleTable {
 public:
  struct Array {
    std::byte* data = nullptr;
    std::size_t element_bytes = 0;
  };

  Handle add(std::byte* data, std::size_t element_bytes = 0) {
    arrays_.push_back({data, element_bytes});
    return {static_cast<std::int32_t>(arrays_.size()) - 1};
  }

  template <class T = std::byte>
  [[nodiscard]] T* address(Handle handle) const {
    const Array& array = arrays_[handle.array];
    return reinterpret_cast<T*>(array.data + handle.index * array.element_bytes);
  }

  // By Handle::array.
  [[nodiscard]] const std::vector<Array>& arrays() const { return arrays_; }

 private:
  std::vector<Array> arrays_{1};
};

}  // namespace outrider::ops

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/device.h"

namespace outrider {

// The pages of the KV cache, and who holds each: running requests, entries of the prefix cache, or nobody.
// A copy that must not lose its pages holds them as a request does.
class PagePool {
 public:
  enum class Holder : std::uint8_t { Request, Prefix };

  PagePool(ops::Device& device, int pages, std::size_t page_bytes);

  [[nodiscard]] std::byte* address(int page) const { return memory_.get() + page * page_bytes_; }
  [[nodiscard]] std::size_t page_bytes() const { return page_bytes_; }
  [[nodiscard]] int in_requests() const { return in_requests_; }
  [[nodiscard]] int size() const { return static_cast<int>(holders_.size()); }
  [[nodiscard]] int free() const { return static_cast<int>(free_.size()); }
  // Free, or held only by the prefix cache.
  [[nodiscard]] int available() const { return size() - in_requests_; }
  [[nodiscard]] bool held_by_a_request(int page) const { return holders_[page].requests > 0; }
  [[nodiscard]] bool held_by_one_request(int page) const { return holders_[page].requests == 1; }

  // A free page, for a request.
  std::int32_t take();
  void hold(std::span<const std::int32_t> pages, Holder holder);
  void release(std::span<const std::int32_t> pages, Holder holder);

 private:
  struct Holders {
    int requests = 0;
    int prefixes = 0;
  };

  ops::Buffer memory_;
  std::size_t page_bytes_;
  std::vector<Holders> holders_;
  std::vector<std::int32_t> free_;  // the latest freed goes out first, so that untouched memory stays untouched
  int in_requests_ = 0;
};

}  // namespace outrider

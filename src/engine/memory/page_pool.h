#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "ops/device.h"
#include "ops/page_space.h"

namespace outrider {

// The pages of the KV cache, and who holds each: running requests, entries of the prefix cache, or nobody.
// A copy that must not lose its pages holds them as a request does.
class PagePool {
 public:
  enum class Holder : std::uint8_t { Request, Prefix };

  // With a `space`, the pages are there, and weights have those beyond the last one in use.
  PagePool(ops::Device& device, int pages, std::size_t page_bytes, ops::PageSpace* space = nullptr);

  [[nodiscard]] std::byte* address(int page) const { return start_ + page * page_bytes_; }
  [[nodiscard]] std::size_t page_bytes() const { return page_bytes_; }
  [[nodiscard]] int in_requests() const { return in_requests_; }
  [[nodiscard]] int size() const { return static_cast<int>(holders_.size()); }
  [[nodiscard]] int free() const { return static_cast<int>(free_.size()); }
  // Free, or held only by the prefix cache.
  [[nodiscard]] int available() const { return size() - in_requests_; }
  [[nodiscard]] bool held_by_a_request(int page) const { return holders_[page].requests > 0; }
  [[nodiscard]] bool held_by_one_request(int page) const { return holders_[page].requests == 1; }

  // The first free page, for a request.
  std::int32_t take();
  void hold(std::span<const std::int32_t> pages, Holder holder);
  void release(std::span<const std::int32_t> pages, Holder holder);

  // How many pages lend() would leave, or nothing if no weights want more.
  [[nodiscard]] std::optional<int> size_after_lending() const;
  // Moves the holders of the pages from `limit` on to free ones below it, and says which went where.
  std::map<std::int32_t, std::int32_t> vacate(int limit);
  void lend() { space_->take_back(); }

 private:
  struct Holders {
    int requests = 0;
    int prefixes = 0;
  };

  std::int32_t pop_free();
  void push_free(std::int32_t page);

  ops::PageSpace* space_;
  ops::Buffer memory_;
  std::byte* start_;
  std::size_t page_bytes_;
  std::vector<Holders> holders_;
  std::vector<std::int32_t> free_;  // a heap; the lowest goes out first, so that the end stays untouched or lent
  int in_requests_ = 0;
};

}  // namespace outrider

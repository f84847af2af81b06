// A block of device memory that KV cache pages share with weights. Pages fill it from its start. The weights in the
// rest are copies that only save time, so they give way as pages are needed, and come back when pages are freed.
#pragma once

#include <cstddef>
#include <optional>

namespace outrider::ops {

// The device's thread calls these between steps. They come after all the work that was given before.
class PageSpace {
 public:
  PageSpace() = default;
  PageSpace(const PageSpace&) = delete;
  PageSpace& operator=(const PageSpace&) = delete;
  virtual ~PageSpace() = default;

  [[nodiscard]] virtual std::byte* start() const = 0;
  // The bytes from start() on that pages may use now.
  [[nodiscard]] virtual std::size_t room() const = 0;
  // Drops weights until room() is at least `bytes`, and zeroes what it gains.
  virtual void give_way(std::size_t bytes) = 0;
  // What room() would be after take_back(), or nothing if no more weights would come.
  [[nodiscard]] virtual std::optional<std::size_t> room_after_taking_back() const = 0;
  // Brings some weights back: few enough that a decoding round can wait for them.
  virtual void take_back() = 0;
};

}  // namespace outrider::ops

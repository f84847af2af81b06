// A limit on the memory that all connections together may hold for one purpose.
#pragma once

#include <cstddef>
#include <mutex>

namespace outrider {

class ByteBudget {
 public:
  // A share of up to this size is always granted, so that large transfers cannot lock out small ones.
  static constexpr std::size_t kSmallShare = 256 << 10;

  // One holder's part of the budget, which is returned when it is destroyed. One thread at a time may use it.
  class Share {
   public:
    explicit Share(ByteBudget& budget) : budget_(budget) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() { static_cast<void>(resize(0)); }

    // Fails, and keeps its size, if growing would pass the limit. A share that is alone may have any size.
    [[nodiscard]] bool resize(std::size_t bytes) {
      if (bytes <= kSmallShare) bytes = 0;
      if (bytes == bytes_) return true;
      const std::scoped_lock lock(budget_.mutex_);
      const std::size_t others = budget_.used_ - bytes_;
      if (bytes > bytes_ && others > 0 && others + bytes > budget_.limit_) return false;
      budget_.used_ = others + bytes;
      bytes_ = bytes;
      return true;
    }

   private:
    ByteBudget& budget_;
    std::size_t bytes_ = 0;
  };

  explicit ByteBudget(std::size_t limit) : limit_(limit) {}

 private:
  std::size_t limit_;
  std::mutex mutex_;
  std::size_t used_ = 0;
};

}  // namespace outrider

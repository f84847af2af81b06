// An image of a request. Reading it takes only its header and a hash, since the prefix cache may already hold the rest.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "vision/pixels.h"

namespace outrider::vision {

inline constexpr int kMaxImages = 256;  // in a request
// The bounds of a limit on an image's tokens. Under the first, the narrowest images could not keep to it.
inline constexpr int kLowestTokenLimit = 256;
inline constexpr int kHighestTokenLimit = 16'384;

// Requests keep their files while they wait and run, since a cached prefix may be gone by their turn.
inline constexpr std::size_t kMaxHeldBytes = std::size_t{2} << 30;

class TooManyImages : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class RecentImages;

// Any thread may use it. What is wrong with it is a std::invalid_argument that begins with its name.
class Image {
 public:
  Image(std::string file, std::string name, int max_tokens, std::shared_ptr<RecentImages> recent);
  Image(const Image&) = delete;
  Image& operator=(const Image&) = delete;
  ~Image();

  [[nodiscard]] const std::string& name() const { return name_; }
  // Its tokens form a grid.
  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] int columns() const { return columns_; }
  [[nodiscard]] int tokens() const { return rows_ * columns_; }
  [[nodiscard]] bool is_shrunk() const { return is_shrunk_; }  // to keep to `max_tokens`
  // SHA-256 of the grid and the file.
  [[nodiscard]] const std::array<std::uint8_t, 32>& digest() const { return digest_; }
  // What caches know it by. Scopes are kept apart, so that the time of a reply tells nothing of another's images.
  [[nodiscard]] std::string key(const std::string& scope) const;

  // Decodes it to find any damage, unless that was done lately.
  void check(const std::string& scope) const;
  // Resized to the grid. They are often still at hand from check().
  [[nodiscard]] std::shared_ptr<const Pixels> pixels(const std::string& scope) const;

 private:
  std::string file_;
  std::string name_;
  std::shared_ptr<RecentImages> recent_;
  int rows_ = 0;
  int columns_ = 0;
  bool is_shrunk_ = false;
  std::array<std::uint8_t, 32> digest_{};
};

// Reads the images of one engine's requests. Any thread may use it.
class ImageReader {
 public:
  explicit ImageReader(int max_tokens, std::size_t max_held_bytes = kMaxHeldBytes);
  // For a model that cannot see, with a clause that says why.
  explicit ImageReader(std::string why_off) : why_off_(std::move(why_off)) {}

  [[nodiscard]] bool is_on() const { return why_off_.empty(); }
  [[nodiscard]] const std::string& why_off() const { return why_off_; }
  [[nodiscard]] int max_tokens() const { return max_tokens_; }
  [[nodiscard]] std::int64_t decoded() const;  // images so far
  // `max_tokens` may lower the reader's own limit. Throws as an Image does, or TooManyImages.
  [[nodiscard]] std::shared_ptr<const Image> read(std::string file, std::string name,
                                                  int max_tokens = kHighestTokenLimit) const;

 private:
  int max_tokens_ = 0;
  std::string why_off_;
  std::shared_ptr<RecentImages> recent_;
};

}  // namespace outrider::vision

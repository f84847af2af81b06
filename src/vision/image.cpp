#include "vision/image.h"

#include <fmt/core.h>
#include <openssl/evp.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <unordered_set>
#include <utility>

#include "vision/decode.h"
#include "vision/resize.h"

namespace outrider::vision {

// Which images were found whole, and the pixels of the latest. It also bounds the memory that images take.
class RecentImages {
 public:
  explicit RecentImages(std::size_t max_held_bytes) : max_held_bytes_(max_held_bytes) {}

  void hold(std::size_t bytes) {
    if (held_bytes_.fetch_add(bytes) + bytes <= max_held_bytes_) return;
    release(bytes);
    throw TooManyImages(fmt::format("the images of other requests fill the limit of {} MiB", max_held_bytes_ >> 20));
  }
  void release(std::size_t bytes) { held_bytes_ -= bytes; }

  bool is_whole(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    // An image that is still being sent stays known for good.
    if (whole_[1].erase(key) > 0) note_whole(key);
    return whole_[0].contains(key);
  }

  std::shared_ptr<const Pixels> pixels(const std::string& key, std::string_view file, Size size) {
    std::unique_lock lock(mutex_);
    const auto kept = [&] { return std::ranges::find(kept_, key, &Kept::first); };
    decoder_free_.wait(lock, [&] { return kept() != kept_.end() || decoding_ < kMostDecoders; });
    if (kept() != kept_.end()) return kept()->second;
    ++decoding_;
    ++decoded_;
    lock.unlock();
    std::shared_ptr<const Pixels> pixels;
    std::exception_ptr failure;
    try {
      pixels = std::make_shared<const Pixels>(resize(decode(file), size));
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    lock.lock();
    --decoding_;
    decoder_free_.notify_all();
    if (failure) std::rethrow_exception(failure);
    note_whole(key);
    kept_.emplace_back(key, pixels);
    for (kept_bytes_ += pixels->rgb.capacity(); kept_bytes_ > kKeptBytes; kept_.pop_front()) {
      kept_bytes_ -= kept_.front().second->rgb.capacity();
    }
    return pixels;
  }

  [[nodiscard]] std::int64_t decoded() const { return decoded_; }

 private:
  using Kept = std::pair<std::string, std::shared_ptr<const Pixels>>;

  static constexpr int kMostDecoders = 4;
  static constexpr std::size_t kKeptBytes = std::size_t{128} << 20;
  static constexpr std::size_t kGeneration = 16'384;

  void note_whole(const std::string& key) {
    if (whole_[0].size() == kGeneration) whole_[1] = std::exchange(whole_[0], {});
    whole_[0].insert(key);
  }

  std::size_t max_held_bytes_;
  std::atomic<std::size_t> held_bytes_ = 0;
  std::mutex mutex_;
  std::condition_variable decoder_free_;
  int decoding_ = 0;
  std::atomic<std::int64_t> decoded_ = 0;
  std::array<std::unordered_set<std::string>, 2> whole_;  // the newer generation first
  std::deque<Kept> kept_;
  std::size_t kept_bytes_ = 0;
};

namespace {

std::array<std::uint8_t, 32> sha256(std::string_view first, std::string_view second) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  std::array<std::uint8_t, 32> digest{};
  if (!state || EVP_DigestInit_ex(state.get(), EVP_sha256(), nullptr) != 1 ||
      EVP_DigestUpdate(state.get(), first.data(), first.size()) != 1 ||
      EVP_DigestUpdate(state.get(), second.data(), second.size()) != 1 ||
      EVP_DigestFinal_ex(state.get(), digest.data(), nullptr) != 1) {
    throw std::runtime_error("OpenSSL cannot compute SHA-256");
  }
  return digest;
}

template <class Read>
auto naming(const std::string& name, const Read& read) {
  try {
    return read();
  } catch (const BadImage& error) {
    throw std::invalid_argument(fmt::format("{} {}", name, error.what()));
  }
}

}  // namespace

Image::Image(std::string file, std::string name, int max_tokens, std::shared_ptr<RecentImages> recent)
    : file_(std::move(file)), name_(std::move(name)), recent_(std::move(recent)) {
  const Size own = naming(name_, [&] { return upright_size(file_); });
  const Size size = fitted_size(own, max_tokens);
  rows_ = size.height / kTokenSide;
  columns_ = size.width / kTokenSide;
  is_shrunk_ = size != fitted_size(own, kMaxImagePixels);
  digest_ = sha256(fmt::format("{}x{}:", columns_, rows_), file_);
  recent_->hold(file_.size());
}

Image::~Image() { recent_->release(file_.size()); }

std::string Image::key(const std::string& scope) const {
  const auto key = sha256({reinterpret_cast<const char*>(digest_.data()), digest_.size()}, scope);
  return {key.begin(), key.end()};
}

void Image::check(const std::string& scope) const {
  if (!recent_->is_whole(key(scope))) static_cast<void>(pixels(scope));
}

std::shared_ptr<const Pixels> Image::pixels(const std::string& scope) const {
  return naming(name_, [&] { return recent_->pixels(key(scope), file_, {columns_ * kTokenSide, rows_ * kTokenSide}); });
}

ImageReader::ImageReader(int max_tokens, std::size_t max_held_bytes)
    : max_tokens_(max_tokens), recent_(std::make_shared<RecentImages>(max_held_bytes)) {}

std::int64_t ImageReader::decoded() const { return recent_ ? recent_->decoded() : 0; }

std::shared_ptr<const Image> ImageReader::read(std::string file, std::string name, int max_tokens) const {
  if (!is_on()) throw std::invalid_argument(fmt::format("{} cannot be shown to the model: {}", name, why_off_));
  return std::make_shared<const Image>(std::move(file), std::move(name), std::min(max_tokens, max_tokens_), recent_);
}

}  // namespace outrider::vision

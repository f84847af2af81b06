#include <png.h>

#include <array>
#include <cstdio>
#include <new>
#include <stdexcept>

#include "vision/decoders.h"

namespace outrider::vision {
namespace {

constexpr std::size_t kSignatureBytes = 8;
constexpr std::size_t kChunkOverhead = 12;  // length, type and checksum

class PngReader {
 public:
  explicit PngReader(std::string_view file) : unread_(file) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Pixels decode(Size size) {
    png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, [](png_structp, png_const_charp) {});
    info_ = png_create_info_struct(png_);
    if (info_ == nullptr) throw std::bad_alloc();
    int passes = 0;
    call([&] {
      png_set_read_fn(png_, this, read);
      // Text and profiles are skipped, since they can inflate to any size.
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
      png_read_info(png_, info_);
      png_set_expand(png_);
      png_set_strip_16(png_);
      png_set_gray_to_rgb(png_);
      passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
    });
    const std::size_t row_bytes = png_get_rowbytes(png_, info_);
    Pixels pixels;
    pixels.size = size;
    pixels.rgb.resize(row_bytes * size.height);
    call([&] {
      for (int i = 0; i < passes * size.height; ++i) {
        png_read_row(png_, pixels.rgb.data() + i % size.height * row_bytes, nullptr);
      }
    });
    if (row_bytes > pixels.row_bytes()) lay_on_white(pixels.row(0), pixels.rgb.size() / 4, pixels.row(0));
    pixels.rgb.resize(pixels.row_bytes() * size.height);
    return pixels;
  }

 private:
  template <class Calls>
  void call(const Calls& calls) {
    if (!ends_without_jump(png_jmpbuf(png_), calls)) throw std::runtime_error(problem_.data());
  }

  static void fail(png_structp png, png_const_charp message) {
    auto& problem = static_cast<PngReader*>(png_get_error_ptr(png))->problem_;
    std::snprintf(problem.data(), problem.size(), "%s", message);
    png_longjmp(png, 1);
  }

  static void read(png_structp png, png_bytep to, std::size_t count) {
    std::string_view& unread = static_cast<PngReader*>(png_get_io_ptr(png))->unread_;
    if (count > unread.size()) png_error(png, "the file is cut short");
    unread.copy(reinterpret_cast<char*>(to), count);
    unread.remove_prefix(count);
  }

  std::string_view unread_;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  std::array<char, 200> problem_{};
};

}  // namespace

// The chunks are walked here, since the orientation may come after the pixels.
Header read_png_header(std::string_view file) {
  if (file.size() < 24 || file.substr(kSignatureBytes + 4, 4) != "IHDR") throw std::runtime_error("it has no header");
  const auto number = [&](std::size_t at) { return read_number(file, at, 4, true); };
  Header header{.size = {static_cast<int>(number(16)), static_cast<int>(number(20))}};
  for (std::size_t at = kSignatureBytes; at + kChunkOverhead <= file.size(); at += kChunkOverhead + number(at)) {
    const std::string_view type = file.substr(at + 4, 4);
    if (type == "eXIf") header.orientation = exif_orientation(file.substr(at + 8, number(at)));
    if (type == "eXIf" || type == "IEND") break;
  }
  return header;
}

Pixels decode_png(std::string_view file) { return PngReader(file).decode(read_png_header(file).size); }

}  // namespace outrider::vision

#include "vision/decode.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>

#include "vision/decoders.h"

namespace outrider::vision {
namespace {

using namespace std::string_view_literals;

struct Format {
  const char* name;
  std::size_t offset;  // of the mark
  std::string_view mark;
  Header (*read_header)(std::string_view) = nullptr;  // null if the format is only named in a refusal
  Pixels (*decode)(std::string_view) = nullptr;
};

constexpr std::array kFormats{Format{"JPEG", 0, "\xFF\xD8\xFF", read_jpeg_header, decode_jpeg},
                              Format{"PNG", 0, "\x89PNG", read_png_header, decode_png},
                              Format{"GIF", 0, "GIF8", read_gif_header, decode_gif},
                              Format{"WebP", 8, "WEBP", read_webp_header, decode_webp},
                              Format{"AVIF", 4, "ftypavi"},
                              Format{"HEIC", 4, "ftyphe"},
                              Format{"HEIF", 4, "ftypmif"},
                              Format{"TIFF", 0, "II*\0"sv},
                              Format{"TIFF", 0, "MM\0*"sv},
                              Format{"JPEG XL", 0, "\xFF\x0A"},
                              Format{"JPEG XL", 4, "JXL "},
                              Format{"BMP", 0, "BM"},
                              Format{"PDF", 0, "%PDF"},
                              Format{"SVG or other markup", 0, "<"}};

const Format& format_of(std::string_view file) {
  if (file.empty()) throw BadImage("is an empty file");
  const auto* format = std::ranges::find_if(kFormats, [&](const Format& known) {
    return file.substr(std::min(known.offset, file.size())).starts_with(known.mark);
  });
  if (format != kFormats.end() && format->decode != nullptr) return *format;
  throw BadImage(fmt::format("is {}; send JPEG, PNG, WebP or GIF",
                             format != kFormats.end() ? format->name : "of no image format that is known here"));
}

template <class Result>
Result read_as(const Format& format, Result (*read)(std::string_view), std::string_view file) {
  try {
    return read(file);
  } catch (const std::runtime_error& error) {
    throw BadImage(fmt::format("is a damaged {}: {}", format.name, error.what()));
  }
}

Header checked_header(const Format& format, std::string_view file) {
  if (file.size() > kMaxImageBytes) {
    throw BadImage(fmt::format("is too large a file: the limit is {} MiB", kMaxImageBytes >> 20));
  }
  const Header header = read_as(format, format.read_header, file);
  const auto [width, height] = header.size;
  if (width <= 0 || height <= 0) throw BadImage(fmt::format("is a damaged {}: its size is impossible", format.name));
  if (std::int64_t{width} * height > kMaxImagePixels) {
    throw BadImage(fmt::format("has {} x {} pixels, and the limit is {} in all", width, height, kMaxImagePixels));
  }
  if (std::max(width, height) > kMaxAspectRatio * std::min(width, height)) {
    throw BadImage(fmt::format("has {} x {} pixels, and one side may be at most {} times the other", width, height,
                               kMaxAspectRatio));
  }
  return header;
}

Size turned(Size size, int orientation) { return orientation > 4 ? Size{size.height, size.width} : size; }

Pixels turn_upright(Pixels stored, int orientation) {
  constexpr int kBand = 32;  // so many columns at a time keep a transposed read in the cache
  if (orientation == 1) return stored;
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Pixels upright(turned(stored.size, orientation));
  for (int band = 0; band < upright.size.width; band += kBand) {
    for (int y = 0; y < upright.size.height; ++y) {
      for (int x = band; x < std::min(band + kBand, upright.size.width); ++x) {
        const auto [column, row] = orientation > 4 ? std::pair(y, x) : std::pair(x, y);
        const std::uint8_t* from = stored.row(from_bottom ? stored.size.height - 1 - row : row) +
                                   3 * (from_right ? stored.size.width - 1 - column : column);
        std::copy_n(from, 3, upright.row(y) + 3 * x);
      }
    }
  }
  return upright;
}

}  // namespace

std::uint32_t read_number(std::string_view bytes, std::size_t at, std::size_t size, bool big_endian) {
  if (at + size > bytes.size()) return 0;
  std::uint32_t number = 0;
  for (std::size_t i = 0; i < size; ++i) {
    number = number << 8 | static_cast<std::uint8_t>(bytes[at + (big_endian ? i : size - 1 - i)]);
  }
  return number;
}

int exif_orientation(std::string_view exif) {
  constexpr std::uint32_t kOrientationTag = 0x0112;
  constexpr std::uint32_t kLongType = 4;
  constexpr std::size_t kEntryBytes = 12;
  if (exif.starts_with("Exif\0\0"sv)) exif.remove_prefix(6);
  if (!exif.starts_with("II") && !exif.starts_with("MM")) return 1;
  const auto number = [&](std::size_t at, std::size_t size) { return read_number(exif, at, size, exif[0] == 'M'); };
  const std::size_t directory = number(4, 4);
  for (std::size_t i = 0, entry = directory + 2; i < number(directory, 2); ++i, entry += kEntryBytes) {
    if (number(entry, 2) != kOrientationTag) continue;
    const std::uint32_t value = number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

void lay_on_white(const std::uint8_t* rgba, std::size_t count, std::uint8_t* rgb) {
  for (std::size_t i = 0; i < count; ++i) {
    const int alpha = rgba[4 * i + 3];
    for (int c = 0; c < 3; ++c) rgb[3 * i + c] = (rgba[4 * i + c] * alpha + 255 * (255 - alpha) + 127) / 255;
  }
}

Size upright_size(std::string_view file) {
  const Header header = checked_header(format_of(file), file);
  return turned(header.size, header.orientation);
}

Pixels decode(std::string_view file) {
  const Format& format = format_of(file);
  const Header header = checked_header(format, file);
  return turn_upright(read_as(format, format.decode, file), header.orientation);
}

}  // namespace outrider::vision

// What decode.cpp needs of each format. The decoders throw std::runtime_error with what is wrong in a file.
#pragma once

#include <csetjmp>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "vision/pixels.h"

namespace outrider::vision {

struct Header {
  Size size;
  int orientation = 1;  // Exif's
};

// The first allocates nothing that grows with the size. The second gives pixels of that size, not yet turned upright.
Header read_jpeg_header(std::string_view file);
Pixels decode_jpeg(std::string_view file);
Header read_png_header(std::string_view file);
Pixels decode_png(std::string_view file);
Header read_webp_header(std::string_view file);
Pixels decode_webp(std::string_view file);
Header read_gif_header(std::string_view file);
Pixels decode_gif(std::string_view file);

// Gives 1 to 8, and 1 for a block that is damaged or does not say.
int exif_orientation(std::string_view exif);
// Gives 0 if the number does not lie within the bytes.
std::uint32_t read_number(std::string_view bytes, std::size_t at, std::size_t size, bool big_endian);
// `rgb` may be `rgba`.
void lay_on_white(const std::uint8_t* rgba, std::size_t count, std::uint8_t* rgb);

// libjpeg and libpng report an error by a jump, so `calls` must hold no object with a destructor.
template <class Calls>
bool ends_without_jump(std::jmp_buf& target, const Calls& calls) {
  if (setjmp(target) != 0) return false;  // NOLINT(modernize-avoid-setjmp-longjmp)
  calls();
  return true;
}

}  // namespace outrider::vision

#include <gif_lib.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "vision/decoders.h"

namespace outrider::vision {
namespace {

// Reads up to the pixels of the first frame.
class GifReader {
 public:
  explicit GifReader(std::string_view file) : unread_(file) {
    int error = 0;
    gif_.reset(DGifOpen(this, read, &error));
    if (!gif_) fail(error);
    for (GifRecordType record = UNDEFINED_RECORD_TYPE; record != IMAGE_DESC_RECORD_TYPE;) {
      check(DGifGetRecordType(gif_.get(), &record));
      if (record == TERMINATE_RECORD_TYPE) throw std::runtime_error("it has no frame");
      if (record == EXTENSION_RECORD_TYPE) read_extension();
    }
    check(DGifGetImageDesc(gif_.get()));
  }

  // Browsers widen a canvas that is too small for its first frame.
  [[nodiscard]] Size size() const {
    const GifImageDesc& frame = gif_->Image;
    return {std::max(gif_->SWidth, frame.Left + frame.Width), std::max(gif_->SHeight, frame.Top + frame.Height)};
  }

  Pixels decode() {
    // The first row and the stride of each pass.
    static constexpr std::array<std::pair<int, int>, 5> kPasses{{{0, 1}, {0, 8}, {4, 8}, {2, 4}, {1, 2}}};
    const GifImageDesc& frame = gif_->Image;
    const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif_->SColorMap;
    if (palette == nullptr) throw std::runtime_error("it has no palette");
    if (frame.Width == 0 || frame.Height == 0) throw std::runtime_error("its first frame is empty");
    Pixels pixels(size(), 255);
    std::vector<GifPixelType> line(frame.Width);
    for (const auto& [first, stride] : frame.Interlace ? std::span(kPasses).subspan(1) : std::span(kPasses.data(), 1)) {
      for (int y = first; y < frame.Height; y += stride) {
        check(DGifGetLine(gif_.get(), line.data(), frame.Width));
        for (int x = 0; x < frame.Width; ++x) {
          if (line[x] == control_.TransparentColor) continue;
          const GifColorType colour = line[x] < palette->ColorCount ? palette->Colors[line[x]] : GifColorType{};
          std::ranges::copy(std::array{colour.Red, colour.Green, colour.Blue},
                            pixels.row(frame.Top + y) + 3 * (frame.Left + x));
        }
      }
    }
    return pixels;
  }

 private:
  struct Close {
    void operator()(GifFileType* gif) const { DGifCloseFile(gif, nullptr); }
  };

  static int read(GifFileType* gif, GifByteType* to, int count) {
    std::string_view& unread = static_cast<GifReader*>(gif->UserData)->unread_;
    const std::size_t copied = unread.copy(reinterpret_cast<char*>(to), count);
    unread.remove_prefix(copied);
    return static_cast<int>(copied);
  }

  [[noreturn]] static void fail(int error) {
    const char* text = error == D_GIF_ERR_READ_FAILED ? "the file is cut short" : GifErrorString(error);
    throw std::runtime_error(text != nullptr ? text : "it cannot be decoded");
  }

  void check(int status) const {
    if (status == GIF_ERROR) fail(gif_->Error);
  }

  void read_extension() {
    int kind = 0;
    GifByteType* block = nullptr;
    check(DGifGetExtension(gif_.get(), &kind, &block));
    if (kind == GRAPHICS_EXT_FUNC_CODE && block != nullptr) DGifExtensionToGCB(block[0], block + 1, &control_);
    while (block != nullptr) check(DGifGetExtensionNext(gif_.get(), &block));
  }

  std::string_view unread_;
  std::unique_ptr<GifFileType, Close> gif_;
  GraphicsControlBlock control_{.TransparentColor = NO_TRANSPARENT_COLOR};
};

}  // namespace

Header read_gif_header(std::string_view file) { return {GifReader(file).size()}; }
Pixels decode_gif(std::string_view file) { return GifReader(file).decode(); }

}  // namespace outrider::vision

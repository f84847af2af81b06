#include <array>
#include <cstdio>
#include <stdexcept>
#include <vector>

#include "vision/decoders.h"

// These need <cstdio>, and the second needs the first.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace outrider::vision {
namespace {

// Each scan of a progressive file is a pass over the whole image, and can be a few bytes. Encoders write about ten.
constexpr int kMostScans = 64;
constexpr int kExifMarker = JPEG_APP0 + 1;

class JpegReader {
 public:
  explicit JpegReader(std::string_view file) : file_(file) {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = fail;
    errors_.emit_message = warn;
    progress_.progress_monitor = count_scans;
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&info_); }

  Header read_header() {
    call([&] {
      jpeg_create_decompress(&info_);
      info_.progress = &progress_;
      jpeg_mem_src(&info_, reinterpret_cast<const unsigned char*>(file_.data()), file_.size());
      jpeg_set_marker_processor(&info_, kExifMarker, find_exif);
      jpeg_read_header(&info_, TRUE);
      may_lack_end_ = jpeg_has_multiple_scans(&info_) == FALSE && info_.arith_code == FALSE;
    });
    return {{static_cast<int>(info_.image_width), static_cast<int>(info_.image_height)}, exif_orientation(exif_)};
  }

  Pixels decode() {
    Pixels pixels(read_header().size);
    const bool has_inks = info_.num_components == 4;
    info_.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    std::vector<std::uint8_t> inks(has_inks ? std::size_t{4} * pixels.size.width : 0);
    call([&] {
      jpeg_start_decompress(&info_);
      for (int y = 0; y < pixels.size.height; ++y) {
        std::uint8_t* row = has_inks ? inks.data() : pixels.row(y);
        jpeg_read_scanlines(&info_, &row, 1);
        // The inks are stored inverted, as Adobe's programs began to.
        for (std::size_t i = 0; i < inks.size() / 4 * 3; ++i) {
          pixels.row(y)[i] = (inks[i / 3 * 4 + i % 3] * inks[i / 3 * 4 + 3] + 127) / 255;
        }
      }
    });
    return pixels;
  }

 private:
  template <class Calls>
  void call(const Calls& calls) {
    if (!ends_without_jump(jump_, calls)) throw std::runtime_error(problem_.data());
  }

  static JpegReader& of(const auto* info) { return *static_cast<JpegReader*>(info->client_data); }
  [[noreturn]] void leave() { std::longjmp(jump_, 1); }  // NOLINT(modernize-avoid-setjmp-longjmp)

  static void fail(j_common_ptr info) {
    info->err->format_message(info, of(info).problem_.data());
    of(info).leave();
  }

  // libjpeg only warns of lost data, and makes up grey pixels for it. The warnings that lose none are passed over.
  static void warn(j_common_ptr info, int level) {
    const int code = info->err->msg_code;
    const bool harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR || code == JWRN_ADOBE_XFORM ||
                          code == JWRN_NOT_SEQUENTIAL || (code == JWRN_JPEG_EOF && of(info).may_lack_end_);
    if (level < 0 && !harmless) fail(info);
  }

  static void count_scans(j_common_ptr info) {
    JpegReader& reader = of(info);
    if (reader.info_.input_scan_number <= kMostScans) return;
    std::snprintf(reader.problem_.data(), reader.problem_.size(), "it has more than %d scans", kMostScans);
    reader.leave();
  }

  // libjpeg's own way of saving markers takes time that grows with the square of their number.
  static boolean find_exif(j_decompress_ptr info) {
    const std::string_view rest(reinterpret_cast<const char*>(info->src->next_input_byte), info->src->bytes_in_buffer);
    const std::size_t length = read_number(rest, 0, 2, true);
    if (length < 2 || length > rest.size()) ERREXIT(info, JERR_BAD_LENGTH);
    const std::string_view content = rest.substr(2, length - 2);
    if (of(info).exif_.empty() && content.starts_with("Exif")) of(info).exif_ = content;
    info->src->skip_input_data(info, static_cast<long>(length));
    return TRUE;
  }

  std::string_view file_;
  std::string_view exif_;
  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf jump_{};
  std::array<char, JMSG_LENGTH_MAX> problem_{};
  bool may_lack_end_ = false;  // its decoder notices by itself if any pixel is missing
};

}  // namespace

Header read_jpeg_header(std::string_view file) { return JpegReader(file).read_header(); }
Pixels decode_jpeg(std::string_view file) { return JpegReader(file).decode(); }

}  // namespace outrider::vision

#include <webp/demux.h>

#include <memory>
#include <stdexcept>

#include "vision/decoders.h"

namespace outrider::vision {
namespace {

WebPData data_of(std::string_view file) { return {reinterpret_cast<const std::uint8_t*>(file.data()), file.size()}; }

}  // namespace

Header read_webp_header(std::string_view file) {
  const WebPData data = data_of(file);
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> chunks(WebPDemux(&data), WebPDemuxDelete);
  if (!chunks) throw std::runtime_error("it is cut short, or its chunks do not fit together");
  Header header{.size = {static_cast<int>(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH)),
                         static_cast<int>(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT))}};
  if (WebPChunkIterator exif; WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif) != 0) {
    header.orientation = exif_orientation({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return header;
}

// The decoder of animations takes a still image as one frame.
Pixels decode_webp(std::string_view file) {
  const WebPData data = data_of(file);
  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> decoder(WebPAnimDecoderNew(&data, nullptr),
                                                                                   WebPAnimDecoderDelete);
  std::uint8_t* rgba = nullptr;
  if (int time = 0; !decoder || WebPAnimDecoderGetNext(decoder.get(), &rgba, &time) == 0) {
    throw std::runtime_error("its pixels cannot be decoded");
  }
  Pixels pixels(read_webp_header(file).size);
  lay_on_white(rgba, pixels.rgb.size() / 3, pixels.row(0));
  return pixels;
}

}  // namespace outrider::vision

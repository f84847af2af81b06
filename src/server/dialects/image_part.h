// The image that a part of a message carries, in the shape of any of the APIs or of MCP.
#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "server/request_json.h"
#include "vision/image.h"

namespace outrider {

inline constexpr std::array<std::string_view, 4> kMediaTypeKeys{"media_type", "mediaType", "mimeType", "mime_type"};

bool is_base64(std::string_view text);
bool is_data_url(std::string_view text);

// The string in the part that holds an image's bytes. It is empty if there is none, as when the part only names an
// address, a path or a file id: the server opens none of those.
std::string_view find_image_data(const Field& part, bool is_file);

// `data` is base64 or a data URL. Throws a 400 that names the part.
std::shared_ptr<const vision::Image> read_image_data(const Field& part, std::string_view data,
                                                     const vision::ImageReader& reader);

}  // namespace outrider

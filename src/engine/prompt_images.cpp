#include "engine/prompt_images.h"

#include <algorithm>
#include <stdexcept>

#include "vision/image.h"

namespace outrider {

void check_image_places(const Request& request, const vision::ImageReader& reader) {
  int end = 0;
  for (const auto& [first, image] : request.images) {
    if (!reader.is_on()) throw std::invalid_argument("the request has an image, but " + reader.why_off());
    if (first < end || first > std::ssize(request.prompt) - image->tokens()) {
      throw std::invalid_argument(image->name() + " overlaps another image or the prompt's end");
    }
    if (image->tokens() > reader.max_tokens()) throw std::invalid_argument(image->name() + " has too many tokens");
    end = first + image->tokens();
  }
}

std::vector<ImageKey> image_keys(std::span<const PromptImage> images) {
  std::vector<ImageKey> keys;
  for (const auto& [first, image] : images) keys.push_back({first, image->tokens(), image->digest()});
  return keys;
}

int rope_offset_after(std::span<const PromptImage> images) {
  int offset = 0;
  for (const auto& [first, image] : images) offset += std::max(image->rows(), image->columns()) - image->tokens();
  return offset;
}

void set_rope_offsets(std::span<const PromptImage> images, int start, std::span<ops::Row> rows) {
  int offset = 0;
  for (int index = start; ops::Row& row : rows) {
    for (; !images.empty() && images[0].first + images[0].image->tokens() <= index; images = images.subspan(1)) {
      offset += rope_offset_after(images.first(1));
    }
    row.rope_offsets.fill(offset);
    if (!images.empty() && index >= images[0].first) {
      const int token = index - images[0].first;
      const int columns = images[0].image->columns();
      row.rope_offsets = {offset - token, offset - token + token / columns, offset - token + token % columns};
    }
    ++index;
  }
}

}  // namespace outrider

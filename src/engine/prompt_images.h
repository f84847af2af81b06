// Where a prompt's images lie, for RoPE and for the prefix cache.
#pragma once

#include <span>
#include <vector>

#include "engine/memory/image_key.h"
#include "engine/request.h"
#include "ops/step.h"

namespace outrider {

// Throws std::invalid_argument unless they lie in order within the prompt, and the reader could have made them.
void check_image_places(const Request& request, const vision::ImageReader& reader);

std::vector<ImageKey> image_keys(std::span<const PromptImage> images);

// M-RoPE. The token in row r and column c of an image that starts at position p is at (p, p + r, p + c), and the text
// goes on from p plus the grid's longer side. This is the position less the cache index, for all text after the images.
int rope_offset_after(std::span<const PromptImage> images);
// For the rows of a prompt from index `start` on.
void set_rope_offsets(std::span<const PromptImage> images, int start, std::span<ops::Row> rows);

}  // namespace outrider

// The preprocessing of transformers' Qwen2VLImageProcessorPil, bit for bit.
#pragma once

#include "vision/pixels.h"

namespace outrider::vision {

inline constexpr int kTokenSide = 32;  // in pixels
inline constexpr int kLeastImageTokens = 64;

// The nearest size of whole tokens, scaled to between kLeastImageTokens and `max_tokens` with about the same shape.
Size fitted_size(Size size, int max_tokens);

// Stretches with an antialiased bicubic filter.
Pixels resize(Pixels pixels, Size size);

}  // namespace outrider::vision

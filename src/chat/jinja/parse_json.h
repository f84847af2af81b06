#pragma once

#include <string_view>

#include "chat/jinja/value.h"

namespace outrider::jinja {

constexpr int kMaxJsonDepth = 100;

// Keeps the spelling of numbers and the order of keys, in time that does not grow with the square of their number.
// Throws Error.
Value parse_json(std::string_view text);
// Undefined where parse_json() would throw.
Value try_parse_json(std::string_view text);

}  // namespace outrider::jinja

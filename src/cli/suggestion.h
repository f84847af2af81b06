#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace outrider::cli {

// The known flag or command that a mistyped word, or another engine's word for it, most likely meant.
std::optional<std::string> nearest_word(std::string_view typed, std::span<const std::string> known);

}  // namespace outrider::cli

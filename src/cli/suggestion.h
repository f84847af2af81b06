// What to tell someone who has mistyped a word, or typed another engine's.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "cli/flags.h"

namespace outrider::cli {

// The known word that is a slip or two away, if one is.
std::optional<std::string> nearest_word(std::string_view typed, std::span<const std::string> known);

// Each gives a clause, such as "did you mean --ctx?".
std::optional<std::string> advise_on_flag(std::string_view typed, const CommandFlags& command);
std::optional<std::string> advise_on_command(std::string_view typed, std::span<const std::string> known);

}  // namespace outrider::cli

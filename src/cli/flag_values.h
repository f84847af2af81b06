// The values that flags take. Each parser throws std::invalid_argument with what it expected.
#pragma once

#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cli/bench/options.h"
#include "engine/options.h"

namespace outrider::cli {

// For int, std::uint64_t and float.
template <typename Number>
Number parse_number(std::string_view text, Number least, Number most);

// The index of the text among the choices.
std::size_t parse_choice(std::string_view text, std::span<const std::string_view> choices);

// At commas, dropping the spaces around them.
std::vector<std::string> split_list(std::string_view text);

DeviceChoice parse_device(std::string_view text);
CacheChoice parse_cache_type(std::string_view text);
DrafterChoice parse_drafters(std::string_view text);
std::vector<LadderRung> parse_ladder(std::string_view text);
// What --spec takes, with an optional :DEPTH or :ladder.
Arm parse_arm(std::string_view text);

}  // namespace outrider::cli

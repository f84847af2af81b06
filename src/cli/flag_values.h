// The values that flags take. Each parser throws std::invalid_argument with what it expected.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cli/bench/options.h"
#include "cli/console.h"
#include "engine/options.h"

namespace outrider::cli {

// For int, std::uint64_t and float.
template <typename Number>
Number parse_number(std::string_view text, Number least, Number most);

// A whole number, or one with k for 1024 or m for 1024 k after it, such as 32k or 1.5k.
int parse_tokens(std::string_view text, int least, int most);
// Such as 512m, 10G or 1.5GiB, all in powers of 1024. A bare number and `least` are in `unit`, which is M or G.
std::size_t parse_bytes(std::string_view text, char unit, double least);
// Seconds, or a number with s, m or h after it.
std::chrono::milliseconds parse_duration(std::string_view text);
bool parse_switch(std::string_view text);

// These two give the text as it is.
std::string parse_nonempty(std::string_view text);
std::string parse_json_object(std::string_view text);

// The lines that are neither blank nor comments. There is at least one.
std::vector<std::string> read_key_file(const std::string& path);
std::string read_template_file(const std::string& path);

// The index of the text among the choices.
std::size_t parse_choice(std::string_view text, std::span<const std::string_view> choices);

// At commas, dropping the spaces around them.
std::vector<std::string> split_list(std::string_view text);

LogLevel parse_log_level(std::string_view text);
// A kind of device, or cuda:N.
using NamedDevice = std::pair<DeviceChoice, std::optional<int>>;
NamedDevice parse_device(std::string_view text);
CacheChoice parse_cache_type(std::string_view text);
DrafterChoice parse_drafters(std::string_view text);
std::vector<LadderRung> parse_ladder(std::string_view text);
// What --spec takes, with an optional :DEPTH or :ladder.
Arm parse_arm(std::string_view text);

}  // namespace outrider::cli

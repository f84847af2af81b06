#include "cli/flag_values.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <limits>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "cli/prompt_text.h"
#include "server/request_json.h"

namespace outrider::cli {
namespace {

struct Unit {
  std::string_view suffix;
  double size;
};

std::string in_lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

// Gives NaN, which is in no range, unless the text is a number and one of the suffixes.
double parse_quantity(std::string_view text, std::initializer_list<Unit> units) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, std::chars_format::fixed);
  const auto* unit = std::ranges::find(units, in_lower_case({end, text.end()}), &Unit::suffix);
  return error == std::errc() && unit != units.end() ? number * unit->size : std::numeric_limits<double>::quiet_NaN();
}

std::string read_named_file(const std::string& path) {
  try {
    return read_prompt_file(parse_nonempty(path));
  } catch (const std::runtime_error& error) {
    throw std::invalid_argument(error.what());
  }
}

}  // namespace

template <typename Number>
Number parse_number(std::string_view text, Number least, Number most) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error == std::errc() && end == text.end() && number >= least && number <= most) return number;
  throw std::invalid_argument(fmt::format("expected a {}number from {} to {}, not \"{}\"",
                                          std::is_integral_v<Number> ? "whole " : "", least, most, text));
}

template int parse_number(std::string_view, int, int);
template std::uint64_t parse_number(std::string_view, std::uint64_t, std::uint64_t);
template float parse_number(std::string_view, float, float);

int parse_tokens(std::string_view text, int least, int most) {
  const double count = parse_quantity(text, {{"", 1}, {"k", 0x1p10}, {"m", 0x1p20}});
  if (count >= least && count <= most && count == std::floor(count)) return static_cast<int>(count);
  throw std::invalid_argument(fmt::format("expected a whole number from {} to {}, not \"{}\"", least, most, text));
}

std::size_t parse_bytes(std::string_view text, char unit, double least) {
  constexpr double kMebibyte = 0x1p20;
  constexpr double kGibibyte = 0x1p30;
  constexpr double kMost = 0x1p44;
  const double bare = unit == 'G' ? kGibibyte : kMebibyte;
  const double bytes = parse_quantity(text, {{"", bare},
                                             {"m", kMebibyte},
                                             {"mb", kMebibyte},
                                             {"mib", kMebibyte},
                                             {"g", kGibibyte},
                                             {"gb", kGibibyte},
                                             {"gib", kGibibyte}});
  if (bytes >= least * bare && bytes <= kMost) return static_cast<std::size_t>(bytes);
  throw std::invalid_argument(fmt::format(
      "expected a number from {:g} to {:.0f}, or a size such as 512M or 8G, not \"{}\"", least, kMost / bare, text));
}

std::chrono::milliseconds parse_duration(std::string_view text) {
  constexpr double kMostSeconds = 1000 * 3600;
  const double seconds = parse_quantity(text, {{"", 1}, {"s", 1}, {"m", 60}, {"h", 3600}});
  if (seconds >= 0 && seconds <= kMostSeconds) {
    return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
  }
  throw std::invalid_argument(fmt::format("expected a time from 0 to 1000h, such as 90s or 10m, not \"{}\"", text));
}

bool parse_switch(std::string_view text) {
  constexpr std::array<std::string_view, 8> kWords{"true", "false", "on", "off", "yes", "no", "1", "0"};
  return parse_choice(in_lower_case(text), kWords) % 2 == 0;
}

std::string parse_nonempty(std::string_view text) {
  if (text.empty()) throw std::invalid_argument("the value is empty");
  return std::string(text);
}

std::string parse_json_object(std::string_view text) {
  try {
    parse_request_json(std::string(text));
  } catch (const std::runtime_error&) {
    throw std::invalid_argument(fmt::format("expected a JSON object, not {}", text));
  }
  return std::string(text);
}

std::vector<std::string> read_key_file(const std::string& path) {
  std::vector<std::string> keys;
  std::istringstream lines(read_named_file(path));
  for (std::string line; std::getline(lines >> std::ws, line);) {
    if (!line.starts_with('#')) keys.push_back(line.erase(line.find_last_not_of(" \t\r") + 1));
  }
  if (keys.empty()) throw std::invalid_argument(path + " holds no key");
  return keys;
}

std::string read_template_file(const std::string& path) {
  if (path.find("{%") != std::string::npos)
    throw std::invalid_argument("expected a file's name, not a template's text");
  return read_named_file(path);
}

std::size_t parse_choice(std::string_view text, std::span<const std::string_view> choices) {
  const auto found = std::ranges::find(choices, text);
  if (found != choices.end()) return found - choices.begin();
  throw std::invalid_argument(fmt::format("expected {} or {}, not \"{}\"",
                                          fmt::join(choices.first(choices.size() - 1), ", "), choices.back(), text));
}

std::vector<std::string> split_list(std::string_view text) {
  std::vector<std::string> items;
  for (std::size_t begin = 0; begin <= text.size();) {
    const std::size_t end = std::min(text.find(',', begin), text.size());
    std::string item(text.substr(begin, end - begin));
    item.erase(item.find_last_not_of(' ') + 1).erase(0, item.find_first_not_of(' '));
    items.push_back(std::move(item));
    begin = end + 1;
  }
  return items;
}

LogLevel parse_log_level(std::string_view text) {
  constexpr std::array<std::string_view, 5> kNames{"trace", "debug", "info", "warning", "error"};
  const std::string name = in_lower_case(text);
  return static_cast<LogLevel>(parse_choice(name == "warn" ? "warning" : name, kNames));
}

NamedDevice parse_device(std::string_view text) {
  constexpr std::string_view kCard = "cuda:";
  constexpr int kLastCard = 1023;
  if (text.starts_with(kCard)) {
    return {DeviceChoice::Cuda, parse_number(text.substr(kCard.size()), 0, kLastCard)};
  }
  constexpr std::array<std::string_view, 3> kNames{"auto", "cpu", "cuda"};
  return {std::array{DeviceChoice::Auto, DeviceChoice::Cpu, DeviceChoice::Cuda}.at(parse_choice(text, kNames)),
          std::nullopt};
}

CacheChoice parse_cache_type(std::string_view text) {
  constexpr std::array<std::string_view, 3> kNames{"f16", "q8_0", "q4_0"};
  return std::array{CacheChoice::F16, CacheChoice::Q8, CacheChoice::Q4}.at(parse_choice(text, kNames));
}

DrafterChoice parse_drafters(std::string_view text) {
  using enum DrafterChoice;
  constexpr std::array<std::string_view, 5> kNames{"auto", "off", "mtp", "lookup", "draft"};
  return std::array{Auto, Off, Mtp, Lookup, Draft}.at(parse_choice(text, kNames));
}

std::vector<LadderRung> parse_ladder(std::string_view text) {
  std::vector<LadderRung> ladder;
  for (const std::string& item : split_list(text)) {
    const std::size_t colon = item.find(':');
    if (colon == std::string::npos) {
      throw std::invalid_argument(fmt::format("expected REQUESTS:DRAFTS, such as 4:3, not \"{}\"", item));
    }
    const LadderRung rung{.requests = parse_number(item.substr(0, colon), 1, kMaxRequests),
                          .drafts = parse_number(item.substr(colon + 1), 0, kMaxDraftTokens)};
    if (!ladder.empty() && rung.requests <= ladder.back().requests) {
      throw std::invalid_argument(
          fmt::format("the numbers of requests must rise, and {} follows {}", rung.requests, ladder.back().requests));
    }
    ladder.push_back(rung);
  }
  return ladder;
}

Arm parse_arm(std::string_view text) {
  const std::size_t colon = text.find(':');
  Arm arm{.name = std::string(text), .speculation = {.drafters = parse_drafters(text.substr(0, colon))}};
  if (colon == std::string_view::npos) return arm;
  if (arm.speculation.drafters == DrafterChoice::Off) throw std::invalid_argument("off takes no depth");
  const std::string_view depth = text.substr(colon + 1);
  arm.on_ladder = depth == "ladder";
  constexpr std::string_view kTree = "tree";
  if (depth.starts_with(kTree)) {
    arm.speculation.tree_nodes = parse_number(depth.substr(kTree.size()), 0, kMaxDraftTokens);
  } else if (!arm.on_ladder) {
    arm.speculation.draft_tokens = parse_number(depth, 1, kMaxDraftTokens);
  }
  return arm;
}

}  // namespace outrider::cli

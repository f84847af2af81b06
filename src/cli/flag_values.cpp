#include "cli/flag_values.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <stdexcept>
#include <utility>

namespace outrider::cli {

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

DeviceChoice parse_device(std::string_view text) {
  constexpr std::array<std::string_view, 3> kNames{"auto", "cpu", "cuda"};
  return std::array{DeviceChoice::Auto, DeviceChoice::Cpu, DeviceChoice::Cuda}.at(parse_choice(text, kNames));
}

CacheChoice parse_cache_type(std::string_view text) {
  constexpr std::array<std::string_view, 2> kNames{"f16", "q8_0"};
  return std::array{CacheChoice::F16, CacheChoice::Q8}.at(parse_choice(text, kNames));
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

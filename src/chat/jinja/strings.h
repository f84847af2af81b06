// Python's string operations, over UTF-8. A byte that is not UTF-8 counts as a character.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace outrider::jinja {

std::string_view first_character(std::string_view text);
// -1 if it is not UTF-8.
std::int32_t point_of(std::string_view character);
std::int64_t count_characters(std::string_view text);
void append_character(std::string& out, std::int32_t point);

// With no `characters`, these remove whitespace.
std::string_view strip_left(std::string_view text, std::optional<std::string_view> characters = {});
std::string_view strip_right(std::string_view text, std::optional<std::string_view> characters = {});
std::string_view strip(std::string_view text, std::optional<std::string_view> characters = {});

// Linear in the text, which std::string_view::find is not.
std::size_t find(std::string_view text, std::string_view part, std::size_t from = 0);

// A negative limit is none. With no separator, it cuts at runs of whitespace.
std::vector<std::string_view> split(std::string_view text, std::optional<std::string_view> separator,
                                    std::int64_t limit = -1);
std::string replace(std::string_view text, std::string_view old, std::string_view with, std::int64_t limit = -1);

std::string to_upper(std::string_view text);
std::string to_lower(std::string_view text);

}  // namespace outrider::jinja

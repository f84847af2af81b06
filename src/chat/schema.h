// Questions about JSON schemas. Any value may be given: what makes no sense as a schema allows everything.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "chat/jinja/value.h"

namespace outrider {

// A set of JSON types.
using JsonTypes = std::uint8_t;
constexpr JsonTypes kJsonNull = 1;
constexpr JsonTypes kJsonBoolean = 2;
constexpr JsonTypes kJsonInteger = 4;
constexpr JsonTypes kJsonFraction = 8;
constexpr JsonTypes kJsonNumber = kJsonInteger | kJsonFraction;
constexpr JsonTypes kJsonString = 16;
constexpr JsonTypes kJsonArray = 32;
constexpr JsonTypes kJsonObject = 64;
constexpr JsonTypes kJsonAny = 127;

JsonTypes type_of(const jinja::Value& value);
// 0 if there is no such type.
JsonTypes types_named(std::string_view name);

// Undefined unless it is a JSON pointer into `root`, as in "#/$defs/name".
jinja::Value resolve_reference(const jinja::Value& root, std::string_view reference);

// Both look through unions and references.
JsonTypes property_types(const jinja::Value& root, std::string_view key);
std::vector<std::string> property_names(const jinja::Value& root);

}  // namespace outrider

// What a flag is, apart from where its value comes from: the command line, a variable or a configuration file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "cli/flag_values.h"

namespace outrider::cli {

struct Flag {
  enum class Kind : std::uint8_t {
    Toggle,
    Value,    // the last one counts
    List,     // one value, with commas between its items
    Repeats,  // each value counts; a variable holds several with commas between them
    Secret,   // repeats, but a variable holds one value, which may not be empty
  };

  std::string names;  // such as "-p,--prompt"; an operand's is a word in capitals
  Kind kind = Kind::Value;
  std::string placeholder;
  std::string help;
  std::string heading;
  std::function<void(const std::string&)> take;  // may throw std::invalid_argument
  std::vector<const Flag*> excluded;
  const Flag* opposite = nullptr;  // of a toggle, which `false` turns on

  // The long one.
  [[nodiscard]] std::string name() const { return names.substr(names.find(',') + 1); }
  void excludes(Flag& other) {
    excluded.push_back(&other);
    other.excluded.push_back(this);
  }
};

// Flags point at each other, so they never move.
using Flags = std::list<Flag>;

// Adds flags under one heading of a command's help.
class FlagGroup {
 public:
  using Take = std::function<void(const std::string&)>;

  FlagGroup(Flags& flags, std::string heading) : flags_(flags), heading_(std::move(heading)) {}

  Flag& value(const std::string& name, const std::string& placeholder, const std::string& help, const Take& take,
              Flag::Kind kind = Flag::Kind::Value) {
    return flags_.emplace_back(Flag{name, kind, placeholder, help, heading_, take});
  }

  template <typename Target>
  Flag& text(const std::string& name, const std::string& placeholder, const std::string& help, Target& to) {
    return value(name, placeholder, help, [&to](const std::string& given) { to = given; });
  }

  Flag& nonempty(const std::string& name, const std::string& placeholder, const std::string& help, std::string& to) {
    return value(name, placeholder, help, [&to](const std::string& given) { to = parse_nonempty(given); });
  }

  Flag& texts(const std::string& name, const std::string& placeholder, const std::string& help,
              std::vector<std::string>& to) {
    const auto take = [&to](const std::string& given) { to.push_back(parse_nonempty(given)); };
    return value(name, placeholder, help + "; may be repeated", take, Flag::Kind::Repeats);
  }

  template <typename Target, typename Number>
  Flag& number(const std::string& name, const std::string& help, Target& to, Number least, Number most) {
    return value(name, std::is_integral_v<Number> ? "N" : "X", help,
                 [=, &to](const std::string& given) { to = parse_number(given, least, most); });
  }

  template <typename Target>
  Flag& tokens(const std::string& name, const std::string& help, Target& to, int least, int most) {
    return value(name, "N", help, [=, &to](const std::string& given) { to = parse_tokens(given, least, most); });
  }

  template <typename Target>
  Flag& mebibytes(const std::string& name, const std::string& help, Target& to, int least) {
    return value(name, "N", help, [=, &to](const std::string& given) { to = parse_bytes(given, 'M', least); });
  }

  template <typename Item, typename Parse>
  Flag& list(const std::string& name, const std::string& help, std::vector<Item>& to, Parse parse) {
    const auto take = [=, &to](const std::string& given) {
      to.clear();
      for (const std::string& item : split_list(given)) to.push_back(parse(item));
    };
    return value(name, "LIST", help, take, Flag::Kind::List);
  }

  Flag& toggle(const std::string& name, const std::string& help, const std::function<void()>& set) {
    return value(name, "", help, [set](const std::string&) { set(); }, Flag::Kind::Toggle);
  }

 private:
  Flags& flags_;
  std::string heading_;
};

}  // namespace outrider::cli

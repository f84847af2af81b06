#include "cli/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <optional>
#include <sstream>
#include <stdexcept>

#include "cli/prompt_text.h"
#include "cli/suggestion.h"

namespace outrider::cli {
namespace {

constexpr const char* kModel = "MODEL";

UsageError fault(const std::string& source, std::string_view why) {
  return UsageError(fmt::format("{}: {}", source, why));
}

Setting setting_of(const Flag& flag, const std::string& value, const std::string& source) {
  if (flag.kind != Flag::Kind::Toggle) return {&flag, value, source};
  try {
    const bool on = parse_switch(value);
    return on || flag.opposite == nullptr ? Setting{&flag, "", source, on} : Setting{flag.opposite, "", source};
  } catch (const std::invalid_argument& error) {
    throw fault(source, error.what());
  }
}

std::string variable_name(const Flag& flag) {
  const std::string name = flag.name();
  std::string variable = "OUTRIDER_";
  for (const unsigned char letter : name.substr(name.find_first_not_of('-'))) {
    variable += letter == '-' ? '_' : static_cast<char>(std::toupper(letter));
  }
  return variable;
}

// A file and the variables may name several models for the server, and other commands take the first.
void add_values(Settings& settings, const Flag& flag, std::vector<std::string> values, const std::string& source) {
  if (flag.kind == Flag::Kind::List) values = {fmt::format("{}", fmt::join(values, ","))};
  if (flag.kind != Flag::Kind::Repeats && flag.kind != Flag::Kind::Secret) {
    if (flag.names == kModel) values.resize(1);
    if (values.size() != 1) throw fault(source, "expected one value; put quotes around text with spaces or commas");
  }
  if (flag.kind == Flag::Kind::Secret && values.empty()) throw fault(source, "the value is empty");
  for (const std::string& value : values) settings.push_back(setting_of(flag, value, source));
}

std::string flag_name(std::string key) {
  std::ranges::replace(key, '_', '-');
  return key == "model" ? kModel : "--" + key;
}

UsageError unknown_key(const std::string& source, const std::string& key, const CommandFlags& command) {
  const std::optional<std::string> advice =
      key == "models" ? R"(write model = ["one", "another"])" : advise_on_flag(flag_name(key), command);
  return UsageError(fmt::format("{} is no setting; {}", source,
                                advice.value_or(fmt::format("see outrider {} --help", command.name))));
}

}  // namespace

Settings read_variables(const CommandFlags& command) {
  Settings settings;
  for (const Flag& flag : command.flags) {
    if (!flag.names.starts_with('-') && flag.names != kModel) continue;
    const std::string name = variable_name(flag);
    const char* value = std::getenv(name.c_str());
    // A key's variable that came out empty must not open the server to all.
    if (value == nullptr || (*value == '\0' && flag.kind != Flag::Kind::Secret)) continue;
    const bool is_list = flag.kind == Flag::Kind::Repeats || flag.names == kModel;
    add_values(settings, flag, is_list ? split_list(value) : std::vector<std::string>{value}, name);
  }
  return settings;
}

// It also finds an open quote or bracket, with which CLI11 would take the rest of the line or the file for a value.
std::string read_config_text(const std::string& path) {
  std::istringstream lines;
  try {
    lines.str(read_text_file(path));
  } catch (const std::runtime_error& error) {
    throw fault(kConfigFlag, error.what());
  }
  std::string text;
  int open_brackets = 0;
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    char quote = 0;
    std::size_t end = 0;
    for (; end < line.size() && (quote != 0 || line[end] != '#'); ++end) {
      const char c = line[end];
      if (quote == '"' && c == '\\') {
        ++end;
      } else if (quote != 0) {
        if (c == quote) quote = 0;
      } else if (c == '"' || c == '\'') {
        quote = c;
      } else {
        open_brackets += static_cast<int>(c == '[') - static_cast<int>(c == ']');
      }
    }
    if (quote != 0) throw fault(path, fmt::format("a quote in line {} is not closed", number));
    text += line.substr(0, end) + (open_brackets > 0 ? ' ' : '\n');
  }
  if (open_brackets != 0) throw fault(path, "its square brackets do not pair up");
  return text;
}

Settings from_config(const std::vector<ConfigEntry>& entries, const std::string& path, const CommandFlags& command,
                     const std::list<CommandFlags>& commands) {
  Settings own;
  Settings shared;
  for (const ConfigEntry& entry : entries) {
    const std::string source = fmt::format("{}: {}", path, entry.key);
    const std::string name = flag_name(entry.key);
    const auto owner =
        std::ranges::find(commands, entry.table.empty() ? command.name : entry.table, &CommandFlags::name);
    if (owner == commands.end()) throw fault(path, fmt::format("[{}] is not the name of a command", entry.table));
    if (name == kConfigFlag) throw fault(source, "one file cannot name another");
    const Flag* flag = owner->find(name);
    if (flag == nullptr) {
      const auto has_it = [&](const CommandFlags& other) { return other.find(name) != nullptr; };
      if (!entry.table.empty() || std::ranges::none_of(commands, has_it)) throw unknown_key(source, entry.key, *owner);
    } else if (&*owner == &command) {
      add_values(entry.table.empty() ? shared : own, *flag, entry.values, source);
    }
  }
  add_weaker(own, shared);
  return own;
}

void add_weaker(Settings& settings, const Settings& weaker) {
  const Settings stronger = settings;
  for (const Setting& setting : weaker) {
    const auto overrides = [&](const Setting& other) {
      return other.flag == setting.flag || (other.is_on && std::ranges::count(other.flag->excluded, setting.flag) > 0);
    };
    if (std::ranges::none_of(stronger, overrides)) settings.push_back(setting);
  }
}

void apply_settings(const Settings& settings) {
  for (const Setting& setting : settings) {
    if (!setting.is_on) continue;
    for (const Setting& other : settings) {
      if (other.is_on && std::ranges::count(setting.flag->excluded, other.flag) > 0) {
        throw UsageError(fmt::format("{} excludes {}", setting.source, other.source));
      }
    }
    try {
      setting.flag->take(setting.value);
    } catch (const std::invalid_argument& error) {
      throw fault(setting.source, error.what());
    }
  }
}

}  // namespace outrider::cli

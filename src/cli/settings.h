// Flags' values from all three sources. The command line overrides the variables, and they the configuration file.
// Everything here throws UsageError.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "cli/flags.h"

namespace outrider::cli {

struct Setting {
  const Flag* flag;
  std::string value;
  std::string source;  // for an error: the flag, the variable, or the file and the key
  bool is_on = true;   // a toggle that is off does nothing but override a weaker source
};
using Settings = std::vector<Setting>;

struct ConfigEntry {
  std::string table;  // empty at the top of the file
  std::string key;
  std::vector<std::string> values;
};

// OUTRIDER_MAX_REQUESTS is --max-requests. An empty variable counts as unset, unless it is a key's.
Settings read_variables(const CommandFlags& command);

// A configuration file without its comments, and with each array on one line, which is all that CLI11 2.1 reads.
std::string read_config_text(const std::string& path);
// A key at the top is for every command that has the flag, and one in a table for the command of that name.
Settings from_config(const std::vector<ConfigEntry>& entries, const std::string& path, const CommandFlags& command,
                     const std::list<CommandFlags>& commands);

// Adds those whose flags `settings` neither holds nor excludes.
void add_weaker(Settings& settings, const Settings& weaker);
void apply_settings(const Settings& settings);

}  // namespace outrider::cli

// The commands and their flags.
#pragma once

#include <list>
#include <string>

#include "cli/arguments.h"
#include "cli/flag_group.h"

namespace outrider::cli {

struct CommandFlags {
  Command command;
  std::string name;
  std::string help;
  std::string examples;
  Flags flags;  // the operands come first

  // Takes a flag's long or short name, or an operand's.
  [[nodiscard]] const Flag* find(std::string_view word) const;
};

inline constexpr const char* kConfigFlag = "--config";

// Each flag writes to `to`.
std::list<CommandFlags> describe_commands(Arguments& to);

// Checks what no flag can alone, and fills in the defaults that depend on others. Throws UsageError.
void check_together(Arguments& arguments);

}  // namespace outrider::cli

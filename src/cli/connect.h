#pragma once

#include "cli/arguments.h"

namespace outrider::cli {

// Asks the running server for its model and context size, and prints a coding tool's settings for them.
void connect(const Arguments& arguments);

}  // namespace outrider::cli

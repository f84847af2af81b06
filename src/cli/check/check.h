#pragma once

#include "cli/arguments.h"

namespace outrider::cli {

// Prints a report on whether the model runs right here, and throws if anything in it is implausible.
void check(const Arguments& arguments);

}  // namespace outrider::cli

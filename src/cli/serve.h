#pragma once

#include "cli/arguments.h"

namespace outrider::cli {

// Returns once a signal has shut the server down, and throws if the engine has failed.
void serve(const Arguments& arguments);

}  // namespace outrider::cli

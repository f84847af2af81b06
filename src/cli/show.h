#pragma once

#include "cli/arguments.h"

namespace outrider::cli {

// Prints what a model's files say of it. It downloads nothing.
void show(const Arguments& arguments);

}  // namespace outrider::cli

// `outrider tune` times the expert kernels on this card, and stores their crossovers in the tuning file.
#pragma once

#include "cli/arguments.h"

namespace outrider::cli {

void tune(const Arguments& arguments);

}  // namespace outrider::cli

#pragma once

#include <string>

#include "engine/request.h"

namespace outrider::cli {

// One line on how fast a reply came, and what speculation did for it or why it did nothing.
std::string figures(const Summary& summary);
// As much of that as fits a narrow terminal.
std::string short_figures(const Summary& summary);

}  // namespace outrider::cli

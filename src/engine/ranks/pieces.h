#pragma once

#include <vector>

#include "ops/step.h"

namespace outrider::ranks {

// Cuts a prefill step into steps of at most so many rows, a multiple of kPageTokens. Run in order they give the same
// bits and draws, and ranks that hold different layers can each work on another one.
std::vector<ops::Step> cut_into_pieces(const ops::Step& step, int most_rows);

}  // namespace outrider::ranks

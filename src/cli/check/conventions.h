// Checks for the mistakes that converters make, which leave a file that loads and often still writes fluent text.
// The same weights are read under the other convention. A model fits the one that it was trained with best, however
// good or bad it is, so a file fails if the other one predicts the text clearly better.
#pragma once

#include <span>

#include "cli/check/findings.h"
#include "cli/check/subject.h"

namespace outrider::cli {

void examine_norms(const Subject& subject, Findings& findings);

// These load the model again. `losses` are those of the subject's text, with the model as it is.
void examine_value_heads(const Subject& subject, std::span<const double> losses, Findings& findings);
void examine_rope_base(const Subject& subject, std::span<const double> losses, Findings& findings);

// Engines differ on the norm of MTP's input in a model with several residual streams. This loads it under each.
void examine_mtp_norm(const Subject& subject);

}  // namespace outrider::cli

// Checks at the start that this card keeps the same-text promise. Kernel variants take over at certain row counts, and
// their equal bits rest on how tensor cores round, which NVIDIA does not document and which few cards have shown.
#pragma once

#include "model/model.h"

namespace outrider {

// Runs the same rows in steps of 1 to 64 rows, and throws std::runtime_error if their results differ in any bit.
void check_same_bits(Model& model, ops::Device& device);

}  // namespace outrider

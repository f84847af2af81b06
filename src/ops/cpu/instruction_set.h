// Which of the kernels' instruction sets this processor has.
#pragma once

#include "ops/cpu/kernels.h"
#include "ops/cpu/open.h"

namespace outrider::ops::cpu {

bool processor_has(InstructionSet instructions);

// Gives the set itself, or for Best the best that the processor has. Both throw std::runtime_error if it lacks the set.
InstructionSet resolve(InstructionSet wanted);
const Kernels& kernels_for(InstructionSet wanted);

}  // namespace outrider::ops::cpu

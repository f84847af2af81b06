// Opens the CPU as a device.
#pragma once

#include <cstdint>
#include <memory>

#include "ops/device.h"

namespace outrider::ops {

enum class InstructionSet : std::uint8_t { Best, Portable, Avx2, Avx512, Avx512Vnni, Neon };

struct CpuOptions {
  int threads = 0;  // 0 takes default_threads() of machine.h
  InstructionSet instructions = InstructionSet::Best;
};

// Throws std::runtime_error if the processor lacks the instruction set.
std::unique_ptr<Device> open_cpu(const CpuOptions& options = {});

}  // namespace outrider::ops

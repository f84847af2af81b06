#include "ops/cpu/instruction_set.h"

#include <fmt/core.h>
#include <sys/auxv.h>

#include <array>
#include <cstddef>
#include <stdexcept>

namespace outrider::ops::cpu {

bool processor_has(InstructionSet instructions) {
  using enum InstructionSet;
#ifdef __x86_64__
  if (instructions == Avx2) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifndef OUTRIDER_WITHOUT_AVX512
  if (instructions == Avx512) {
    return processor_has(Avx2) && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
  if (instructions == Avx512Vnni) return processor_has(Avx512) && __builtin_cpu_supports("avx512vnni");
#endif
#elif defined(__aarch64__)
  if (instructions == Neon) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return instructions == Best || instructions == Portable;
}

InstructionSet resolve(InstructionSet wanted) {
  using enum InstructionSet;
  for (const InstructionSet set : {Avx512Vnni, Avx512, Avx2, Neon, Portable}) {
    if ((wanted == Best || wanted == set) && processor_has(set)) return set;
  }
  constexpr std::array kNames{"", "", "AVX2", "AVX-512", "AVX-512 VNNI", "NEON with dot products"};
  throw std::runtime_error(fmt::format("this processor lacks {}", kNames.at(static_cast<std::size_t>(wanted))));
}

const Kernels& kernels_for(InstructionSet wanted) {
  switch (resolve(wanted)) {
#ifdef __x86_64__
#ifndef OUTRIDER_WITHOUT_AVX512
    case InstructionSet::Avx512Vnni:
      return avx512_vnni::kKernels;
    case InstructionSet::Avx512:
      return avx512::kKernels;
#endif
    case InstructionSet::Avx2:
      return avx2::kKernels;
#elif defined(__aarch64__)
    case InstructionSet::Neon:
      return neon::kKernels;
#endif
    default:
      return portable::kKernels;
  }
}

}  // namespace outrider::ops::cpu

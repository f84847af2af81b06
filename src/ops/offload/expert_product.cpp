// Prepares the inputs of the CPU's expert product, and chooses its kernel.
#include "ops/offload/expert_product.h"

#include <array>
#include <cstring>

#include "ops/cpu/instruction_set.h"

namespace outrider::ops {

// kernels/product.cpp, as compiled for each instruction set.
namespace cpu {
namespace portable {
void multiply_expert(const ExpertProduct& product, Prefetcher& ahead);
}
namespace avx2 {
void multiply_expert(const ExpertProduct& product, Prefetcher& ahead);
}
namespace avx512_vbmi {
void multiply_expert(const ExpertProduct& product, Prefetcher& ahead);
}
namespace neon {
void multiply_expert(const ExpertProduct& product, Prefetcher& ahead);
}
}  // namespace cpu

namespace {

constexpr int kOctet = 8;
constexpr std::uint64_t kEvenBytes = 0x00ff00ff00ff00ff;

// Every thread converts every row of a job, so these two take eight quants at once.
std::uint64_t even_bytes(std::uint64_t octet) {
  const std::uint64_t pairs = ((octet & kEvenBytes) | (octet & kEvenBytes) >> 8) & 0x0000ffff0000ffff;
  return (pairs | pairs >> 16) & 0xffffffff;
}

int sum_of_bytes(std::uint64_t octet) {
  const std::uint64_t raised = octet ^ 0x8080808080808080;
  const std::uint64_t pairs = (raised & kEvenBytes) + (raised >> 8 & kEvenBytes);
  return static_cast<int>(pairs * 0x0001000100010001 >> 48) - 128 * kOctet;
}

}  // namespace

ExpertInput expert_input(const HostQuantSlab* row, int block) {
  const HostQuantSlab& slab = row[block / 2];
  ExpertInput input;
  std::array<int, 2> sums{};
#pragma GCC unroll 4
  for (int t = 0; t < kInputBlock / kOctet; ++t) {
    std::uint64_t octet = 0;
    std::memcpy(&octet, &slab.quants[(2 * t + block % 2) * kOctet], kOctet);
    const std::uint64_t in_order = even_bytes(octet) | even_bytes(octet >> 8) << 32;
    std::memcpy(&input.tile_quants[t * kOctet], &octet, kOctet);
    std::memcpy(&input.quants[t * kOctet], &in_order, kOctet);
    sums[t / 2] += sum_of_bytes(octet);
  }
  input.scale = slab.blocks[block % 2].scale;
  input.sum = slab.blocks[block % 2].sum;
  for (int half = 0; half < 2; ++half) input.half_sums[half] = static_cast<float>(sums[half]);
  return input;
}

ExpertInput hidden_input(const float* gate, const float* up) {
  static const cpu::Kernels& kernels = cpu::kernels_for(InstructionSet::Best);
  std::array<float, kInputBlock> values;
  cpu::InputBlock block;
  kernels.silu_gate(gate, up, kInputBlock, values.data());
  kernels.quantise(values.data(), kInputBlock, cpu::InputBits::Eight, &block);
  ExpertInput input;
  std::memcpy(input.quants, block.bytes, kInputBlock);
#pragma GCC unroll 32
  for (int i = 0; i < kInputBlock; ++i) input.tile_quants[i] = block.bytes[i - i % kOctet + quant_column(i % kOctet)];
  input.scale = block.scale;
  input.sum = block.sum;
  for (int half = 0; half < 2; ++half) {
    const int sum = block.offset_starts[half] / -32;
    input.half_sums[half] = static_cast<float>(sum);
  }
  return input;
}

MultiplyExpert expert_kernel(InstructionSet instructions) {
  switch (cpu::resolve(instructions)) {
#ifdef __x86_64__
#ifndef OUTRIDER_WITHOUT_AVX512
    case InstructionSet::Avx512Vnni:
      return __builtin_cpu_supports("avx512vbmi") ? cpu::avx512_vbmi::multiply_expert : cpu::avx2::multiply_expert;
#endif
    case InstructionSet::Avx512:
    case InstructionSet::Avx2:
      return cpu::avx2::multiply_expert;
#elif defined(__aarch64__)
    case InstructionSet::Neon:
      return cpu::neon::multiply_expert;
#endif
    default:
      return cpu::portable::multiply_expert;
  }
}

void multiply_expert(const ExpertProduct& product, Prefetcher& ahead) {
  static const MultiplyExpert best = expert_kernel(InstructionSet::Best);
  best(product, ahead);
}

}  // namespace outrider::ops

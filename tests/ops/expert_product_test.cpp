// The CPU's product with offloaded experts. Its oracle is the CPU device's own product, on panels, which
// experts_test.cpp holds to the formulas of expert_arithmetic.h and to the GPU's bits.
#include "ops/offload/expert_product.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "ops/cpu/instruction_set.h"
#include "ops/cpu/panels.h"
#include "ops/host_chunks.h"
#include "ops/offload/prefetcher.h"

namespace outrider::ops {
namespace {

constexpr int kRows = 48;
constexpr int kInputs = 3;

// A copy that touches a page which cannot be read, as the first or the last expert of a mapped file may.
class Fenced {
 public:
  Fenced(std::span<const std::byte> bytes, bool at_end)
      : page_(getpagesize()),
        size_((bytes.size() / page_ + 3) * page_),
        pages_(static_cast<std::byte*>(mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
        data_(at_end ? pages_ + size_ - page_ - bytes.size() : pages_ + page_) {
    mprotect(pages_ + page_, size_ - 2 * page_, PROT_READ | PROT_WRITE);
    std::ranges::copy(bytes, data_);
  }
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  ~Fenced() { munmap(pages_, size_); }

  [[nodiscard]] const std::byte* data() const { return data_; }

 private:
  std::size_t page_;
  std::size_t size_;
  std::byte* pages_;
  std::byte* data_;
};

struct Activations {
  std::vector<cpu::InputBlock> blocks;
  std::vector<ExpertInput> inputs;

  // In the first row every quant is 127, which would overflow a 16-bit sum that ran too long.
  Activations(Random& random, int columns) : blocks(kInputs * columns / kInputBlock) {
    std::vector<float> values(kInputs * columns, 1);
    for (std::size_t i = columns; i < values.size(); ++i) values[i] = static_cast<float>(random.bell());
    cpu::portable::kKernels.quantise(values.data(), kInputs * columns, cpu::InputBits::Eight, blocks.data());
    for (const cpu::InputBlock& block : blocks) {
      HostQuantSlab slab{};
      const int odd = static_cast<int>(inputs.size() % 2);
      for (int i = 0; i < kInputBlock; ++i) slab.quants[i / 8 * 16 + odd * 8 + quant_byte(i % 8)] = block.bytes[i];
      slab.blocks[odd] = {block.scale, block.sum};
      inputs.push_back(expert_input(&slab, odd));
    }
  }
};

std::vector<float> by_panels(const Weights& weights, const Activations& in, int partial_sums) {
  cpu::Context context{cpu::portable::kKernels, cpu::ThreadPool(1)};
  Matrix matrix{.type = weights.type, .rows = weights.rows, .columns = weights.columns};
  std::vector<std::byte> panels(cpu::packed_bytes(context.kernels, matrix));
  matrix.data = panels.data();
  cpu::pack(context, matrix, 0, 0, weights.data(0, weights.rows));
  std::vector<float> out(std::size_t{kInputs} * kRows);
  context.kernels.multiply_quantised({.panels = panels.data(),
                                      .type = weights.type,
                                      .columns = weights.columns,
                                      .outputs = kRows,
                                      .blocks = in.blocks.data(),
                                      .bits = cpu::InputBits::Eight,
                                      .rows = kInputs,
                                      .partial_sums = partial_sums,
                                      .out = out.data(),
                                      .out_stride = kRows});
  return out;
}

std::vector<float> multiplied(MultiplyExpert kernel, ExpertProduct product, const Activations& in, Prefetcher& ahead) {
  std::vector<float> out(std::size_t{kInputs} * kRows);
  std::array<const ExpertInput*, kInputs> inputs{};
  std::array<float*, kInputs> outputs{};
  for (int i = 0; i < kInputs; ++i) {
    inputs[i] = &in.inputs[i * product.columns / kInputBlock];
    outputs[i] = &out[i * kRows];
  }
  product.count = kInputs;
  product.inputs = inputs.data();
  product.outputs = outputs.data();
  kernel(product, ahead);
  return out;
}

class ExpertProductTest : public testing::TestWithParam<InstructionSet> {
 protected:
  void SetUp() override {
    if (!cpu::processor_has(GetParam())) GTEST_SKIP() << "this processor lacks the instruction set";
  }

  Random random_;
};

TEST_P(ExpertProductTest, GivesTheSameBitsForEveryTypeWidthAndLayout) {
  Prefetcher idle;
  for (const WeightType type : kWeightTypes) {
    for (const int columns : {32, 352, 640, 1280, 1536}) {
      if (!is_quantised(type) || columns % column_unit(type) != 0) continue;
      const Weights weights = random_weights(random_, type, kRows, columns);
      const Activations in(random_, columns);
      const int partial_sums = columns == 640 || columns == 1536 ? 1 : kExpertSplits;
      const std::vector<float> expected = by_panels(weights, in, partial_sums);
      for (const ExpertLayout layout : {ExpertLayout::File, ExpertLayout::Tiles}) {
        const bool tiled = layout == ExpertLayout::Tiles;
        const Fenced bytes(tiled ? in_tiles(weights) : weights.bytes, columns != 1536);
        const ExpertProduct product{bytes.data(), type, layout, kRows, columns, partial_sums};
        EXPECT_TRUE(multiplied(expert_kernel(GetParam()), product, in, idle) == expected)
            << weights.describe() << (tiled ? " in tiles" : " as in a file");
      }
    }
  }
}

TEST_P(ExpertProductTest, AdvancesThePrefetchOnceForEachSlab) {
  constexpr int kColumns = 512;
  constexpr int kPace = 512;
  for (const WeightType type : {WeightType::Q4_K, WeightType::Q4_0}) {
    const Weights weights = random_weights(random_, type, kRows, kColumns);
    Prefetcher ahead;
    ahead.add(weights.bytes);
    ahead.set_pace(kPace);
    const ExpertProduct product{weights.bytes.data(), type, ExpertLayout::File, kRows, kColumns};
    multiplied(expert_kernel(GetParam()), product, Activations(random_, kColumns), ahead);
    EXPECT_EQ(ahead.asked(), kPace * (kRows / kTileRows) * (kColumns / kSlab));
  }
}

INSTANTIATE_TEST_SUITE_P(, ExpertProductTest,
                         testing::Values(InstructionSet::Portable, InstructionSet::Avx2, InstructionSet::Avx512Vnni,
                                         InstructionSet::Neon),
                         [](const auto& test) {
                           return std::string(
                               std::array{"cpu_portable", "cpu_avx2", "cpu_vnni", "cpu_neon"}[test.index]);
                         });

}  // namespace
}  // namespace outrider::ops

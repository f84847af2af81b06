// Holds hashes of the logits, tokens and log-probabilities of three small models, for each kind of device.
//
// A failure means that a request and its seed now give other numbers than before. If that is intended, paste the line
// that the failure prints into kStored, and say in CHANGELOG.md that the text changes.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <bit>
#include <map>
#include <string>

#include "gpu.h"
#include "model/sequence.h"
#include "ops/cpu/open.h"
#include "ops/cuda/stand_in.h"
#include "ops/program.h"

namespace outrider {
namespace {

using enum WeightType;

struct Hashes {
  std::uint64_t prefill = 0;
  std::uint64_t tree = 0;

  bool operator==(const Hashes&) const = default;
};

// Tensor cores round differently from one generation to the next, so a GPU's kind is its compute capability.
const std::map<std::string, Hashes> kStored = {
    {"portable k_quants", {0xeabd89779943dc64, 0xb57db4067793e1ae}},
    {"portable generic_codecs", {0xdd81b756a51eede7, 0xdae1dda02567c66c}},
    {"portable pocket", {0x003d399847af819d, 0x09f500f83bfaca80}},
    {"AVX2 k_quants", {0xf16e37595c3f0870, 0xa091d76a65fc07a7}},
    {"AVX2 generic_codecs", {0x06a7c7a4a73119e5, 0x297a10fb610f32be}},
    {"AVX2 pocket", {0xfc6da5fcd83375a9, 0x1c768b6fabc9eeb3}},
    {"AVX-512 k_quants", {0x6e49ac428745fe5e, 0x3bca1b6193b84670}},
    {"AVX-512 generic_codecs", {0xe393d50457449beb, 0xe626429610377c96}},
    {"AVX-512 pocket", {0xe1567f4997676178, 0xaf70eb9a18780bc9}},
    {"compute capability 9.0 k_quants", {0x77482695235993de, 0xd62a80574099847c}},
    {"compute capability 9.0 generic_codecs", {0x8edc8c0e8039f37e, 0x4766251250c39d8f}},
    {"compute capability 9.0 pocket", {0xf259277a55c75e2e, 0x7f678ca32814f937}},
    {"compute capability 9.0 portable k_quants", {0x07b06b4014afbb14, 0x039f246d7e87949a}},
    {"compute capability 9.0 portable generic_codecs", {0x8edc8c0e8039f37e, 0x4766251250c39d8f}},
    {"compute capability 9.0 portable pocket", {0x30b0ccccc9e44b58, 0x89328ee0f79e6c29}},
};

// At a width of 1,280 the matrices have from 2 to 16 slices, and several have parts (see ops/sum_order.h). The context
// is long enough for attention to come back to its first split.
const std::map<std::string, ops::ProgramShape> kPrograms = {
    {"k_quants", {.width = 1280, .inner_width = 1024, .head_size = 256, .context = 4160}},
    {"generic_codecs",
     {.width = 1280,
      .inner_width = 1024,
      .head_size = 128,
      .cache_type = ops::CacheType::Q8,
      .types = {IQ4_XS, Q3_K, NVFP4, FP8, Q4_0, MXFP4, Q2_K},
      .context = 4160}}};

void add_to(std::uint64_t& hash, const auto& values) {
  for (const auto value : values) {
    ASSERT_TRUE(std::isfinite(value));
    hash = ops::mix_bits(hash + 1 + std::bit_cast<std::uint32_t>(static_cast<float>(value)));
  }
}

// The trained hybrid with experts, from its GGUF file, so that the loader and the forward pass are held too.
Hashes pocket_hashes(ops::Device& device) {
  Model model(Checkpoint("tests/data/pocket/pocket-Q4_K_M.gguf"), device, kTestOptions);
  Sequence sequence(model, device);
  Tokens tokens(100);
  for (std::size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<TokenId>(ops::mix_bits(i) % 256);
  Hashes hashes;
  for (const auto& row : sequence.prompt(std::span(tokens).first(79))) add_to(hashes.prefill, row);
  for (const auto& [first, count] : {std::pair{79, 1}, {80, 4}, {84, 16}}) {
    for (const auto& row : sequence.decode(std::span(tokens).subspan(first, count))) add_to(hashes.tree, row);
  }
  return hashes;
}

Hashes hashes_of(const std::string& model, std::unique_ptr<ops::Device> device) {
  if (model == "pocket") return pocket_hashes(*device);
  ops::Workbench bench(std::move(device));
  Hashes hashes;
  for (const auto& [kind, draws] : ops::Program(bench, kPrograms.at(model)).converse(bench.new_program())) {
    add_to(kind == ops::StepKind::Prefill ? hashes.prefill : hashes.tree, draws.values);
  }
  return hashes;
}

std::string line_for(const std::string& key, const Hashes& hashes) {
  return fmt::format("{{\"{}\", {{{:#018x}, {:#018x}}}}},", key, hashes.prefill, hashes.tree);
}

void expect_stored(const std::string& key, const Hashes& hashes) {
  const auto stored = kStored.find(key);
  EXPECT_TRUE(stored != kStored.end() && stored->second == hashes) << "the bits are now\n    " << line_for(key, hashes);
}

class StoredBits : public testing::TestWithParam<std::string> {
 protected:
  static void check_cpu(const std::string& kind, ops::InstructionSet instructions, int threads) {
    std::unique_ptr<ops::Device> device;
    try {
      device = ops::open_cpu({.threads = threads, .instructions = instructions});
    } catch (const std::runtime_error& lacks_instructions) {
      GTEST_SKIP() << lacks_instructions.what();
    }
    expect_stored(kind + " " + GetParam(), hashes_of(GetParam(), std::move(device)));
  }
};

TEST_P(StoredBits, OnAnyProcessor) { check_cpu("portable", ops::InstructionSet::Portable, 2); }
TEST_P(StoredBits, WithAvx2) { check_cpu("AVX2", ops::InstructionSet::Avx2, 3); }
TEST_P(StoredBits, WithAvx512) { check_cpu("AVX-512", ops::InstructionSet::Avx512, 1); }
TEST_P(StoredBits, WithAvx512Vnni) { check_cpu("AVX-512", ops::InstructionSet::Avx512Vnni, 5); }

TEST_P(StoredBits, OnAGpuOfAnySize) {
  if (!open_gpu_or_skip()) return;
  const std::string description = ops::describe_cuda();
  const std::size_t start = description.find("compute capability");
  const std::string kind = description.substr(start, description.find(',', start) - start);
  // Hopper's own attention splits the keys differently, so without it the card counts as another kind. A stand-in
  // for another card must give that kind's bits, whichever architecture its kernels were compiled for.
  for (const bool portable : {false, true}) {
    const Hashes hashes = hashes_of(GetParam(), ops::open_cuda({.portable = portable}));
    const std::string key = kind + (portable || ops::stand_in ? " portable " : " ") + GetParam();
    if (kStored.contains(key) || kind == "compute capability 9.0") {
      expect_stored(key, hashes);
    } else {
      fmt::print("no bits are stored for this kind of card, so it is only compared with itself. They are\n    {}\n",
                 line_for(key, hashes));
    }
    for (const int sm_count : {28, 82, 132, 170}) {
      // The large-M kernel is chosen by the SM count too, so it is also forced.
      for (const bool large_m : {false, true}) {
        const ops::CudaOptions options{.portable = portable, .always_large_m = large_m, .sm_count = sm_count};
        EXPECT_EQ(line_for(key, hashes_of(GetParam(), ops::open_cuda(options))), line_for(key, hashes))
            << sm_count << " SMs" << (large_m ? ", large-M" : "");
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, StoredBits, testing::Values("k_quants", "generic_codecs", "pocket"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace outrider

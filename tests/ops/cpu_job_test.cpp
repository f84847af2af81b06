// The CPU's part in running experts that live in host memory. The test stands in for the GPU, so it needs none.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <random>

#include "ops/expert_arithmetic.h"
#include "ops/offload/job_runner.h"
#include "ops/offload/x86/tile_kernels.h"

namespace outrider::ops {
namespace {

using enum WeightType;

class CpuJobs : public testing::Test {
 protected:
  static constexpr int kExperts = 12;

  void SetUp() override {
    if (!cpu_multiplies({.type = Q8_0, .columns = kLargestChunk})) GTEST_SKIP() << "this processor lacks AVX2";
  }

  // Any bytes are weights, as long as the FP16 numbers among them are finite. With `tame` they are all small, too.
  Matrix random_stack(WeightType type, int rows, int columns, bool tame) {
    Matrix matrix{.type = type, .rows = rows, .columns = columns, .count = kExperts};
    std::vector<std::byte>& bytes = memory_.emplace_back(kExperts * rows * row_bytes(type, columns));
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      const unsigned byte = random_() >> 8;
      bytes[i] = static_cast<std::byte>(i % 2 == 0 ? byte : (tame ? byte & 0x8f : byte & ~(byte >> 1 & 0x04)));
    }
    matrix.data = bytes.data();
    return matrix;
  }

  std::vector<float> random_values(int count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    return values;
  }

  // expert_arithmetic.h in plain words, in the order of int8_mma.cuh.
  static std::vector<HostQuantSlab> rounded(const std::vector<float>& values) {
    std::vector<HostQuantSlab> slabs(values.size() / kSlab);
    for (std::size_t block = 0; block < values.size() / kInputBlock; ++block) {
      const std::span own(&values[block * kInputBlock], kInputBlock);
      const float largest = std::abs(std::ranges::max(own, {}, [](float value) { return std::abs(value); }));
      HostQuantSlab& slab = slabs[block / 2];
      slab.blocks[block % 2].scale = input_scale(largest);
      for (int i = 0; i < kInputBlock; ++i) {
        const int quant = quantise_input(own[i], largest);
        slab.quants[i / 8 * 16 + i % 4 * 2 + i % 8 / 4 + block % 2 * 8] = static_cast<std::int8_t>(quant);
        slab.blocks[block % 2].sum += static_cast<float>(quant);
      }
    }
    return slabs;
  }

  static std::vector<float> times(const Matrix& stack, int expert, const HostQuantSlab* row, int partial_sums,
                                  TileProduct (*product)(WeightType) = avx2_tile_product) {
    const Tiles tiles(stack);
    Prefetcher idle;
    std::vector<float> out(stack.rows);
    for (int tile = 0; tile < tiles.tiles; ++tile) {
      product(stack.type)(tiles, tiles.tile(tile, expert), row, partial_sums, &out[tile * kTileRows], idle);
    }
    return out;
  }

  static std::vector<float> apply(const FeedForward& layer, int expert, const HostQuantSlab* row) {
    const std::vector<float> gate = times(layer.gate, expert, row, kExpertSplits);
    std::vector<float> hidden = times(layer.up, expert, row, kExpertSplits);
    for (std::size_t i = 0; i < hidden.size(); ++i) hidden[i] *= expert_silu(gate[i]);
    return times(layer.down, expert, rounded(hidden).data(), 1);
  }

  int below(int end) { return static_cast<int>(random_() % end); }

  std::minstd_rand random_;
  std::vector<std::vector<std::byte>> memory_;
};

TEST_F(CpuJobs, Avx512GivesTheBitsOfAvx2) {
  if (!has_avx512_tile_products()) GTEST_SKIP() << "this processor lacks AVX-512 with VNNI";
  for (const WeightType type : {Q4_K, Q5_K, Q6_K, Q8_0}) {
    const Matrix stack = random_stack(type, 32, 1280, false);
    for (int expert = 0; expert < kExperts; ++expert) {
      const std::vector<HostQuantSlab> row = rounded(random_values(stack.columns));
      const int partial_sums = expert % 2 == 0 ? 1 : kExpertSplits;
      ASSERT_EQ(times(stack, expert, row.data(), partial_sums, avx512_tile_product),
                times(stack, expert, row.data(), partial_sums))
          << static_cast<int>(type);
    }
  }
}

// More threads than cores make some of them late, so that others take over their tasks.
TEST_F(CpuJobs, AnyNumberOfThreadsGivesTheSameResultsWhateverWasPredicted) {
  constexpr int kWidth = 256;
  constexpr int kRows = 3;
  std::vector<FeedForward> layers;
  for (const auto& [type, hidden] : {std::pair{Q4_K, 256}, {Q5_K, 512}, {Q6_K, 256}, {Q8_0, 256}}) {
    layers.push_back({random_stack(type, hidden, kWidth, true), random_stack(Q4_K, hidden, kWidth, true),
                      random_stack(type, kWidth, hidden, true)});
  }
  for (const int threads : {1, 2, 5, 23}) {
    const auto cpu_job = std::make_unique<CpuJob>();
    std::vector<Sequenced<std::uint32_t>> sent_rows(kRows * kWidth / kSlab * kSlabWords);
    std::vector<float> results(std::size_t{kRows} * kExperts * kWidth);
    JobRunner runner(layers, threads, *cpu_job, sent_rows.data(), results.data());
    runner.expect_cpu_jobs(true);
    for (std::uint32_t seqno = 1; seqno <= 48; seqno += 1 + below(3)) {
      Prediction prediction{.layer = below(4), .warmed_count = below(Prediction::kMostWarmed + 1)};
      for (int i = 0; i < prediction.warmed_count; ++i) prediction.warmed[i] = 2 * i + below(2);
      std::atomic_ref(cpu_job->hint).store(WarmHint(prediction));
      std::vector<CpuJobItem> items;
      for (int choice = kRows * kExperts - 1; choice >= 0; --choice) {
        if (below(4) != 0 && choice > 0) continue;
        const int expert = choice % kExperts;
        const bool predicted = expert / 2 < prediction.warmed_count && prediction.warmed[expert / 2] == expert;
        items.push_back({static_cast<std::int16_t>(expert), static_cast<std::int8_t>(choice / kExperts),
                         static_cast<std::int8_t>(predicted ? expert / 2 : Prediction::kMostWarmed)});
      }
      const std::vector<HostQuantSlab> inputs = rounded(random_values(kRows * kWidth));
      // The bus keeps no order.
      const CpuJobHeader header{static_cast<std::int16_t>(prediction.layer), static_cast<std::int16_t>(items.size())};
      std::atomic_ref(cpu_job->header).store({header, seqno});
      std::this_thread::yield();
      for (std::size_t i = 0; i < items.size(); ++i) std::atomic_ref(cpu_job->items[i]).store({items[i], seqno});
      std::vector<std::uint32_t> words(sent_rows.size());
      std::memcpy(words.data(), inputs.data(), std::span(words).size_bytes());
      for (std::size_t i = words.size(); i-- > 0;) std::atomic_ref(sent_rows[i]).store({words[i], seqno});

      while (std::atomic_ref(cpu_job->done_seqno).load() != seqno) std::this_thread::yield();
      for (std::size_t i = 0; i < items.size(); ++i) {
        ASSERT_EQ(std::vector(&results[i * kWidth], &results[i * kWidth] + kWidth),
                  apply(layers[prediction.layer], items[i].expert, &inputs[items[i].row * kWidth / kSlab]))
            << threads << " threads, cpu_job " << seqno;
      }
    }
  }
}

}  // namespace
}  // namespace outrider::ops

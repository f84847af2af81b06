// The CPU's part in running experts that live in host memory. The test stands in for the GPU, so it needs none.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>
#include <tuple>

#include "ops/expert_arithmetic.h"
#include "ops/offload/job_runner.h"

namespace outrider::ops {
namespace {

using enum WeightType;

class CpuJobs : public testing::Test {
 protected:
  static constexpr int kExperts = 12;

  // In tiles any bytes are weights, as long as the FP16 numbers among them are small.
  Matrix random_stack(WeightType type, int rows, int columns, ExpertLayout layout) {
    Matrix matrix{.type = type, .rows = rows, .columns = columns, .count = kExperts};
    std::vector<std::byte>& bytes = memory_.emplace_back(kExperts * rows / kTileRows * tile_stride(matrix, layout));
    for (std::size_t i = 0; i < bytes.size(); ++i)
      bytes[i] = static_cast<std::byte>(random_() >> 8 & (i % 2 == 0 ? 0xff : 0x8f));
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
    std::vector<HostQuantSlab> slabs((values.size() + kSlab - 1) / kSlab);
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

  static std::vector<float> times(const Matrix& stack, ExpertLayout layout, int expert, const HostQuantSlab* row,
                                  int partial_sums) {
    std::vector<ExpertInput> blocks(stack.columns / kInputBlock);
    for (int i = 0; i < std::ssize(blocks); ++i) blocks[i] = expert_input(row, i);
    std::vector<float> out(stack.rows);
    const ExpertInput* input = blocks.data();
    float* output = out.data();
    Prefetcher idle;
    const std::byte* weights = stack.data + expert * stack.rows / kTileRows * tile_stride(stack, layout);
    multiply_expert({weights, stack.type, layout, stack.rows, stack.columns, partial_sums, 1, &input, &output}, idle);
    return out;
  }

  static std::vector<float> apply(const FeedForward& layer, ExpertLayout layout, int expert, const HostQuantSlab* row) {
    const std::vector<float> gate = times(layer.gate, layout, expert, row, kExpertSplits);
    std::vector<float> hidden = times(layer.up, layout, expert, row, kExpertSplits);
    for (std::size_t i = 0; i < hidden.size(); ++i) hidden[i] *= expert_silu(gate[i]);
    return times(layer.down, layout, expert, rounded(hidden).data(), 1);
  }

  int below(int end) { return static_cast<int>(random_() % end); }

  std::minstd_rand random_;
  std::vector<std::vector<std::byte>> memory_;
};

// More threads than cores make some of them late, so that others take over their tasks.
TEST_F(CpuJobs, AnyNumberOfThreadsGivesTheSameResultsWhateverWasPredicted) {
  constexpr int kRows = 3;
  for (const auto& [threads, width, layout] : {std::tuple{1, 256, ExpertLayout::Tiles},
                                               {2, 160, ExpertLayout::File},
                                               {3, 160, ExpertLayout::Tiles},
                                               {5, 256, ExpertLayout::File},
                                               {23, 256, ExpertLayout::Tiles}}) {
    std::vector<FeedForward> layers;
    for (const auto& [type, hidden] : {std::pair{Q4_K, 256}, {IQ3_S, 512}, {IQ4_NL, 96}, {Q8_0, 640}}) {
      layers.push_back({random_stack(width == 256 ? type : Q5_0, hidden, width, layout),
                        random_stack(width == 256 ? Q6_K : Q8_0, hidden, width, layout),
                        random_stack(type, width, hidden, layout)});
    }
    const int row_slabs = ceil_div(width, kSlab);
    const auto cpu_job = std::make_unique<CpuJob>();
    std::vector<Sequenced<std::uint32_t>> sent_rows(kRows * row_slabs * kSlabWords);
    std::vector<float> results(std::size_t{kRows} * kExperts * width);
    JobRunner runner(layers, threads, *cpu_job, sent_rows.data(), results.data(), layout);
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
      const std::vector<HostQuantSlab> inputs = rounded(random_values(kRows * row_slabs * kSlab));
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
        ASSERT_EQ(std::vector(&results[i * width], &results[i * width] + width),
                  apply(layers[prediction.layer], layout, items[i].expert, &inputs[items[i].row * row_slabs]))
            << threads << " threads, cpu_job " << seqno;
      }
    }
  }
}

}  // namespace
}  // namespace outrider::ops

// All operators in one program, over a conversation of steps.
#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "ops/cpu/open.h"
#include "ops/keep_paths.h"
#include "ops/workbench.h"

namespace outrider::ops {
namespace {

using enum WeightType;

constexpr int kWidth = 256;
constexpr int kVocabulary = 500;
constexpr int kSequences = 6;
constexpr int kPages = 4;  // of a sequence
constexpr AttentionShape kAttention{4, 2, 64, 32, false, true};
constexpr DeltaShape kDelta{1, 2};

class Model {
 public:
  explicit Model(Workbench& bench)
      : bench_(bench),
        residual_(bench.residual(kMaxStepRows, bench.random.norm_weights(kWidth))),
        mixed_(bench.operand(kMaxStepRows, kWidth)),
        projected_(bench.floats(kMaxStepRows, 1024)) {
    embed_ = {matrix(Q6_K, kVocabulary), residual_};
    before_attention_ = {residual_.normed, {matrix(Q4_K, 512), matrix(Q8_0, 128), matrix(BF16, 128)}, projected_};
    attention_ = {.shape = kAttention,
                  .projected = projected_,
                  .frequencies = vector(16, 0.2),
                  .page_bytes = layer_page_bytes(kAttention),
                  .out = mixed_};
    before_delta_ = {
        residual_.normed, {matrix(Q5_K, 512), matrix(F16, 256), matrix(F32, 2), matrix(F32, 2)}, projected_};
    delta_ = {kDelta,
              projected_,
              vector(2048, 0.5),
              bench.upload(std::vector{-0.1F, -0.01F}),
              vector(2, 1),
              vector(128, 1),
              kEpsilon,
              0,
              0,
              mixed_};
    gated_ = {residual_.normed, matrix(Q4_K, kWidth), matrix(Q4_K, kWidth), mixed_};
    after_ = {mixed_, matrix(Q8_0, kWidth), residual_};
    experts_ = {residual_.norm,
                matrix(F32, 16),
                2,
                {matrix(Q4_K, kWidth, 16), matrix(Q4_K, kWidth, 16), matrix(Q5_K, kWidth, 16)},
                matrix(F32, 1),
                {matrix(Q8_0, kWidth), matrix(Q8_0, kWidth), matrix(Q8_0, kWidth)},
                residual_};
    score_ = {residual_.values, residual_.norm, kEpsilon, embed_.table, bench.floats(kMaxStepRows, kVocabulary)};
  }

  // The logits, token and confidence of each draw, step by step. Small steps come both before and after large ones.
  std::vector<Grid> converse(int program) {
    Random random;
    std::byte* cache = bench_.allocate(attention_.page_bytes * kSequences * kPages);
    const int* pages = bench_.upload(random.shuffled(kSequences * kPages));
    const DeltaBytes bytes = bench_.device.delta_bytes(kDelta);
    std::vector<BoundSequence> sequences(kSequences);
    for (int i = 0; i < kSequences; ++i) {
      sequences[i] = {.pages = pages + i * kPages,
                      .state = bench_.allocate(bytes.state),
                      .pending = bench_.allocate(bytes.pending)};
    }
    std::vector<Grid> results;
    for (const std::vector<int>& sizes : std::vector<std::vector<int>>{{1},
                                                                       {1},
                                                                       {4},
                                                                       {0, 3},
                                                                       {0, 0, 130},
                                                                       {0, 0, 4},
                                                                       {2, 1, 1},
                                                                       {16, 16, 8, 3, 1, 16},
                                                                       {9, 16, 16, 2, 2, 1},
                                                                       {3},
                                                                       {1, 2},
                                                                       {0, 0, 0, 1},
                                                                       {13, 0, 0, 0, 2}}) {
      BoundStep step{.kind = sizes.back() > kMaxTreeRows ? StepKind::Prefill : StepKind::Tree, .cache = cache};
      for (std::size_t i = 0; i < sizes.size(); ++i) {
        if (sizes[i] > 0) extend(step, sequences[i], sizes[i], random);
      }
      bench_.device.run(step, program, [&] { forward(); });
      const std::span<const Drawn> drawn = bench_.device.wait();
      Grid choices(static_cast<int>(step.draws.size()), 2);
      for (int i = 0; i < choices.rows; ++i) {
        choices[i][0] = drawn[i].token;
        choices[i][1] = drawn[i].confidence;
      }
      results.push_back(side_by_side(bench_.read(score_.logits, choices.rows, kVocabulary), choices));
    }
    return results;
  }

  // Each has room for kPages pages of the one KV cache.
  BoundSequence new_sequence() {
    if (cache_ == nullptr) cache_ = bench_.allocate(attention_.page_bytes * kMaxStepSequences * kPages);
    std::vector<int> pages(kPages);
    for (int& page : pages) page = pages_taken_++;
    const DeltaBytes bytes = bench_.device.delta_bytes(kDelta);
    return {.pages = bench_.upload(pages),
            .state = bench_.allocate(bytes.state),
            .pending = bench_.allocate(bytes.pending)};
  }

  StepId queue(BoundStep step, int program = Device::kUnrecorded) {
    step.cache = cache_;
    return bench_.device.run(step, program, [&] { forward(); });
  }

  // The logits of every row.
  Grid logits(BoundStep step) {
    for (int row = 0; row < std::ssize(step.rows); ++row) step.draws.push_back({.row = row});
    queue(step);
    return bench_.read(score_.logits, static_cast<int>(step.rows.size()), kVocabulary);
  }

  const float* embedding(int token) {
    const Embed op{embed_.table, bench_.residual(1, bench_.random.norm_weights(kWidth))};
    bench_.device.run({.rows = {{.token = token}}, .sequences = {{.row_count = 1}}}, Device::kUnrecorded,
                      [&] { bench_.device.apply(op); });
    return op.residual.values;
  }

 private:
  Matrix matrix(WeightType type, int rows, int count = 1) {
    return bench_.matrix(random_weights(bench_.random, type, rows, kWidth, count));
  }
  const float* vector(int count, double deviation) { return bench_.upload(bench_.random.grid(1, count, deviation)); }

  static void extend(BoundStep& step, BoundSequence& sequence, int rows, Random& random) {
    const bool tree = step.kind == StepKind::Tree;
    const int first = static_cast<int>(step.rows.size());
    add_sequence(step, sequence, tree ? random.tree(rows) : chain(rows));
    for (int row = first; row < first + rows; ++row) {
      step.rows[row].token = random.below(kVocabulary);
      if (row == first || random.below(4) > 0)
        step.draws.push_back({.row = row, .seed = random.bits(), .temperature = 1});
    }
    // The first two rows of a tree are always a chain.
    if (tree) set_replay(sequence, rows > 1 ? std::vector{0, 1} : std::vector{0});
    sequence.start += tree ? sequence.replay_count : rows;
  }

  void forward() {
    const auto apply = [&](const auto&... ops) { (bench_.device.apply(ops), ...); };
    apply(embed_, before_attention_, attention_, after_, gated_, after_, before_delta_, delta_, after_, experts_,
          score_, Sample{score_.logits, kVocabulary, kVocabulary});
  }

  Workbench& bench_;
  std::byte* cache_ = nullptr;
  int pages_taken_ = 0;
  Residual residual_;
  Operand mixed_;
  float* projected_;
  Embed embed_;
  Project before_attention_;
  Attention attention_;
  Project before_delta_;
  DeltaRule delta_;
  ProjectGated gated_;
  ProjectResidual after_;
  Experts experts_;
  LmHead score_;
};

void expect_same(const std::string& subject, const std::vector<Grid>& actual, const std::vector<Grid>& expected) {
  Findings findings(subject);
  for (std::size_t i = 0; i < actual.size(); ++i)
    findings.add(fmt::format("step {}", i), bit_difference(actual[i], expected[i]));
}

using ProgramTest = DeviceTest;
OUTRIDER_ON_EVERY_DEVICE(ProgramTest);

TEST_P(ProgramTest, RecordingChangesNothing) {
  Model model(bench());
  const int program = bench().new_program();
  const std::vector<Grid> recorded = model.converse(program);
  const int recordings = bench().device.graphs();
  EXPECT_EQ(recordings > 0, bench().on_gpu());
  const std::vector<Grid> unrecorded = model.converse(Device::kUnrecorded);
  expect_same("While recording", recorded, unrecorded);
  expect_same("Repeating the recordings", model.converse(program), unrecorded);
  EXPECT_EQ(bench().device.graphs(), recordings);
}

void add_chain(BoundStep& step, const BoundSequence& sequence, int rows) {
  add_sequence(step, sequence, chain(rows));
  for (int i = 0; i < rows; ++i) step.rows.rbegin()[i].token = static_cast<int>(mix_bits(rows + i) % kVocabulary);
}

TEST_P(ProgramTest, PromptsThatShareAStepKeepTheirBits) {
  Model model(bench());
  std::vector<BoundSequence> apart{model.new_sequence(), model.new_sequence(), model.new_sequence()};
  std::vector<BoundSequence> packed{model.new_sequence(), model.new_sequence(), model.new_sequence()};
  for (const std::vector<int>& sizes : {std::vector{64, 128, 0}, {37, 3, 70}}) {
    Grid expected;
    BoundStep together{.kind = StepKind::Prefill};
    for (std::size_t i = 0; i < sizes.size() && sizes[i] > 0; ++i) {
      BoundStep alone{.kind = StepKind::Prefill};
      add_chain(alone, apart[i], sizes[i]);
      expected.append(model.logits(alone));
      add_chain(together, packed[i], sizes[i]);
      packed[i].start = apart[i].start += sizes[i];
    }
    EXPECT_EQ(bit_difference(model.logits(together), expected), "");
  }
}

TEST_P(ProgramTest, AnEmbeddingStandsInForItsToken) {
  Model model(bench());
  for (const StepKind kind : {StepKind::Prefill, StepKind::Tree}) {
    BoundStep by_token{.kind = kind};
    add_chain(by_token, model.new_sequence(), 5);
    BoundStep by_embedding{.kind = kind};
    add_chain(by_embedding, model.new_sequence(), 5);
    by_embedding.rows[2].embedding = model.embedding(std::exchange(by_embedding.rows[2].token, 0));
    EXPECT_EQ(bit_difference(model.logits(by_embedding), model.logits(by_token)), "");
  }
}

// RoPE sees only differences of position, on each axis.
TEST_P(ProgramTest, RopeOffsetsMoveRowsOnEachAxis) {
  Model model(bench());
  const auto logits = [&](const std::array<int, 3>& offsets, int first_moved) {
    BoundStep step{.kind = StepKind::Prefill};
    add_chain(step, model.new_sequence(), 12);
    for (int row = first_moved; row < 12; ++row) step.rows[row].rope_offsets = offsets;
    return model.logits(step);
  };
  const Grid unmoved = logits({}, 0);
  const Tolerance loose{.rms = 0.03, .slope = 0.01};
  EXPECT_EQ(difference(logits({9, -4, 20}, 0), unmoved, loose), "");
  for (const std::array<int, 3>& offsets : {std::array{9, 0, 0}, {0, 9, 0}, {0, 0, 9}}) {
    const Grid moved = logits(offsets, 6);
    EXPECT_EQ(bit_difference(moved.slice(0, 6), unmoved.slice(0, 6)), "");
    EXPECT_NE(difference(moved, unmoved, loose), "");
  }
}

TEST_P(ProgramTest, QueuedStepsTakeTheirTokensFromEarlierDraws) {
  constexpr int kSteps = 3 * kMaxQueuedSteps;
  Model model(bench());
  Device& device = bench().device;
  const int program = bench().new_program();
  const auto step_at = [](BoundSequence sequence, int position) {
    sequence.start = position;
    sequence.replay_count = std::min(position, 1);
    BoundStep step{.draws = {{.position = position, .temperature = 50}}};
    add_chain(step, sequence, 1);
    return step;
  };
  std::vector<int> expected{1};
  const BoundSequence waited = model.new_sequence();
  for (int i = 0; i < kSteps; ++i) {
    BoundStep step = step_at(waited, i);
    step.rows[0].token = expected.back();
    expected.push_back(device.wait_for(model.queue(step, program))[0].token);
  }
  EXPECT_GT(std::set(expected.begin(), expected.end()).size(), kSteps / 2);

  const BoundSequence queued = model.new_sequence();
  int* token = bench().upload(std::vector{1});
  std::vector<StepId> ids;
  for (int i = 0; i < kSteps; ++i) {
    BoundStep step = step_at(queued, i);
    step.rows[0].token_in = step.draws[0].token_out = token;
    ids.push_back(model.queue(step, program));
  }
  for (int i = kSteps - kMaxQueuedSteps; i < kSteps; ++i) EXPECT_EQ(device.wait_for(ids[i])[0].token, expected[i + 1]);
}

TEST(CpuProgramTest, TheThreadCountChangesNothing) {
  Workbench one(open_cpu({.threads = 1}));
  const std::vector<Grid> expected = Model(one).converse(Device::kUnrecorded);
  for (const int threads : {2, 19}) {
    Workbench many(open_cpu({.threads = threads}));
    expect_same(many.device.name(), Model(many).converse(Device::kUnrecorded), expected);
  }
}

using MemoryTest = DeviceTest;
OUTRIDER_ON_EVERY_DEVICE(MemoryTest);

TEST_P(MemoryTest, IsZeroedAlignedAndCopiedInOrder) {
  Device& device = bench().device;
  std::byte* memory = bench().allocate(1000);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(memory) % 256, 0);
  std::vector<std::byte> bytes(100, std::byte{7});
  device.upload(memory + 3, bytes);
  std::ranges::fill(bytes, std::byte{9});
  const Buffer on_host = device.allocate_host(100);
  device.copy(on_host.get(), memory + 3, 100);
  device.copy(memory + 501, on_host.get(), 100);
  device.zero(memory + 3, 50);
  std::vector<std::byte> expected(1000);
  std::fill_n(&expected[53], 50, std::byte{7});
  std::fill_n(&expected[501], 100, std::byte{7});
  bytes.resize(1000);
  device.download(bytes, memory);
  EXPECT_TRUE(bytes == expected);
}

TEST_P(MemoryTest, KeepsAcceptedPathsAndTouchesNothingElse) {
  constexpr int kRingRows = 32;
  constexpr int kRingRowBytes = 4096 + 16;
  Random& random = bench().random;
  const int halves = 3 * head_page_bytes(256, CacheType::F16);
  const int page_bytes = 256 + halves + 4 * head_page_bytes(64, CacheType::Q8);
  const std::vector<std::int32_t> pages{4, 1, 0, 3, 2};
  const int first_ring = 5 * page_bytes;
  std::vector<std::byte> expected(first_ring + 3 * kRingRows * kRingRowBytes);
  for (std::byte& byte : expected) byte = static_cast<std::byte>(random.bits());
  const std::vector<std::byte> before = expected;
  std::byte* memory = bench().upload(before);
  const std::int32_t* page_table = bench().upload(pages);

  KeepPaths op{.cache = memory,
               .page_bytes = static_cast<std::size_t>(page_bytes),
               .ring_rows = kRingRows,
               .ring_row_bytes = kRingRowBytes};
  op.add_heads(256, 3, 256, CacheType::F16);
  op.add_heads(256 + halves, 4, 64, CacheType::Q8);
  const auto add_path = [&](int start, const std::vector<std::uint8_t>& rows) {
    const int ring = first_ring + op.path_count * kRingRows * kRingRowBytes;
    KeptPath& path = op.paths[op.path_count++] = {page_table, memory + ring, start, static_cast<int>(rows.size())};
    std::ranges::copy(rows, path.rows.begin());
    for (int depth = 0; depth < path.length; ++depth) {
      const int from = start + rows[depth];
      const int to = start + depth;
      const auto move_cached = [&](int offset, int bytes) {
        const auto place = [&](int index) {
          return pages[index / kPageTokens] * page_bytes + offset + index % kPageTokens * bytes;
        };
        std::copy_n(&before[place(from)], bytes, &expected[place(to)]);
      };
      for (int head = 0; head < 3; ++head) move_cached(256 + head * kPageTokens * 512, 512);
      for (int head = 0; head < 4; ++head) {
        move_cached(256 + halves + head * kPageTokens * 68, 64);
        move_cached(256 + halves + head * kPageTokens * 68 + kPageTokens * 64, 4);
      }
      std::copy_n(&before[ring + from % kRingRows * kRingRowBytes], kRingRowBytes,
                  &expected[ring + to % kRingRows * kRingRowBytes]);
    }
  };
  add_path(0, {0, 15});
  add_path(59, {0, 1, 3, 4, 5, 6, 9, 10, 14});
  add_path(250, {0, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
  bench().device.keep(op);
  std::vector<std::byte> after(expected.size());
  bench().device.download(after, memory);
  EXPECT_EQ(std::ranges::mismatch(after, expected).in1 - after.begin(), std::ssize(after));
}

TEST_P(MemoryTest, RefusesMoreThanThereIs) {
  const MemoryInfo memory = bench().device.memory();
  EXPECT_GT(memory.free, 0);
  EXPECT_LE(memory.free, memory.total);
  EXPECT_THROW(bench().allocate(2 * memory.total), OutOfMemory);
  EXPECT_NE(bench().allocate(256), nullptr);
}

}  // namespace
}  // namespace outrider::ops

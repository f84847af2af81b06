// All operators in one program, over a conversation of steps.
#include "ops/program.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "ops/cpu/open.h"
#include "ops/keep_paths.h"

namespace outrider::ops {
namespace {

void expect_same(const std::string& subject, const std::vector<StepResult>& actual,
                 const std::vector<StepResult>& expected) {
  Findings findings(subject);
  for (std::size_t i = 0; i < actual.size(); ++i)
    findings.add(fmt::format("step {}", i), bit_difference(actual[i].draws, expected[i].draws));
}

using ProgramTest = DeviceTest;
OUTRIDER_ON_EVERY_DEVICE(ProgramTest);

TEST_P(ProgramTest, CudaGraphsChangeNothing) {
  Program model(bench());
  const int program = bench().new_program();
  const std::vector<StepResult> recorded = model.converse(program);
  const int graphs = bench().device.graphs();
  EXPECT_EQ(graphs > 0, bench().on_gpu());
  const std::vector<StepResult> unrecorded = model.converse(Device::kUnrecorded);
  expect_same("While capturing", recorded, unrecorded);
  expect_same("Replaying the graphs", model.converse(program), unrecorded);
  EXPECT_EQ(bench().device.graphs(), graphs);
}

void add_chain(BoundStep& step, const BoundSequence& sequence, int rows) {
  add_sequence(step, sequence, chain(rows));
  for (int i = 0; i < rows; ++i)
    step.rows.rbegin()[i].token = static_cast<int>(mix_bits(rows + i) % Program::kVocabulary);
}

TEST_P(ProgramTest, PromptsThatShareAStepKeepTheirBits) {
  Program model(bench());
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

TEST_P(ProgramTest, ASnapshotIsTheStateThatAShorterStepLeaves) {
  Program model(bench());
  Device& device = bench().device;
  const std::size_t bytes = device.delta_bytes({1, 2}).state;
  const auto read = [&](const std::byte* from) {
    std::vector<std::byte> state(bytes);
    device.download(state, from);
    return state;
  };
  BoundStep whole{.kind = StepKind::Prefill};
  add_chain(whole, model.new_sequence(), 37);
  add_chain(whole, model.new_sequence(), 192);
  const Buffer on_host = device.allocate_host(bytes);
  device.zero(on_host.get(), bytes);
  whole.snapshots = {{1, 64, bench().allocate(bytes)}, {1, 128, on_host.get()}, {1, 192, bench().allocate(bytes)}};
  model.queue(whole);
  for (const BoundSnapshot& snapshot : whole.snapshots) {
    BoundStep shorter{.kind = StepKind::Prefill};
    add_chain(shorter, model.new_sequence(), snapshot.rows);
    for (int row = 0; row < snapshot.rows; ++row) shorter.rows[row].token = whole.rows[37 + row].token;
    model.queue(shorter);
    EXPECT_TRUE(read(snapshot.state) == read(shorter.sequences[0].state)) << snapshot.rows;
    EXPECT_FALSE(read(snapshot.state) == read(whole.sequences[0].state));
  }
}

TEST_P(ProgramTest, AnEmbeddingStandsInForItsToken) {
  Program model(bench());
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
  Program model(bench());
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
  Program model(bench());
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
  const std::vector<StepResult> expected = Program(one).converse(Device::kUnrecorded);
  for (const int threads : {2, 19}) {
    Workbench many(open_cpu({.threads = threads}));
    expect_same(many.device.name(), Program(many).converse(Device::kUnrecorded), expected);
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

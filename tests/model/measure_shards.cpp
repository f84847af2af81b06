// Checks and times the splits of a full-size model on one GPU.
//   measure_shards bits MODEL [SPLIT...]  compares every logit with one device's. A split is like layers4 or experts2
//   measure_shards cpu-bits MODEL [...]   does the same on the CPU
//   measure_shards time MODEL [ROWS...]   times a decoding step whole, and as one of two ranks of a tensor split
//   measure_shards memory MODEL           prints each rank's plan, and its bytes beside an equal share
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "model/rank_script.h"
#include "ops/cpu/open.h"
#include "ops/cuda/open.h"
#include "ops/ranks/launch_queue.h"
#include "ops/ranks/open.h"

namespace outrider {
namespace {

using Words = std::vector<std::string>;
using Clock = std::chrono::steady_clock;

constexpr int kContext = 1024;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

Split split_of(const std::string& name) {
  if (name.starts_with("layers")) return Split::Layers;
  if (name.starts_with("tensors")) return Split::Tensors;
  if (name.starts_with("experts")) return Split::Experts;
  throw std::invalid_argument(name + " is no split");
}

int ranks_of(const std::string& name) { return std::stoi(name.substr(name.find_last_not_of("0123456789") + 1)); }

Words usual_splits(const Checkpoint& checkpoint) {
  Words names{"layers2", "layers4", "tensors2", "tensors4"};
  if (checkpoint.config().experts > 0) names.insert(names.end(), {"experts2", "experts4"});
  return names;
}

bool compare_bits(const Checkpoint& checkpoint, const Words& names, bool on_cpu) {
  const auto open = [&] { return on_cpu ? ops::open_cpu() : ops::open_cuda(); };
  const Transcript expected = run_script(checkpoint, kScriptOptions, open);
  std::size_t numbers = 0;
  for (const StepBits& step : expected) numbers += step.words.size();
  bool same = true;
  for (const std::string& name : names) {
    const Clock::time_point start = Clock::now();
    const std::string found =
        differences(run_script(checkpoint, kScriptOptions, open, split_of(name), ranks_of(name)), expected);
    fmt::print("{}: {} numbers in {} steps {} one device's ({:.1f} s)\n{}", name, numbers, expected.size(),
               found.empty() ? "equal" : "DIFFER from", seconds_since(start), found);
    std::fflush(stdout);
    same = same && found.empty();
  }
  return same;
}

// It exchanges nothing, but as with a library's kernel in between, no operator starts before the last one has ended.
class Pauses final : public ops::Collectives {
 public:
  explicit Pauses(ops::Device& gpu) : Collectives(0, 2), queue_(*ops::LaunchQueue::of(gpu)) {}

  void all_gather(std::byte* /*to*/, const std::byte* /*from*/, std::size_t /*bytes*/) override { pause(); }
  void broadcast(std::byte* /*data*/, std::size_t /*bytes*/, int /*root*/) override { pause(); }
  void send(const std::byte* /*from*/, std::size_t /*bytes*/, int /*to_rank*/) override { pause(); }
  void receive(std::byte* /*to*/, std::size_t /*bytes*/, int /*from_rank*/) override { pause(); }
  void abort() override {}

 private:
  void pause() {
    queue_.enqueue([](void* /*stream*/) {});
  }

  ops::LaunchQueue& queue_;
};

// Gives the median milliseconds of a step of each size, from when it is given until its draws are back.
std::vector<double> time_steps(const Checkpoint& checkpoint, ops::Device& gpu, ops::Collectives* ranks,
                               const std::vector<int>& sizes) {
  constexpr int kWarmUps = 4;
  constexpr int kTimed = 25;
  ModelOptions options = kScriptOptions;
  options.mtp = false;
  if (ranks != nullptr) options.shard = {.split = Split::Tensors, .ranks = 2, .collectives = ranks};
  Model model(checkpoint, gpu, options);
  const Sequences memory(model, gpu, 1, kContext + ops::kMaxTreeRows);
  const std::vector<std::uint8_t> replay{0};
  StepBuilder builder;
  std::vector<double> medians;
  for (const int rows : sizes) {
    std::vector<double> times;
    for (int step = 0; step < kWarmUps + kTimed; ++step) {
      builder.start(ops::StepKind::Tree);
      builder.add_sequence(memory[0], kContext, step > 0 ? std::span(replay) : std::span<const std::uint8_t>());
      for (int row = 0; row < rows; ++row) {
        // These are rank 0's tokens, so that it also pays for looking them up.
        builder.add_row(static_cast<TokenId>(ops::mix_bits(step * rows + row + 1) % (model.config().vocabulary / 2)));
        builder.add_draw({.position = kContext + row + 1});
      }
      const Clock::time_point start = Clock::now();
      gpu.wait_for(model.run(builder.step()));
      if (step >= kWarmUps) times.push_back(1000 * seconds_since(start));
    }
    std::ranges::sort(times);
    medians.push_back(times[kTimed / 2]);
  }
  gpu.wait();
  return medians;
}

void time_share(const Checkpoint& checkpoint, const Words& words) {
  std::vector<int> sizes;
  for (const std::string& word : words) sizes.push_back(std::clamp(std::stoi(word), 1, ops::kMaxTreeRows));
  const std::vector whole = time_steps(checkpoint, *ops::open_cuda(), nullptr, sizes);
  const auto print = [&](std::string_view name, const std::vector<double>& times) {
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      fmt::print("{}, {} rows: {:.3f} ms ({:.1f}%)\n", name, sizes[i], times[i], 100 * times[i] / whole[i]);
    }
    std::fflush(stdout);
  };
  print("whole", whole);
  print("one of two ranks", time_steps(checkpoint, *ops::open_cuda(), ops::open_silent(0, 2).get(), sizes));
  const std::unique_ptr<ops::Device> gpu = ops::open_cuda();
  Pauses pauses(*gpu);
  print("the same without PDL across exchanges", time_steps(checkpoint, *gpu, &pauses, sizes));
}

void print_memory(const Checkpoint& checkpoint) {
  const std::unique_ptr<ops::Device> gpu = ops::open_cuda();
  ModelOptions options{.max_prefill_rows = ops::kMaxPrefillRows, .max_tree_rows = 256, .max_draws = 256};
  const ModelSizes whole = Model::sizes(checkpoint, *gpu, options);
  for (const std::string& name : usual_splits(checkpoint)) {
    const std::vector<std::size_t> equal(ranks_of(name), 1);
    for (int rank = 0; rank < std::ssize(equal); ++rank) {
      options.shard = plan_shard(checkpoint, *gpu, options, split_of(name), rank, equal);
      const ModelSizes own = Model::sizes(checkpoint, *gpu, options);
      fmt::print("{}: {} MiB, for a share of {}; {}\n", name, own.loaded >> 20, whole.loaded / equal.size() >> 20,
                 describe(options.shard, checkpoint.config(), own));
    }
  }
}

}  // namespace
}  // namespace outrider

int main(int count, char** arguments) try {
  using namespace outrider;
  const Words words(arguments + 1, arguments + count);
  if (words.size() < 2 || std::ranges::count(Words{"bits", "cpu-bits", "time", "memory"}, words[0]) == 0) {
    throw std::invalid_argument("usage: measure_shards bits|cpu-bits|time|memory MODEL [SPLIT... | ROWS...]");
  }
  const Checkpoint checkpoint(words[1]);
  const Words rest(words.begin() + 2, words.end());
  if (words[0].ends_with("bits")) {
    return compare_bits(checkpoint, rest.empty() ? usual_splits(checkpoint) : rest, words[0] == "cpu-bits") ? 0 : 1;
  }
  words[0] == "time" ? time_share(checkpoint, rest.empty() ? Words{"1"} : rest) : print_memory(checkpoint);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

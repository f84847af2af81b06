// A fixed series of steps of every kind, which one device or a group of ranks in this process runs.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "model/model.h"

namespace outrider {

inline constexpr ModelOptions kScriptOptions = {.max_prefill_rows = 128, .max_tree_rows = 64, .max_draws = 64};

// The bits of one step's logits, and of the target's tokens and log-probabilities.
struct StepBits {
  std::string name;
  std::vector<std::uint32_t> words;
};
using Transcript = std::vector<StepBits>;

using OpenDevice = std::function<std::unique_ptr<ops::Device>()>;

// Each rank is a thread with a device of its own. It gives what rank 0 drew, and throws if a logit is not finite.
Transcript run_script(const Checkpoint& checkpoint, const ModelOptions& options, const OpenDevice& open_device,
                      Split split = Split::Layers, int ranks = 1);

// Names the steps that differ, and is empty if none does.
std::string differences(const Transcript& actual, const Transcript& expected);

// The memory of some sequences, whose KV cache is zero at first.
class Sequences {
 public:
  Sequences(Model& model, ops::Device& device, int count, int tokens);

  [[nodiscard]] const SequenceHandles& operator[](int index) const { return memory_[index]; }
  // Elements of one size, in memory that lasts as long as this.
  ops::Handle allocate(std::size_t bytes, std::size_t count = 1);

 private:
  Model& model_;
  ops::Device& device_;
  std::vector<ops::Buffer> buffers_;
  std::vector<SequenceHandles> memory_;
};

}  // namespace outrider

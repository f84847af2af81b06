// A made-up model that runs every operator of a target once in each step: attention, a dense feed-forward block, the
// delta rule and experts. It is the same on every machine.
#pragma once

#include <array>
#include <vector>

#include "ops/workbench.h"

namespace outrider::ops {

struct ProgramShape {
  int width = 256;
  int inner_width = 256;  // of the mixers' outputs and the dense feed-forward block
  int head_size = 64;
  CacheType cache_type = CacheType::F16;
  // The matrices take these types in turn, and the routed experts the first two.
  std::vector<WeightType> types = {WeightType::Q4_K, WeightType::Q5_K, WeightType::Q8_0,
                                   WeightType::BF16, WeightType::Q6_K, WeightType::F16};
  int context = 0;  // the made-up tokens that the first sequence has in the KV cache before its first step
};

struct StepResult {
  StepKind kind;
  Grid draws;  // each draw's logits, token, confidence and log-probabilities
};

class Program {
 public:
  static constexpr int kVocabulary = 500;

  explicit Program(Workbench& bench, ProgramShape shape = {});

  // Runs the same steps each time, for six new sequences. Small steps come both before and after large ones.
  std::vector<StepResult> converse(int program);

  // These serve tests that build their own steps. Each sequence has room for a few pages of one KV cache.
  BoundSequence new_sequence();
  StepId queue(BoundStep step, int program = Device::kUnrecorded);
  Grid logits(BoundStep step);  // of every row
  const float* embedding(int token);

 private:
  Matrix matrix(WeightType type, int rows, int columns, int count = 1);
  Matrix next_matrix(int rows, int columns);
  const float* vector(int count, double deviation);
  void forward();

  Workbench& bench_;
  ProgramShape shape_;
  std::size_t matrices_ = 0;
  std::byte* cache_ = nullptr;
  int pages_taken_ = 0;
  Embed embed_;
  Project before_attention_;
  Attention attention_;
  Project before_delta_;
  DeltaRule delta_;
  ProjectGated gated_;
  std::array<ProjectResidual, 3> after_;
  Experts experts_;
  LmHead head_;
};

}  // namespace outrider::ops

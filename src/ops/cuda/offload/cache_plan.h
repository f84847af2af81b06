// What the kernels between a router and its experts share, where these live in host memory.
//
// One kernel plans a layer's turn and guesses at the next layer's misses, and one fetches. Between two fetches the bus
// would rest, so a courier kernel, which runs beside the steps on a few multiprocessors of its own, stages the guesses.
// A step waits only for pieces that the courier has claimed, so it ends whether or not a courier is running.
#pragma once

#include <array>
#include <cstddef>

#include "ops/cuda/runtime/context.h"
#include "ops/offload.h"
#include "ops/offload/cache_policy.h"
#include "ops/offload/cpu_job.h"
#include "ops/offload/expert_slots.h"

namespace outrider::ops::cuda {

// With more rows a layer's misses take so long that a head start is worth nothing.
inline constexpr int kMostPredictedRows = 16;
inline constexpr int kStagePieceBytes = 4096;  // what one of the courier's warps moves at a time

// A tree step's router logits and rounded rows, or how many rows of a prompt step chose each expert.
struct Choices {
  const float* logits = nullptr;
  const void* quants = nullptr;
  const float* next_logits = nullptr;  // [rows, kMaxExperts] of the next layer's router, on this layer's rows
  const int* counts = nullptr;
};

// A layer's experts in host memory. On the stage, an expert's matrices follow each other, padded to whole pieces.
struct HostCopy {
  std::array<const std::byte*, kExpertMatrices> stacks;
  std::array<int, kExpertMatrices> sizes;  // of one expert's matrices
  int pieces;
  std::byte* stage;  // neighbouring layers have different ones
};

// On the device.
struct Courier {
  alignas(128) int unclaimed;       // pieces; the fetching kernel sets it and the next planning kernel clears it
  alignas(128) unsigned delivered;  // pieces, ever
  alignas(128) HostCopy home;
  Prediction guesses;
  alignas(128) int offered;  // what `unclaimed` was set to
  unsigned due;              // pieces ever claimed, as of the last planning kernel
};

// What planning a layer's turn leaves on the device.
struct FetchOrders {
  std::array<std::array<int, kMaxExperts>, kExpertMatrices> indices;  // of each chosen expert in the layer's stacks
  std::array<int, kMaxExperts> fetches;
  std::array<bool, kMaxExperts> is_fetched;
  int fetch_count;
  int staged_pieces;
  unsigned due;                                     // of the courier
  std::array<int, Prediction::kMostStaged> staged;  // the experts on the stage, or -1
  Prediction next;
  ExpertTraffic traffic;
};

struct NextLayer {
  int experts;
  bool cpu_helps;
  const ExpertState* states;
  CpuJob* cpu_job;
  HostCopy home;
};

struct PlanArguments {
  const StepData* step;
  Choices choices;
  int layer, experts, active, width;
  CpuJobLink cpu_jobs;
  LayerSlots slots;
  ExpertState* states;
  FetchOrders* orders;
  Courier* courier;
  ExpertTraffic* traffic;  // on the host
  HostCopy home;
  std::array<std::byte*, kExpertMatrices> to;
  NextLayer next;  // if there are `next_logits`
};

void plan_cache(Context& context, const PlanArguments& arguments);
void fetch_experts(Context& context, const PlanArguments& arguments);
// In place of those two, for a long prompt. One only updates the scores. The other brings one matrix of every missing
// expert, and can run on another stream as soon as the layer before has done with that matrix.
void rate_experts(Context& context, const PlanArguments& arguments);
void stream_matrix(cudaStream_t stream, PlanArguments arguments, int matrix);
// It ends by itself when no step has had work for it for a while, and in any case within a second.
void launch_courier(const Card& card, cudaStream_t stream, Courier* courier);

}  // namespace outrider::ops::cuda

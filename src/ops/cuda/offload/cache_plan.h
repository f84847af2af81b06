// The kernels that run between a router and its offloaded experts, and the data that they share.
//
// The planning kernel applies ops/offload/cache_policy.h and predicts the next layer's misses. The fetch kernel copies
// this layer's misses from their host copies to their slots. The bus would idle between two fetches, so a prefetch
// kernel, which runs beside the steps on a few SMs of its own, copies predicted experts to a staging buffer, 4 KiB at a
// time. A step waits only for pieces that this kernel has claimed, so it ends whether or not the kernel is running.
#pragma once

#include <array>
#include <cstddef>

#include "ops/cuda/runtime/context.h"
#include "ops/offload.h"
#include "ops/offload/cache_policy.h"
#include "ops/offload/cpu_job.h"
#include "ops/offload/expert_slots.h"

namespace outrider::ops::cuda {

inline constexpr int kStagePieceBytes = 4096;  // what a warp of the prefetch kernel moves at a time

// A tree step's router logits and 8-bit activations, or how many rows of a prefill chose each expert.
struct Choices {
  const float* logits = nullptr;
  const void* quants = nullptr;
  const float* next_logits = nullptr;  // [rows, kMaxExperts] of the next layer's router, on this layer's rows
  const int* counts = nullptr;
};

// A layer's experts in host memory. In the staging buffer an expert's three matrices are padded to whole pieces.
struct HostCopy {
  std::array<const std::byte*, kExpertMatrices> stacks;
  std::array<int, kExpertMatrices> sizes;  // of one expert's matrices
  int pieces;
  bool pinned;       // otherwise no kernel may read the stacks
  std::byte* stage;  // neighbouring layers have different ones
};

// The prefetch kernel's work, in device memory. The counts are of pieces.
struct PrefetchQueue {
  alignas(128) int unclaimed;       // the fetch kernel sets it, and the next planning kernel clears it
  alignas(128) unsigned delivered;  // in all
  alignas(128) HostCopy host;
  Prediction prediction;
  alignas(128) int offered;  // what `unclaimed` was set to
  unsigned due;              // claimed in all, as of the last planning kernel
};

// What the planning kernel leaves in device memory for the fetch kernel and the expert kernels.
struct FetchOrders {
  std::array<std::array<int, kMaxExperts>, kExpertMatrices> indices;  // of each chosen expert in the layer's stacks
  std::array<int, kMaxExperts> fetches;
  std::array<bool, kMaxExperts> is_fetched;
  int fetch_count;
  int staged_pieces;
  unsigned due;                                     // the fetch kernel waits until so many pieces are delivered
  std::array<int, Prediction::kMostStaged> staged;  // the experts in the staging buffer, or -1
  Prediction next;
  ExpertTraffic traffic;
};

struct NextLayer {
  int experts;
  bool cpu_helps;
  bool bus_helps;
  const ExpertState* states;
  CpuJob* cpu_job;
  HostCopy host;
};

struct PlanArguments {
  const StepData* step;
  Choices choices;
  int layer, experts, active, width;
  int for_good;  // so many experts have no host copy
  CpuJobLink cpu_jobs;
  const LayerSlots* slots;  // no step changes them
  ExpertState* states;
  FetchOrders* orders;
  PrefetchQueue* queue;
  ExpertTraffic* traffic;  // on the host
  HostCopy host;
  std::array<std::byte*, kExpertMatrices> to;
  NextLayer next;  // if there are `next_logits`
};

void plan_cache(Context& context, const PlanArguments& arguments);
void fetch_experts(Context& context, const PlanArguments& arguments);
// A long prefill launches these in place of those two. The first only updates the scores. The second copies one matrix
// of every missing expert, and can run on another stream as soon as the layer before has done with that matrix. Of a
// layer that is not pinned it only writes the indices.
void rate_experts(Context& context, const PlanArguments& arguments);
void stream_matrix(cudaStream_t stream, PlanArguments arguments, int matrix);
// The kernel ends by itself when no step has had work for it for a while, and in any case within a second.
void launch_prefetch(const Card& card, cudaStream_t stream, PrefetchQueue* queue);

}  // namespace outrider::ops::cuda

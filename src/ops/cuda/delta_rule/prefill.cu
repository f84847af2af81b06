// Launches the kernels of the delta rule's prefill (see chunks.cuh). The last of them is here: it applies the gated
// RMSNorm, and stores the convolution's history.
#include "ops/cuda/delta_rule/chunks.cuh"
#include "ops/cuda/operators.h"

namespace outrider::ops::cuda {
namespace delta {
namespace {

constexpr int kThreads = 256;
constexpr int kWarpRows = kRows * kWarp / kThreads;

// The history is that of the rows before `to.rows`. A sequence of fewer rows than that keeps a part of its old one.
OUTRIDER_DEVICE void store_history(const DeltaShape& shape, const Place& place, int head, const Snapshot& to) {
#pragma unroll 1
  for (int channel = thread_index(); channel < kHeadChannels; channel += kThreads) {
    const int column = DeltaColumns{shape}.channel(head, channel);
    std::array<float, kHistory> history;
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      history[i] = __ldcg(place.input(head, channel, column, to.rows - place.first_row - kHistory + i, true));
    }
#pragma unroll
    for (int i = 0; i < kHistory; ++i) to.states[head].history[i][channel] = history[i];
  }
}

// A block takes one head of one chunk, and a lane columns 2 lane and 2 lane + 1 of each walk in a few rows.
__global__ void __launch_bounds__(kThreads, 3) norm_kernel(const __grid_constant__ Arguments a) {
  const Place place(a);
  const int head = block_index();
  const int lane = lane_index();
  const int first_row = warp_index() * kWarpRows;
  // The walk starts this kernel only once the projection has ended, so z can be read while the walk runs. These loads
  // pass by L1, which may have older lines until pdl_wait().
  std::array<float4, kWarpRows> gates;
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const float* z = place.projected(first_row + i, DeltaColumns{a.op.shape}.z(head) + 2 * lane);
    const float2 low = __ldcg(&at<float2>(z));
    const float2 high = __ldcg(&at<float2>(z + kWalkColumns));
    gates[i] = {low.x, low.y, high.x, high.y};
  }
  const float2 low_norm = at<float2>(a.op.norm + 2 * lane);
  const float2 high_norm = at<float2>(a.op.norm + kWalkColumns + 2 * lane);
  const ValueChunk& from = a.value_chunks[head * a.chunk_count + place.chunk];
  pdl_wait();
  pdl_trigger();

  std::array<float4, kWarpRows> outputs;
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const auto pair = [&](int part) {
      const uint2& pairs = from.columns[part].outputs[first_row + i][lane / 8 * 4 + lane % 4];
      return __half22float2(__ldcg(reinterpret_cast<const half2*>(&pairs) + lane / 4 % 2));
    };
    const float2 low = pair(0);
    const float2 high = pair(1);
    outputs[i] = {low.x, low.y, high.x, high.y};
  }
  const float factors = rsqrtf(fmaf(row_dots(outputs, outputs), 1.0F / kSize, a.op.epsilon));
  const auto gate = [&](float z) { return (a.op.shape.sigmoid_gate ? 1 : z) * quick_sigmoid(z); };
  half* out = reinterpret_cast<half*>(a.op.out.data) + head * kSize + prefill_column(2 * lane);
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const float4 o = scaled(outputs[i], __shfl_sync(kAllLanes, factors, i * kWarp / kWarpRows));
    const float4 z = gates[i];
    const Word low = pack_halves(o.x * low_norm.x * gate(z.x), o.y * low_norm.y * gate(z.y));
    const Word high = pack_halves(o.z * high_norm.x * gate(z.z), o.w * high_norm.y * gate(z.w));
    if (first_row + i > place.last) continue;
    half* row = out + (place.span.first_row + place.first_row + first_row + i) * operand_stride(a.op.out.width);
    at<Word>(row) = low;
    at<Word>(row + kWalkColumns) = high;
  }
#pragma unroll 1
  for (int copy = place.span.first_snapshot; copy <= place.span.end_snapshot; ++copy) {
    const Snapshot to = a.destination(place.span, copy);
    if (to.rows > place.first_row && to.rows <= place.first_row + kRows) store_history(a.op.shape, place, head, to);
  }
}

void launch(Context& context, const Arguments& a) {
  prepare_chunks(context, a);
  walk_chunks(context, a);
  context.launch(norm_kernel, {dim3(a.op.shape.value_heads, a.chunk_count), kThreads}, a);
}

}  // namespace
}  // namespace delta

void delta_rule_prefill(Context& context, const DeltaRule& op) {
  using delta::kRows;
  const BoundStep& step = *context.host_step;
  const auto states = [&](std::byte* state) { return reinterpret_cast<HeadState*>(state + op.state_offset); };
  // The room follows from the rows alone, so that the scratch memory of the longest step serves all. Many short prompts
  // take several turns in it.
  const int room = context.size.rows / kRows + delta::kSpareChunks;
  const std::size_t key_bytes = sizeof(delta::KeyChunk) * op.shape.key_heads * room;
  const std::size_t value_bytes = sizeof(delta::ValueChunk) * op.shape.value_heads * room;
  auto* scratch = context.scratch<std::byte>(Scratch::DeltaChunks, key_bytes + value_bytes);
  delta::Arguments a{.op = op,
                     .key_chunks = reinterpret_cast<delta::KeyChunk*>(scratch),
                     .value_chunks = reinterpret_cast<delta::ValueChunk*>(scratch + key_bytes)};
  std::int16_t snapshot = 0;
  for (int index = 0; index < std::ssize(step.sequences); ++index) {
    const BoundSequence& sequence = step.sequences[index];
    const int chunks = ceil_div(sequence.row_count, kRows);
    if (a.chunk_count + chunks > room) {
      delta::launch(context, a);
      a.chunk_count = a.span_count = 0;
    }
    delta::Span& span = a.spans[a.span_count];
    span = {states(sequence.state), sequence.first_row, sequence.row_count, a.chunk_count, snapshot};
    for (; snapshot < std::ssize(step.snapshots) && step.snapshots[snapshot].sequence == index; ++snapshot) {
      a.snapshots[snapshot] = {states(step.snapshots[snapshot].state), step.snapshots[snapshot].rows};
    }
    span.end_snapshot = snapshot;
    std::fill_n(&a.span_of_chunk[a.chunk_count], chunks, a.span_count++);
    a.chunk_count += chunks;
  }
  delta::launch(context, a);
}

}  // namespace outrider::ops::cuda

// The gated delta rule of a tree step, in its recurrent form. A block holds one head's state in registers, with 2 value
// columns x 16 keys in each thread. Loading the state and replaying the accepted rows need nothing from this step, so
// with PDL they overlap the previous kernel. In a crowd on Hopper a block takes several heads in turn, and TMA brings
// the next one's state to shared memory meanwhile, so that DRAM never waits for the arithmetic.
#include <algorithm>

#include "ops/cuda/delta_rule/state.h"
#include "ops/cuda/operators.h"
#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = kMaxTreeRows * kWarp;
constexpr int kSize = kDeltaHeadSize;
constexpr int kKeyLanes = kDeltaKeyLanes;

struct DeltaArguments {
  const StepData* step;
  DeltaRule op;
};

// One value head of one sequence.
struct Head {
  OUTRIDER_DEVICE Head(const DeltaArguments& a, unsigned item)
      : sequence(a.step->sequences[item / a.op.shape.value_heads]),
        index(static_cast<int>(item % a.op.shape.value_heads)),
        state(reinterpret_cast<HeadState*>(sequence.state + a.op.state_offset)[index]),
        heads(a.op.shape.value_heads),
        first_pending(sequence.pending + a.op.pending_offset),
        projected(a.op.projected + sequence.first_row * DeltaColumns{a.op.shape}.width()) {}

  OUTRIDER_DEVICE HeadPending* all_pending(int row) const {
    return reinterpret_cast<HeadPending*>(first_pending + row * pending_row_bytes(heads));
  }
  OUTRIDER_DEVICE HeadPending& pending(int row) const { return all_pending(row)[index]; }
  OUTRIDER_DEVICE float& decay(int row) const { return reinterpret_cast<float*>(all_pending(row) + heads)[index]; }

  const BoundSequence& sequence;
  int index;
  HeadState& state;
  int heads;
  std::byte* first_pending;
  const float* projected;
};

struct alignas(16) RowInputs {
  std::array<float, kSize> query;
  std::array<float, kSize> key;
  std::array<float, kSize> value;  // becomes the update
  float decay;
  float beta;
  float overlap;  // query . key
  std::array<std::int8_t, kHistory> earlier;
};

class StateShare {
 public:
  OUTRIDER_DEVICE static int first_column() { return thread_index() / kKeyLanes * 2; }
  OUTRIDER_DEVICE static int key(int part) { return (part * kKeyLanes + thread_index() % kKeyLanes) * 4; }

  OUTRIDER_DEVICE void load(const HeadState& state) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values_[i / 4][i % 4] = at<float4>(&state.matrix[first_column() + i / 4][key(i % 4)]);
  }

  // The next step is too far off for L2 to keep the state.
  OUTRIDER_DEVICE void store(HeadState& state) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4 x = values_[i / 4][i % 4];
      float* to = &state.matrix[first_column() + i / 4][key(i % 4)];
      asm("st.global.cs.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w) : "memory");
    }
  }

  // Gives S' key and S' query. Of the 8 lanes of a column pair, lanes 0-3 get the first column's and 4-7 the second's.
  OUTRIDER_DEVICE float2 read(const RowInputs& row) const {
    std::array<float2, 2> sums{};
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const float4 k = at<float4>(&row.key[key(part)]);
      const float4 q = at<float4>(&row.query[key(part)]);
#pragma unroll
      for (int c = 0; c < 2; ++c) sums[c] = {dot(values_[c][part], k, sums[c].x), dot(values_[c][part], q, sums[c].y)};
    }
    const bool second = (thread_index() & 4) != 0;
    const float2 kept = second ? sums[1] : sums[0];
    const float2 given = second ? sums[0] : sums[1];
    return {lane_sum<4>(kept.x + __shfl_xor_sync(kAllLanes, given.x, 4)),
            lane_sum<4>(kept.y + __shfl_xor_sync(kAllLanes, given.y, 4))};
  }

  OUTRIDER_DEVICE void add(const RowInputs& row) {
    const float2 updates = at<float2>(&row.value[first_column()]);
    const float decay = row.decay;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const float4 k = at<float4>(&row.key[key(part)]);
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const float u = c == 0 ? updates.x : updates.y;
        const float4 s = scaled(values_[c][part], decay);
        values_[c][part] = {fmaf(k.x, u, s.x), fmaf(k.y, u, s.y), fmaf(k.z, u, s.z), fmaf(k.w, u, s.w)};
      }
    }
  }

 private:
  std::array<std::array<float4, 4>, 2> values_;
};

using Rows = std::array<RowInputs, kMaxTreeRows>;

using History = std::array<std::array<float, kHeadChannels>, kHistory>;

// Loads the accepted rows of the last step, and moves the convolution's history past them. `before` is the head's state
// or a copy of it.
OUTRIDER_DEVICE void load_replay(const Head& head, const HeadState& before, int warp, Rows& rows, History& history) {
  const BoundSequence& sequence = head.sequence;
  const int count = sequence.replay_count;
  const int lane = lane_index();
  if (warp < count) {
    const int row = sequence.replay[warp];
    cp_async(&rows[warp].key[4 * lane], &head.pending(row).key[4 * lane]);
    cp_async(&rows[warp].value[4 * lane], &head.pending(row).update[4 * lane]);
    if (lane == 0) cp_async_word(&rows[warp].decay, &head.decay(row));
  }
  cp_async_commit();
  if (const int channel = thread_index(); channel < kHeadChannels) {
    std::array<float, kHistory> inputs;
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      const int from = i + count;
      inputs[i] = from < kHistory ? before.history[from][channel]
                                  : head.pending(sequence.replay[from - kHistory]).inputs[channel];
    }
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      history[i][channel] = inputs[i];
      if (count > 0) head.state.history[i][channel] = inputs[i];
    }
  }
  cp_async_wait<0>();
}

// A whole warp takes the L2 norm of one row's query and key.
OUTRIDER_DEVICE void l2_norm(RowInputs& row, std::array<float, kSize>& kept_key) {
  const int first = 4 * lane_index();
  const float4 q = at<float4>(&row.query[first]);
  const float4 k = at<float4>(&row.key[first]);
  const float query_scale = rsqrtf((lane_sum(dot(q, q)) + 1e-6F) * kSize);
  const float key_scale = rsqrtf(lane_sum(dot(k, k)) + 1e-6F);
  const float overlap = lane_sum(dot(q, k)) * query_scale * key_scale;
  at<float4>(&row.query[first]) = scaled(q, query_scale);
  at<float4>(&row.key[first]) = at<float4>(&kept_key[first]) = scaled(k, key_scale);
  if (first == 0) row.overlap = overlap;
}

// Brings the state to just after a row: a branch starts again from the stored state and adds its whole path.
OUTRIDER_DEVICE void rewind(const Rows& rows, int row, const HeadState& state, StateShare& share) {
  Word path = 1U << row;
  for (std::int8_t i = rows[row].earlier[0]; i >= 0; i = rows[i].earlier[0]) path |= 1U << i;
  share.load(state);
  for (; path != 0; path &= path - 1) share.add(rows[__ffs(static_cast<int>(path)) - 1]);
}

// `meanwhile` runs once the block has read all that it needs of `before`.
OUTRIDER_DEVICE void run_head(const DeltaArguments& a, const Head& head, const HeadState& before, auto&& meanwhile) {
  __shared__ Rows rows;
  __shared__ alignas(16) std::array<std::array<float, kSize>, kMaxTreeRows> outputs;
  __shared__ History history;
  __shared__ alignas(16) std::array<float, kSize> norm;
  const DeltaRule& op = a.op;
  const DeltaColumns columns{op.shape};
  const BoundSequence& sequence = head.sequence;
  const int count = sequence.row_count;
  const int replayed = sequence.replay_count;
  const int warp = warp_index();
  const int lane = lane_index();
  HeadState& state = head.state;
  const float* projected = head.projected;

  StateShare share;
  share.load(before);
  // The first warps convolve a channel each; the last ones work out each row's gates.
  const int channel = thread_index();
  const int gate_row = channel - kHeadChannels;
  float4 taps{};
  if (gate_row < 0) {
    taps = at<float4>(op.convolution + columns.channel(head.index, channel) * kConvolutionWidth);
  } else {
    taps = {op.decay[head.index], op.dt_bias[head.index], op.norm[gate_row]};
    if (gate_row < count) rows[gate_row].earlier = a.step->rows[sequence.first_row + gate_row].earlier;
  }
  load_replay(head, before, warp, rows, history);
  __syncthreads();
  meanwhile();
  __syncwarp();
  if (gate_row >= 0) norm[gate_row] = taps.z;
  if (replayed > 0) {
    for (int i = 0; i < replayed; ++i) share.add(rows[i]);
    share.store(state);
    __syncthreads();
  }
  pdl_wait();

  float4 z{};
  if (warp < count) {
    const float* own = projected + warp * columns.width() + columns.z(head.index) + lane;
    z = {own[0], own[kWarp], own[2 * kWarp], own[3 * kWarp]};
  }
  if (gate_row < 0) {
    const float* inputs = projected + columns.channel(head.index, channel);
    const auto cell = [&](int row) -> float& {
      return row >= 0 ? reinterpret_cast<float*>(&rows[row])[channel] : history[kHistory + row][channel];
    };
    for (int row = 0; row < count; ++row) cp_async_word(&cell(row), inputs + row * columns.width());
    cp_async_commit();
    cp_async_wait<0>();
    // The convolution goes backwards, so that a row's result can take the place of its input.
    for (int row = count - 1; row >= 0; --row) {
      const auto earlier = rows[row].earlier;
      const float4 window{cell(earlier[2]), cell(earlier[1]), cell(earlier[0]), cell(row)};
      cell(row) = silu(dot(taps, window));
      head.pending(row).inputs[channel] = window.w;
    }
  } else if (gate_row < count) {
    const float* own = projected + gate_row * columns.width();
    rows[gate_row].beta = sigmoid(own[columns.b(head.index)]);
    rows[gate_row].decay = head.decay(gate_row) = expf(taps.x * softplus(own[columns.a(head.index)] + taps.y));
  }
  __syncthreads();
  if (warp < count) l2_norm(rows[warp], head.pending(warp).key);
  __syncthreads();

  const int column = StateShare::first_column() + lane / 4 % 2;
  // A row only reads its parent's state, so all children go at once, and a leaf is never added.
  const int own_parent = lane < count ? rows[lane].earlier[0] : kMaxTreeRows;
  for (int parent = -1, held = -1; parent < count - 1; ++parent) {
    Word children = __ballot_sync(kAllLanes, own_parent == parent);
    if (children == 0) continue;
    if (parent >= 0) rows[parent].earlier[0] == held ? share.add(rows[parent]) : rewind(rows, parent, state, share);
    held = parent;
#pragma unroll 1
    for (; children != 0; children &= children - 1) {
      const int index = __ffs(static_cast<int>(children)) - 1;
      RowInputs& row = rows[index];
      const float2 sums = share.read(row);
      if (lane % 4 == 0) {
        const float update = row.beta * fmaf(-row.decay, sums.x, row.value[column]);
        row.value[column] = update;
        outputs[index][column] = fmaf(update, row.overlap, row.decay * sums.y);
      }
    }
    __syncwarp();
  }
  __syncthreads();

  if (warp >= count) return;
  at<float4>(&head.pending(warp).update[4 * lane]) = at<float4>(&rows[warp].value[4 * lane]);
  const float4 own = at<float4>(&outputs[warp][4 * lane]);
  const float factor = inverse_rms(lane_sum(dot(own, own)), kSize, op.epsilon);
  half* out = operand_row(op.out, sequence.first_row + warp) + head.index * kSize;
  const std::array gates{z.x, z.y, z.z, z.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at_column = i * kWarp + lane;
    const float gate = (op.shape.sigmoid_gate ? 1 : gates[i]) * sigmoid(gates[i]);
    out[at_column] = to_half(outputs[warp][at_column] * factor * norm[at_column] * gate);
  }
}

__global__ void __launch_bounds__(kThreads, 2) delta_kernel(const __grid_constant__ DeltaArguments a) {
  pdl_trigger();
  if (block_index() >= a.step->counts.sequences * a.op.shape.value_heads) return pdl_wait();
  const Head head(a, blockIdx.x);
  run_head(a, head, head.state, [] {});
}

struct Staged {
  HeadState state;
  std::uint64_t filled;  // an mbarrier
};

__global__ void __launch_bounds__(kThreads, 2) crowd_kernel(const __grid_constant__ DeltaArguments a) {
  pdl_trigger();
  auto& staged = at<Staged>(dynamic_shared());
  const int items = a.step->counts.sequences * a.op.shape.value_heads;
  const Word filled = shared_address(&staged.filled);
  const auto request = [&](int item) {
    if (item >= items || thread_index() != kThreads - 1) return;
    fence_async_proxy();  // or TMA could overtake the reads of the last state
    expect_bytes(filled, sizeof(HeadState));
    tma_load_evict_first(&staged.state, &Head(a, item).state, sizeof(HeadState), filled);
  };
  if (thread_index() == 0) init_barrier(filled, 1);
  __syncthreads();
  request(block_index());
  __syncwarp();
#pragma unroll 1
  for (int turn = 0, item = block_index(); item < items; ++turn, item += static_cast<int>(gridDim.x)) {
    const Head head(a, item);
    wait_for_phase(filled, turn % 2);
    run_head(a, head, staged.state, [&] { request(item + static_cast<int>(gridDim.x)); });
  }
  pdl_wait();
}

}  // namespace

void delta_rule_tree(Context& context, const DeltaRule& op) {
  const int heads = op.shape.value_heads * context.size.sequences;
  // Each of an SM's two blocks also has about half a state of static memory. An RTX 50 has no room for even one.
  const bool stages = context.card.has_tma && context.card.shared_bytes >= 3 * static_cast<int>(sizeof(Staged));
  if (const int blocks = 2 * context.card.sm_count; stages && heads > blocks) {
    return context.launch(crowd_kernel, {dim3(blocks), kThreads, sizeof(Staged)}, {context.step, op});
  }
  context.launch(delta_kernel, {context.full_grid(heads), kThreads, 0, Footprint::Half}, {context.step, op});
}

}  // namespace outrider::ops::cuda

// The gated delta rule of a tree step, in its recurrent form. A block holds one head's state in registers, with 2 value
// columns x 16 keys in each thread. Loading the state and replaying the accepted rows need nothing from this step, so
// with PDL they overlap the previous kernel.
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

  OUTRIDER_DEVICE void store(HeadState& state) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) at<float4>(&state.matrix[first_column() + i / 4][key(i % 4)]) = values_[i / 4][i % 4];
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

OUTRIDER_DEVICE void replay(const BoundSequence& sequence, const HeadPending& pending, HeadState& state,
                            StateShare& share, Rows& rows) {
  const int count = sequence.replay_count;
  const int warp = warp_index();
  const int lane = lane_index();
  if (warp < count) {
    const int row = sequence.replay[warp];
    at<float4>(&rows[warp].key[4 * lane]) = at<float4>(&pending.key[row][4 * lane]);
    at<float4>(&rows[warp].value[4 * lane]) = at<float4>(&pending.update[row][4 * lane]);
    if (lane == 0) rows[warp].decay = pending.decay[row];
  }
  if (const int channel = thread_index(); channel < kHeadChannels) {
    std::array<float, kHistory> history;
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      const int from = i + count;
      history[i] =
          from < kHistory ? state.history[from][channel] : pending.inputs[sequence.replay[from - kHistory]][channel];
    }
#pragma unroll
    for (int i = 0; i < kHistory; ++i) state.history[i][channel] = history[i];
  }
  __syncthreads();
  for (int i = 0; i < count; ++i) share.add(rows[i]);
  share.store(state);
  __syncthreads();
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

__global__ void __launch_bounds__(kThreads, 2) delta_kernel(const __grid_constant__ DeltaArguments a) {
  __shared__ Rows rows;
  __shared__ alignas(16) std::array<std::array<float, kSize>, kMaxTreeRows> outputs;
  __shared__ std::array<std::array<float, kHeadChannels>, kHistory> history;
  __shared__ alignas(16) std::array<float, kSize> norm;
  pdl_trigger();

  const DeltaRule& op = a.op;
  if (block_index() >= a.step->counts.sequences * op.shape.value_heads) return pdl_wait();
  const DeltaColumns columns{op.shape};
  const BoundSequence& sequence = a.step->sequences[block_index() / op.shape.value_heads];
  const int head = block_index() % op.shape.value_heads;
  const int count = sequence.row_count;
  const int warp = warp_index();
  const int lane = lane_index();
  HeadState& state = reinterpret_cast<HeadState*>(sequence.state + op.state_offset)[head];
  HeadPending& pending = reinterpret_cast<HeadPending*>(sequence.pending + op.pending_offset)[head];
  const float* projected = op.projected + sequence.first_row * columns.width();

  StateShare share;
  share.load(state);
  if (sequence.replay_count > 0) replay(sequence, pending, state, share, rows);
  // The first warps convolve a channel each; the last ones work out each row's gates.
  const int channel = thread_index();
  const int gate_row = channel - kHeadChannels;
  float4 taps{};
  if (gate_row < 0) {
    taps = at<float4>(op.convolution + columns.channel(head, channel) * kConvolutionWidth);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) history[i][channel] = state.history[i][channel];
  } else {
    norm[gate_row] = op.norm[gate_row];
    taps = {op.decay[head], op.dt_bias[head]};
    if (gate_row < count) rows[gate_row].earlier = a.step->rows[sequence.first_row + gate_row].earlier;
  }
  __syncthreads();
  pdl_wait();

  float4 z{};
  if (warp < count) {
    const float* own = projected + warp * columns.width() + columns.z(head) + lane;
    z = {own[0], own[kWarp], own[2 * kWarp], own[3 * kWarp]};
  }
  if (gate_row < 0) {
    const float* inputs = projected + columns.channel(head, channel);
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
      pending.inputs[row][channel] = window.w;
    }
  } else if (gate_row < count) {
    const float* own = projected + gate_row * columns.width();
    rows[gate_row].beta = sigmoid(own[columns.b(head)]);
    rows[gate_row].decay = pending.decay[gate_row] = expf(taps.x * softplus(own[columns.a(head)] + taps.y));
  }
  __syncthreads();
  if (warp < count) l2_norm(rows[warp], pending.key[warp]);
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
  at<float4>(&pending.update[warp][4 * lane]) = at<float4>(&rows[warp].value[4 * lane]);
  const float4 own = at<float4>(&outputs[warp][4 * lane]);
  const float factor = inverse_rms(lane_sum(dot(own, own)), kSize, op.epsilon);
  half* out = operand_row(op.out, sequence.first_row + warp) + head * kSize;
  const std::array gates{z.x, z.y, z.z, z.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at_column = i * kWarp + lane;
    out[at_column] = to_half(outputs[warp][at_column] * factor * norm[at_column] * silu(gates[i]));
  }
}

}  // namespace

void delta_rule_tree(Context& context, const DeltaRule& op) {
  context.launch(delta_kernel,
                 {context.full_grid(op.shape.value_heads * context.size.sequences), kThreads, 0, Footprint::Half},
                 {context.step, op});
}

}  // namespace outrider::ops::cuda

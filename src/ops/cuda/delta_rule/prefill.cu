// The delta rule of prefill, in its chunked form on tensor cores, with 16 rows to a chunk.
//
// With G the running sum of log decays in a chunk, D_ij = exp(G_i - G_j) and S the state before it:
//   U = T (V - exp(G) K S),  T = (I + beta D (K K') below the diagonal)^-1 beta
//   O = exp(G) Q S + A U,    A = D (Q K') on and below the diagonal
//   S = exp(G_last) S + K' (D_last U)
// The first kernel makes T and A for all chunks at once. The second walks through them with S in its accumulators.
#include "ops/cuda/delta_rule/state.h"
#include "ops/cuda/operators.h"
#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kRows = kDeltaChunkRows;
constexpr int kSize = kDeltaHeadSize;
constexpr int kWalkWarps = kSize / 16;
constexpr int kStages = 4;

// Rows are padded by 16 bytes, against bank conflicts.
template <int Columns>
using Halves = std::array<std::array<half, Columns + 8>, kRows>;

struct alignas(16) Chunk {
  std::array<Halves<kSize>, 3> parts;   // Q, K, V
  Halves<kRows> solve;                  // T
  Halves<kRows> attend;                 // A
  std::array<float, kRows> from_start;  // exp(G)
  std::array<float, kRows> to_end;      // D_last
};

// One sequence's part of the step.
struct Span {
  HeadState* states;
  int first_row;
  int rows;
  int first_chunk;
  std::int16_t first_snapshot;
  std::int16_t end_snapshot;
};

struct Snapshot {
  HeadState* states;
  int rows;
};

struct DeltaArguments {
  DeltaRule op;
  Chunk* chunks;  // [heads, chunk_count]
  int chunk_count;
  int span_count;
  std::array<Span, kMaxPrefillSequences> spans;
  std::array<Snapshot, kMaxStepSnapshots> snapshots;

  OUTRIDER_DEVICE const float* projected(const Span& span, int row) const {
    return op.projected + (span.first_row + row) * DeltaColumns{op.shape}.width();
  }

  // A channel before convolution; negative rows lie before the step.
  OUTRIDER_DEVICE float input(const Span& span, int head, int channel, int row) const {
    if (row < 0) return span.states[head].history[kHistory + row][channel];
    return row < span.rows ? projected(span, row)[DeltaColumns{op.shape}.channel(head, channel)] : 0;
  }
};

// Loads a 16 x 16 piece as an MMA's A operand. multiply_by_rows() also takes it, transposed, as two B operands.
template <std::size_t Width>
OUTRIDER_DEVICE Fragment left_factor(const std::array<std::array<half, Width>, kRows>& matrix, int column) {
  return ldmatrix(&matrix[lane_index() % 16][column + lane_index() / 16 * 8]);
}

OUTRIDER_DEVICE void multiply_by_rows(std::array<Sums, 2>& sums, const Fragment& left, const Fragment& piece) {
  mma(sums[0], left, piece[0], piece[2]);
  mma(sums[1], left, piece[1], piece[3]);
}

// These give the row and column in a 16 x 16 product of a lane's accumulator i.
OUTRIDER_DEVICE int result_row(int i) { return lane_index() / 4 + i % 4 / 2 * 8; }
OUTRIDER_DEVICE int result_column(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

struct Gates {
  std::array<float, kRows> log_decay;  // G
  std::array<float, kRows> betas;      // beta
};

// One warp computes a chunk's decays and betas.
OUTRIDER_DEVICE void find_gates(const DeltaArguments& a, const Span& span, int head, int first_row, Chunk& chunk,
                                Gates& gates) {
  const DeltaColumns columns{a.op.shape};
  const int lane = lane_index();
  const bool real = lane < kRows && first_row + lane < span.rows;
  const float* own = a.projected(span, first_row + lane);
  const float log_decay = real ? a.op.decay[head] * softplus(own[columns.a(head)] + a.op.dt_bias[head]) : 0;
  const float beta = real ? sigmoid(own[columns.b(head)]) : 0;
  // A decay this low already forgets everything, and the floor keeps differences of the sums accurate.
  const float sum = running_sum(fmaxf(log_decay, -30.0F));
  const float last = __shfl_sync(kAllLanes, sum, kRows - 1);
  if (lane < kRows) {
    gates.log_decay[lane] = sum;
    gates.betas[lane] = beta;
    chunk.from_start[lane] = __expf(sum);
    chunk.to_end[lane] = __expf(last - sum);
  }
}

using Triangle = std::array<std::array<float, kRows + 1>, kRows>;

// Each lane finds a column of T by forward substitution.
OUTRIDER_DEVICE void solve(const Triangle& lower, const Gates& gates, Chunk& chunk) {
  const int lane = lane_index();
  std::array<float, kRows> solved;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    solved[row] = row == lane ? gates.betas[lane] : 0;
#pragma unroll
    for (int k = 0; k < row; ++k) solved[row] = fmaf(-lower[row][k], solved[k], solved[row]);
    chunk.solve[row][lane] = to_half(solved[row]);
  }
}

// One warp makes T from the keys, and another A from the queries.
OUTRIDER_DEVICE void relate_rows(bool keys, const Gates& gates, Chunk& chunk) {
  __shared__ Triangle lower;
  std::array<Sums, 2> products{};
#pragma unroll
  for (int k = 0; k < kSize; k += 16) {
    multiply_by_rows(products, left_factor(chunk.parts[keys ? 1 : 0], k), left_factor(chunk.parts[1], k));
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = result_row(i);
    const int column = result_column(i);
    const float value =
        column <= row ? products[i / 4][i % 4] * __expf(gates.log_decay[row] - gates.log_decay[column]) : 0;
    if (keys) {
      lower[row][column] = value * gates.betas[row];
    } else if (column != row) {
      chunk.attend[row][column] = to_half(value);
    }
  }
  __syncwarp();
  if (keys && lane_index() < kRows) solve(lower, gates, chunk);
}

__global__ void __launch_bounds__(kHeadChannels) chunk_kernel(const __grid_constant__ DeltaArguments a) {
  __shared__ Chunk chunk;
  __shared__ alignas(16) std::array<std::array<float, 2 * kSize>, kRows> unscaled;
  __shared__ Gates gates;
  const DeltaColumns columns{a.op.shape};
  const int head = block_index();
  const int index = static_cast<int>(blockIdx.y);
  int sequence = 0;
  while (sequence + 1 < a.span_count && a.spans[sequence + 1].first_chunk <= index) ++sequence;
  const Span& span = a.spans[sequence];
  const int first_row = (index - span.first_chunk) * kRows;
  const int channel = thread_index();
  const int warp = warp_index();
  const int lane = lane_index();
  const float4 taps = at<float4>(a.op.convolution + columns.channel(head, channel) * kConvolutionWidth);
  pdl_wait();
  pdl_trigger();

  std::array<float, kHistory + kRows> inputs;
#pragma unroll
  for (int i = 0; i < kHistory + kRows; ++i) inputs[i] = a.input(span, head, channel, first_row + i - kHistory);
  if (warp == 0) find_gates(a, span, head, first_row, chunk, gates);
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float value = silu(dot(taps, {inputs[row], inputs[row + 1], inputs[row + 2], inputs[row + 3]}));
    if (channel < 2 * kSize) {
      unscaled[row][channel] = value;
    } else {
      chunk.parts[2][row][channel - 2 * kSize] = to_half(value);
    }
  }
  __syncthreads();
  for (int row = warp; row < kRows; row += kHeadChannels / kWarp) {
    std::array<float4, 2> units;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const float4 x = at<float4>(&unscaled[row][part * kSize + 4 * lane]);
      const float4 unit = units[part] = scaled(x, rsqrtf((lane_sum(dot(x, x)) + 1e-6F) * (part == 0 ? kSize : 1)));
      at<uint2>(&chunk.parts[part][row][4 * lane]) = {pack_halves(unit.x, unit.y), pack_halves(unit.z, unit.w)};
    }
    // After a strong decay a row's output rests on this one product, which may nearly cancel; so it is taken in FP32.
    const float overlap = lane_sum(dot(units[0], units[1]));
    if (lane == 0) chunk.attend[row][row] = to_half(overlap);
  }
  __syncthreads();

  if (warp < 2) relate_rows(warp == 1, gates, chunk);
  __syncthreads();
  auto* to = reinterpret_cast<uint4*>(a.chunks + head * gridDim.y + blockIdx.y);
  for (int i = channel; i < static_cast<int>(sizeof(Chunk) / 16); i += kHeadChannels) {
    to[i] = reinterpret_cast<const uint4*>(&chunk)[i];
  }
}

using StateSums = std::array<Sums, kSize / 8>;  // S' for a warp's 16 value columns

// Moves the state past the chunk and returns O' for the warp's columns.
OUTRIDER_DEVICE std::array<Sums, 2> add_chunk(StateSums& state, const Chunk& chunk, int first_column) {
  const int lane = lane_index();
  std::array<Sums, 2> recalled{};
  std::array<Sums, 2> out{};
#pragma unroll
  for (int k = 0; k < kSize / 16; ++k) {
    const Fragment part = to_fragment(state[2 * k], state[2 * k + 1]);
    multiply_by_rows(recalled, part, left_factor(chunk.parts[1], 16 * k));
    multiply_by_rows(out, part, left_factor(chunk.parts[0], 16 * k));
  }
  const Fragment values =
      ldmatrix_transposed(&chunk.parts[2][lane / 16 * 8 + lane % 8][first_column + lane / 8 % 2 * 8]);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const half2 pair = as_halves(values[i / 2]);
    const float decay = chunk.from_start[result_column(i)];
    float& missing = recalled[i / 4][i % 4];
    missing = fmaf(-decay, missing, i % 2 == 0 ? __low2float(pair) : __high2float(pair));
    out[i / 4][i % 4] *= decay;
  }
  std::array<Sums, 2> updates{};
  multiply_by_rows(updates, to_fragment(recalled[0], recalled[1]), left_factor(chunk.solve, 0));
  multiply_by_rows(out, to_fragment(updates[0], updates[1]), left_factor(chunk.attend, 0));
#pragma unroll
  for (int i = 0; i < 8; ++i) updates[i / 4][i % 4] *= chunk.to_end[result_column(i)];
  const Fragment faded = to_fragment(updates[0], updates[1]);
  const float decay = chunk.from_start[kRows - 1];
#pragma unroll
  for (int k = 0; k < kSize / 16; ++k) {
    const Fragment keys = ldmatrix_transposed(&chunk.parts[1][lane % 16][16 * k + lane / 16 * 8]);
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      Sums& sums = state[2 * k + n];
      sums = {sums[0] * decay, sums[1] * decay, sums[2] * decay, sums[3] * decay};
      mma(sums, faded, keys[2 * n], keys[2 * n + 1]);
    }
  }
  return out;
}

// The first warps walk the state through the chunks. The others fetch chunks, and finish the outputs one chunk behind.
__global__ void __launch_bounds__(2 * kWalkWarps * kWarp) walk_kernel(const __grid_constant__ DeltaArguments a) {
  __shared__ alignas(16) std::array<std::array<std::array<float, kSize + 4>, kRows>, 2> outputs;
  auto* ring = reinterpret_cast<Chunk*>(dynamic_shared());
  const int head = block_index();
  const Span& span = a.spans[blockIdx.y];
  const int count = ceil_div(span.rows, kRows);
  const int lane = lane_index();
  HeadState& state = span.states[head];
  // The state is stored for each snapshot, and last of all for the sequence itself.
  const auto destination = [&](int copy) {
    return copy < span.end_snapshot ? a.snapshots[copy] : Snapshot{span.states, span.rows};
  };
  pdl_wait();
  pdl_trigger();

  if (warp_index() < kWalkWarps) {
    const int first_column = 16 * warp_index();
    const auto place = [&](HeadState& in, int i) -> float2& {
      return at<float2>(&in.matrix[first_column + lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2]);
    };
    StateSums sums;
#pragma unroll
    for (int n = 0; n < kSize / 8; ++n) {
      const float2 upper = place(state, 2 * n);
      const float2 lower = place(state, 2 * n + 1);
      sums[n] = {upper.x, upper.y, lower.x, lower.y};
    }
    int index = 0;
    for (int copy = span.first_snapshot; copy <= span.end_snapshot; ++copy) {
      const Snapshot to = destination(copy);
      for (; index < ceil_div(to.rows, kRows); ++index) {
        meet_block();
        const std::array<Sums, 2> out = add_chunk(sums, ring[index % kStages], first_column);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          outputs[index % 2][result_column(i)][first_column + result_row(i)] = out[i / 4][i % 4];
      }
#pragma unroll
      for (int i = 0; i < kSize / 4; ++i)
        place(to.states[head], i) = {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
    }
    meet_block();
    return;
  }

  const int helper = thread_index() - kWalkWarps * kWarp;
  const auto request = [&](int index) {
    const auto* from = reinterpret_cast<const uint4*>(a.chunks + head * a.chunk_count + span.first_chunk + index);
    for (int i = helper; index < count && i < static_cast<int>(sizeof(Chunk) / 16); i += kWalkWarps * kWarp) {
      cp_async(reinterpret_cast<uint4*>(ring + index % kStages) + i, from + i);
    }
    cp_async_commit();
  };
  const DeltaColumns columns{a.op.shape};
  const int own_row = helper / 16;
  const int column = helper % 16 * 8;
  std::array<float, 8> norm;
#pragma unroll
  for (int i = 0; i < 8; ++i) norm[i] = a.op.norm[column + i];
  const auto gates_of = [&](int index) {
    const float* z = a.projected(span, min(index * kRows + own_row, span.rows - 1)) + columns.z(head);
    std::array<float2, 4> gates;
#pragma unroll
    for (int i = 0; i < 4; ++i) gates[i] = at<float2>(z + column + 2 * i);
    return gates;
  };
  for (int index = 0; index < kStages - 1; ++index) request(index);
  std::array<float2, 4> gates{};
  for (int index = 0; index <= count; ++index) {
    cp_async_wait<kStages - 2>();
    meet_block();
    request(index + kStages - 1);
    const std::array<float2, 4> next_gates = gates_of(index);
    if (index > 0) {
      const float* o = &outputs[(index - 1) % 2][own_row][column];
      const float4 low = at<float4>(o);
      const float4 high = at<float4>(o + 4);
      const float factor = inverse_rms(lane_sum<16>(dot(low, low, dot(high, high))), kSize, a.op.epsilon);
      const std::array values{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      const int row = (index - 1) * kRows + own_row;
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        if (row >= span.rows) break;
        at<Word>(operand_row(a.op.out, span.first_row + row) + prefill_column(head * kSize + column + i)) =
            pack_halves(values[i] * factor * norm[i] * silu(gates[i / 2].x),
                        values[i + 1] * factor * norm[i + 1] * silu(gates[i / 2].y));
      }
    }
    gates = next_gates;
  }
  for (int copy = span.first_snapshot; copy <= span.end_snapshot; ++copy) {
    const auto [states, rows] = destination(copy);
    for (int channel = helper; channel < kHeadChannels; channel += kWalkWarps * kWarp) {
      for (int i = 0; i < kHistory; ++i)
        states[head].history[i][channel] = a.input(span, head, channel, rows - kHistory + i);
    }
  }
}

}  // namespace

void delta_rule_prefill(Context& context, const DeltaRule& op) {
  const BoundStep& step = *context.host_step;
  const auto states = [&](std::byte* state) { return reinterpret_cast<HeadState*>(state + op.state_offset); };
  DeltaArguments a{.op = op};
  std::int16_t snapshot = 0;
  for (const BoundSequence& sequence : step.sequences) {
    Span& span = a.spans[a.span_count];
    span = {states(sequence.state), sequence.first_row, sequence.row_count, a.chunk_count, snapshot};
    for (; snapshot < std::ssize(step.snapshots) && step.snapshots[snapshot].sequence == a.span_count; ++snapshot) {
      a.snapshots[snapshot] = {states(step.snapshots[snapshot].state), step.snapshots[snapshot].rows};
    }
    span.end_snapshot = snapshot;
    a.chunk_count += ceil_div(sequence.row_count, kRows);
    ++a.span_count;
  }
  const int heads = op.shape.value_heads;
  // This allows for a part-filled chunk in every sequence, so that the scratch memory of the longest step serves all.
  const std::size_t most_chunks = context.size.rows / kRows + std::min(context.size.rows, kMaxPrefillSequences);
  a.chunks = context.scratch<Chunk>(Scratch::DeltaChunks, heads * most_chunks);
  context.launch(chunk_kernel, {dim3(heads, a.chunk_count), kHeadChannels}, a);
  context.launch(walk_kernel, {dim3(heads, a.span_count), 2 * kWalkWarps * kWarp, kStages * sizeof(Chunk)}, a);
}

}  // namespace outrider::ops::cuda

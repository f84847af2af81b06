// Makes all that the delta rule's prefill needs of a chunk apart from the state (see chunks.cuh). In the first kernel a
// block makes Q and K for one key head, and its two teams of four warps then make T and A for the value heads that use
// it. The second kernel makes V.
#include "ops/cuda/delta_rule/chunks.cuh"

namespace outrider::ops::cuda::delta {
namespace {

constexpr int kTeams = 2;
constexpr int kTeamThreads = kRowTiles * kWarp;
constexpr int kWarps = kTeams * kRowTiles;
constexpr int kKeyRows = kRows / kWarps;
constexpr int kValueRows = 16;  // that a warp convolves at once

struct Gates {
  std::array<float, kRows> log_decay;  // G, to base 2
  std::array<float, kRows> betas;
};

// With L = beta D (K K') below the diagonal.
struct Solver {
  Triangle factors;                    // -L below the diagonal, and on it the inverse of each tile of I + L
  std::array<Tile, kRowTiles> firsts;  // T's tiles on the diagonal
  std::array<std::array<std::array<float, 20>, 16>, kRowTiles> diagonal;  // -L's, in FP32
};

struct Shared {
  KeyChunk chunk;
  std::array<Solver, kTeams> solvers;
  std::array<Gates, kWarps> gates;
  std::array<float, kRows> overlaps;  // each row's query . key
};

// A lane takes channels 2 lane and 2 lane + 1 of each slab of the queries (part 0) or keys.
OUTRIDER_DEVICE auto convolve(const DeltaRule& op, const Place& place, int head, int part, int first_row) {
  const int channel = part * kSize + 2 * lane_index();
  const int column = DeltaColumns{op.shape}.channel(head, part * kSize) + 2 * lane_index();
  std::array<float4, kHistory + kKeyRows> in;
#pragma unroll
  for (int i = 0; i < kHistory + kKeyRows; ++i) {
    const float* from = place.input(head, channel, column, first_row + i - kHistory, i < kHistory);
    const float2 low = at<float2>(from);
    const float2 high = at<float2>(from + kSlab);
    in[i] = {low.x, low.y, high.x, high.y};
  }
  const auto* taps = reinterpret_cast<const float4*>(op.convolution) + column;
  const std::array own{taps[0], taps[1], taps[kSlab], taps[kSlab + 1]};
  std::array<float4, kKeyRows> out;
#pragma unroll
  for (int i = 0; i < kKeyRows; ++i) {
    out[i] = {quick_silu(dot(own[0], {in[i].x, in[i + 1].x, in[i + 2].x, in[i + 3].x})),
              quick_silu(dot(own[1], {in[i].y, in[i + 1].y, in[i + 2].y, in[i + 3].y})),
              quick_silu(dot(own[2], {in[i].z, in[i + 1].z, in[i + 2].z, in[i + 3].z})),
              quick_silu(dot(own[3], {in[i].w, in[i + 1].w, in[i + 2].w, in[i + 3].w}))};
  }
  return out;
}

OUTRIDER_DEVICE void make_keys(const DeltaRule& op, const Place& place, int head, int first_row, Shared& shared,
                               KeyChunk& out) {
  constexpr int kLanes = kWarp / kKeyRows;
  const std::array queries = convolve(op, place, head, 0, first_row);
  const std::array keys = convolve(op, place, head, 1, first_row);
  const float query_scale = rsqrtf((row_dots(queries, queries) + 1e-6F) * kSize);
  const float key_scale = rsqrtf(row_dots(keys, keys) + 1e-6F);
  // After a strong decay a row's output rests on this one product, which may nearly cancel; so it is taken in FP32.
  const float overlap = row_dots(queries, keys) * query_scale * key_scale;
  if (lane_index() % kLanes == 0) shared.overlaps[first_row + lane_index() / kLanes] = overlap;
#pragma unroll
  for (int i = 0; i < kKeyRows; ++i) {
    const unsigned offset = Slabs::offset(first_row + i, 2 * lane_index());
    const auto store = [&](float4 values, float scales, Slabs& near, Slabs& far) {
      const float4 unit = scaled(values, __shfl_sync(kAllLanes, scales, kLanes * i));
      near.pair(0, offset) = far.pair(0, offset) = pack_halves(unit.x, unit.y);
      near.pair(1, offset) = far.pair(1, offset) = pack_halves(unit.z, unit.w);
    };
    store(queries[i], query_scale, shared.chunk.queries, out.queries);
    store(keys[i], key_scale, shared.chunk.keys, out.keys);
  }
}

// Gives a and b of rows 2 lane and 2 lane + 1.
OUTRIDER_DEVICE float4 load_gates(const DeltaRule& op, const Place& place, int head) {
  const DeltaColumns columns{op.shape};
  const float* first = place.projected(2 * lane_index(), 0);
  const float* second = place.projected(2 * lane_index() + 1, 0);
  return {first[columns.a(head)], second[columns.a(head)], first[columns.b(head)], second[columns.b(head)]};
}

// Every warp makes its own copy. Rows past the end neither decay nor update the state.
OUTRIDER_DEVICE void find_gates(const DeltaRule& op, const Place& place, int head, float4 raw, Gates& gates,
                                Relations* out) {
  const int row = 2 * lane_index();
  const int left = place.last + 1 - row;
  // A decay this low already forgets everything, and the floor keeps differences of the sums accurate.
  const auto log_decay = [&](float a) {
    return fmaxf(op.decay[head] * softplus(a + op.dt_bias[head]) * std::numbers::log2e_v<float>, -30.0F);
  };
  const float first = left > 0 ? log_decay(raw.x) : 0;
  const float second = left > 1 ? log_decay(raw.y) : 0;
  const float through = running_sum(first + second);
  const float before = __shfl_up_sync(kAllLanes, through, 1);
  const float2 sums{row == 0 ? first : before + first, through};
  const float last = __shfl_sync(kAllLanes, through, kWarp - 1);
  at<float2>(&gates.log_decay[row]) = sums;
  at<float2>(&gates.betas[row]) = {left > 0 ? sigmoid(raw.z) : 0, left > 1 ? sigmoid(raw.w) : 0};
  __syncwarp();
  if (out == nullptr) return;
  at<float2>(&out->from_start[row]) = {quick_exp2(sums.x), quick_exp2(sums.y)};
  at<float2>(&out->to_end[row]) = {quick_exp2(last - sums.x), quick_exp2(last - sums.y)};
}

// These give the row and column in a 16 x 16 product of a lane's accumulator i.
OUTRIDER_DEVICE int result_row(int i) { return lane_index() / 4 + i % 4 / 2 * 8; }
OUTRIDER_DEVICE int result_column(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

// Calls use(column_tile, sums) for each tile of one row of D (left K'), with zeros above the diagonal.
OUTRIDER_DEVICE void relate_rows(const Slabs& left, const Slabs& keys, const Gates& gates, int row_tile, auto&& use) {
  std::array<Fragment, kSize / 16> rows;
#pragma unroll
  for (int k = 0; k < kSize / 16; ++k) rows[k] = ldmatrix(left.tile(row_tile, k));
  const std::array own{gates.log_decay[16 * row_tile + result_row(0)], gates.log_decay[16 * row_tile + result_row(2)]};
#pragma unroll 1
  for (int column_tile = 0; column_tile <= row_tile; ++column_tile) {
    const float* others = &gates.log_decay[16 * column_tile + result_column(0)];
    const std::array pairs{at<float2>(others), at<float2>(others + 8)};
    TileSums sums{};
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) multiply_by_rows(sums.data(), rows[k], ldmatrix(keys.tile(column_tile, k)));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float decay = quick_exp2(own[i / 2 % 2] - (i % 2 == 0 ? pairs[i / 4].x : pairs[i / 4].y));
      const bool causal = column_tile < row_tile || result_column(i) <= result_row(i);
      sums[i / 4][i % 4] = causal ? sums[i / 4][i % 4] * decay : 0;
    }
    use(column_tile, sums);
  }
}

// A warp makes one row of the solver's tiles. The one on the diagonal is inverted by forward substitution, with a lane
// for each column of the inverse and another for that column times its beta.
OUTRIDER_DEVICE void factorise(const Slabs& keys, const Gates& gates, int tile, Solver& solver) {
  auto& diagonal = solver.diagonal[tile];
  const std::array betas{gates.betas[16 * tile + result_row(0)], gates.betas[16 * tile + result_row(2)]};
  relate_rows(keys, keys, gates, tile, [&](int column_tile, TileSums& sums) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] *= -betas[i / 2 % 2];
    if (column_tile < tile) return solver.factors.tile(tile, column_tile).store(to_fragment(sums[0], sums[1]));
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      at<float2>(&diagonal[result_row(i)][result_column(i)]) = {sums[i / 4][i % 4], sums[i / 4][i % 4 + 1]};
    }
  });
  __syncwarp();
  const int column = lane_index() % 16;
  const bool plain = lane_index() < 16;
  const float start = plain ? 1 : gates.betas[16 * tile + column];
  Tile& out = plain ? solver.factors.tile(tile, tile) : solver.firsts[tile];
  std::array<float, 16> solved;
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    solved[row] = row == column ? start : 0;
#pragma unroll
    for (int k = 0; k < row; ++k) solved[row] = fmaf(diagonal[row][k], solved[k], solved[row]);
  }
#pragma unroll
  for (int row = 0; row < 16; ++row) out.value(row, column) = to_half(solved[row]);
}

OUTRIDER_DEVICE Fragment transposed_tile(const Fragment& f) {
  return {transposed(f[0]), transposed(f[2]), transposed(f[1]), transposed(f[3])};
}

// A warp finds one column of T's tiles by forward substitution. It holds them transposed, so that each result is the
// next product's A operand.
OUTRIDER_DEVICE void solve_column(Solver& solver, int tile, Triangle& out) {
  std::array<Fragment, kRowTiles> solved;
  const Fragment first = solver.firsts[tile].load();
  out.tile(tile, tile).store(first);
  solved[0] = transposed_tile(first);
#pragma unroll
  for (int below = 1; below < kRowTiles; ++below) {
    const int row = tile + below;
    if (row >= kRowTiles) break;
    TileSums known{};
#pragma unroll
    for (int k = 0; k < below; ++k)
      multiply_by_rows(known.data(), solved[k], solver.factors.tile(row, tile + k).load());
    TileSums sums{};
    multiply_by_rows(sums.data(), to_fragment(known[0], known[1]), solver.factors.tile(row, row).load());
    solved[below] = to_fragment(sums[0], sums[1]);
    out.tile(row, tile).store(transposed_tile(solved[below]));
  }
}

OUTRIDER_DEVICE void make_attend(const Shared& shared, const Gates& gates, int tile, Triangle& out) {
  relate_rows(shared.chunk.queries, shared.chunk.keys, gates, tile, [&](int column_tile, TileSums& sums) {
    if (column_tile == tile) {
#pragma unroll
      for (const int i : {0, 1, 6, 7}) {
        if (result_row(i) == result_column(i)) sums[i / 4][i % 4] = shared.overlaps[16 * tile + result_row(i)];
      }
    }
    out.tile(tile, column_tile).store(to_fragment(sums[0], sums[1]));
  });
}

// A warp convolves some rows of one walk's columns of V, with two columns in each lane.
OUTRIDER_DEVICE void make_values(const DeltaRule& op, const Place& place, int head, int piece, ValueChunk& out) {
  const int part = piece % 2;
  const int first_row = piece / 2 * kValueRows;
  const int own = part * kWalkColumns + lane_index();
  const int column = DeltaColumns{op.shape}.channel(head, 2 * kSize) + own;
  std::array<std::array<float, kHistory + kValueRows>, 2> inputs;
#pragma unroll
  for (int i = 0; i < kHistory + kValueRows; ++i) {
    const float* from = place.input(head, 2 * kSize + own, column, first_row + i - kHistory, i < kHistory);
    inputs[0][i] = __ldcg(from);
    inputs[1][i] = __ldcg(from + kWarp);
  }
#pragma unroll
  for (int nth = 0; nth < 2; ++nth) {
    const auto& in = inputs[nth];
    const float4 taps = reinterpret_cast<const float4*>(op.convolution)[column + nth * kWarp];
    const auto value = [&](int i) { return quick_silu(dot(taps, {in[i], in[i + 1], in[i + 2], in[i + 3]})); };
    const auto pair = [&](int i) { return pack_halves(value(i), value(i + 1)); };
#pragma unroll
    for (int row = 0; row < kValueRows; row += 8) {
      out.columns[part].values[(first_row + row) / 8][nth * kWarp + lane_index()] = {pair(row), pair(row + 2),
                                                                                     pair(row + 4), pair(row + 6)};
    }
  }
}

// It runs beside chunk_kernel, which starts it only once the projection has ended. So its loads pass by L1, which may
// have older lines, and one block's wait is enough to keep the walk behind both kernels.
__global__ void __launch_bounds__(kWarps* kWarp, 4) values_kernel(const __grid_constant__ Arguments a) {
  pdl_trigger();
  const Place place(a);
  const int head = block_index();
  make_values(a.op, place, head, warp_index(), a.value_chunks[head * a.chunk_count + place.chunk]);
  if (head == 0 && place.chunk == 0) pdl_wait();
}

// A barrier whose number is not a constant would make the block reserve all 16.
template <int Team>
OUTRIDER_DEVICE void meet_team() {
  asm volatile("barrier.sync %0, %1;" ::"n"(1 + Team), "n"(kTeamThreads) : "memory");
}

OUTRIDER_DEVICE void meet_team(int team) { team == 0 ? meet_team<0>() : meet_team<1>(); }

__global__ void __launch_bounds__(kWarps* kWarp, 2) chunk_kernel(const __grid_constant__ Arguments a) {
  auto& shared = at<Shared>(dynamic_shared());
  const DeltaShape& shape = a.op.shape;
  const int key_head = block_index();
  const Place place(a);
  const int warp = warp_index();
  const int team = warp / kRowTiles;
  const int tile = warp % kRowTiles;
  const int sharing = shape.value_heads / shape.key_heads;
  const auto head_of = [&](int nth) {
    return shape.tiled_heads ? key_head + nth * shape.key_heads : key_head * sharing + nth;
  };
  pdl_wait();
  pdl_trigger();

  float4 raw = team < sharing ? load_gates(a.op, place, head_of(team)) : float4{};
  make_keys(a.op, place, head_of(0), warp * kKeyRows, shared, a.key_chunks[key_head * a.chunk_count + place.chunk]);
  __syncthreads();
#pragma unroll 1
  for (int nth = team; nth < sharing; nth += kTeams) {
    const int head = head_of(nth);
    ValueChunk& out = a.value_chunks[head * a.chunk_count + place.chunk];
    Gates& gates = shared.gates[warp];
    find_gates(a.op, place, head, raw, gates, tile == 0 ? &out.relations : nullptr);
    if (nth + kTeams < sharing) raw = load_gates(a.op, place, head_of(nth + kTeams));
    factorise(shared.chunk.keys, gates, tile, shared.solvers[team]);
    make_attend(shared, gates, kRowTiles - 1 - tile, out.relations.attend);
    meet_team(team);
    solve_column(shared.solvers[team], tile, out.relations.solve);
    if (nth + kTeams < sharing) meet_team(team);
  }
}

}  // namespace

void prepare_chunks(Context& context, const Arguments& arguments) {
  const dim3 blocks(arguments.op.shape.key_heads, arguments.chunk_count);
  context.launch(chunk_kernel, {blocks, kWarps * kWarp, sizeof(Shared)}, arguments);
  context.launch(values_kernel, {dim3(arguments.op.shape.value_heads, arguments.chunk_count), kWarps * kWarp},
                 arguments);
}

}  // namespace outrider::ops::cuda::delta

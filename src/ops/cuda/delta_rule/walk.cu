// Takes the delta rule's state through a prompt's chunks (see chunks.cuh). The state's value columns do not depend on
// each other, so a block of four warps takes 64 of them. It holds S' in its accumulators and makes every product
// transposed, so that each result is the A operand of the next. Hopper uses WGMMA and TMA; other cards, plain MMA.
#include "ops/cuda/delta_rule/chunks.cuh"
#include "ops/cuda/primitives/warpgroup.cuh"

namespace outrider::ops::cuda::delta {
namespace {

constexpr int kThreads = kWalkColumns / 16 * kWarp;
constexpr int kParts = kSize / kWalkColumns;

struct alignas(1024) Stage {
  KeyChunk chunk;
  Relations relations;
  Columns columns;
  std::uint64_t filled;  // an mbarrier
};

using StateSums = std::array<Sums, kSize / 8>;  // S' for a warp's 16 value columns
using RowSums = std::array<Sums, kRows / 8>;    // those columns by the chunk's rows
using StateFragments = std::array<Fragment, kSize / 16>;
using RowFragments = std::array<Fragment, kRowTiles>;

template <std::size_t Groups>
OUTRIDER_DEVICE auto to_fragments(const std::array<Sums, Groups>& sums) {
  std::array<Fragment, Groups / 2> fragments;
#pragma unroll
  for (std::size_t i = 0; i < Groups / 2; ++i) fragments[i] = to_fragment(sums[2 * i], sums[2 * i + 1]);
  // Without this the compiler would make some of them between two WGMMAs, and then wait for each WGMMA in turn.
#pragma unroll
  for (std::size_t i = 0; i < 2 * Groups; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4])::"memory");
  return fragments;
}

// The WGMMAs that the walk needs. Unless they `Add`, they overwrite the sums, which saves zeroing them.
#define OUTRIDER_PRODUCT(N, operands, ...)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" operands ";"     \
               : __VA_ARGS__                                                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(matrix), "n"(Add ? 1 : 0) \
               : "memory")

// With 128 columns, the instruction transposes the matrix in shared memory.
template <int Columns, bool Add>
OUTRIDER_DEVICE void issue([[maybe_unused]] Sums* s, [[maybe_unused]] const Fragment& a,
                           [[maybe_unused]] std::uint64_t matrix) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (Columns == 16) {
    OUTRIDER_PRODUCT(16, "%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, %13, 1, 1, 0", OUTRIDER_4(0), OUTRIDER_4(1));
  } else if constexpr (Columns == 64) {
    OUTRIDER_PRODUCT(64, OUTRIDER_TO_31 "}, {%32,%33,%34,%35}, %36, %37, 1, 1, 0", OUTRIDER_16(0), OUTRIDER_16(4));
  } else {
    OUTRIDER_PRODUCT(128, OUTRIDER_TO_63 "}, {%64,%65,%66,%67}, %68, %69, 1, 1, 1", OUTRIDER_16(0), OUTRIDER_16(4),
                     OUTRIDER_16(8), OUTRIDER_16(12));
  }
#else  // never launched on other cards
  __trap();
#endif
}
#undef OUTRIDER_PRODUCT

// A WGMMA's matrix descriptor, `offset` bytes into an object in shared memory.
OUTRIDER_DEVICE std::uint64_t describe(const void* object, int offset, bool swizzled, int leading, int stride) {
  const std::uint64_t layout = std::uint64_t{swizzled ? 1U : 0U} << 62 | static_cast<std::uint64_t>(stride / 16) << 32;
  return layout | (((shared_address(object) & 0x3ffff) >> 4) + (offset / 16 + (leading / 16 << 16)));
}

// With `Wgmma` the next three only issue their product, as one group.

// Sets `sums` to S' times the transpose of the queries or keys.
template <bool Wgmma>
OUTRIDER_DEVICE void read_state(RowSums& sums, const StateFragments& state, const Slabs& rows) {
  if constexpr (Wgmma) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) {
      const std::uint64_t matrix = describe(&rows, k / 4 * Slabs::kSlabBytes + k % 4 * 32, true, 16, 1024);
      k == 0 ? issue<kRows, false>(sums.data(), state[k], matrix) : issue<kRows, true>(sums.data(), state[k], matrix);
    }
    wgmma_commit();
  } else {
    sums = {};
#pragma unroll
    for (int i = 0; i < kSize / 16 * kRowTiles; ++i) {
      const int k = i / kRowTiles;
      const int n = i % kRowTiles;
      multiply_by_rows(&sums[2 * n], state[k], ldmatrix(rows.tile(n, k)));
    }
  }
}

// Sets `sums` to `left` times the transpose of a triangle, or adds that.
template <bool Wgmma, bool Add>
OUTRIDER_DEVICE void mix_rows(RowSums& sums, const RowFragments& left, const Triangle& triangle) {
  if constexpr (Wgmma && Add) pin(sums);
  if constexpr (Wgmma) wgmma_fence();
  if constexpr (!Wgmma && !Add) sums = {};
#pragma unroll
  for (int k = 0; k < kRowTiles; ++k) {
#pragma unroll
    for (int n = kRowTiles - 1; n >= k; --n) {
      if constexpr (Wgmma) {
        const std::uint64_t tile = describe(&triangle, Triangle::index(n, k) * sizeof(Tile), false, 256, 128);
        k == 0 ? issue<16, Add>(&sums[2 * n], left[k], tile) : issue<16, true>(&sums[2 * n], left[k], tile);
      } else {
        multiply_by_rows(&sums[2 * n], left[k], triangle.tiles[Triangle::index(n, k)].load());
      }
    }
  }
  if constexpr (Wgmma) wgmma_commit();
}

// Adds `updates` times the keys.
template <bool Wgmma>
OUTRIDER_DEVICE void update_state(StateSums& state, const RowFragments& updates, const Slabs& keys) {
  if constexpr (Wgmma) {
    pin(state);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kRowTiles; ++k) {
      issue<kSize, true>(state.data(), updates[k], describe(&keys, k * 2048, true, Slabs::kSlabBytes, 1024));
    }
    wgmma_commit();
  } else {
#pragma unroll
    for (int i = 0; i < kRowTiles * kSize / 16; ++i) {
      const int k = i / (kSize / 16);
      const int n = i % (kSize / 16);
      const Fragment piece = ldmatrix_transposed(keys.tile(k, n));
      mma(state[2 * n], updates[k], piece[0], piece[1]);
      mma(state[2 * n + 1], updates[k], piece[2], piece[3]);
    }
  }
}

// Waits for the product that makes `sums`, which `Later` others follow.
template <bool Wgmma, int Later>
OUTRIDER_DEVICE void await(auto& sums) {
  if constexpr (Wgmma) {
    wgmma_wait<Later>();
    pin(sums);
  }
}

// A factor for each of the chunk's rows that this lane has in a RowSums.
class RowFactors {
 public:
  OUTRIDER_DEVICE explicit RowFactors(const std::array<float, kRows>& all) {
#pragma unroll
    for (int n = 0; n < kRows / 8; ++n) pairs_[n] = at<float2>(&all[8 * n + lane_index() % 4 * 2]);
  }
  OUTRIDER_DEVICE Sums times(const Sums& sums, int n) const {
    return {sums[0] * pairs_[n].x, sums[1] * pairs_[n].y, sums[2] * pairs_[n].x, sums[3] * pairs_[n].y};
  }
  // Gives the values less times().
  OUTRIDER_DEVICE Sums taken_from(Word upper, Word lower, const Sums& sums, int n) const {
    const float2 first = __half22float2(as_halves(upper));
    const float2 second = __half22float2(as_halves(lower));
    return {fmaf(-pairs_[n].x, sums[0], first.x), fmaf(-pairs_[n].y, sums[1], first.y),
            fmaf(-pairs_[n].x, sums[2], second.x), fmaf(-pairs_[n].y, sums[3], second.y)};
  }

 private:
  std::array<float2, kRows / 8> pairs_;
};

// Moves the state past the chunk and stores O. Each stretch of plain arithmetic runs beside a product that it does not
// need, and so does `meanwhile`.
template <bool Wgmma>
OUTRIDER_DEVICE void add_chunk(StateSums& state, const Stage& stage, int warp, Columns& result, auto&& meanwhile) {
  const int lane = lane_index();
  const StateFragments before = to_fragments(state);
  RowSums missing;
  RowSums out;
  read_state<Wgmma>(missing, before, stage.chunk.keys);
  read_state<Wgmma>(out, before, stage.chunk.queries);
  meanwhile();
  const RowFactors from_start(stage.relations.from_start);
  const float decay = stage.relations.from_start[kRows - 1];

  await<Wgmma, 1>(missing);
#pragma unroll
  for (int n = 0; n < kRows / 8; n += 2) {
    const Fragment values = ldmatrix(&stage.columns.values[n + lane / 16][16 * warp + lane % 16]);
    missing[n] = from_start.taken_from(values[0], values[1], missing[n], n);
    missing[n + 1] = from_start.taken_from(values[2], values[3], missing[n + 1], n + 1);
  }
  RowSums updates;
  mix_rows<Wgmma, false>(updates, to_fragments(missing), stage.relations.solve);

  await<Wgmma, 1>(out);
#pragma unroll
  for (int n = 0; n < kRows / 8; ++n) out[n] = from_start.times(out[n], n);
#pragma unroll
  for (Sums& sums : state) sums = {sums[0] * decay, sums[1] * decay, sums[2] * decay, sums[3] * decay};
  const RowFactors to_end(stage.relations.to_end);

  await<Wgmma, 0>(updates);
  mix_rows<Wgmma, true>(out, to_fragments(updates), stage.relations.attend);
#pragma unroll
  for (int n = 0; n < kRows / 8; ++n) updates[n] = to_end.times(updates[n], n);
  update_state<Wgmma>(state, to_fragments(updates), stage.chunk.keys);

  await<Wgmma, 1>(out);
#pragma unroll
  for (int n = 0; n < kRows / 8; ++n) {
    result.outputs[8 * n + lane / 4][4 * warp + lane % 4] = {transposed(pack_halves(out[n][0], out[n][1])),
                                                             transposed(pack_halves(out[n][2], out[n][3]))};
  }
  await<Wgmma, 0>(state);
}

struct WalkArguments {
  Arguments all;
  int stages;  // a power of two
};

template <bool Wgmma>
__global__ void __launch_bounds__(kThreads, 2) walk_kernel(const __grid_constant__ WalkArguments arguments) {
  const Arguments& a = arguments.all;
  const int stages = Wgmma ? arguments.stages : 1;
  auto* ring = reinterpret_cast<Stage*>(dynamic_shared());
  const int head = block_index() / kParts;
  const int part = block_index() % kParts;
  const Span& span = a.spans[blockIdx.y];
  const int count = ceil_div(span.rows, kRows);
  const int warp = warp_index();
  const int lane = lane_index();
  const int key_head = DeltaColumns{a.op.shape}.channel(head, 0) / kSize;
  const KeyChunk* keys = a.key_chunks + key_head * a.chunk_count + span.first_chunk;
  ValueChunk* values = a.value_chunks + head * a.chunk_count + span.first_chunk;
  const auto for_each_piece = [&](int index, auto&& copy) {
    Stage& stage = ring[index & (stages - 1)];
    copy(stage.chunk, keys[index]);
    copy(stage.relations, values[index].relations);
    copy(stage.columns, values[index].columns[part]);
  };
  const auto barrier_of = [&](int index) { return shared_address(&ring[index & (stages - 1)].filled); };
  const auto request = [&](int index) {
    if (index >= count || warp != 0 || !elect_lane()) return;
    fence_async_proxy();  // or TMA could overtake the reads of the stage
    expect_bytes(barrier_of(index), sizeof(KeyChunk) + sizeof(Relations) + sizeof(Columns));
    for_each_piece(index, [&](auto& to, const auto& from) { tma_load(&to, &from, sizeof to, barrier_of(index)); });
  };
  const auto place = [&](HeadState& in, int i) -> float2& {
    return at<float2>(&in.matrix[part * kWalkColumns + 16 * warp + lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2]);
  };

  if (Wgmma && thread_index() < stages) init_barrier(barrier_of(thread_index()), 1);
  StateSums state;
#pragma unroll
  for (int n = 0; n < kSize / 8; ++n) {
    const float2 upper = place(span.states[head], 2 * n);
    const float2 lower = place(span.states[head], 2 * n + 1);
    state[n] = {upper.x, upper.y, lower.x, lower.y};
  }
  __syncthreads();
  pdl_wait();
  pdl_trigger();
  for (int index = 0; Wgmma && index < stages - 1; ++index) request(index);

  int index = 0;
#pragma unroll 1
  for (int copy = span.first_snapshot; copy <= span.end_snapshot; ++copy) {
    const Snapshot to = a.destination(span, copy);
#pragma unroll 1
    for (; index < ceil_div(to.rows, kRows); ++index) {
      if constexpr (Wgmma) {
        wait_for_phase(barrier_of(index), (index & stages) != 0 ? 1 : 0);
      } else {
        // The smallest cards have room for one stage.
        __syncthreads();
        for_each_piece(index, [&](auto& shared, const auto& from) {
          for (int i = thread_index(); i < static_cast<int>(sizeof from / 16); i += kThreads) {
            cp_async(reinterpret_cast<uint4*>(&shared) + i, reinterpret_cast<const uint4*>(&from) + i);
          }
        });
        cp_async_commit();
        cp_async_wait<0>();
        __syncthreads();
      }
      add_chunk<Wgmma>(state, ring[index & (stages - 1)], warp, values[index].columns[part], [&] {
        if constexpr (Wgmma) {
          __syncthreads();  // every warp has left the stage of the chunk before
          request(index + stages - 1);
          __syncwarp();
        } else if (warp == 0 && index + 1 < count) {
          for_each_piece(index + 1, [&](auto& /*shared*/, const auto& from) {
            prefetch(reinterpret_cast<const std::byte*>(&from), sizeof from);
          });
        }
      });
    }
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) {
      place(to.states[head], i) = {state[i / 2][i % 2 * 2], state[i / 2][i % 2 * 2 + 1]};
    }
  }
}

}  // namespace

void walk_chunks(Context& context, const Arguments& arguments) {
  const Card& card = context.card;
  const dim3 blocks(kParts * arguments.op.shape.value_heads, arguments.span_count);
  // With four stages a block has its SM to itself. With two it shares it, which pays if there are more blocks than SMs.
  const int stages = card.has_wgmma ? (static_cast<int>(blocks.x * blocks.y) <= card.sm_count ? 4 : 2) : 1;
  context.launch(card.has_wgmma ? walk_kernel<true> : walk_kernel<false>,
                 {blocks, kThreads, stages * static_cast<int>(sizeof(Stage))}, {arguments, stages});
}

}  // namespace outrider::ops::cuda::delta

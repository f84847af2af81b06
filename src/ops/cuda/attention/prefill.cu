// Flash attention in prefill. A block takes 128 queries that share a KV head, and walks through all their keys.
// Hopper has a kernel of its own for heads of 256 with an FP16 cache. It adds in the same order, so it has the same
// bits.
#include "ops/cuda/attention/attention_task.cuh"
#include "ops/cuda/primitives/residual.cuh"
#include "ops/cuda/primitives/warpgroup.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = kMaxWarps * kWarp;

constexpr int prefill_blocks(const AttentionShape& shape, int rows) {
  return ceil_div(rows * (shape.heads / shape.kv_heads), kMaxWarps * 16) * shape.kv_heads;
}

OUTRIDER_DEVICE Task find_task(const AttentionArguments& a) {
  const int kv_heads = a.op.shape.kv_heads;
  const int ratio = a.op.shape.heads / kv_heads;
  int block = static_cast<int>(gridDim.x) - 1 - block_index();  // a sequence's longest first
  int index = 0;
  while (block >= prefill_blocks(a.op.shape, a.step->sequences[index].row_count)) {
    block -= prefill_blocks(a.op.shape, a.step->sequences[index++].row_count);
  }
  const BoundSequence& sequence = a.step->sequences[index];
  const int first = block / kv_heads * kMaxWarps * 16;
  const int end = min(first + kMaxWarps * 16, sequence.row_count * ratio);
  return {.pages = sequence.pages,
          .start = sequence.start + (end - 1) / ratio,  // this step's keys are written by now
          .kv_head = block % kv_heads,
          .first_row = sequence.first_row,
          .first_position = sequence.start,
          .first_query = first,
          .end_query = end,
          .last_position = sequence.start + (end - 1) / ratio,
          .page_stride = 1};
}

// Gives the function that divides a query's sums by its total, gates them and stores them.
template <int Size>
OUTRIDER_DEVICE auto store_output(const AttentionArguments& a) {
  return [&a](const Softmax<Size, 1>& softmax, int q, int row, int head, float total) {
    const float factor = total > 0 ? 1 / total : 0;
    const int t = lane_index() % 4;
    // The gates are loaded together, so that their latencies overlap.
    std::array<float2, Size / 8> gates;
#pragma unroll
    for (float2& gate : gates) gate = {INFINITY, INFINITY};
    if (a.op.shape.gated) {
      const float* from = a.gate(row, head) + 2 * t;
#pragma unroll
      for (int n = 0; n < Size / 8; ++n) gates[n] = at<float2>(from + 8 * n);
    }
#pragma unroll
    for (int block32 = 0; block32 < Size / 32; ++block32) {
      Fragment pairs;  // in the order of prefill_column()
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float2 gate = gates[4 * block32 + n];
        const float2 open{factor * sigmoid(gate.x), factor * sigmoid(gate.y)};
        const Sums& sums = softmax.values[4 * block32 + n];
        pairs[n] = pack_halves(sums[2 * q] * open.x, sums[2 * q + 1] * open.y);
      }
      at<uint4>(operand_row(a.op.out, row) + head * Size + 32 * block32 + 8 * t) = {pairs[0], pairs[1], pairs[2],
                                                                                    pairs[3]};
    }
  };
}

template <int Size>
__global__ void __launch_bounds__(kThreads) prefill_kernel(const __grid_constant__ AttentionArguments a) {
  const Task task = find_task(a);
  pdl_wait();
  pdl_trigger();
  run_task<Size, 1>(a, task, causal(a), store_output<Size>(a));
}

// In the WGMMA kernel a stage is [keys, values][256 / 64][kKeys] rows of 128 bytes, with the 128-byte swizzle.
constexpr int kWgmmaSize = 256;
constexpr int kWgmmaStages = 6;
constexpr int kTilesAhead = kWgmmaStages - 2;  // one stage's keys and the one before's values are in use
constexpr int kSlabBytes = kKeys * 128;
constexpr int kTileBytes = kWgmmaSize / 64 * kSlabBytes;

// Adds the product of 16 keys' weights and 128 dimensions of their values, which the instruction transposes.
template <int Half>
OUTRIDER_DEVICE void add_values([[maybe_unused]] std::array<Sums, kWgmmaSize / 8>& sums,
                                [[maybe_unused]] const Fragment& a, [[maybe_unused]] Word keys) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr std::uint64_t kLayout = std::uint64_t{1} << 62 | std::uint64_t{1024 / 16} << 32 | kSlabBytes / 16 << 16;
  const std::uint64_t values = kLayout | ((keys + 2 * Half * kSlabBytes) & 0x3ffff) >> 4;
  Sums* s = &sums[16 * Half];
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" OUTRIDER_TO_63
               "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
               : OUTRIDER_16(0), OUTRIDER_16(4), OUTRIDER_16(8), OUTRIDER_16(12)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(values)
               : "memory");
#endif
}

// The tensor cores add one tile's values while the warps turn the next tile's scores into weights.
__global__ void __launch_bounds__(kThreads, 1) wgmma_prefill_kernel(const __grid_constant__ AttentionArguments a) {
  const Task task = find_task(a);
  const int tiles = task.last_position / kKeys + 1;
  const int piece = lane_index();
  const int key = thread_index() / kWarp;
  std::byte* own_piece = dynamic_shared() + piece / 8 * kSlabBytes + key * 128 + ((piece ^ key) & 7) * 16;
  const auto page_of = [&](int nth) { return task.pages[min(nth, tiles - 1) / kPageTiles]; };
  const auto request = [&](int nth, int page) {
    const std::byte* from = a.cached(page, task.kv_head) + nth % kPageTiles * kTileBytes + thread_index() * 16;
    std::byte* to = own_piece + nth % kWgmmaStages * 2 * kTileBytes;
#pragma unroll
    for (int i = 0; i < kKeys / kMaxWarps && nth < tiles; ++i) {
      cp_async(to + i * kMaxWarps * 128, from + i * kThreads * 16);
      cp_async(to + i * kMaxWarps * 128 + kTileBytes, from + i * kThreads * 16 + a.op.shape.kv_heads * a.head_bytes);
    }
    cp_async_commit();
  };
  pdl_wait();
  pdl_trigger();
#pragma unroll 1
  for (int nth = 0; nth < kTilesAhead; ++nth) request(nth, page_of(nth));

  const int warp_query = task.first_query + warp_index() * 16;
  Softmax<kWgmmaSize, 1> softmax{};
  const LaneQueries own = load_queries(a, task, warp_query, causal(a), softmax);
  const auto stage = [](int nth) { return shared_address(dynamic_shared()) + nth % kWgmmaStages * 2 * kTileBytes; };
  std::array<Fragment, kKeys / 16> weights{};  // of the tile before; zeros at first
  const auto add_tile = [&](int nth) {
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      add_values<0>(softmax.values, weights[k], stage(nth) + kTileBytes + k * 16 * 128);
      add_values<1>(softmax.values, weights[k], stage(nth) + kTileBytes + k * 16 * 128);
    }
    wgmma_commit();
  };
  const auto wait_for_values = [&] {
    wgmma_wait<0>();
    pin(softmax.values);
  };
  int page = page_of(kTilesAhead);
#pragma unroll 1
  for (int nth = 0; nth < tiles; ++nth) {
    cp_async_wait<kTilesAhead - 1>();
    fence_async_proxy();
    __syncthreads();
    std::array<Sums, kKeys / 8> scores{};
    pin(scores);
    pin(softmax.values);
    wgmma_fence();
#pragma unroll
    for (int d = 0; d < kWgmmaSize / 16; ++d) {
      wgmma(scores, softmax.queries[d], describe_rows(stage(nth), d / 4 * kSlabBytes + d % 4 * 32));
    }
    wgmma_commit();
    add_tile(max(nth - 1, 0));
    request(nth + kTilesAhead, page);
    page = page_of(nth + kTilesAhead + 1);
    wgmma_wait<1>();
    pin(scores);
    const std::array<float, 2> shrink = softmax.weigh(scores, nth * kKeys);
    pin(scores);
    // The first wait is behind a branch, since the assembler would otherwise move it above the softmax.
    softmax.rescale(shrink, wait_for_values);
    wait_for_values();
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) weights[k] = to_fragment(scores[2 * k], scores[2 * k + 1]);
  }
  pin(softmax.values);
  wgmma_fence();
  add_tile(tiles - 1);
  wait_for_values();
  finish_queries(task, warp_query, own, softmax, store_output<kWgmmaSize>(a));
}

}  // namespace

void attend_prefill(Context& context, const AttentionArguments& arguments) {
  const int size = arguments.op.shape.head_size;
  int blocks = 0;
  for (const BoundSequence& sequence : context.host_step->sequences) {
    blocks += prefill_blocks(arguments.op.shape, sequence.row_count);
  }
  if (context.card.has_wgmma && size == kWgmmaSize && arguments.op.cache_type == CacheType::F16) {
    return context.launch(wgmma_prefill_kernel, {dim3(blocks), kThreads, kWgmmaStages * 2 * kTileBytes}, arguments);
  }
  const int shared_bytes = kStages * 2 * kKeys * size * static_cast<int>(sizeof(half));
  context.launch(size == 64 ? prefill_kernel<64> : (size == 128 ? prefill_kernel<128> : prefill_kernel<256>),
                 {dim3(blocks), kThreads, shared_bytes}, arguments);
}

}  // namespace outrider::ops::cuda

// The stream mixer of a tree step. Its matrices are small, so it is bound by latency, and takes two launches that load
// their weights before pdl_wait():
//   down  A block has one tile of `down` or `inject`, and the columns of one stream. So it sees that stream whole, and
//         can apply its RMSNorm to the sums. Its warps split K.
//   up    A block adds those sums over the streams, and makes 32 columns of the result. A warp has one tile of `up`.
// With few rows every block of the first updates its stream for itself, and the second stores the new values. With more
// rows a third launch does both beforehand, by the same arithmetic.
#include <algorithm>
#include <array>

#include "ops/cuda/matmul/fp16_mma.cuh"
#include "ops/cuda/primitives/chunk_stream.cuh"
#include "ops/cuda/streams/streams.h"
#include "ops/cuda/streams/update.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = kMixerWarps * kWarp;
constexpr int kFusedRows = 4;
constexpr int kUpColumns = 2 * kTileRows;
constexpr int kRowPadding = 32;  // halves after a row in shared memory, against bank conflicts
// A block's shared memory holds barriers, the warps' sums of squares, their results, its input rows and the rings.
constexpr int kSquaresOffset = kBarrierBytes;
constexpr int kResultsOffset = kSquaresOffset + kFusedRows * kMixerWarps * static_cast<int>(sizeof(float));

static_assert(2 * kMaxStreams <= kStreamWarps);

struct MixerArguments {
  const StepData* step;
  StreamSet streams;
  StreamUpdate update;
  const float* norm;
  Tiles down, inject, up;
  int rank;
  Operand
      staged;     // R times the norm's weights, with the RMSNorm deferred. Its data is null if `down` stages for itself
  float* scales;  // [rows, count], each stream's RMSNorm factor
  float* sums;    // [rows, count, sum_stride]: each stream's share of down's products, and then of inject's
  int sum_stride;
  float* gains;
  Operand out;
  int row_blocks;
  int inputs_offset;
  int input_stride;  // in halves
  RingLayout ring;
};

// Gives a ChunkStream every `stride`-th chunk of a tile.
struct StridedChunks {
  const std::byte* address;
  int stride;
  int left;

  OUTRIDER_DEVICE bool done() const { return left <= 0; }
  OUTRIDER_DEVICE static int tile_bytes() { return 0; }
  OUTRIDER_DEVICE const std::byte* next() {
    --left;
    address += stride;
    return address - stride;
  }
};

// Files keep the mixers in these types, since fewer bits harm the model. The others share one slower instance.
constexpr bool is_usual(WeightType type) {
  return type == WeightType::F16 || type == WeightType::BF16 || type == WeightType::Q8_0;
}

template <bool AllTypes>
OUTRIDER_DEVICE void with_mixer_type(WeightType type, auto&& use) {
  if constexpr (AllTypes) {
    with_type<true>(type, use);
  } else if (type == WeightType::BF16) {
    use(TypeTag<WeightType::BF16>{});
  } else if (type == WeightType::F16) {
    use(TypeTag<WeightType::F16>{});
  } else {
    use(TypeTag<WeightType::Q8_0>{});
  }
}

// Multiplies a stream's first `slabs` slabs. input(slab, group, block) gives this lane's inputs, and may be asked for
// slabs beyond those. The inputs of `Batch` slabs are loaded at once, which changes no bit.
template <int Batch, class Stream, std::size_t Groups>
OUTRIDER_DEVICE void multiply_slabs(Stream& stream, int slabs, std::array<Sums, Groups>& sums, auto&& input) {
  constexpr int kSlabs = chunk_columns(Stream::kType) / kSlab;
  std::array<Sums, Groups> other{};
#pragma unroll 1
  for (int first = 0; first < slabs; first += Batch) {
    std::array<uint4, 2 * Batch * Groups> inputs;
#pragma unroll
    for (int i = 0; i < 2 * Batch * Groups; ++i) inputs[i] = input(first + i / (2 * Groups), i / 2 % Groups, i % 2);
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (first + i >= slabs) break;
      const int slab = static_cast<unsigned>(first + i) % kSlabs;
      const Slab<Stream::kType> weights(stream.wait(), slab, lane_index());
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        const auto [low, high] = fragments(weights, block);
#pragma unroll
        for (std::size_t n = 0; n < Groups; ++n) {
          const uint4 x = inputs[(i * Groups + n) * 2 + block];
          mma(sums[n], low, x.x, x.y);
          mma(other[n], high, x.z, x.w);
        }
      }
      if (slab == kSlabs - 1) stream.release();
    }
  }
#pragma unroll
  for (std::size_t i = 0; i < 4 * Groups; ++i) sums[i / 4][i % 4] += other[i / 4][i % 4];
}

OUTRIDER_DEVICE float* warp_squares(int row) {
  return reinterpret_cast<float*>(dynamic_shared() + kSquaresOffset) + row * kMixerWarps;
}
OUTRIDER_DEVICE float* results() { return reinterpret_cast<float*>(dynamic_shared() + kResultsOffset); }
OUTRIDER_DEVICE half* input_row(const MixerArguments& a, int row) {
  return reinterpret_cast<half*>(dynamic_shared() + a.inputs_offset) + row * a.input_stride;
}

OUTRIDER_DEVICE void stage(half* to, float4 values, float4 norm, float& squares) {
  const float4 x = scaled(times(values, norm), kDeferredNormScale);
  at<uint2>(to) = {pack_halves(x.x, x.y), pack_halves(x.z, x.w)};
  squares = dot(values, values, squares);
}

OUTRIDER_DEVICE void leave_squares(int row, float squares) {
  squares = lane_sum(squares);
  if (lane_index() == 0) warp_squares(row)[thread_index() / kWarp] = squares;
}

OUTRIDER_DEVICE float norm_factor(const MixerArguments& a, int row) {
  float squares = 0;
#pragma unroll
  for (int warp = 0; warp < kMixerWarps; ++warp) squares += warp_squares(row)[warp];
  return inverse_rms(squares, a.streams.width, a.streams.epsilon);
}

OUTRIDER_DEVICE void prefetch_norm(const MixerArguments& a, int first, int count) {
  if (thread_index() < kWarp) prefetch(reinterpret_cast<const std::byte*>(a.norm + first), 4 * count);
}

// The grid is rows by streams.
__global__ void __launch_bounds__(kThreads) stage_kernel(const __grid_constant__ MixerArguments a) {
  pdl_trigger();
  const int row = block_index();
  const int stream = static_cast<int>(blockIdx.y);
  const int first = stream * a.streams.width;
  const bool real = row < a.step->counts.rows;
  if (row == 0) prefetch_norm(a, first, a.streams.width);
  pdl_wait();
  if (!real) return;
  float squares = 0;
  update_stream(a.streams, a.update, row, stream, [&](int column, float4 values) {
    stage(operand_row(a.staged, row) + first + column, values, __ldg(&at<float4>(a.norm + first + column)), squares);
  });
  leave_squares(0, squares);
  __syncthreads();
  if (thread_index() == 0) a.scales[row * a.streams.count + stream] = norm_factor(a, 0);
}

// Does the work of stage_kernel in shared memory for one row or two, with all their loads in flight at once.
OUTRIDER_DEVICE void stage_pair(const MixerArguments& a, int first_row, bool both, int stream) {
  constexpr int kBatch = 3;
  constexpr int kStride = 4 * kThreads;
  const int width = a.streams.width;
  std::array<float, 2> squares{};
#pragma unroll 1
  for (int first = 4 * thread_index(); first < width; first += kBatch * kStride) {
    const auto column_of = [&](int i) { return first + i * kStride < width ? first + i * kStride : first; };
    std::array<float4, kBatch> norms;
    std::array<std::array<float4, kBatch>, 2> olds;
    std::array<std::array<float4, kBatch>, 2> outputs;
    std::array<float, 2> gains;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) norms[i] = at<float4>(a.norm + stream * width + column_of(i));
#pragma unroll
    for (int r = 0; r < 2 && (r == 0 || both); ++r) {
      gains[r] = load_gain(a.streams, a.update, first_row + r, stream);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        olds[r][i] = load_old<float4>(a.streams, a.update, first_row + r, stream, column_of(i));
        outputs[r][i] = load_output<float4>(a.streams, a.update, first_row + r, column_of(i));
      }
    }
#pragma unroll
    for (int r = 0; r < 2 && (r == 0 || both); ++r) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + i * kStride;
        if (column >= width) break;
        stage(input_row(a, first_row + r) + column, updated(olds[r][i], gains[r], outputs[r][i]), norms[i], squares[r]);
      }
    }
  }
  leave_squares(first_row, squares[0]);
  if (both) leave_squares(first_row + 1, squares[1]);
}

// The rows that a block takes, and its place among the blocks that have the same ones.
struct RowBlock {
  int index;
  int first_row;
  int rows;

  OUTRIDER_DEVICE RowBlock(const MixerArguments& a, int groups)
      : index(block_index() / a.row_blocks),
        first_row((block_index() - index * a.row_blocks) * groups * kGroupRows),
        rows(min(groups * kGroupRows, a.step->counts.rows - first_row)) {}

  // The row that this lane gives an MMA. Lanes without a row take the last.
  OUTRIDER_DEVICE int input(int group) const { return min(group * kGroupRows + lane_index() / 4, rows - 1); }
};

template <int Groups, bool AllTypes>
__global__ void __launch_bounds__(kThreads, kHalfOccupancyBlocks)
    mixer_down_kernel(const __grid_constant__ MixerArguments a) {
  constexpr int kBatch = AllTypes ? 1 : (Groups == 1 ? 6 : 5);
  constexpr int kWarpResults = Groups * kGroupRows * kTileRows;
  pdl_trigger();
  touch_arguments(a);
  const RowBlock block(a, Groups);
  const int warp = warp_index();
  const int width = a.streams.width;
  const int tile = block.index / a.streams.count;
  const int stream = block.index - tile * a.streams.count;
  if (tile >= a.down.tiles + a.inject.tiles || block.rows <= 0) return pdl_wait();
  open_ring(a.ring, warp);
  const Tiles& weights = tile < a.down.tiles ? a.down : a.inject;
  const bool fused = Groups == 1 && a.staged.data == nullptr;
  std::array<const uint4*, Groups> rows;
#pragma unroll
  for (int n = 0; n < Groups; ++n) {
    rows[n] = lane_part(fused ? input_row(a, block.input(n))
                              : operand_row(a.staged, block.first_row + block.input(n)) + stream * width);
  }
  const int row = thread_index() / kTileRows;
  const int place = (block.first_row + row) * a.streams.count + stream;
  float factor = 0;
  std::array<Sums, Groups> sums{};
  with_mixer_type<AllTypes>(weights.type, [&](auto tag) {
    constexpr int kColumns = chunk_columns(decltype(tag)::kType);
    constexpr int kSlabs = kColumns / kSlab;
    // The stream's first and last chunks may also have columns of its neighbours, which meet zeros.
    const int first = stream * width / kColumns + warp;
    const int chunks = ceil_div(ceil_div((stream + 1) * width, kColumns) - first, kMixerWarps);
    const std::byte* start = weights.tile(tile < a.down.tiles ? tile : 0) + first * weights.chunk_size;
    auto ring = start_stream(tag, a.ring, warp, StridedChunks{start, kMixerWarps * weights.chunk_size, chunks});
    if (fused) prefetch_norm(a, stream * width, width);
    pdl_wait();
    if (fused) {
#pragma unroll 1
      for (int pair = 0; pair < block.rows; pair += 2) stage_pair(a, pair, pair + 1 < block.rows, stream);
      __syncthreads();
    }
    if (!fused && row < block.rows) factor = a.scales[place];
    multiply_slabs<kBatch>(ring, chunks * kSlabs, sums, [&](unsigned slab, int group, int half_slab) {
      const unsigned column =
          (first + slab / kSlabs * kMixerWarps) * kColumns + slab % kSlabs * kSlab + 32 * half_slab - stream * width;
      return column < static_cast<unsigned>(width) ? rows[group][column / 8] : uint4{};
    });
  });
#pragma unroll
  for (int n = 0; n < Groups; ++n)
    store_sums(results() + warp * kWarpResults + n * kGroupRows * kTileRows, kTileRows, sums[n]);
  if (fused && row < block.rows) factor = norm_factor(a, row);
  __syncthreads();

  if (row >= block.rows) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kMixerWarps; ++i) sum += results()[i * kWarpResults + thread_index()];
  const int column = tile * kTileRows + thread_index() % kTileRows;
  a.sums[place * a.sum_stride + column] = sum * (factor * (1 / kDeferredNormScale));
  if (fused && column == 0) a.scales[place] = factor;
}

OUTRIDER_DEVICE float stream_share(const MixerArguments& a) { return 1.0F / static_cast<float>(a.streams.count); }

OUTRIDER_DEVICE void store_gains(const MixerArguments& a, const RowBlock& block) {
  const int count = a.streams.count;
  if (thread_index() >= block.rows * a.inject.rows) return;
  const int row = block.first_row + thread_index() / count;
  const float* sums = a.sums + row * count * a.sum_stride + a.rank + thread_index() % count;
  float sum = 0;
#pragma unroll 4
  for (int stream = 0; stream < count; ++stream) sum += sums[stream * a.sum_stride];
  a.gains[block.first_row * count + thread_index()] = 2 * sigmoid(sum * stream_share(a));
}

// Leaves SiLU(down M / count) in shared memory.
template <int Batch>
OUTRIDER_DEVICE void stage_hidden(const MixerArguments& a, const RowBlock& block) {
  const int quads = a.rank / 4;
  const int items = block.rows * quads;
  const float share = stream_share(a);
#pragma unroll 1
  for (int first = thread_index(); first < items; first += Batch * thread_count()) {
    std::array<int, Batch> sources;
    std::array<int, Batch> places;
    std::array<float4, Batch> sums{};
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const int item = first + i * thread_count();
      const int row = item / quads;
      const int column = 4 * (item - row * quads);
      sources[i] = (block.first_row + row) * a.streams.count * a.sum_stride + column;
      places[i] = item < items ? row * a.input_stride + column : -1;
    }
#pragma unroll 4
    for (int stream = 0; stream < a.streams.count; ++stream) {
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const float4 x = places[i] >= 0 ? at<float4>(a.sums + sources[i] + stream * a.sum_stride) : float4{};
        sums[i] = {sums[i].x + x.x, sums[i].y + x.y, sums[i].z + x.z, sums[i].w + x.w};
      }
    }
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (places[i] < 0) break;
      const float4 x = scaled(sums[i], share);
      at<uint2>(input_row(a, 0) + places[i]) = {pack_halves(silu(x.x), silu(x.y)), pack_halves(silu(x.z), silu(x.w))};
    }
  }
  __syncthreads();
}

// What makes M at the four places of a lane's accumulators for one group.
struct NormedTerms {
  Sums olds;
  Sums outputs;
  std::array<float, 2> gains;
  std::array<float, 2> factors;
};

// The block after the last that has columns makes the gains.
template <int Groups, bool AllTypes>
__global__ void __launch_bounds__(2 * kMaxStreams * kWarp, 1)
    mixer_up_kernel(const __grid_constant__ MixerArguments a) {
  constexpr int kStreamResults = Groups * kGroupRows * kUpColumns;
  pdl_trigger();
  touch_arguments(a);
  const RowBlock block(a, Groups);
  const StreamSet& streams = a.streams;
  const int warp = warp_index();
  const int lane = lane_index();
  const int first_column = block.index * kUpColumns;
  if (first_column >= streams.width || block.rows <= 0) {
    pdl_wait();
    if (first_column == streams.width) store_gains(a, block);
    return;
  }
  open_ring(a.ring, warp);
  const int stream = warp / 2;
  const int tile_column = first_column + warp % 2 * kTileRows;
  const auto row_of = [&](int group, int i) { return group * kGroupRows + lane % 4 * 2 + i % 2; };
  const auto column_of = [&](int i) { return tile_column + lane / 4 + i / 2 * 8; };
  const float* norm = a.norm + stream * streams.width;
  const std::array norms{__ldg(norm + column_of(0)), __ldg(norm + column_of(2))};

  std::array<NormedTerms, Groups> terms;
  std::array<Sums, Groups> sums{};
  const auto load_inputs = [&] {
    pdl_wait();
#pragma unroll
    for (int n = 0; n < Groups; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = block.first_row + min(row_of(n, i), block.rows - 1);
        terms[n].olds[i] = load_old<float>(streams, a.update, row, stream, column_of(i));
        terms[n].outputs[i] = load_output<float>(streams, a.update, row, column_of(i));
        if (i >= 2) continue;
        terms[n].gains[i] = load_gain(streams, a.update, row, stream);
        terms[n].factors[i] = a.scales[row * streams.count + stream];
      }
    }
    stage_hidden<AllTypes ? 1 : (Groups == 1 ? 3 : 5)>(a, block);
  };
  const StridedChunks chunks{a.up.tile((stream * streams.width + tile_column) / kTileRows), a.up.chunk_size,
                             a.up.chunks};
  if constexpr (AllTypes) load_inputs();  // once, for these types are too many to compile it with each
  with_mixer_type<AllTypes>(a.up.type, [&](auto tag) {
    auto ring = start_stream(tag, a.ring, warp, chunks);
    if constexpr (!AllTypes) load_inputs();
    multiply_slabs<AllTypes ? 1 : 6 / Groups>(
        ring, ceil_div(a.rank, kSlab), sums, [&](int slab, int group, int half_slab) {
          const int column = slab * kSlab + 32 * half_slab;
          return column < a.rank ? lane_part(input_row(a, block.input(group)))[column / 8] : uint4{};
        });
  });
#pragma unroll
  for (int n = 0; n < Groups; ++n) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = row_of(n, i);
      if (row >= block.rows) continue;
      const float value = updated(terms[n].olds[i], terms[n].gains[i % 2], terms[n].outputs[i]);
      if (a.update.output != nullptr) streams.at(block.first_row + row, stream)[column_of(i)] = value;
      results()[stream * kStreamResults + row * kUpColumns + column_of(i) - first_column] =
          sigmoid(sums[n][i]) * (value * terms[n].factors[i % 2] * norms[i / 2]);
    }
  }
  __syncthreads();

  for (int index = thread_index(); index < block.rows * kUpColumns; index += thread_count()) {
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < streams.count; ++i) sum += results()[i * kStreamResults + index];
    operand_row(a.out, block.first_row + index / kUpColumns)[first_column + index % kUpColumns] =
        to_half(sum * stream_share(a));
  }
}

// One of the two launches, apart from its kernel.
struct Launch {
  int blocks;  // for each range of rows
  int warps;
  int result_floats;
  int input_rows;  // in shared memory
  int input_width;
  int chunk_size;
  int ring_bytes;  // for all of a warp's chunks
};

void launch_mixer(Context& context, void (*kernel)(MixerArguments), MixerArguments a, const Launch& launch) {
  a.inputs_offset = round_up(kResultsOffset + 4 * launch.result_floats, 128);
  a.input_stride = round_up(launch.input_width, kSlab) + kRowPadding;
  const int used = round_up(a.inputs_offset + 2 * launch.input_rows * a.input_stride, 128);
  a.ring = fit_rings(context.card, used, launch.warps, launch.chunk_size, launch.ring_bytes, true);
  context.launch(kernel,
                 {context.full_grid(launch.blocks * a.row_blocks), launch.warps * kWarp,
                  used + launch.warps * a.ring.bytes, launch.warps <= kMixerWarps ? Footprint::Half : Footprint::Any},
                 a);
}

// The most bytes that a warp of the down kernel reads of a matrix.
int warp_bytes(const Tiles& weights, int width) {
  const int columns = chunk_columns(weights.type);
  return ceil_div(ceil_div(width, columns) + (width % columns != 0 ? 1 : 0), kMixerWarps) * weights.chunk_size;
}

}  // namespace

void CudaStreams::mix_tree(const MixStreams& op) {
  const StreamSet& streams = op.streams;
  const int rows = context_.size.rows;
  const Tiles down(op.mixer.down);
  const Tiles inject(op.mixer.inject);
  const Tiles up(op.mixer.up);
  const bool usual = is_usual(down.type) && is_usual(inject.type) && is_usual(up.type);
  const int groups = usual && rows <= kGroupRows ? 1 : 2;
  const int block_rows = groups * kGroupRows;
  const int sum_stride = (down.tiles + inject.tiles) * kTileRows;
  const std::size_t row_streams = static_cast<std::size_t>(rows) * streams.count;
  MixerArguments a{.step = context_.step,
                   .streams = streams,
                   .update = op.update,
                   .norm = op.mixer.norm,
                   .down = down,
                   .inject = inject,
                   .up = up,
                   .rank = op.mixer.down.rows,
                   .scales = context_.scratch<float>(Scratch::StreamScales, kMaxStepRows * kMaxStreams),
                   .sums = context_.scratch<float>(Scratch::StreamFloats, row_streams * sum_stride),
                   .sum_stride = sum_stride,
                   .gains = op.gains,
                   .out = op.out,
                   .row_blocks = ceil_div(rows, block_rows)};
  const bool fused = usual && rows <= kFusedRows && 2 * rows * streams.width <= context_.card.shared_bytes / 4;
  if (!fused) {
    a.staged = context_.scratch_operand(Scratch::StreamHalves, rows, streams.row_values());
    context_.launch(stage_kernel, {dim3(rows, streams.count), kThreads, kResultsOffset, Footprint::Slight}, a);
    a.update = {};
  }
  launch_mixer(
      context_,
      !usual ? mixer_down_kernel<2, true> : (groups == 1 ? mixer_down_kernel<1, false> : mixer_down_kernel<2, false>),
      a,
      {.blocks = (down.tiles + inject.tiles) * streams.count,
       .warps = kMixerWarps,
       .result_floats = kMixerWarps * block_rows * kTileRows,
       .input_rows = fused ? rows : 0,
       .input_width = streams.width,
       .chunk_size = std::max(down.chunk_size, inject.chunk_size),
       .ring_bytes = std::max(warp_bytes(down, streams.width), warp_bytes(inject, streams.width))});
  launch_mixer(
      context_,
      !usual ? mixer_up_kernel<2, true> : (groups == 1 ? mixer_up_kernel<1, false> : mixer_up_kernel<2, false>), a,
      {.blocks = streams.width / kUpColumns + 1,
       .warps = 2 * streams.count,
       .result_floats = streams.count * block_rows * kUpColumns,
       .input_rows = std::min(rows, block_rows),
       .input_width = a.rank,
       .chunk_size = up.chunk_size,
       .ring_bytes = up.tile_bytes()});
}

}  // namespace outrider::ops::cuda

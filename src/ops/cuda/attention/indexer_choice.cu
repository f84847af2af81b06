// Chooses a row's best blocks, with a block of threads for each row. A radix selection finds the lowest score that is
// taken. One more pass lists, in order, the blocks above it and the first of those that equal it.
// Scores are never negative nor NaN, so their bits order them.
#include "ops/cuda/attention/sparse.cuh"
#include "ops/cuda/primitives/arithmetic.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kBins = 4 * kThreads;

struct Shared {
  alignas(16) std::array<Word, kBins> counts;
  std::array<Word, kThreads / kWarp> warp_sums;
  Word digit;
  Word wanted;
};

struct Scan {
  Word before;  // the sum over the lower threads
  Word total;
};

OUTRIDER_DEVICE Scan block_scan(Word value, Shared& shared) {
  const Word through = running_sum(value);
  const int warp = warp_index();
  __syncthreads();
  if (lane_index() == kWarp - 1) shared.warp_sums[warp] = through;
  __syncthreads();
  const Word sum = lane_index() < kThreads / kWarp ? shared.warp_sums[lane_index()] : 0;
  return {__reduce_add_sync(kAllLanes, lane_index() < warp ? sum : 0) + through - value,
          __reduce_add_sync(kAllLanes, sum)};
}

// Loads `Count` groups of four scores that are `stride` apart, with 0 past the last group.
template <int Count>
OUTRIDER_DEVICE std::array<Word, 4 * Count> load_scores(const float* scores, int blocks, int first, int stride) {
  std::array<Word, 4 * Count> bits;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const uint4 four = first + i * stride < blocks ? at<uint4>(scores + first + i * stride) : uint4{};
    bits[4 * i] = four.x;
    bits[4 * i + 1] = four.y;
    bits[4 * i + 2] = four.z;
    bits[4 * i + 3] = four.w;
  }
  return bits;
}

struct Threshold {
  Word bits;
  Word ties;  // so many blocks of just this score are taken
};

OUTRIDER_DEVICE Threshold find_threshold(const float* scores, int blocks, int budget, Shared& shared) {
  constexpr int kBatch = 8;
  constexpr int kStride = 4 * kThreads;
  const int own_bins = kBins - 4 - 4 * thread_index();  // the first thread has the highest
  Threshold found{0, static_cast<Word>(budget)};
#pragma unroll 1
  for (int shift = 20; shift >= 0; shift -= 10) {
    const Word bins = shift == 20 ? kBins : 1 << 10;
    at<uint4>(&shared.counts[own_bins]) = {};
    __syncthreads();
    for (int first = 4 * thread_index(); first < blocks; first += kBatch * kStride) {
      const auto bits = load_scores<kBatch>(scores, blocks, first, kStride);
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) {
        // Below the range that is left, the difference wraps round to a large digit.
        const Word digit = (bits[i] - found.bits) >> shift;
        if (digit < bins && first + i / 4 * kStride + i % 4 < blocks) atomicAdd(&shared.counts[digit], 1);
      }
    }
    __syncthreads();
    const uint4 four = at<uint4>(&shared.counts[own_bins]);
    const std::array<Word, 4> counts{four.x, four.y, four.z, four.w};
    Word above = block_scan(four.x + four.y + four.z + four.w, shared).before;
#pragma unroll
    for (int i = 3; i >= 0; --i) {
      if (above < found.ties && found.ties <= above + counts[i]) {
        shared.digit = own_bins + i;
        shared.wanted = found.ties - above;
      }
      above += counts[i];
    }
    __syncthreads();
    found = {found.bits + (shared.digit << shift), shared.wanted};
  }
  return found;
}

// Calls take(nth, block) for the chosen blocks.
OUTRIDER_DEVICE void list_blocks(const float* scores, int blocks, Threshold threshold, Shared& shared, auto&& take) {
  constexpr int kOwn = 32;  // neighbouring scores of a thread; the scan's two counts must each fit 16 bits
  Word higher_so_far = 0;
  Word equal_so_far = 0;
  for (int base = 0; base < blocks; base += kOwn * kThreads) {
    const int first = base + kOwn * thread_index();
    const auto bits = load_scores<kOwn / 4>(scores, blocks, first, 4);
    Word higher = 0;
    Word equal = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      higher |= bits[i] > threshold.bits && first + i < blocks ? 1U << i : 0;
      equal |= bits[i] == threshold.bits && first + i < blocks ? 1U << i : 0;
    }
    const Scan scan = block_scan(__popc(higher) | __popc(equal) << 16, shared);
    Word ties = equal_so_far + (scan.before >> 16);
    Word nth = higher_so_far + (scan.before & 0xffff) + min(ties, threshold.ties);
    for (Word left = higher | (ties < threshold.ties ? equal : 0); left != 0; left &= left - 1) {
      const int i = __ffs(static_cast<int>(left)) - 1;
      if ((equal >> i & 1) == 0 || ties++ < threshold.ties) take(nth++, first + i);
    }
    higher_so_far += scan.total & 0xffff;
    equal_so_far += scan.total >> 16;
  }
}

__global__ void __launch_bounds__(kThreads, 2) choose_kernel(const __grid_constant__ SparseArguments a) {
  __shared__ Shared shared;
  pdl_trigger();
  touch_arguments(a);
  const IndexerShape& shape = a.sparse.indexer.shape;
  const int row = a.first_row + block_index();
  const int position = a.step->rows[row].position;
  if (row >= a.step->counts.rows || position < a.sparse.first_choosing()) {
    if (blockIdx.x == 0 && thread_index() < kWarp) pdl_wait();  // so that this kernel ends after the one before
    return;
  }
  const int blocks = a.sparse.full_blocks(position);
  const float* scores = a.scores + static_cast<std::size_t>(block_index()) * a.score_stride;
  const int words = position < a.masked_end ? a.masked_end / kWarp : 0;
  Word* mask = a.masks + row * words;
  pdl_wait();
  // A mask begins as all that follows the last full block.
  for (int word = thread_index(); word < words; word += kThreads) {
    const int before_tail = a.sparse.block_start(blocks) - word * kWarp;
    mask[word] = before_tail < kWarp ? kAllLanes << max(before_tail, 0) : 0;
  }
  list_blocks(scores, blocks, find_threshold(scores, blocks, shape.budget, shared), shared, [&](Word nth, int block) {
    a.chosen[row * shape.budget + nth] = block;
    if (words == 0) return;
    const int first = a.sparse.block_start(block);
    const std::uint64_t bits = ((std::uint64_t{1} << shape.block_tokens) - 1) << first % kWarp;
    atomicOr(mask + first / kWarp, static_cast<Word>(bits));
    if (bits >> kWarp != 0) atomicOr(mask + first / kWarp + 1, static_cast<Word>(bits >> kWarp));
  });
}

}  // namespace

void choose_blocks(Context& context, const SparseArguments& arguments) {
  context.launch(choose_kernel, {dim3(arguments.row_count), kThreads, 0, Footprint::Slight}, arguments);
}

}  // namespace outrider::ops::cuda

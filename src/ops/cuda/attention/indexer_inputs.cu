// Prepares a step of sparse attention, with a warp for each head of each row: the attention's heads, then the indexer's
// queries, and last its key. A row that ends a block makes the block's key from the raw keys on its own path.
#include "ops/cuda/attention/prepare_head.cuh"
#include "ops/cuda/attention/sparse.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int attention_heads(const Attention& op) {
  return (op.cache_only ? 0 : op.shape.heads) + 2 * op.shape.kv_heads;
}
constexpr int index_queries(const SparseAttention& op) { return op.attention.cache_only ? 0 : op.indexer.shape.heads; }

OUTRIDER_DEVICE int4 rope_position(const RowData& row) {
  return {row.position + row.rope_offsets[0], row.position + row.rope_offsets[1], row.position + row.rope_offsets[2],
          0};
}

// Leaves RoPE(RMSNorm(load())) in `values`. `load` must call pdl_wait().
OUTRIDER_DEVICE void norm_and_turn(const SparseArguments& a, const float* norm, int4 position, auto&& load,
                                   float* values) {
  const int size = a.sparse.indexer.shape.head_size;
  const int pairs = a.op.shape.rotary_size / 2;
  const auto rope = [&](int pair) {
    if (pair >= pairs) return float2{};
    const int others = pair % 3 == 1 ? position.y : position.z;
    float2 unit;
    sincosf(static_cast<float>(pair % 3 == 0 ? position.x : others) * a.op.frequencies[pair], &unit.y, &unit.x);
    return float2{unit.x * a.op.rope_scale, unit.y * a.op.rope_scale};
  };
  const float2 first_rope = rope(lane_index());
  const HeadPart weights = load_head(norm, size);
  HeadPart x = load();
  normalise_head(x, weights, size, a.op.epsilon);
  turn_head(x, a.op.shape, pairs, first_rope, rope, values);
}

OUTRIDER_DEVICE void prepare_query(const SparseArguments& a, int row, int head, float* values) {
  const IndexerShape& shape = a.sparse.indexer.shape;
  const auto load = [&] {
    pdl_wait();
    return load_head(a.projected(row) + a.index_column() + head * shape.head_size, shape.head_size);
  };
  norm_and_turn(a, a.sparse.indexer.query_norm, rope_position(a.step->rows[row]), load, values);
  store_halves(a.index_queries + (row * shape.heads + head) * shape.head_size, values, shape.head_size);
}

OUTRIDER_DEVICE const float* raw_key(const SparseArguments& a, int row) {
  return a.projected(row + 1) - a.sparse.indexer.shape.head_size;
}

// For the block that the row ends. Earlier steps left the raw keys before the sequence's start in the ring.
OUTRIDER_DEVICE void make_block_key(const SparseArguments& a, const BoundSequence& sequence, int row, float* values) {
  const IndexerPage page = a.sparse.page();
  const int size = page.shape.head_size;
  const RowPath path = RowPath::of(a, sequence, row);
  const int last = a.step->rows[row].position;
  const int first = last + 1 - page.shape.block_tokens;
  const auto row_at = [&](int position) { return sequence.first_row + path.index(position) - sequence.start; };
  const int4 position = first < sequence.start ? at<int4>(a.indexer_page(sequence, first) + page.position(first))
                                               : rope_position(a.step->rows[row_at(first)]);
  const auto load_mean = [&] {
    HeadPart sum{};
    for (int old = first; old < sequence.start; ++old) {
      const auto* key = reinterpret_cast<const half*>(a.indexer_page(sequence, old) + page.recent_key(old));
#pragma unroll
      for (int i = 0; i < kLargestHead / kWarp; ++i) {
        if (i * kWarp < size) sum[i] += __half2float(key[i * kWarp + lane_index()]);
      }
    }
    pdl_wait();
    for (int own = max(first, sequence.start); own <= last; ++own) {
      const HeadPart key = load_head(raw_key(a, row_at(own)), size);
#pragma unroll
      for (int i = 0; i < kLargestHead / kWarp; ++i) sum[i] += __half2float(to_half(key[i]));
    }
    const float share = __frcp_rn(static_cast<float>(page.shape.block_tokens));
#pragma unroll
    for (float& value : sum) value *= share;
    return sum;
  };
  norm_and_turn(a, a.sparse.indexer.key_norm, position, load_mean, values);
}

OUTRIDER_DEVICE void cache_key(const SparseArguments& a, int row, float* values) {
  const IndexerPage page = a.sparse.page();
  const int size = page.shape.head_size;
  const RowData& own = a.step->rows[row];
  const BoundSequence& sequence = a.step->sequences[own.sequence];
  const int index = sequence.start + row - sequence.first_row;
  std::byte* to = a.indexer_page(sequence, index);
  const int4 position = rope_position(own);
  const bool kept = !page.is_overwritten(index, sequence.start + sequence.row_count);
  const float* key = values;
  if (a.sparse.ends_block(own.position)) {
    make_block_key(a, sequence, row, values);
    // Other branches' blocks get there when they are accepted.
    if (index == own.position) store_halves(reinterpret_cast<half*>(to + page.block_key(index)), key, size);
  } else {
    key = raw_key(a, row);
    pdl_wait();
  }
  if (!kept) return;
  store_halves(reinterpret_cast<half*>(to + page.recent_key(index)), key, size);
  if (lane_index() == 0) at<int4>(to + page.position(index)) = position;
}

template <bool FourBits>
__global__ void __launch_bounds__(kPrepareWarps* kWarp)
    prepare_sparse_kernel(const __grid_constant__ SparseArguments a) {
  __shared__ SharedHeads heads;
  const int row = block_index();
  const int head = static_cast<int>(blockIdx.y) * kPrepareWarps + warp_index();
  const int index_head = head - attention_heads(a.op);
  float* values = heads[warp_index()].data();
  pdl_trigger();
  touch_arguments(a);
  if (row >= a.step->counts.rows || index_head > index_queries(a.sparse)) return pdl_wait();
  if (index_head < 0) return prepare_head<FourBits>(a, row, head, values);
  if (index_head == index_queries(a.sparse)) return cache_key(a, row, values);
  prepare_query(a, row, index_head, values);
}

}  // namespace

void prepare_sparse(Context& context, const SparseArguments& arguments) {
  const int heads = attention_heads(arguments.op) + index_queries(arguments.sparse) + 1;
  context.launch(arguments.op.cache_type == CacheType::Q4 ? prepare_sparse_kernel<true> : prepare_sparse_kernel<false>,
                 {dim3(context.size.rows, ceil_div(heads, kPrepareWarps)), kPrepareWarps * kWarp, 0, Footprint::Slight},
                 arguments);
}

}  // namespace outrider::ops::cuda

// Applies RMSNorm and RoPE to queries and keys, and writes keys and values to the KV cache in its type. One warp takes
// one head of one row, which has at most 256 dimensions.
#include "ops/cuda/attention/prepare_head.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int prepared_heads(const Attention& op) {
  return (op.cache_only ? 0 : op.shape.heads) + 2 * op.shape.kv_heads;
}

template <bool FourBits>
__global__ void __launch_bounds__(kPrepareWarps* kWarp) prepare_kernel(const __grid_constant__ AttentionArguments a) {
  __shared__ SharedHeads heads;
  const int head = static_cast<int>(blockIdx.y) * kPrepareWarps + warp_index();
  pdl_trigger();
  touch_arguments(a);
  if (block_index() >= a.step->counts.rows || head >= prepared_heads(a.op)) return pdl_wait();
  prepare_head<FourBits>(a, block_index(), head, heads[warp_index()].data());
}

}  // namespace

void prepare_attention(Context& context, const AttentionArguments& arguments, int layers) {
  const dim3 blocks(context.size.rows, ceil_div(prepared_heads(arguments.op), kPrepareWarps), layers);
  context.launch(arguments.op.cache_type == CacheType::Q4 ? prepare_kernel<true> : prepare_kernel<false>,
                 {blocks, kPrepareWarps * kWarp, 0, Footprint::Slight}, arguments);
}

}  // namespace outrider::ops::cuda

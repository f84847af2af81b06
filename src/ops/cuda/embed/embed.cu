// Embed and MtpInput, with a block for each row. It dequantises the token's row of the table into shared memory.
#include "ops/cuda/operators.h"
#include "ops/cuda/primitives/residual.cuh"
#include "ops/cuda/weights/codecs.cuh"

namespace outrider::ops::cuda {
namespace {

// Gives the row's own embedding, or else leaves its token's in shared memory.
template <bool AllTypes>
__device__ const float* look_up(const Tiles& table, int width, const RowData& row) {
  if (row.embedding != nullptr) return row.embedding;
  const int token = input_token(row);
  auto* values = reinterpret_cast<float*>(dynamic_shared());
  with_type<AllTypes>(table.type, [&](auto tag) {
    constexpr WeightType kType = decltype(tag)::kType;
    constexpr int kSlabs = chunk_columns(kType) / kSlab;
    for (int i = thread_index(); i < ceil_div(width, kSlab) * 4; i += kNormThreads) {
      const int slab = i / 4;
      const Slab<kType> share(table.tile(token / kTileRows) + slab / kSlabs * table.chunk_size, slab % kSlabs,
                              token % 8 * 4 + i % 4);
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        const Pairs pairs = token % kTileRows < 8 ? share.weights(block, 0) : share.weights(block, 1);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          at<float2>(values + slab * kSlab + 32 * block + i % 4 * 8 + 2 * pair) =
              __half22float2(as_halves(pairs[pair]));
        }
      }
    }
  });
  __syncthreads();
  return values;
}

template <class Operator>
struct LookupArguments {
  const StepData* step;
  Operator op;
  Tiles table;
  bool prefill;
};

template <bool AllTypes>
__global__ void __launch_bounds__(kNormThreads) embed_kernel(LookupArguments<Embed> a) {
  pdl_trigger();
  const int row = block_index();
  if (row >= a.step->counts.rows) return pdl_wait();
  const Residual& residual = a.op.residual;
  const int width = residual.normed.width;
  if (thread_index() < kWarp) prefetch(reinterpret_cast<const std::byte*>(residual.norm), width * 4);
  const float* values = look_up<AllTypes>(a.table, width, a.step->rows[row]);
  pdl_wait();
  if (a.prefill) {
    for (int column = 4 * thread_index(); column < width; column += 4 * kNormThreads) {
      at<float4>(residual.values + row * width + column) = at<float4>(values + column);
    }
    prefill_rms_norm_row(residual, row);
    return;
  }
#pragma unroll 4
  for (int column = thread_index(); column < width; column += kNormThreads) {
    store_residual(residual, row, column, values[column], __ldg(residual.norm + column), true);
  }
}

template <bool AllTypes>
__global__ void __launch_bounds__(kNormThreads) mtp_input_kernel(LookupArguments<MtpInput> a) {
  pdl_trigger();
  pdl_wait();
  const int row = block_index();
  if (row >= a.step->counts.rows) return;
  const int width = a.op.table.columns;
  const bool hidden = blockIdx.y == 1;
  const float* norm = hidden ? a.op.hidden_norm : a.op.token_norm;
  if (thread_index() < kWarp) prefetch(reinterpret_cast<const std::byte*>(norm), width * 4);
  const float* values = hidden ? a.step->rows[row].hidden_in : look_up<AllTypes>(a.table, width, a.step->rows[row]);
  const auto store = [&](int column, float4 normed) {
    store_operand(operand_row(a.op.out, row) + (hidden ? width : 0), column, normed, a.prefill);
  };
  if (values != nullptr) {
    rms_norm_row(values, norm, width, a.op.epsilon, store);
  } else {
    for (int column = 4 * thread_index(); column < width; column += 4 * kNormThreads) store(column, float4{});
  }
}

int row_size(const Matrix& table) { return round_up(table.columns, kSlab) * static_cast<int>(sizeof(float)); }

}  // namespace

void embed(Context& context, const Embed& op) {
  context.launch(is_generic(op.table.type) ? embed_kernel<true> : embed_kernel<false>,
                 {dim3(context.size.rows), kNormThreads, row_size(op.table)},
                 {context.step, op, Tiles(op.table), context.is_prefill()});
}

void mtp_input(Context& context, const MtpInput& op) {
  context.launch(is_generic(op.table.type) ? mtp_input_kernel<true> : mtp_input_kernel<false>,
                 {dim3(context.size.rows, 2), kNormThreads, row_size(op.table)},
                 {context.step, op, Tiles(op.table), context.is_prefill()});
}

}  // namespace outrider::ops::cuda

// The operators that give each row one block: both ends of the forward pass, and the norms of a prompt.
#include "ops/cuda/drafting/drafting.h"
#include "ops/cuda/operators.h"
#include "ops/cuda/primitives/residual.cuh"
#include "ops/cuda/weights/codecs.cuh"
#include "ops/keep_paths.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = 512;

struct FetchArguments {
  const StepData* from;
  StepData* to;
  StepSize size;
};

// Reading pinned memory from a kernel is quicker than a copy node. Each block takes one of the arrays.
__global__ void fetch_kernel(FetchArguments a) {
  const auto copy = [](void* to, const void* from, std::size_t bytes) {
#pragma unroll 4
    for (std::size_t i = threadIdx.x; i * sizeof(uint4) < bytes; i += kThreads) {
      static_cast<uint4*>(to)[i] = __ldcv(static_cast<const uint4*>(from) + i);
    }
  };
  switch (block_index()) {
    case 0:
      return copy(a.to, a.from, offsetof(StepData, sequences) + a.size.sequences * sizeof(BoundSequence));
    case 1:
      return copy(&a.to->draws, &a.from->draws, a.size.draws * sizeof(BoundDraw));
    case 2:
      return copy(&a.to->rows, &a.from->rows, a.size.rows * sizeof(RowData));
    default:
      return copy(&a.to->chains, &a.from->chains, a.size.kind == StepKind::Tree ? a.size.rows * sizeof(Chain) : 0);
  }
}

__global__ void keep_kernel(const __grid_constant__ KeepPaths op) {
  keep_word(op, op.paths[blockIdx.y], block_index() * kThreads + thread_index());
}

// Gives the row's own embedding, or else leaves its token's in shared memory.
template <bool AllTypes>
__device__ const float* look_up(const Tiles& table, int width, const RowData& row) {
  if (row.embedding != nullptr) return row.embedding;
  const int token = input_token(row);
  auto* values = reinterpret_cast<float*>(dynamic_shared());
  with_type<AllTypes>(table.type, [&](auto tag) {
    constexpr WeightType kType = decltype(tag)::kType;
    constexpr int kSlabs = chunk_columns(kType) / kSlab;
    for (int i = thread_index(); i < ceil_div(width, kSlab) * 4; i += kThreads) {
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
  bool prompt;
};

template <bool AllTypes>
__global__ void __launch_bounds__(kThreads) embed_kernel(LookupArguments<Embed> a) {
  release_next_kernel();
  const int row = block_index();
  if (row >= a.step->counts.rows) return wait_for_inputs();
  const Residual& residual = a.op.residual;
  const int width = residual.normed.width;
  if (thread_index() < kWarp) prefetch(reinterpret_cast<const std::byte*>(residual.norm), width * 4);
  const float* values = look_up<AllTypes>(a.table, width, a.step->rows[row]);
  wait_for_inputs();
  if (a.prompt) {
    for (int column = 4 * thread_index(); column < width; column += 4 * kThreads) {
      at<float4>(residual.values + row * width + column) = at<float4>(values + column);
    }
    normalise_prompt_row(residual, row);
    return;
  }
#pragma unroll 4
  for (int column = thread_index(); column < width; column += kThreads) {
    store_residual(residual, row, column, values[column], __ldg(residual.norm + column), true);
  }
}

template <bool AllTypes>
__global__ void __launch_bounds__(kThreads) join_kernel(LookupArguments<MtpInput> a) {
  release_next_kernel();
  wait_for_inputs();
  const int row = block_index();
  if (row >= a.step->counts.rows) return;
  const int width = a.op.table.columns;
  const bool hidden = blockIdx.y == 1;
  const float* norm = hidden ? a.op.hidden_norm : a.op.token_norm;
  if (thread_index() < kWarp) prefetch(reinterpret_cast<const std::byte*>(norm), width * 4);
  const float* values = hidden ? a.step->rows[row].hidden_in : look_up<AllTypes>(a.table, width, a.step->rows[row]);
  const auto store = [&](int column, float4 normed) {
    store_operand(operand_row(a.op.out, row) + (hidden ? width : 0), column, normed, a.prompt);
  };
  if (values != nullptr) {
    normalise_row(values, norm, width, a.op.epsilon, store);
  } else {
    for (int column = 4 * thread_index(); column < width; column += 4 * kThreads) store(column, float4{});
  }
}

struct FinalNormArguments {
  const StepData* step;
  LmHead op;
  Operand out;
};

__global__ void __launch_bounds__(kThreads) final_norm_kernel(FinalNormArguments a) {
  const int width = a.op.head.columns;
  const bool real = block_index() < a.step->counts.rows;
  const RowData row = a.step->rows[block_index()];
  if (thread_index() < kWarp) prefetch(reinterpret_cast<const std::byte*>(a.op.norm), width * 4);
  wait_for_inputs();
  release_next_kernel();  // by now every multiprocessor has room for it
  if (!real || (row.draw < 0 && row.hidden_out == nullptr)) return;
  normalise_row(a.op.residual + block_index() * width, a.op.norm, width, a.op.epsilon, [&](int column, float4 h) {
    if (row.hidden_out != nullptr) at<float4>(row.hidden_out + column) = h;
    if (row.draw >= 0) store_operand(operand_row(a.out, row.draw), column, h, false);
  });
}

__global__ void __launch_bounds__(kThreads) prompt_norm_kernel(Residual residual) {
  wait_for_inputs();
  release_next_kernel();
  normalise_prompt_row(residual, block_index());
}

int row_size(const Matrix& table) { return round_up(table.columns, kSlab) * static_cast<int>(sizeof(float)); }

}  // namespace

void fetch_step(Context& context, const StepData* from_host, StepData* to) {
  context.separate();
  context.launch(fetch_kernel, {4, kThreads}, {from_host, to, context.size});
  context.separate();
}

void keep_paths(Context& context, const KeepPaths& op) {
  if (op.path_count == 0 || op.words() == 0) return;
  context.separate();
  context.launch(keep_kernel, {dim3(ceil_div(op.words(), kThreads), op.path_count), kThreads}, op);
  context.separate();
}

void embed(Context& context, const Embed& op) {
  context.launch(is_generic(op.table.type) ? embed_kernel<true> : embed_kernel<false>,
                 {dim3(context.size.rows), kThreads, row_size(op.table)},
                 {context.step, op, Tiles(op.table), context.is_prompt()});
}

void join(Context& context, const MtpInput& op) {
  context.launch(is_generic(op.table.type) ? join_kernel<true> : join_kernel<false>,
                 {dim3(context.size.rows, 2), kThreads, row_size(op.table)},
                 {context.step, op, Tiles(op.table), context.is_prompt()});
}

void score(Context& context, const LmHead& op) {
  const int draws = context.size.draws;
  const Operand normed = context.scratch_operand(Scratch::HeadInput, draws, op.head.columns);
  context.launch(final_norm_kernel, {dim3(context.size.rows), kThreads}, {context.step, op, normed});
  if (draws > 0) project_tree(context, Project{.in = normed, .matrices = {op.head}, .out = op.logits}, draws);
}

void normalise_prompt(Context& context, const Residual& residual) {
  context.launch(prompt_norm_kernel, {dim3(context.size.rows), kThreads / 2}, residual);
}

}  // namespace outrider::ops::cuda

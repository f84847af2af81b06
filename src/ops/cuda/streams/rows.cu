// The stream operators that are a pass over each row beside the usual GEMMs: all but a tree step's mixer and the n-gram
// layer. Unless a kernel says otherwise, its grid is rows by streams.
#include <algorithm>
#include <bit>

#include "ops/cuda/matmul/prefill_gemm.h"
#include "ops/cuda/operators.h"
#include "ops/cuda/streams/streams.h"
#include "ops/cuda/streams/update.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = kPrefillNormThreads;

template <class Operator>
struct RowArguments {
  const StepData* step;
  Operator op;
  Operand out;
  bool prefill;
};

OUTRIDER_DEVICE int stream_index() { return static_cast<int>(blockIdx.y); }

__global__ void __launch_bounds__(kThreads) update_kernel(const __grid_constant__ RowArguments<UpdateStreams> a) {
  pdl_wait();
  pdl_trigger();
  if (block_index() >= a.step->counts.rows) return;
  update_stream(a.op.streams, a.op.update, block_index(), stream_index(), [](int /*column*/, float4 /*values*/) {});
}

struct PrefillMix {
  MixStreams op;
  Operand normed;
  const float* sums;  // [rows, sum_stride]: down's, and then inject's
  int sum_stride;
  Operand hidden;
  const half* gates;  // [rows, count * width], before the sigmoid
};

__global__ void __launch_bounds__(kThreads) norm_streams_kernel(const __grid_constant__ PrefillMix a) {
  pdl_wait();
  pdl_trigger();
  const StreamSet& streams = a.op.streams;
  const int first = stream_index() * streams.width;
  auto* kept = reinterpret_cast<float*>(dynamic_shared());
  update_stream(streams, a.op.update, block_index(), stream_index(),
                [&](int column, float4 values) { at<float4>(kept + column) = values; });
  half* out = operand_row(a.normed, block_index()) + first;
  rms_norm_row(kept, a.op.mixer.norm + first, streams.width, streams.epsilon,
               [&](int column, float4 values) { store_operand(out, column, values, true); });
}

// A block takes a row.
__global__ void __launch_bounds__(kThreads) activate_kernel(const __grid_constant__ PrefillMix a) {
  pdl_wait();
  pdl_trigger();
  const int row = block_index();
  const int count = a.op.streams.count;
  const float share = 1.0F / static_cast<float>(count);
  const float* sums = a.sums + row * a.sum_stride;
  for (int column = thread_index(); column < a.hidden.width; column += kThreads) {
    operand_row(a.hidden, row)[prefill_column(column)] = to_half(silu(sums[column] * share));
  }
  if (thread_index() >= a.op.mixer.inject.rows) return;
  a.op.gains[row * count + thread_index()] = 2 * sigmoid(sums[a.hidden.width + thread_index()] * share);
}

// The grid is rows by columns. All three arrays have their columns in prefill's order.
__global__ void __launch_bounds__(kThreads) mean_kernel(const __grid_constant__ PrefillMix a) {
  pdl_wait();
  pdl_trigger();
  const StreamSet& streams = a.op.streams;
  const int row = block_index();
  const int column = 8 * (static_cast<int>(blockIdx.y) * thread_count() + thread_index());
  if (column >= streams.width) return;
  const half* gates = a.gates + static_cast<std::size_t>(row) * streams.row_values() + column;
  std::array<float2, 4> sums{};
#pragma unroll 4
  for (int first = 0; first < streams.row_values(); first += streams.width) {
    const auto logits = std::bit_cast<Fragment>(at<uint4>(gates + first));
    const auto normed = std::bit_cast<Fragment>(at<uint4>(operand_row(a.normed, row) + first + column));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 logit = __half22float2(as_halves(logits[i]));
      const float2 value = __half22float2(as_halves(normed[i]));
      sums[i] = {fmaf(sigmoid(logit.x), value.x, sums[i].x), fmaf(sigmoid(logit.y), value.y, sums[i].y)};
    }
  }
  const float share = 1.0F / static_cast<float>(streams.count);
  const auto mean = [&](int i) { return pack_halves(sums[i].x * share, sums[i].y * share); };
  at<uint4>(operand_row(a.op.out, row) + column) = {mean(0), mean(1), mean(2), mean(3)};
}

__global__ void __launch_bounds__(kThreads) head_input_kernel(const __grid_constant__ RowArguments<StreamsHead> a) {
  const bool real = block_index() < a.step->counts.rows;
  const RowData row = a.step->rows[block_index()];
  const int width = a.op.streams.width;
  pdl_wait();
  pdl_trigger();
  if (!real) return;
  if (row.hidden_out != nullptr) {
    const float* from = a.op.streams.at(block_index(), stream_index());
    for (int column = 4 * thread_index(); column < width; column += 4 * kThreads) {
      at<float4>(row.hidden_out + stream_index() * width + column) = at<float4>(from + column);
    }
  }
  if (row.draw < 0) return;
  const half* from = operand_row(a.op.in, block_index());
  const int stride = 2 * kThreads * a.op.streams.count;
  for (int column = 2 * (stream_index() * kThreads + thread_index()); column < width; column += stride) {
    at<Word>(operand_row(a.out, row.draw) + column) = at<Word>(from + (a.prefill ? prefill_column(column) : column));
  }
}

__global__ void __launch_bounds__(kThreads) join_kernel(const __grid_constant__ RowArguments<MtpStreams> a) {
  pdl_wait();
  pdl_trigger();
  const int row = block_index();
  if (row >= a.step->counts.rows) return;
  const StreamSet& streams = a.op.streams;
  const int width = streams.width;
  const int first = stream_index() * width;
  half* out = operand_row(a.out, row * streams.count + stream_index());
  rms_norm_row(a.op.embedded + row * width, a.op.token_norm, width, streams.epsilon,
               [&](int column, float4 values) { store_operand(out, column, values, a.prefill); });

  const float* hidden = a.step->rows[row].hidden_in;
  const int normed_from = a.op.norms_each_stream ? first : 0;
  const int normed = a.op.norms_each_stream ? width : streams.row_values();
  float squares = 0;
#pragma unroll 5
  for (int column = 4 * thread_index(); hidden != nullptr && column < normed; column += 4 * kThreads) {
    const float4 x = at<float4>(hidden + normed_from + column);
    squares = dot(x, x, squares);
  }
  const float factor = inverse_rms(block_sum(squares), normed, streams.epsilon);
  for (int column = 4 * thread_index(); column < width; column += 4 * kThreads) {
    const float4 x = hidden != nullptr ? scaled(at<float4>(hidden + first + column), factor) : float4{};
    store_operand(out + width, column, times(x, at<float4>(a.op.hidden_norm + first + column)), a.prefill);
  }
}

Grid stream_grid(const Context& context, const StreamSet& streams, int shared_bytes = 0) {
  return {dim3(context.size.rows, streams.count), kThreads, shared_bytes};
}

Operand from_row(Operand operand, std::size_t row) {
  operand.data += sizeof(half) * row * operand_stride(operand.width);
  return operand;
}

}  // namespace

void CudaStreams::apply(const UpdateStreams& op) {
  if (op.update.output == nullptr) return;
  context_.launch(update_kernel, stream_grid(context_, op.streams), {context_.step, op});
}

void CudaStreams::mix_prefill(const MixStreams& op) {
  const int rows = context_.size.rows;
  const StreamMixer& mixer = op.mixer;
  const int sum_stride = round_up(mixer.down.rows + op.streams.count, 4);
  auto* sums = context_.scratch<float>(Scratch::StreamFloats, static_cast<std::size_t>(rows) * sum_stride);
  const Operand normed = context_.scratch_operand(Scratch::StreamHalves, std::size_t{2} * rows, mixer.down.columns);
  auto* gates = reinterpret_cast<half*>(from_row(normed, rows).data);
  const PrefillMix a{
      op, normed, sums, sum_stride, context_.scratch_operand(Scratch::StreamHidden, rows, mixer.down.rows), gates};
  context_.launch(norm_streams_kernel, stream_grid(context_, op.streams, op.streams.width * sizeof(float)), a);
  launch_prefill_gemm(context_,
                      {.in = normed,
                       .matrices = {{{Tiles(mixer.down), sums}, {Tiles(mixer.inject), sums + mixer.down.rows}}},
                       .count = mixer.inject.rows > 0 ? 2 : 1,
                       .out_stride = sum_stride});
  context_.launch(activate_kernel, {dim3(rows), kThreads}, a);
  launch_prefill_gemm(
      context_,
      {.in = a.hidden, .matrices = {{{Tiles(mixer.up), gates}}}, .store = Store::Halves, .out_stride = mixer.up.rows});
  constexpr int kMeanThreads = 64;
  context_.launch(mean_kernel, {dim3(rows, ceil_div(op.streams.width, 8 * kMeanThreads)), kMeanThreads}, a);
}

void CudaStreams::apply(const StreamsHead& op) {
  const int draws = context_.size.draws;
  const Operand chosen = context_.scratch_operand(Scratch::HeadInput, draws, op.head.columns);
  context_.launch(head_input_kernel, stream_grid(context_, op.streams),
                  {context_.step, op, chosen, context_.is_prefill()});
  if (draws > 0) project_tree(context_, Project{.in = chosen, .matrices = {op.head}, .out = op.logits}, draws);
}

// The streams become rows of a GEMM, whose result is laid out as they are. It takes as many at once as a step may have.
void CudaStreams::apply(const MtpStreams& op) {
  const int total = context_.size.rows * op.streams.count;
  const Operand joined = context_.scratch_operand(Scratch::StreamHalves, total, op.matrix.columns);
  context_.launch(join_kernel, stream_grid(context_, op.streams), {context_.step, op, joined, context_.is_prefill()});
  for (int done = 0; done < total;) {
    const Project part{from_row(joined, done), {op.matrix}, op.streams.at(0, done)};
    const int rows = context_.is_prefill() ? context_.size.rows
                                           : std::min<int>(kUsualStepRows, std::bit_floor<unsigned>(total - done));
    context_.is_prefill() ? project_prefill(context_, part) : project_tree(context_, part, rows);
    done += rows;
  }
}

}  // namespace outrider::ops::cuda

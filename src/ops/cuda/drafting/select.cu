// Select, which draws a block's tokens one after the other. The first kernel lists each draw's largest logits as
// candidates. The second gives each block of drafts one thread block, which walks its rows and rescores the candidates
// by the token drawn before. Rows of the FP16 codebooks are aligned to 16 bytes.
#include "ops/cuda/drafting/drafting.h"
#include "ops/cuda/primitives/arithmetic.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarp;
static_assert(kMaxSelectRank <= kThreads && kMaxCandidates * kMaxClasses <= kThreads && kClassRun == kWarp);

struct alignas(16) Candidate {
  float logit;
  int token;  // -1 for none
  int successor;
};

struct SelectArguments {
  const StepData* step;
  Select op;
  Candidate* candidates;  // [draws, op.classes, op.candidates]

  OUTRIDER_DEVICE int count() const { return op.classes * op.candidates; }
  OUTRIDER_DEVICE const half* row_of(const std::uint16_t* codebook, int index) const {
    return reinterpret_cast<const half*>(codebook) + static_cast<std::size_t>(index) * op.rank;
  }
};

// Gives a key that at least `count` threads reach, found bit by bit down to `last_bit`. The whole block calls it.
OUTRIDER_DEVICE Word floor_of_largest(Word key, int count, Word last_bit) {
  Word floor = 0;
#pragma unroll 1
  for (Word bit = 1U << 31; bit >= last_bit; bit /= 2) {
    if (__syncthreads_count(key >= (floor | bit) ? 1 : 0) >= count) floor |= bit;
  }
  return floor;
}

__global__ void __launch_bounds__(kThreads) candidates_kernel(const __grid_constant__ SelectArguments a) {
  __shared__ std::array<Word, kThreads> keys;
  __shared__ std::array<int, kThreads> columns;
  __shared__ std::array<int, kThreads> starts;  // the first columns of the threads that have a candidate
  __shared__ int holders;
  __shared__ int found;
  pdl_trigger();
  const Sample& from = a.op.from;
  const int thread = thread_index();
  const bool real = block_index() < a.step->counts.draws;
  if (thread == 0) holders = found = 0;
  pdl_wait();
  if (!real) return;

  const float* logits = from.logits + static_cast<std::size_t>(block_index()) * from.stride;
  const int own_class = static_cast<int>(blockIdx.y);
  const int first_column = (thread / kWarp * a.op.classes + own_class) * kClassRun + lane_index();
  const int stride = kThreads * a.op.classes;
  float best = -INFINITY;
  // An unrolled loop would test for its end between the loads, and wait for each.
  constexpr int kBatch = 32;
#pragma unroll 1
  for (int first = first_column; first < from.columns; first += kBatch * stride) {
    std::array<float, kBatch> values;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = logits[first + i * stride < from.columns ? first + i * stride : first];
#pragma unroll
    for (const float value : values) best = fmaxf(best, value);
  }
  const Word floor = floor_of_largest(ordered_key(best), a.op.candidates, 1U << 8);
  if (best > -INFINITY && ordered_key(best) >= floor) starts[atomicAdd(&holders, 1)] = first_column;
  __syncthreads();
  // Neighbouring columns belong to different threads, so the list overflows only if a thousand logits are alike.
  const int each = ceil_div(from.columns, stride);
#pragma unroll 1
  for (int i = thread; i < holders * each; i += kThreads) {
    const int column = starts[i / each] + i % each * stride;
    const float value = column < from.columns ? logits[column] : -INFINITY;
    if (!(value > -INFINITY) || ordered_key(value) < floor) continue;
    const int entry = atomicAdd(&found, 1);
    if (entry >= kThreads) continue;
    keys[entry] = ordered_key(value);
    columns[entry] = column;
  }
  __syncthreads();

  Candidate* out = a.candidates + block_index() * a.count() + own_class * a.op.candidates;
  const int count = min(found, kThreads);
  if (thread >= count) {
    if (thread < a.op.candidates) out[thread] = {-INFINITY, -1, 0};
    return;
  }
  const Word key = keys[thread];
  const int column = columns[thread];
  const int token = from.tokens != nullptr ? from.tokens[column] : column;
  int place = 0;
#pragma unroll 4
  for (int i = 0; i < count; ++i) place += keys[i] > key || (keys[i] == key && columns[i] < column) ? 1 : 0;
  if (place >= a.op.candidates) return;
  const int successor = a.op.successors_by_column ? column : max(0, token);
  out[place] = {key_value(key), token, successor};
  for (int r = 0; r < a.op.rank; r += 64) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(a.row_of(a.op.successors, successor) + r));
  }
}

// What a thread block keeps of its walk. Thread i looks after candidate i.
struct Walk {
  alignas(16) std::array<float, kMaxSelectRank> context;
  alignas(BoundDraw) std::array<std::byte, sizeof(BoundDraw)> draw;  // of this row, with the tokens drawn before it
  std::array<int, kThreads> successors;
  std::array<int, kThreads> tokens;
  std::array<float, kThreads> edges;
  std::array<float, kThreads> heavy;  // the scores that top_p may keep
  int heavy_count;
  std::array<uint2, kWarps> leaders;
  std::array<int, kMaxTreeRows + 1> path;  // the block's first token, then those drawn
};

constexpr int kOwn = 8;  // the candidates whose edges a warp finds at once

OUTRIDER_DEVICE void find_edges(const SelectArguments& a, Walk& walk, int first) {
  const int own_first = first + thread_index() / kWarp;
  std::array<float, kOwn> sums{};
#pragma unroll 1
  for (int r = 8 * lane_index(); r < a.op.rank; r += 8 * kWarp) {
    std::array<uint4, kOwn> loaded{};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int candidate = own_first + i * warp_count();
      if (candidate < a.count()) loaded[i] = at<uint4>(a.row_of(a.op.successors, walk.successors[candidate]) + r);
    }
    const auto widened = [](Word low, Word high) {
      const float2 lower = __half22float2(as_halves(low));
      const float2 upper = __half22float2(as_halves(high));
      return float4{lower.x, lower.y, upper.x, upper.y};
    };
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      sums[i] = dot(at<float4>(&walk.context[r]), widened(loaded[i].x, loaded[i].y), sums[i]);
      sums[i] = dot(at<float4>(&walk.context[r + 4]), widened(loaded[i].z, loaded[i].w), sums[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (own_first + i * warp_count() >= a.count()) break;
    const float sum = lane_sum(sums[i]);
    if (lane_index() == 0) walk.edges[own_first + i * warp_count()] = sum;
  }
}

struct Leader {
  float score;
  int thread;
};

// This and the next two are called by the whole block.
OUTRIDER_DEVICE Leader find_leader(Walk& walk, float score) {
  const auto best_of_warp = [](uint2 own) {
    const Word key = __reduce_max_sync(kAllLanes, own.x);
    return uint2{key, __reduce_min_sync(kAllLanes, own.x == key ? own.y : UINT_MAX)};
  };
  const uint2 of_warp = best_of_warp({ordered_key(score), threadIdx.x});
  __syncthreads();
  if (lane_index() == 0) walk.leaders[thread_index() / kWarp] = of_warp;
  __syncthreads();
  const uint2 best = best_of_warp(walk.leaders[min(lane_index(), warp_count() - 1)]);
  return {key_value(best.x), static_cast<int>(best.y)};
}

// Whether top_k, top_p and min_p keep this thread's score.
OUTRIDER_DEVICE bool passes_filters(const BoundDraw& draw, Walk& walk, int count, float score) {
  const float best = find_leader(walk, score).score;
  const bool cuts = draw.top_k > 0 && draw.top_k < count;
  const Word floor = cuts ? floor_of_largest(ordered_key(score), draw.top_k, 1) : 0;
  const bool is_top = score > -INFINITY && ordered_key(score) >= floor;
  const float weight = is_top ? __expf(score - best) : 0;
  const bool passes = is_top && (score == best || weight >= draw.min_p);
  if (draw.top_p >= 1) return passes;
  // The lighter ones together weigh less than 1 - top_p.
  const bool is_heavy = is_top && weight >= (1 - draw.top_p) / kThreads;
  if (is_heavy) walk.heavy[atomicAdd(&walk.heavy_count, 1)] = score;
  const float total = block_sum(weight);
  if (!is_heavy) return false;
  float above = 0;
#pragma unroll 4
  for (int i = 0; i < walk.heavy_count; ++i) above += walk.heavy[i] > score ? __expf(walk.heavy[i] - best) : 0;
  return passes && (score == best || above < draw.top_p * total);
}

// Gives the winner. `for_confidence` is this thread's part of the confidence head's sum.
OUTRIDER_DEVICE int report_race(const SelectArguments& a, Walk& walk, float score, float for_confidence, Drawn& drawn) {
  const Leader winner = find_leader(walk, score);
  const auto token_of = [&](const Leader& leader) { return max(0, walk.tokens[leader.thread]); };
  const auto weight_of = [&](float value) { return value > -INFINITY ? __expf(value - winner.score) : 0; };
  const float share = 1 / fmaxf(block_sum(weight_of(score)), 1);
  const bool has_head = a.op.confidence_logits != nullptr;
  const float confidence = has_head ? sigmoid(block_sum(for_confidence) + a.op.confidence_bias) : share;
  const float scale = has_head ? share * rest_scale(share, confidence) : share;
  if (thread_index() == 0) {
    drawn.token = token_of(winner);
    drawn.confidence = confidence;
  }
  Leader last = winner;
#pragma unroll 1
  for (int place = 0; place < kRunnersUp; ++place) {
    if (thread_index() == last.thread) score = -INFINITY;
    last = find_leader(walk, score);
    if (thread_index() == 0) drawn.runners_up[place] = {token_of(last), weight_of(last.score) * scale};
  }
  return token_of(winner);
}

// Makes the block's draw number `depth`, which is the step's `index`.
OUTRIDER_DEVICE void draw_next(const SelectArguments& a, Walk& walk, int row, int index, int depth) {
  const int thread = thread_index();
  const int count = a.count();
  auto& draw = at<BoundDraw>(walk.draw.data());
  const Candidate own = thread < count ? a.candidates[index * count + thread] : Candidate{-INFINITY, -1, 0};
  const bool has_head = a.op.confidence_logits != nullptr;
  float for_confidence = has_head && thread == 0 ? a.op.confidence_logits[row] : 0;
  if (thread < a.op.rank) {
    const float before = __half2float(a.row_of(a.op.predecessors, walk.path[depth])[thread]);
    walk.context[thread] = before * (a.op.factors != nullptr ? a.op.factors[row * a.op.rank + thread] : 1);
    if (has_head) for_confidence += before * a.op.confidence_weights[thread];
  }
  walk.successors[thread] = own.successor;
  walk.tokens[thread] = own.token;
  if (thread == thread_count() - 1) {
    walk.heavy_count = 0;
    draw = a.step->draws[index];
    for (int i = 1; i <= depth && draw.recent_count < kMaxRecentTokens; ++i) {
      draw.recent[draw.recent_count++] = walk.path[i];
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int first = 0; first < count; first += kOwn * warp_count()) find_edges(a, walk, first);
  __syncthreads();

  const bool open =
      own.token >= 0 && (draw.allowed == nullptr || (draw.allowed[own.token / 32] >> (own.token % 32) & 1) != 0);
  float score = open ? adjusted_logit(draw, own.token, own.logit + walk.edges[thread]) : -INFINITY;
  if (draw.temperature > 0) {
    score /= draw.temperature;
    const bool races = passes_filters(draw, walk, count, score);
    score = races ? score + gumbel_noise(draw.seed, draw.position, own.token) : -INFINITY;
  }
  const int winner = report_race(a, walk, score, for_confidence, a.step->counts.drawn[index]);
  if (thread == 0) walk.path[depth + 1] = winner;
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) walk_kernel(const __grid_constant__ SelectArguments a) {
  __shared__ Walk walk;
  if (block_index() >= a.step->counts.sequences) return pdl_wait();
  const int first_row = a.step->sequences[block_index()].first_row;
  const int end_row = first_row + a.step->sequences[block_index()].row_count;
  if (thread_index() == 0) walk.path[0] = input_token(a.step->rows[first_row]);
  __syncthreads();
  pdl_wait();
#pragma unroll 1
  for (int row = first_row, depth = 0; row < end_row; ++row) {
    const int index = a.step->rows[row].draw;
    if (index >= 0) draw_next(a, walk, row, index, depth++);
  }
}

}  // namespace

void CudaDrafting::apply(const Select& op) {
  const std::size_t draws = context_.size.draws;
  if (draws == 0) return;
  const SelectArguments arguments{context_.step, op,
                                  context_.scratch<Candidate>(Scratch::Candidates, draws * op.classes * op.candidates)};
  context_.launch(candidates_kernel, {dim3(draws, op.classes), kThreads}, arguments);
  // Every warp takes part in every draw of the walk, so idle ones would only slow it.
  const int walkers = round_up(std::max(op.rank, op.classes * op.candidates), kWarp);
  context_.launch(walk_kernel, {dim3(context_.size.sequences), walkers}, arguments);
}

}  // namespace outrider::ops::cuda

// Sampling without a sort. The first kernel applies penalties, masks and temperature to FP32 logits [draws, stride],
// and reduces each part of 256 columns to its best score and softmax mass. The second gives each draw one block, which
// revisits only the parts that could matter, and finds the top-k and top-p thresholds by radix selection.
#include <stdexcept>

#include "ops/cuda/operators.h"
#include "ops/cuda/primitives/arithmetic.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kPerLane = kLogitPart / kWarp;
constexpr int kScoreWarps = 4;
constexpr int kThreads = kDrawThreads;

struct Summary {
  float best = -INFINITY;
  int column = 0;
  float mass = 0;  // the sum of exp(value - best)
};

struct Part {
  Summary scores;
  Summary logits;
  bool finite = true;
};

// The best score and the runners-up, best first.
struct alignas(16) Leaders {
  static constexpr int kCount = 1 + kRunnersUp;
  std::array<float, kCount> scores;
  std::array<int, kCount> columns;

  OUTRIDER_DEVICE static Leaders none() { return {{-INFINITY, -INFINITY, -INFINITY, -INFINITY}, {}}; }

  // Columns must come in rising order.
  OUTRIDER_DEVICE void add(float score, int column) {
#pragma unroll
    for (int i = kCount - 1; i >= 0; --i) {
      const int above = max(i - 1, 0);
      const bool shifts = i > 0 && score > scores[above];
      if (score > scores[i]) {
        scores[i] = shifts ? scores[above] : score;
        columns[i] = shifts ? columns[above] : column;
      }
    }
  }

  // The lowest column wins a tie.
  OUTRIDER_DEVICE Leaders over_warp() const {
    Leaders own = *this;
    Leaders all;
#pragma unroll
    for (int place = 0; place < kCount; ++place) {
      const Word key = ordered_key(own.scores[0]);
      const Word best = __reduce_max_sync(kAllLanes, key);
      all.scores[place] = key_value(best);
      all.columns[place] = __reduce_min_sync(kAllLanes, key == best ? own.columns[0] : INT_MAX);
      if (key == best && own.columns[0] == all.columns[place]) {
        own = {{own.scores[1], own.scores[2], own.scores[3], -INFINITY},
               {own.columns[1], own.columns[2], own.columns[3], 0}};
      }
    }
    return all;
  }
};

struct SampleArguments {
  const StepData* step;
  Sample op;
  int part_count;
  float* scores;  // [draws, part_count * kLogitPart]
  Part* parts;
  Leaders* leaders;  // of each part, for a greedy draw that asks for runners-up

  OUTRIDER_DEVICE int token(int column) const {
    if (column >= op.columns) return -1;
    return op.tokens != nullptr ? op.tokens[column] : column;
  }

  OUTRIDER_DEVICE float logit(int draw, int column) const {
    return token(column) >= 0 ? op.logits[static_cast<std::size_t>(draw) * op.stride + column] : -INFINITY;
  }

  OUTRIDER_DEVICE float& score(int draw, int column) const { return scores[draw * part_count * kLogitPart + column]; }
};

// Merges the summaries of a warp. The lowest column wins a tie.
OUTRIDER_DEVICE Summary merge_lanes(const Summary& own) {
  const Word key = ordered_key(own.best);
  const Word best_key = __reduce_max_sync(kAllLanes, key);
  const float best = key_value(best_key);
  return {best, __reduce_min_sync(kAllLanes, key == best_key ? own.column : INT_MAX),
          lane_sum(own.best > -INFINITY ? own.mass * __expf(own.best - best) : 0)};
}

OUTRIDER_DEVICE Summary merge_block(const Summary& own) {
  __shared__ std::array<float3, kWarp> partial;
  const Summary warp = merge_lanes(own);
  __syncthreads();
  if (lane_index() == 0) partial[thread_index() / kWarp] = {warp.best, __int_as_float(warp.column), warp.mass};
  __syncthreads();
  const float3 other = partial[lane_index()];
  return merge_lanes({other.x, __float_as_int(other.y), other.z});
}

// Columns must come in rising order.
OUTRIDER_DEVICE void include(Summary& summary, float value, int column) {
  if (value > summary.best) {
    summary = {value, column, fmaf(summary.mass, __expf(summary.best - value), 1)};
  } else if (value > -INFINITY) {
    summary.mass += __expf(value - summary.best);
  }
}

__global__ void __launch_bounds__(kScoreWarps* kWarp) score_kernel(const __grid_constant__ SampleArguments a) {
  pdl_trigger();
  const int index = static_cast<int>(blockIdx.y);
  const int part = block_index() * kScoreWarps + warp_index();
  const int first = part * kLogitPart + lane_index();
  if (index >= a.step->counts.draws || part >= a.part_count) return;
  const BoundDraw& draw = a.step->draws[index];
  const float temperature = draw.temperature;
  const std::uint32_t* allowed = draw.allowed;
  const bool lists_leaders = draw.runners_up && temperature == 0;
  const bool plain = draw.priors == nullptr && allowed == nullptr;
  const bool sums_logits = draw.top_logprobs >= 0 || (plain && temperature == 0);
  std::array<int, kPerLane> tokens;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) tokens[i] = a.token(first + i * kWarp);
  pdl_wait();

  std::array<float, kPerLane> values;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    values[i] =
        tokens[i] >= 0 ? a.op.logits[static_cast<std::size_t>(index) * a.op.stride + first + i * kWarp] : -INFINITY;
  }
  Part own;
  if (sums_logits) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) include(own.logits, values[i], first + i * kWarp);
    own.logits = merge_lanes(own.logits);
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) own.finite &= tokens[i] < 0 || isfinite(values[i]);
  own.finite = __all_sync(kAllLanes, own.finite) != 0;
  if (plain && temperature == 0) {
    own.scores = own.logits;
  } else {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int token = tokens[i];
      const bool open = token >= 0 && (allowed == nullptr || (allowed[token / 32] >> (token % 32) & 1) != 0);
      float score = open ? adjusted_logit(draw, token, values[i]) : -INFINITY;
      if (temperature > 0) a.score(index, first + i * kWarp) = score /= temperature;
      include(own.scores, score, first + i * kWarp);
      values[i] = score;
    }
    own.scores = merge_lanes(own.scores);
  }
  if (lane_index() == 0) a.parts[index * a.part_count + part] = own;
  if (!lists_leaders) return;
  Leaders leaders = Leaders::none();
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) leaders.add(values[i], first + i * kWarp);
  leaders = leaders.over_warp();
  if (lane_index() == 0) a.leaders[index * a.part_count + part] = leaders;
}

// Common tokens have low ids, so neighbouring parts go to different warps.
OUTRIDER_DEVICE int part_of(int lane) { return lane * kWarp + thread_index() / kWarp; }

// Calls use(value, column) for every value at or above `floor`. `best` is the best value of this thread's part.
OUTRIDER_DEVICE void visit(float best, float floor, auto&& value_of, auto&& use) {
  for (Word open = __ballot_sync(kAllLanes, best >= floor && best > -INFINITY); open != 0; open &= open - 1) {
    const int first = part_of(__ffs(static_cast<int>(open)) - 1) * kLogitPart + lane_index();
    std::array<float, kPerLane> values;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = value_of(first + i * kWarp);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (values[i] >= floor && values[i] > -INFINITY) use(values[i], first + i * kWarp);
    }
  }
}

// Radix selection. It finds the lowest value such that those strictly above it weigh less than `target`, or -infinity
// if all together do. `for_each(add)` calls add(value, weight). Weights are integers, so the atomics' order is moot.
OUTRIDER_DEVICE float threshold(Word target, auto&& for_each) {
  constexpr int kBins = 256;
  __shared__ std::array<Word, kBins> bins;
  const int lane = lane_index();
  Word prefix = 0;
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    __syncthreads();
    if (thread_index() < kBins) bins[thread_index()] = 0;
    __syncthreads();
    for_each([&](float value, Word weight) {
      const Word key = ordered_key(value);
      if (((key ^ prefix) >> shift) < kBins) atomicAdd(&bins[kBins - 1 - (key >> shift) % kBins], weight);
    });
    __syncthreads();
    Word own = 0;
#pragma unroll
    for (int i = 0; i < kBins / kWarp; ++i) own += bins[lane * (kBins / kWarp) + i];
    const Word through = running_sum(own);
    const Word reached = __ballot_sync(kAllLanes, through >= target);
    if (reached == 0) return -INFINITY;
    const int owner = __ffs(static_cast<int>(reached)) - 1;
    target -= __shfl_sync(kAllLanes, through - own, owner);
    int bin = owner * (kBins / kWarp);
    for (; bins[bin] < target; ++bin) target -= bins[bin];
    prefix |= static_cast<Word>(kBins - 1 - bin) << shift;
  }
  return key_value(prefix);
}

// Gives the count-th best of the parts' best values, so at least `count` values reach it.
OUTRIDER_DEVICE float floor_of_best(int count, float part_best) {
  return threshold(count, [&](auto&& add) {
    if (part_best > -INFINITY) add(part_best, 1);
  });
}

OUTRIDER_DEVICE Summary draw_with_noise(const SampleArguments& a, const BoundDraw& draw, float part_best,
                                        const Summary& all, Leaders& leaders) {
  const auto score_of = [&](int column) { return a.score(block_index(), column); };
  float floor = -INFINITY;
  float mass = all.mass;
  if (draw.top_k > 0 && draw.top_k < a.op.columns) {
    floor = floor_of_best(draw.top_k, part_best);
    floor = threshold(draw.top_k, [&](auto&& add) {
      visit(part_best, floor, score_of, [&](float score, int /*column*/) { add(score, 1); });
    });
    mass = 0;
    visit(part_best, floor, score_of, [&](float score, int /*column*/) { mass += __expf(score - all.best); });
    mass = block_sum(mass);
  }
  floor = fmaxf(floor, all.best + fmaxf(-kNoiseRange, logf(draw.min_p)));
  if (draw.top_p < 1) {
    constexpr float kWhole = 0x1p31F;
    // All scores below this weigh less than 1 - top_p together.
    floor = fmaxf(floor, all.best + logf((1 - draw.top_p) / static_cast<float>(a.op.columns)));
    floor = fmaxf(floor, threshold(max(1U, __float2uint_rn(draw.top_p * kWhole)), [&](auto&& add) {
                    visit(part_best, floor, score_of, [&](float score, int /*column*/) {
                      add(score, __float2uint_rn(__expf(score - all.best) * (kWhole / mass)));
                    });
                  }));
  }
  Summary own;
  visit(part_best, fminf(floor, all.best), score_of, [&](float score, int column) {
    const float noisy = score - all.best + gumbel_noise(draw.seed, draw.position, a.token(column));
    include(own, noisy, column);
    if (noisy > leaders.scores.back()) leaders.add(noisy, column);
  });
  return merge_block(own);
}

OUTRIDER_DEVICE void report_runners_up(const SampleArguments& a, const Leaders& own, const Summary& winner,
                                       Drawn& drawn) {
  __shared__ std::array<Leaders, kWarp> partial;
  const Leaders warp = own.over_warp();
  if (lane_index() == 0) partial[thread_index() / kWarp] = warp;
  __syncthreads();
  if (thread_index() >= kWarp) return;
  const Leaders all = partial[lane_index()].over_warp();
  float score = -INFINITY;
  int column = 0;
#pragma unroll
  for (int i = 0; i < kRunnersUp; ++i) {
    if (lane_index() != i) continue;
    score = all.scores[i + 1];
    column = all.columns[i + 1];
  }
  if (lane_index() >= kRunnersUp) return;
  drawn.runners_up[lane_index()] = {max(0, a.token(column)),
                                    score > -INFINITY ? __expf(score - winner.best) / winner.mass : 0};
}

OUTRIDER_DEVICE void report_logprobs(const SampleArguments& a, int count, const Summary& part, int winner,
                                     Drawn& drawn) {
  const auto logit_of = [&](int column) { return a.logit(block_index(), column); };
  Summary last = merge_block(part);
  const float best = last.best;
  const float log_mass = logf(last.mass);
  if (thread_index() == 0) drawn.logprob = logit_of(winner) - best - log_mass;
  const float floor = count > 1 ? floor_of_best(count, part.best) : best;
  for (int place = 0; place < count; ++place) {
    if (thread_index() == 0) {
      drawn.top_tokens[place] = a.token(last.column);
      drawn.top_logprobs[place] = last.best - best - log_mass;
    }
    Summary own;
    visit(part.best, floor, logit_of, [&](float logit, int column) {
      if (logit < last.best || (logit == last.best && column > last.column)) include(own, logit, column);
    });
    last = merge_block(own);
  }
}

__global__ void __launch_bounds__(kThreads) choose_kernel(const __grid_constant__ SampleArguments a) {
  const int index = block_index();
  const bool real = index < a.step->counts.draws;
  const BoundDraw& draw = a.step->draws[index];
  const bool noisy = draw.temperature > 0;
  const int top_logprobs = draw.top_logprobs;
  const bool runners_up = draw.runners_up;
  std::int32_t* token_out = draw.token_out;
  Drawn& drawn = a.step->counts.drawn[index];
  pdl_wait();
  if (!real) return;
  const int part_index = part_of(lane_index());
  const Part part = part_index < a.part_count ? a.parts[index * a.part_count + part_index] : Part{};
  Leaders leaders = Leaders::none();
  if (runners_up && !noisy && part_index < a.part_count) leaders = a.leaders[index * a.part_count + part_index];
  const bool finite = __syncthreads_and(part.finite) != 0;
  Summary winner = merge_block(part.scores);
  if (noisy) winner = draw_with_noise(a, draw, part.scores.best, winner, leaders);
  if (thread_index() == 0) {
    const int token = max(0, a.token(winner.column));
    drawn.token = token;
    drawn.finite = finite;
    if (token_out != nullptr) *token_out = token;
    drawn.confidence = 1 / winner.mass;
  }
  if (runners_up) report_runners_up(a, leaders, winner, drawn);
  if (top_logprobs >= 0) report_logprobs(a, top_logprobs, part.logits, winner.column, drawn);
}

}  // namespace

void sample(Context& context, const Sample& op) {
  const std::size_t draws = context.size.draws;
  const int parts = ceil_div(op.columns, kLogitPart);
  if (parts > kThreads) throw std::invalid_argument("the GPU supports vocabularies of at most 262,144 tokens");
  if (draws == 0) return;
  const SampleArguments arguments{context.step,
                                  op,
                                  parts,
                                  context.scratch<float>(Scratch::Scores, draws * parts * kLogitPart),
                                  context.scratch<Part>(Scratch::ScoreParts, draws * parts),
                                  context.scratch<Leaders>(Scratch::ScoreLeaders, draws * parts)};
  context.launch(score_kernel, {dim3(ceil_div(parts, kScoreWarps), draws), kScoreWarps * kWarp}, arguments);
  context.launch(choose_kernel, {dim3(draws), kThreads}, arguments);
}

}  // namespace outrider::ops::cuda

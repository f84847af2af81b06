// Flash attention on Hopper for heads of 256 with an FP16 cache, in prefill and in tree steps. A block stays on its SM
// and takes one task after another. A task is one split of the keys for up to 128 queries that share a KV head. One
// warp finds the tasks and loads their pages by TMA into a ring of slots, keys and values in turn. One or two
// warpgroups of 64 queries multiply them by WGMMA, and leave each split's result for a merge kernel.
// A query's bits depend only on its own scores: a fully masked page changes none of them.
#pragma once

#include "ops/cuda/attention/attention.cuh"
#include "ops/cuda/attention/pipeline_instructions.cuh"
#include "ops/cuda/attention/tree_plan.h"
#include "ops/cuda/primitives/arithmetic.cuh"

namespace outrider::ops::cuda::pipeline {

inline constexpr int kMaxSlots = 6;
inline constexpr int kQueuedTasks = 4;
inline constexpr float kNoScore = -1e30F;

struct Arguments {
  CUtensorMap map;
  AttentionArguments attention;
  half* values;     // [query][split][256], each divided by its denominator, in the order of prefill_column()
  float2* weights;  // [query][split]: the softmax's reference score (base 2) and its denominator
  int queries;      // the rows of the launch times the heads
  int ratio;        // query heads for each KV head
  int query_bytes;  // shared memory has the queries, the slots and Control
  int slots;
  int items;  // in prefill
  Word* tickets;

  OUTRIDER_DEVICE half* split_values(int result) const { return values + static_cast<std::size_t>(result) * kHeadSize; }
};

// Query q of a group is head q % ratio of its row q / ratio.
struct Task {
  RowGroup group;  // prefill has no use for `rows` and `path`
  int pages;       // 0 ends the block's work
  int first_page;
  int split;
  int kv_head;
  int first_row;  // in prefill
  int first_query;
  int end_query;
  int first_masked_key;
};

struct Control {
  std::array<std::uint64_t, kMaxSlots> loaded;
  std::array<std::uint64_t, kMaxSlots> used;
  std::array<std::uint64_t, kQueuedTasks> found;
  std::array<std::uint64_t, kQueuedTasks> done;
  std::array<Task, kQueuedTasks> tasks;
};

constexpr int shared_bytes(const Arguments& a) {
  return a.query_bytes + a.slots * kSlotBytes + static_cast<int>(sizeof(Control));
}

// Gives the index of a task's query among all of the step's.
template <bool Tree>
OUTRIDER_DEVICE int index_of(const Arguments& a, const Task& task, int query) {
  const int row = Tree ? task.group.rows[query / a.ratio] : task.first_row + query / a.ratio;
  return row * a.attention.op.shape.heads + task.kv_head * a.ratio + query % a.ratio;
}

// Brings a task's queries, and the keys and values of its own rows, from where prepare_attention() left them.
template <bool Tree>
struct PreparedInputs {
  static constexpr bool kCached = true;

  OUTRIDER_DEVICE void begin(const Arguments& /*a*/, int /*warp*/) {}

  // Each warp loads its own 16 queries. Those that the task lacks stay as they are, and nothing reads their results.
  OUTRIDER_DEVICE void request(const Arguments& a, const Task& task, int warp) {
    const int lane = lane_not_hoisted();
    const int first = task.first_query + 16 * warp;
    const int count = task.pages > 0 ? min(16, task.end_query - first) : 0;
    const int own = lane < count ? index_of<Tree>(a, task, first + lane) : 0;
    pdl_wait();
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      const half* from = a.attention.queries + __shfl_sync(kAllLanes, own, i) * kHeadSize + 8 * lane;
      cp_async(dynamic_shared() + query_offset(16 * warp + i, lane), from);
    }
    cp_async_commit();
  }

  OUTRIDER_DEVICE void finish(const Arguments& /*a*/, const Task& /*task*/, int /*warp*/) { cp_async_wait<0>(); }

  // A branch's keys and values are cached in the order of the tree's rows. This puts them at their positions in the
  // slot, and says whether it had to.
  OUTRIDER_DEVICE bool place_path(const Arguments& a, const Task& task, int page, std::byte* slot, int part, int warp) {
    const RowGroup& rows = task.group;
    if (!rows.moved) return false;
    const int lane = lane_not_hoisted();
    const int head = part * a.attention.op.shape.kv_heads + task.kv_head;
#pragma unroll 1
    for (int position = rows.start + warp; position < rows.first_position + rows.row_count; position += 4) {
      const int index = rows.start + rows.path[position - rows.start];
      if (index == position || position / kPageTokens != page) continue;
      const std::byte* from = a.attention.cached(rows.pages[index / kPageTokens], head);
      cp_async(slot + token_offset(position % kPageTokens, lane), from + (index % kPageTokens * kWarp + lane) * 16);
    }
    cp_async_commit();
    cp_async_wait<0>();
    return true;
  }
};

// A place in a ring, and the parity of the times that it has gone round.
struct Cursor {
  int index = 0;
  Word parity = 0;

  OUTRIDER_DEVICE Cursor advance(int size) {
    const Cursor before = *this;
    if (++index == size) *this = {0, parity ^ 1};
    return before;
  }
};

// What the loading warp and the warpgroups have in common. The Schedule says how a kind of step is cut into tasks.
template <class Schedule>
struct Role {
  const Arguments& a;
  Cursor next_slot{};
  Cursor next_task{};

  OUTRIDER_DEVICE Control& control() const {
    return at<Control>(dynamic_shared() + a.query_bytes + a.slots * kSlotBytes);
  }
  OUTRIDER_DEVICE std::byte* slot(Cursor c) const { return dynamic_shared() + a.query_bytes + c.index * kSlotBytes; }
  OUTRIDER_DEVICE Word loaded(Cursor c) const { return shared_address(&control().loaded[c.index]); }
  OUTRIDER_DEVICE Word used(Cursor c) const { return shared_address(&control().used[c.index]); }

  OUTRIDER_DEVICE static int page_of(const Task& task, int nth) {
    constexpr PageRuns kRuns = Schedule::kRuns;
    return page_of_runs(kRuns, task.first_page, nth);
  }
};

template <class Schedule>
struct Loader : Role<Schedule> {
  using Role<Schedule>::a;

  OUTRIDER_DEVICE void run() {
    if constexpr (!Schedule::kTree) pdl_wait();
    Schedule schedule;
    for (;;) {
      const Cursor place = this->next_task.advance(kQueuedTasks);
      Task& task = this->control().tasks[place.index];
      wait_for_phase(shared_address(&this->control().done[place.index]), place.parity ^ 1);
      schedule.find_next(a, task);
      __syncwarp();
      const int pages = task.pages;
      if (lane_index() == 0) arrive(shared_address(&this->control().found[place.index]));
      if (pages == 0) return;
      for (int first = 0; first < pages; first += kWarp) load_pages(task, first, min(kWarp, pages - first));
    }
  }

  // Each lane looks up one page.
  OUTRIDER_DEVICE void load_pages(const Task& task, int first, int count) {
    const int own = task.group.pages[this->page_of(task, first + min(lane_index(), count - 1))];
    const auto keys_of = [&](int i) { return a.attention.cached(__shfl_sync(kAllLanes, own, i), task.kv_head); };
    const int to_values = a.attention.op.shape.kv_heads * kSlotBytes;
    const bool once = Schedule::kTree && !task.group.shared;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      if constexpr (Schedule::kTree) {
        // Only the pages that this step writes must wait for the kernel before.
        if (Schedule::Inputs::kCached && (this->page_of(task, first + i) + 1) * kPageTokens > task.group.start)
          pdl_wait();
      }
      const std::byte* from = keys_of(i);
#pragma unroll 1
      for (int part = 0; part < 2; ++part, from += to_values) {
        const Cursor c = this->next_slot.advance(a.slots);
        wait_for_phase(this->used(c), c.parity ^ 1);
        if (elect_lane()) load_slot(shared_address(this->slot(c)), a.map, from, this->loaded(c), once);
      }
    }
  }
};

// A warpgroup. In its arrays of two, index 0 is the warp's query lane / 4, and index 1 is the query 8 further on.
template <class Schedule>
struct Attender : Role<Schedule> {
  using Role<Schedule>::a;
  static constexpr int kHeldSteps = Schedule::kHeldSteps;

  int warp = warp_index() - 4;
  typename Schedule::Inputs inputs{};
  Values values;
  Scores scores{};
  std::array<Fragment, kPageTokens / 16> weights{};
  std::array<Fragment, std::max(kHeldSteps, 1)> held;  // the queries' first dimensions
  std::array<float, 2> reference;
  std::array<float, 2> total;  // this lane's part of the denominator

  OUTRIDER_DEVICE int group() const { return Schedule::kGroups == 1 ? 0 : warp / 4; }
  OUTRIDER_DEVICE void meet_group() const { meet(1 + group(), kGroupThreads); }
  OUTRIDER_DEVICE int own_query(const Task& task, int q) const {
    return task.first_query + 16 * warp + lane_not_hoisted() / 4 + 8 * q;
  }

  OUTRIDER_DEVICE Task& take_task() {
    const Cursor place = this->next_task.advance(kQueuedTasks);
    wait_for_phase(shared_address(&this->control().found[place.index]), place.parity);
    return this->control().tasks[place.index];
  }

  OUTRIDER_DEVICE Cursor take_slot() {
    const Cursor c = this->next_slot.advance(a.slots);
    wait_for_phase(this->loaded(c), c.parity);
    return c;
  }

  OUTRIDER_DEVICE void free_slot(Cursor c) {
    if (elect_lane()) arrive(this->used(c));
  }

  OUTRIDER_DEVICE void start(const Task& task) {
    inputs.finish(a, task, warp);
    values = {};
    reference = {kNoScore, kNoScore};
    total = {};
    fence_async_proxy();
    meet_group();
    const int lane = lane_not_hoisted();
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      held[step] = ldmatrix(dynamic_shared() + query_offset(16 * warp + lane % 16, 2 * step + lane / 16));
    }
  }

  // `part` is 0 for keys and 1 for values.
  OUTRIDER_DEVICE void complete_page(const Task& task, int page, Cursor c, int part) {
    if (!Schedule::kTree || (page + 1) * kPageTokens <= task.group.start) return;
    if (!inputs.place_path(a, task, page, this->slot(c), part, warp % 4)) return;
    fence_async_proxy();
    meet_group();
  }

  OUTRIDER_DEVICE void issue_scores(Cursor keys) {
    const Word queries = shared_address(dynamic_shared()) + group() * (kGroupQueries / 8) * kEightQueriesBytes;
    const Word from = shared_address(this->slot(keys));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kHeadSize / 16; ++step) {
      step < kHeldSteps ? add_scores(scores, held[step], from, step) : add_scores(scores, queries, from, step);
    }
    wgmma_commit();
  }

  OUTRIDER_DEVICE void issue_values(Cursor c) {
    pin(values);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kPageTokens / 16; ++step) {
      add_values<0>(values, weights[step], shared_address(this->slot(c)), step);
      add_values<1>(values, weights[step], shared_address(this->slot(c)), step);
    }
    wgmma_commit();
  }

  OUTRIDER_DEVICE void wait_for_values() {
    wgmma_wait<0>();
    pin(values);
  }

  OUTRIDER_DEVICE void mask(const Task& task, int first_key) {
    const int own_key = first_key + lane_not_hoisted() % 4 * 2;
    const int low = a.attention.op.first_key - own_key;
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const int high = task.group.first_position + own_query(task, q) / a.ratio - own_key;
#pragma unroll
      for (int i = 0; i < kPageTokens / 4; ++i) {
        if (const int key = i / 2 * 8 + i % 2; key < low || key > high) scores[i / 2][2 * q + i % 2] = -INFINITY;
      }
    }
  }

  // Turns a page's scores into weights, and gives the factors by which all that came before shrinks. A query's
  // reference rises only when a score is far above it, so they are nearly always 1.
  OUTRIDER_DEVICE std::array<float, 2> weigh(const Task& task, int page) {
    constexpr float kScale = static_cast<float>(M_LOG2E) / 16;
    const int first_key = page * kPageTokens;
    if (first_key + kPageTokens > task.first_masked_key || first_key < a.attention.op.first_key) mask(task, first_key);
    std::array<float, 2> shrink;
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      std::array<float, 2> best{scores[0][2 * q], scores[0][2 * q + 1]};
#pragma unroll
      for (int i = 2; i < kPageTokens / 4; ++i) best[i % 2] = fmaxf(best[i % 2], scores[i / 2][2 * q + i % 2]);
      const float highest = lane_max<4>(fmaxf(best[0], best[1])) * kScale;
      const bool rises = highest > reference[q] + kSoftmaxSlack;
      shrink[q] = rises ? fast_exp2(reference[q] - highest) : 1;
      reference[q] = rises ? highest : reference[q];
      std::array<float, 2> sums{total[q] * shrink[q], 0};
#pragma unroll
      for (int i = 0; i < kPageTokens / 4; ++i) {
        float& score = scores[i / 2][2 * q + i % 2];
        score = fast_exp2(fmaf(score, kScale, -reference[q]));
        sums[i % 2] = i == 1 ? score : sums[i % 2] + score;
      }
      total[q] = sums[0] + sums[1];
    }
    return shrink;
  }

  // `before` is called only if the sums must shrink.
  OUTRIDER_DEVICE void rescale(const std::array<float, 2>& shrink, auto&& before) {
    if (!__any_sync(kAllLanes, shrink[0] != 1 || shrink[1] != 1)) return;
    before();
#pragma unroll
    for (Sums& s : values) s = {s[0] * shrink[0], s[1] * shrink[0], s[2] * shrink[1], s[3] * shrink[1]};
  }

  OUTRIDER_DEVICE void pack_weights() {
#pragma unroll
    for (int k = 0; k < kPageTokens / 16; ++k) weights[k] = to_fragment(scores[2 * k], scores[2 * k + 1]);
  }

  // Each slot is freed as soon as can be, which suits a step that waits for memory.
  OUTRIDER_DEVICE void attend_in_turn(const Task& task) {
    const bool has_queries = !Schedule::kTree || 16 * warp < task.end_query;
#pragma unroll 1
    for (int nth = 0, pages = task.pages; nth < pages; ++nth) {
      const int page = this->page_of(task, nth);
      const Cursor keys = take_slot();
      complete_page(task, page, keys, 0);
      forget(scores);
      issue_scores(keys);
      wgmma_wait<0>();
      pin(scores);
      free_slot(keys);
      if (has_queries) {
        rescale(weigh(task, page), [] {});
      } else {
        scores = {};
      }
      pin(scores);
      pack_weights();
      const Cursor c = take_slot();
      complete_page(task, page, c, 1);
      issue_values(c);
      wait_for_values();
      free_slot(c);
    }
  }

  OUTRIDER_DEVICE static void forget(Scores& s) {
#pragma unroll
    for (int i = 0; i < kPageTokens / 2; ++i) asm volatile("" : "=f"(s[i / 4][i % 4]));
  }

  OUTRIDER_DEVICE void take_turn() {
    if constexpr (Schedule::kTakesTurns) meet(3 + group(), 2 * kGroupThreads);
  }
  OUTRIDER_DEVICE void end_turn() {
    if constexpr (Schedule::kTakesTurns) signal(4 - group(), 2 * kGroupThreads);
  }

  // The tensor cores add one page's values while the warps turn the next page's scores into weights.
  OUTRIDER_DEVICE void attend_overlapped(const Task& task) {
    const Cursor first = take_slot();
    forget(scores);
    take_turn();
    issue_scores(first);
    end_turn();
    wgmma_wait<0>();
    pin(scores);
    free_slot(first);
    weigh(task, task.first_page);
    pack_weights();
#pragma unroll 1
    for (int nth = 1, pages = task.pages; nth < pages; ++nth) {
      const Cursor before = take_slot();
      const Cursor keys = take_slot();
      forget(scores);
      take_turn();
      issue_scores(keys);
      issue_values(before);
      end_turn();
      wgmma_wait<1>();
      pin(scores);
      free_slot(keys);
      const std::array<float, 2> shrink = weigh(task, this->page_of(task, nth));
      pin(scores);
      // The first wait is behind a branch, since the assembler would otherwise move it above the softmax.
      rescale(shrink, [&] { wait_for_values(); });
      wait_for_values();
      free_slot(before);
      pack_weights();
    }
    const Cursor last = take_slot();
    issue_values(last);
    wait_for_values();
    free_slot(last);
  }

  OUTRIDER_DEVICE void store(const Task& task) {
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const float sum = lane_sum<4>(total[q]);
      const float factor = sum > 0 ? __frcp_rn(sum) : 0;
      if (own_query(task, q) >= task.end_query) continue;
      const int index = index_of<Schedule::kTree>(a, task, own_query(task, q)) * Schedule::kSplits + task.split;
      const int t = lane_not_hoisted() % 4;
      if (t == 0) a.weights[index] = {reference[q], sum};
      half* to = a.split_values(index) + 8 * t;
#pragma unroll
      for (int n = 0; n < kHeadSize / 8; n += 4) {
        const auto pair = [&](int i) { return pack_halves(values[i][2 * q] * factor, values[i][2 * q + 1] * factor); };
        at<uint4>(to + 8 * n) = {pair(n), pair(n + 1), pair(n + 2), pair(n + 3)};
      }
    }
  }

  OUTRIDER_DEVICE void run() {
    if (group() == 1) end_turn();
    inputs.begin(a, warp);
    const Task* task = &take_task();
    inputs.request(a, *task, warp);
    if constexpr (!Schedule::kTree) pdl_trigger();
    while (task->pages > 0) {
      start(*task);
      if (Schedule::kTree && Schedule::kGroups > 1 && group() * kGroupQueries >= task->end_query) {
        for (int i = 0; i < 2 * task->pages; ++i) free_slot(take_slot());
      } else if constexpr (Schedule::kOverlaps) {
        attend_overlapped(*task);
      } else {
        attend_in_turn(*task);
      }
      const Task* following = &take_task();
      inputs.request(a, *following, warp);
      store(*task);
      __syncwarp();
      if (elect_lane()) arrive(shared_address(&this->control().done[task - this->control().tasks.data()]));
      task = following;
    }
    pdl_wait();
  }
};

// With one warpgroup the block leaves registers for the merge kernel to wait beside it.
template <class Schedule>
__global__ void __maxnreg__(Schedule::kGroups == 1 ? 128 : 168) split_kernel(const __grid_constant__ Arguments a) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (Schedule::kTree) pdl_trigger();
  touch_arguments(a);
  Control& control = Role<Schedule>{a}.control();
  if (const int i = thread_index(); i < kMaxSlots) {
    init_barrier(shared_address(&control.loaded[i]), 1);
    init_barrier(shared_address(&control.used[i]), 4 * Schedule::kGroups);
  } else if (i < kMaxSlots + kQueuedTasks) {
    init_barrier(shared_address(&control.found[i - kMaxSlots]), 1);
    init_barrier(shared_address(&control.done[i - kMaxSlots]), 4 * Schedule::kGroups);
  } else if (i == kWarp) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&a.map));
  }
  __syncthreads();
  if (warp_index() < 4) {
    give_up_registers<Schedule::kTree ? 40 : 24>();
    if (warp_index() == 0) Loader<Schedule>{{a}}.run();
  } else {
    take_registers<Schedule::kGroups == 1 ? 216 : Schedule::kTree ? 232 : 240>();
    Attender<Schedule>{{a}}.run();
  }
#endif
}

// Fills in what does not depend on the launch's shape.
inline Arguments arguments_for(Context& context, const AttentionArguments& attention, int splits) {
  const AttentionShape& shape = attention.op.shape;
  const int queries = context.size.rows * shape.heads;
  const std::size_t results = static_cast<std::size_t>(queries) * splits;
  return {.map = cache_map(),
          .attention = attention,
          .values = context.scratch<half>(Scratch::SplitValues, results * kHeadSize),
          .weights = context.scratch<float2>(Scratch::SplitWeights, results),
          .queries = queries,
          .ratio = shape.heads / shape.kv_heads};
}

}  // namespace outrider::ops::cuda::pipeline

// Flash attention on Hopper for heads of 256 with an FP16 cache, in prefill and in tree steps. A block stays on its SM
// and takes one task after another. A task is one split of the keys for up to 128 queries that share a KV head. One
// warp finds the tasks and loads their pages by TMA into a ring of slots, keys and values in turn. One or two
// warpgroups of 64 queries multiply them by WGMMA, and leave each split's result for a merge kernel.
// A query's bits depend only on its own scores: a fully masked page changes none of them.
#pragma once

#include "ops/cuda/attention/pipeline_task.cuh"
#include "ops/cuda/primitives/arithmetic.cuh"

namespace outrider::ops::cuda::pipeline {

// What the loading warp and the warpgroups have in common. The Schedule says how a kind of step is cut into tasks, and
// whether two blocks of a cluster share each load.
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
  OUTRIDER_DEVICE static bool is_written(const Task& task, int page) {
    return (page + 1) * kPageTokens > task.group.start;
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
      schedule.find_next(a, this->control(), place);
      __syncwarp();
      const int pages = task.pages;
      if (lane_index() == 0) arrive(shared_address(&this->control().found[place.index]));
      if (pages == 0) break;
      for (int first = 0; first < pages; first += kWarp) load_pages(task, first, min(kWarp, pages - first));
    }
    // The block must outlive the other block's arrivals at its barriers.
    for (int i = 0; Schedule::kPaired && i < a.slots; ++i) take_slot();
  }

  OUTRIDER_DEVICE Cursor take_slot() {
    const Cursor c = this->next_slot.advance(a.slots);
    wait_for_phase(this->used(c), c.parity ^ 1);
    return c;
  }

  // The blocks of a pair each load one half for both.
  OUTRIDER_DEVICE void load_slot(const std::byte* from, bool once) {
    const Cursor c = take_slot();
    if (!elect_lane()) return;
    expect_bytes(this->loaded(c), kSlotBytes);
#pragma unroll
    for (int i = 0; i < (Schedule::kPaired ? 1 : 2); ++i) {
      const int offset = (Schedule::kPaired ? block_index() % 2 : i) * (kSlotBytes / 2);
      load_half_slot<Schedule::kPaired>(shared_address(this->slot(c)) + offset, a.map, from + offset, this->loaded(c),
                                        once);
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
      // In a tree step only the pages that the step writes must wait for the kernel before.
      if (Schedule::kTree && Schedule::Inputs::kCached && this->is_written(task, this->page_of(task, first + i)))
        pdl_wait();
      const std::byte* from = keys_of(i);
#pragma unroll 1
      for (int part = 0; part < 2; ++part, from += to_values) load_slot(from, once);
    }
  }
};

// A warpgroup. In its arrays of two, index 0 is the warp's query lane / 4, and index 1 is the query 8 further on.
template <class Schedule>
struct Attender : Role<Schedule> {
  using Role<Schedule>::a;
  // Prefill holds half of each query in registers, which spares the shared memory's bandwidth.
  static constexpr int kHeldSteps = Schedule::kTree ? 0 : 8;
  // A tree step's small tasks go to the two warpgroups alternately, so that one starts or ends while the other attends.
  static constexpr bool kAlternates = Schedule::kTree && Schedule::kGroups == 2;

  int warp = warp_index() - 4;
  bool alone = false;    // the other warpgroup has no part in this task
  bool skipped = false;  // and this one had none in the task before
  Schedule::Inputs inputs{};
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

  OUTRIDER_DEVICE const Task& take_task() {
    for (skipped = false;; skipped = true) {
      const Cursor place = this->next_task.advance(kQueuedTasks);
      wait_for_phase(shared_address(&this->control().found[place.index]), place.parity);
      const Task& task = this->control().tasks[place.index];
      alone = kAlternates && task.pages > 0 && task.end_query <= kGroupQueries;
      if (!alone || task.first_query + group() * kGroupQueries == 0) return task;
      const int slots = this->next_slot.index + 2 * task.pages;
      this->next_slot = {slots % a.slots, this->next_slot.parity ^ (slots / a.slots & 1)};
      free_task(task);
    }
  }

  OUTRIDER_DEVICE void free_task(const Task& task) {
    __syncwarp();
    if (elect_lane()) arrive(shared_address(&this->control().done[&task - this->control().tasks.data()]));
  }

  OUTRIDER_DEVICE Cursor take_slot() {
    const Cursor c = this->next_slot.advance(a.slots);
    wait_for_phase(this->loaded(c), c.parity);
    return c;
  }

  OUTRIDER_DEVICE void free_slot(Cursor c) {
    if constexpr (Schedule::kPaired) {
      if (lane_index() < 2) arrive_in_cluster(in_block(this->used(c), lane_index()));
    } else if (lane_index() < (alone ? 2 : 1)) {
      arrive(this->used(c));
    }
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
      held[step] = ldmatrix(dynamic_shared() + piece_offset(16 * warp + lane % 16, 2 * step + lane / 16));
    }
  }

  // `part` is 0 for keys and 1 for values.
  OUTRIDER_DEVICE void complete_page(const Task& task, int page, Cursor c, int part) {
    if (!this->is_written(task, page)) return;
    if (!inputs.place_path(a, task, page, this->slot(c), part, warp % 4)) return;
    fence_async_proxy();
    meet_group();
  }

  OUTRIDER_DEVICE void issue_scores(Cursor keys) {
    const Word queries = shared_address(dynamic_shared()) + group() * kGroupQueries * kRowBytes;
    const Word from = shared_address(this->slot(keys));
    // The first step overwrites the scores, so the compiler need not keep the last page's.
#pragma unroll
    for (int i = 0; i < kPageTokens / 2; ++i) asm volatile("" : "=f"(scores[i / 4][i % 4]));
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

  // A tree step waits for memory, so it frees each slot as early as it can.
  OUTRIDER_DEVICE void attend_in_turn(const Task& task) {
    const bool has_queries = task.first_query + 16 * warp < task.end_query;
#pragma unroll 1
    for (int nth = 0, pages = task.pages; nth < pages; ++nth) {
      const int page = this->page_of(task, nth);
      const Cursor keys = take_slot();
      complete_page(task, page, keys, 0);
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
      if (alone && nth + 1 == pages) let_other_go();
      complete_page(task, page, c, 1);
      issue_values(c);
      wait_for_values();
      free_slot(c);
    }
  }

  OUTRIDER_DEVICE void wait_for_other() { meet(3 + group(), 2 * kGroupThreads); }
  OUTRIDER_DEVICE void let_other_go() { signal(4 - group(), 2 * kGroupThreads); }

  // The warpgroups take turns at the tensor cores, so that one multiplies during the other's softmax.
  OUTRIDER_DEVICE void take_turn(auto&& issue) {
    wait_for_other();
    issue();
    let_other_go();
  }

  // In prefill the tensor cores add one page's values while the warps turn the next page's scores into weights.
  OUTRIDER_DEVICE void attend_overlapped(const Task& task) {
    const Cursor first = take_slot();
    take_turn([&] { issue_scores(first); });
    wgmma_wait<0>();
    pin(scores);
    free_slot(first);
    weigh(task, task.first_page);
    pack_weights();
#pragma unroll 1
    for (int nth = 1, pages = task.pages; nth < pages; ++nth) {
      const Cursor before = take_slot();
      const Cursor keys = take_slot();
      take_turn([&] {
        issue_scores(keys);
        issue_values(before);
      });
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
      const int index = index_of<Schedule::kTree>(a, task, own_query(task, q));
      const int t = lane_not_hoisted() % 4;
      if (t == 0) a.weights[index * Schedule::kSplits + task.split] = {reference[q], sum};
      half* to = a.split_values(task.split, index) + 8 * t;
#pragma unroll
      for (int n = 0; n < kHeadSize / 8; n += 4) {
        const auto pair = [&](int i) { return pack_halves(values[i][2 * q] * factor, values[i][2 * q + 1] * factor); };
        at<uint4>(to + 8 * n) = {pair(n), pair(n + 1), pair(n + 2), pair(n + 3)};
      }
    }
    free_task(task);
  }

  OUTRIDER_DEVICE void run() {
    if (!Schedule::kTree && group() == 1) let_other_go();
    inputs.begin(a, warp);
    const Task* task = &take_task();
    inputs.request(a, *task, warp);
    if constexpr (!Schedule::kTree) pdl_trigger();
    while (task->pages > 0) {
      start(*task);
      // A slot's parity tells nothing until the skipped task's loads have ended.
      if (skipped) wait_for_other();
      Schedule::kTree ? attend_in_turn(*task) : attend_overlapped(*task);
      // The next task's queries load during the stores, but in a tree step that task may be long in coming.
      const Task& ended = *task;
      if constexpr (Schedule::kTree) store(ended);
      task = &take_task();
      inputs.request(a, *task, warp);
      if constexpr (!Schedule::kTree) store(ended);
    }
    pdl_wait();
  }
};

// The registers with which each thread starts. The loader's warpgroup gives most of its own to the others.
template <class Schedule>
inline constexpr int kLaunchRegisters = Schedule::kGroups == 1 ? 144 : 168;

template <class Schedule>
OUTRIDER_DEVICE void run_block([[maybe_unused]] const Arguments& a) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kWarps = 4 * Schedule::kGroups;
  constexpr int kLoaderRegisters = Schedule::kTree ? 40 : 24;
  constexpr int kSpareRegisters = (kLaunchRegisters<Schedule> - kLoaderRegisters) / Schedule::kGroups;
  if constexpr (Schedule::kTree) pdl_trigger();
  touch_arguments(a);
  Control& control = Role<Schedule>{a}.control();
  if (const int i = thread_index(); i < kMaxSlots) {
    init_barrier(shared_address(&control.loaded[i]), 1);
    init_barrier(shared_address(&control.used[i]), Schedule::kPaired ? 2 * kWarps : kWarps);
  } else if (const int j = i - kWarp; j >= 0 && j < kQueuedTasks) {
    init_barrier(shared_address(&control.found[j]), 1);
    init_barrier(shared_address(&control.done[j]), kWarps);
    if constexpr (Schedule::kPaired) init_barrier(shared_address(&control.told[j]), 1);
  } else if (i == 2 * kWarp) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&a.map));
  }
  Schedule::kPaired ? meet_cluster() : __syncthreads();
  if (warp_index() < 4) {
    give_up_registers<kLoaderRegisters>();
    if (warp_index() == 0) Loader<Schedule>{{a}}.run();
  } else {
    take_registers<kLaunchRegisters<Schedule> + kSpareRegisters>();
    Attender<Schedule>{{a}}.run();
  }
#endif
}

}  // namespace outrider::ops::cuda::pipeline

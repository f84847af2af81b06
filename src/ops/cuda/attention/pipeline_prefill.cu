// Prefill's attention on Hopper. A task of pipeline.cuh is 128 neighbouring queries of a sequence with one split of
// their keys, so a few rows after a long prefix still fill the card. A second kernel merges each query's splits.
#include <algorithm>

#include "ops/cuda/attention/pipeline.cuh"
#include "ops/cuda/attention/pipeline_inputs.cuh"
#include "ops/cuda/attention/pipeline_merge.cuh"

namespace outrider::ops::cuda {
namespace pipeline {

struct PrefillSchedule {
  using Inputs = PreparedInputs<false>;
  static constexpr bool kTree = false;
  static constexpr PageRuns kRuns = kPrefillRuns;
  static constexpr int kSplits = kPrefillSplits;
  static constexpr int kGroups = 2;
  // An item is the tasks of two blocks, with neighbouring queries and the same keys. That halves the reads from L2.
  static constexpr bool kPaired = true;
  static constexpr int kBlocks = 2;
  static constexpr int kTaskQueries = kGroups * kGroupQueries;
  static constexpr int kItemQueries = kBlocks * kTaskQueries;

  bool started = false;
  int sequence = 0;
  int first_item = 0;  // of that sequence

  static constexpr int splits_at(int position) {
    return std::min(position / (kRuns.pages * kPageTokens) + 1, +kSplits);
  }

  // For each KV head. An item is no task if its rows end before its split.
  static constexpr int items_of(const BoundSequence& sequence, int ratio) {
    return ceil_div(sequence.row_count * ratio, kItemQueries) * splits_at(sequence.start + sequence.row_count - 1);
  }

  // Each item is followed by one ticket, so the counter is back at 0 when the kernel ends.
  OUTRIDER_DEVICE int next_item(const Arguments& a) {
    if (started) return static_cast<int>(gridDim.x / kBlocks + atomicInc(a.tickets, a.items - 1));
    started = true;
    return block_index() / kBlocks;
  }

  // A sequence's longest tasks come first: its first splits, and in each its last rows.
  OUTRIDER_DEVICE void describe(const Arguments& a, int item, Task& task) {
    const int kv_heads = a.attention.op.shape.kv_heads;
    const BoundSequence* own = &a.attention.step->sequences[sequence];
    for (; item / kv_heads >= first_item + items_of(*own, a.ratio); ++sequence) first_item += items_of(*own++, a.ratio);
    const int tiles = ceil_div(own->row_count * a.ratio, kItemQueries);
    const int index = item / kv_heads - first_item;
    const int first_query = (tiles - 1 - index % tiles) * kItemQueries;
    const int end_query = min(first_query + kItemQueries, own->row_count * a.ratio);
    task.group.pages = own->pages;
    task.group.first_position = own->start;
    task.split = index / tiles;
    task.first_page = task.split * kRuns.pages;
    task.kv_head = item % kv_heads;
    task.first_row = own->first_row;
    task.first_query = first_query + block_index() % kBlocks * kTaskQueries;
    task.end_query = min(task.first_query + kTaskQueries, end_query);
    task.first_masked_key = own->start + task.first_query / a.ratio + 1;
    task.pages = pages_in_runs(PageRuns{kRuns.pages, kRuns.period}, task.first_page,
                               (own->start + (end_query - 1) / a.ratio) / kPageTokens);
  }

  // The first block of a pair takes the tickets, and tells the second.
  OUTRIDER_DEVICE void find_next(const Arguments& a, Control& control, Cursor place) {
    if (lane_index() != 0) return;
    Task& task = control.tasks[place.index];
    const Word told = shared_address(&control.told[place.index]);
    const bool leads = block_index() % kBlocks == 0;
    if (!leads) {
      expect_bytes(told, sizeof(int));
      wait_for_phase(told, place.parity);
    }
    int item = 0;
    task.pages = 0;
    while (task.pages == 0 && (item = leads ? next_item(a) : control.items[place.index]) < a.items)
      describe(a, item, task);
    if (leads) send_word(in_block(shared_address(&control.items[place.index]), 1), item, in_block(told, 1));
  }
};

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define OUTRIDER_IN_PAIRS __cluster_dims__(2, 1, 1)
#else
#define OUTRIDER_IN_PAIRS
#endif

__global__ void OUTRIDER_IN_PAIRS __maxnreg__(kLaunchRegisters<PrefillSchedule>)
    prefill_kernel(const __grid_constant__ Arguments a) {
  run_block<PrefillSchedule>(a);
}

}  // namespace pipeline

void attend_prefill_pipelined(Context& context, const AttentionArguments& attention) {
  using namespace pipeline;
  Arguments a = arguments_for(context, attention, kPrefillSplits);
  for (const BoundSequence& sequence : context.host_step->sequences) {
    a.items += PrefillSchedule::items_of(sequence, a.ratio) * attention.op.shape.kv_heads;
  }
  a.tickets = context.scratch<Word>(Scratch::AttentionTickets, 1);
  a.query_bytes = PrefillSchedule::kTaskQueries * kRowBytes;
  a.slots = kMaxSlots;
  prepare_attention(context, attention);
  const int pairs = std::clamp(context.card.sm_count / 2, 1, a.items);
  context.launch(pipeline::prefill_kernel, {dim3(2 * pairs), 3 * kGroupThreads, shared_bytes(a)}, a);
  launch_merge<PrefillSchedule, 4, kPrefillSplits>(context, a);
}

}  // namespace outrider::ops::cuda

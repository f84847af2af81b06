// The two ways in which a warpgroup of pipeline.cuh gets a task's queries, and the keys and values of the step's own
// rows. It calls begin() once, request() and then finish() for each task, and place_path() for each slot that has
// positions of the step.
#pragma once

#include "ops/cuda/attention/attention_inputs.cuh"
#include "ops/cuda/attention/pipeline_task.cuh"

namespace outrider::ops::cuda::pipeline {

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
      cp_async(dynamic_shared() + piece_offset(16 * warp + i, lane), from);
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
      cp_async(slot + piece_offset(position % kPageTokens, lane), from + (index % kPageTokens * kWarp + lane) * 16);
    }
    cp_async_commit();
    cp_async_wait<0>();
    return true;
  }
};

// In a step of few rows each task applies RMSNorm and RoPE itself, which saves the latency of a launch. The tasks that
// attend to the step's own keys and values also cache them. Warp w takes heads w and w + 4, and the path's depth w.
struct ProjectedInputs {
  static constexpr bool kCached = false;
  static constexpr int kRows = 4;
  using Turns = std::array<std::array<float2, kWarp>, kRows>;  // these follow Control in shared memory
  using Packed = std::array<Word, kHeadSize / kWarp / 2>;

  int position = -1;          // of this warp's key, if the task reaches it
  std::array<Packed, 2> own;  // that key and its value

  static bool suits(const Attention& op, int rows) {
    return rows <= kRows && op.query_norm != nullptr && op.shape.rotary_size == 2 * kWarp &&
           !op.shape.rotate_neighbours;
  }

  OUTRIDER_DEVICE static Turns& turns(const Arguments& a) { return at<Turns>(dynamic_shared() + shared_bytes(a)); }

  OUTRIDER_DEVICE static Packed pack(const HeadPart& x) {
    return {pack_halves(x[0], x[1]), pack_halves(x[2], x[3]), pack_halves(x[4], x[5]), pack_halves(x[6], x[7])};
  }

  OUTRIDER_DEVICE static Packed prepare(const Arguments& a, HeadPart x, const HeadPart& norm, int row) {
    normalise_head(x, norm, kHeadSize, a.attention.op.epsilon);
    rotate(x[0], x[1], turns(a)[row][lane_index()]);
    return pack(x);
  }

  // piece(p) gives the address of the dimensions from 8p on.
  OUTRIDER_DEVICE static void scatter(const Packed& x, auto&& piece) {
    const int lane = lane_not_hoisted();
#pragma unroll
    for (int i = 0; i < kHeadSize / kWarp; ++i) {
      at<std::uint16_t>(piece(4 * i + lane / 8) + lane % 8 * 2) = static_cast<std::uint16_t>(x[i / 2] >> i % 2 * 16);
    }
  }

  OUTRIDER_DEVICE static void begin(const Arguments& a, int warp) {
    const StepData& step = *a.attention.step;
    if (warp < step.counts.rows)
      turns(a)[warp][lane_index()] = rope_turn(a.attention.op, step.rows[warp], lane_index());
  }

  OUTRIDER_DEVICE void request(const Arguments& /*a*/, const Task& /*task*/, int /*warp*/) {}

  OUTRIDER_DEVICE void finish(const Arguments& a, const Task& task, int warp) {
    const AttentionArguments& attention = a.attention;
    const RowGroup& group = task.group;
    const int kv_heads = attention.op.shape.kv_heads;
    const int stride = attention.op.shape.gated ? 2 * kHeadSize : kHeadSize;
    const HeadPart query_norm = load_head(attention.op.query_norm);
    const HeadPart key_norm = load_head(attention.op.key_norm);
    position = group.start + warp;
    constexpr PageRuns kRuns = kTreeRuns;
    const int last_page = page_of_runs(kRuns, task.first_page, task.pages - 1);
    if (position >= group.first_position + group.row_count || position / kPageTokens > last_page) position = -1;
    const int index = group.start + group.path[warp];
    const int key_row = group.rows[0] - group.path[group.first_position - group.start] + group.path[warp];
    std::byte* cached = position < 0 ? nullptr : attention.cached(group.pages[index / kPageTokens], task.kv_head);
    meet(1, kGroupThreads);  // the turns are there, and the last task's queries are no longer read
    pdl_wait();

    std::array<std::array<HeadPart, 2>, kRows> queries{};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= group.row_count) break;
      const float* from = attention.projected(group.rows[row]) + task.kv_head * a.ratio * stride;
#pragma unroll
      for (int i = 0; i < 2; ++i) queries[row][i] = load_head(from + min(warp + 4 * i, a.ratio - 1) * stride);
    }
    if (position >= 0) {
      const float* from = attention.projected(key_row) + attention.query_columns() + task.kv_head * kHeadSize;
      const HeadPart value = load_head(from + kv_heads * kHeadSize);
      own = {prepare(a, load_head(from), key_norm, key_row), pack(value)};
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        std::byte* to = cached + part * kv_heads * kSlotBytes + index % kPageTokens * kHeadSize * sizeof(half);
        scatter(own[part], [&](int piece) { return to + 16 * piece; });
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= group.row_count) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int query = row * a.ratio + min(warp + 4 * i, a.ratio - 1);
        scatter(prepare(a, queries[row][i], query_norm, group.rows[row]),
                [&](int piece) { return dynamic_shared() + piece_offset(query, piece); });
      }
    }
  }

  OUTRIDER_DEVICE bool place_path(const Arguments& /*a*/, const Task& /*task*/, int page, std::byte* slot, int part,
                                  int /*warp*/) {
    if (position >= 0 && position / kPageTokens == page) {
      scatter(own[part], [&](int piece) { return slot + piece_offset(position % kPageTokens, piece); });
    }
    return true;
  }
};

}  // namespace outrider::ops::cuda::pipeline

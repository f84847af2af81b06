// One thread's part in the CPU expert jobs of cpu_job.h.
//
// A job's items are grouped into one batch for each expert. A batch is cut into tasks: one for each block of 32 hidden
// values (gate and up), and then one for each few tiles of `down`. The expert's number alone decides which thread owns
// a task, so a thread can read its part of a predicted expert into its own cache. Each thread reads the job for itself,
// and one that is kept waiting steals the tasks of others.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/offload/cpu_job.h"
#include "ops/offload/expert_product.h"
#include "ops/offload/prefetcher.h"

namespace outrider::ops {

inline constexpr int kSlabWords = sizeof(HostQuantSlab) / sizeof(std::uint32_t);

static_assert(kMostCpuJobRows <= kMostExpertInputs);

// What the threads share.
struct CpuJobBoard {
  struct alignas(128) Claims {
    std::atomic<std::uint64_t> word = 0;  // a seqno, and how many of one thread's tasks have been taken under it
  };

  struct alignas(64) HiddenBlock {
    ExpertInput block;
    std::atomic<std::uint32_t> seqno = 0;
  };

  CpuJobBoard(std::vector<FeedForward> all_layers, int threads, CpuJob& mailbox, Sequenced<std::uint32_t>* rows,
              float* out, ExpertLayout host_layout);

  std::vector<FeedForward> layers;
  ExpertLayout layout;
  CpuJob& cpu_job;
  Sequenced<std::uint32_t>* inputs;
  float* results;
  int widest_hidden;
  std::vector<Claims> claims;       // by thread
  std::vector<HiddenBlock> hidden;  // by item and block
  alignas(128) std::atomic<int> finished_tasks = 0;
};

struct TileRange {
  const Matrix& stack;
  ExpertLayout layout;
  int expert;
  int first;
  int count;

  [[nodiscard]] std::span<const std::byte> bytes() const {
    const std::size_t stride = tile_stride(stack, layout);
    return {stack.data + (expert * (stack.rows / kTileRows) + first) * stride, count * stride};
  }
};

class JobWorker {
 public:
  JobWorker(CpuJobBoard& board, int index);

  // Runs a CPU job, or warms the cache a little, or pauses and returns false.
  bool work();

 private:
  struct Batch {
    int expert;
    int warm_index;
    int first;  // in `items_`
    int end;
  };

  struct Item {
    CpuJobItem sent;
    int place;  // in the CPU job
  };

  struct Task {
    int batch;
    int piece;  // a block of hidden values, or after those a part of `down`
  };

  // A range of tiles that one of the thread's own tasks will read.
  struct Read {
    std::int64_t cold_end;  // how much of `cold_` must have been prefetched by then
    std::int64_t work_end;  // bytes times rows, up to their end
  };

  // The prefetch of a layer's predicted experts.
  struct Warming {
    WarmHint hint;
    Prefetcher queue;
    std::vector<std::int64_t> ends;                                   // of each range in the queue
    std::array<std::size_t, Prediction::kMostWarmed> first_ranges{};  // of each predicted expert
  };

  Warming& latest_warming();
  bool read_cpu_job(CpuJobHeader header);
  template <class Value>
  bool receive(Sequenced<Value>& sent, void* to) const;
  bool read_row(int row);
  void list_tasks(int owner, std::vector<Task>& tasks) const;
  void plan_reads();
  void run_cpu_job();
  bool try_task(int owner, std::span<const Task> tasks);
  bool try_others();
  void report_tasks();
  [[nodiscard]] bool is_done() const;
  [[nodiscard]] bool has_hidden(const Batch& batch) const;
  Prefetcher& pace_prefetches(std::span<const std::byte> weights, int slabs, int rows, bool own);
  void multiply(const TileRange& range, const Batch& batch, bool own, const auto& row_of, int partial_sums,
                const auto& out_of);
  void make_hidden(const Batch& batch, int block, bool own);
  void make_results(const Batch& batch, int part, bool own);

  CpuJobBoard& board_;
  int index_;
  int threads_;
  std::uint32_t seqno_ = 0;
  int layer_ = 0;
  std::vector<Item> items_;  // sorted by batch
  std::vector<Batch> batches_;
  std::vector<HostQuantSlab> received_;
  std::vector<ExpertInput> rows_;
  std::vector<Task> tasks_;
  std::vector<Task> others_tasks_;
  int unreported_ = 0;
  std::vector<Read> reads_;
  std::vector<std::size_t> first_reads_;  // by task
  std::size_t next_read_ = 0;
  Prefetcher cold_;
  std::array<Warming, 2> warmings_;  // the next layer's hint may come before this one's CPU job
  Prefetcher stolen_;
  const Batch* gathered_ = nullptr;  // whose rows are in `hidden_`
  std::vector<ExpertInput> hidden_;
};

}  // namespace outrider::ops

// One thread's part in CPU jobs.
//
// An expert is cut into tasks: one for each block of hidden values, and then one for each few tiles of `down`. Which
// thread owns a task follows from the expert's number alone, so a thread can read its part of a guessed expert into its
// own cache. Each thread reads the CPU job for itself, and one that is kept waiting takes over the tasks of others.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/offload/cpu_job.h"
#include "ops/offload/tile_product.h"

namespace outrider::ops {

inline constexpr int kSlabWords = sizeof(HostQuantSlab) / sizeof(std::uint32_t);

// What the threads share.
struct CpuJobBoard {
  struct alignas(128) Claims {
    std::atomic<std::uint64_t> word = 0;  // a seqno, and how many of one thread's tasks have been taken under it
  };

  struct alignas(64) HiddenBlock {
    RoundedBlock block;
    std::atomic<std::uint32_t> seqno = 0;
  };

  CpuJobBoard(std::vector<FeedForward> all_layers, int threads, CpuJob& mailbox, Sequenced<std::uint32_t>* rows,
              float* out);

  std::vector<FeedForward> layers;
  CpuJob& cpu_job;
  Sequenced<std::uint32_t>* inputs;
  float* results;
  int widest_hidden;
  std::vector<Claims> claims;       // by thread
  std::vector<HiddenBlock> hidden;  // by item and block
  alignas(128) std::atomic<int> finished_tasks = 0;
};

struct TileRange {
  Tiles weights;
  int expert;
  int first;
  int count;

  [[nodiscard]] std::span<const std::byte> bytes() const {
    return {weights.tile(first, expert), static_cast<std::size_t>(count) * weights.tile_bytes()};
  }
};

class JobWorker {
 public:
  JobWorker(CpuJobBoard& board, int index);

  // Runs a CPU job, or warms the cache a little, or pauses and returns false.
  bool work();

 private:
  struct Job {
    int expert;
    int guess;
    int first;  // in `items_`
    int end;
  };

  struct Item {
    CpuJobItem sent;
    int place;  // in the CPU job
  };

  struct Task {
    int job;
    int piece;  // a block of hidden values, or after those a part of `down`
  };

  // Tiles that one of the thread's own tasks will read.
  struct Read {
    std::int64_t cold_end;  // how much of `cold_` must have been prefetched by then
    std::int64_t work_end;  // bytes times rows, up to their end
  };

  struct Warming {
    WarmHint warning;
    Prefetcher queue;
    std::vector<std::int64_t> ends;                                   // of each range in the queue
    std::array<std::size_t, Prediction::kMostWarmed> first_ranges{};  // of each guess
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
  [[nodiscard]] bool has_hidden(const Job& job) const;
  Prefetcher& pace_prefetches(std::span<const std::byte> weights, int steps, bool own);
  void multiply(const TileRange& range, const Job& job, bool own, const auto& row_of, int partial_sums,
                const auto& out_of);
  void make_hidden(const Job& job, int block, bool own);
  void make_results(const Job& job, int part, bool own);

  CpuJobBoard& board_;
  int index_;
  int threads_;
  std::uint32_t seqno_ = 0;
  int layer_ = 0;
  std::vector<Item> items_;  // by job
  std::vector<Job> jobs_;
  std::vector<HostQuantSlab> rows_;
  std::vector<Task> tasks_;
  std::vector<Task> others_tasks_;
  int unreported_ = 0;
  std::vector<Read> reads_;
  std::vector<std::size_t> first_reads_;  // by task
  std::size_t next_read_ = 0;
  Prefetcher cold_;
  std::array<Warming, 2> warmings_;  // the next layer's warning may come before this one's CPU job
  Prefetcher stolen_;
  const Job* assembled_ = nullptr;  // whose rows are in `hidden_`
  std::vector<HostQuantSlab> hidden_;
};

}  // namespace outrider::ops

#include "ops/offload/job_worker.h"

#include <algorithm>
#include <bitset>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "ops/cpu/thread_pool.h"

namespace outrider::ops {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kBlockTiles = kInputBlock / kTileRows;
constexpr int kPartTiles = 8;  // of a down matrix

int blocks_of(const FeedForward& layer) { return layer.gate.rows / kInputBlock; }
int pieces_of(const FeedForward& layer) { return blocks_of(layer) + ceil_div(layer.down.rows / kTileRows, kPartTiles); }

// The first of the pieces that `owner` has of an expert; it has every `threads`-th from there.
int first_piece(int expert, int owner, int threads) { return (owner + expert) % threads; }

// Calls `use` for each range of a task, in the order in which they are multiplied.
void for_each_range(const FeedForward& layer, ExpertLayout layout, int expert, int piece, const auto& use) {
  if (const int first = (piece - blocks_of(layer)) * kPartTiles; first >= 0) {
    return use(TileRange{layer.down, layout, expert, first, std::min(kPartTiles, layer.down.rows / kTileRows - first)});
  }
  use(TileRange{layer.gate, layout, expert, piece * kBlockTiles, kBlockTiles});
  use(TileRange{layer.up, layout, expert, piece * kBlockTiles, kBlockTiles});
}

}  // namespace

CpuJobBoard::CpuJobBoard(std::vector<FeedForward> all_layers, int threads, CpuJob& mailbox,
                         Sequenced<std::uint32_t>* rows, float* out, ExpertLayout host_layout)
    : layers(std::move(all_layers)),
      layout(host_layout),
      cpu_job(mailbox),
      inputs(rows),
      results(out),
      widest_hidden(std::ranges::max(layers, {}, blocks_of).gate.rows),
      claims(threads),
      hidden(static_cast<std::size_t>(kMostCpuJobItems) * widest_hidden / kInputBlock) {}

JobWorker::JobWorker(CpuJobBoard& board, int index)
    : board_(board),
      index_(index),
      threads_(static_cast<int>(board.claims.size())),
      hidden_(static_cast<std::size_t>(kMostCpuJobRows) * board.widest_hidden / kInputBlock) {}

bool JobWorker::work() {
  constexpr int kBetweenLooks = 4 << 10;
  const auto [header, seqno] = std::atomic_ref(board_.cpu_job.header).load(std::memory_order_acquire);
  if (seqno != seqno_) {
    seqno_ = seqno;
    if (read_cpu_job(header)) run_cpu_job();
    return true;
  }
  Prefetcher& queue = latest_warming().queue;
  if (queue.asked() == queue.added()) {
    cpu::spin_pause();
    return false;
  }
  queue.ask_until(queue.asked() + kBetweenLooks);
  return true;
}

JobWorker::Warming& JobWorker::latest_warming() {
  const WarmHint hint = std::atomic_ref(board_.cpu_job.hint).load(std::memory_order_relaxed);
  Warming& warming = warmings_[hint.layer() % 2];
  if (std::exchange(warming.hint, hint) == hint) return warming;
  const FeedForward& layer = board_.layers[hint.layer()];
  warming.queue.clear();
  warming.ends.clear();
  for (int warm_index = 0; warm_index < hint.count(); ++warm_index) {
    const int expert = hint.expert(warm_index);
    warming.first_ranges[warm_index] = warming.ends.size();
    for (int piece = first_piece(expert, index_, threads_); piece < pieces_of(layer); piece += threads_) {
      for_each_range(layer, board_.layout, expert, piece, [&](const TileRange& range) {
        warming.queue.add(range.bytes());
        warming.ends.push_back(warming.queue.added());
      });
    }
  }
  return warming;
}

// These three return false if the others have finished the CPU job, so that the GPU may be writing the next.
template <class Value>
bool JobWorker::receive(Sequenced<Value>& sent, void* to) const {
  do {
    const Sequenced<Value> word = std::atomic_ref(sent).load(std::memory_order_acquire);
    if (word.seqno == seqno_) {
      std::memcpy(to, &word.value, sizeof(Value));
      return true;
    }
  } while (!is_done());
  return false;
}

bool JobWorker::read_row(int row) {
  constexpr int kLineWords = 8;
  const int blocks = board_.layers[layer_].gate.columns / kInputBlock;
  received_.resize(ceil_div(blocks, 2));
  const int words = static_cast<int>(received_.size()) * kSlabWords;
  Sequenced<std::uint32_t>* from = board_.inputs + row * words;
  auto* to = reinterpret_cast<std::uint32_t*>(received_.data());
  for (int i = 0; i < words; i += kLineWords) __builtin_prefetch(from + i);
  for (int i = 0; i < words; ++i) {
    if (!receive(from[i], to + i)) return false;
  }
  rows_.resize(std::max<std::size_t>(rows_.size(), (row + 1) * blocks));
  for (int block = 0; block < blocks; ++block) rows_[row * blocks + block] = expert_input(received_.data(), block);
  return true;
}

bool JobWorker::read_cpu_job(CpuJobHeader header) {
  layer_ = header.layer;
  items_.resize(header.count);
  std::bitset<kMostCpuJobRows> has_row;
  for (int i = 0; i < header.count; ++i) {
    items_[i].place = i;
    if (!receive(board_.cpu_job.items[i], &items_[i].sent)) return false;
    const auto row = static_cast<std::uint8_t>(items_[i].sent.row);
    if (!has_row[row] && !read_row(row)) return false;
    has_row[row] = true;
  }
  std::ranges::sort(items_, {}, [](const Item& item) {
    return (item.sent.warm_index * kMaxExperts + item.sent.expert) * kMostCpuJobRows + item.sent.row;
  });
  batches_.clear();
  for (int i = 0; i < std::ssize(items_); ++i) {
    const CpuJobItem& item = items_[i].sent;
    if (batches_.empty() || batches_.back().expert != item.expert)
      batches_.push_back({item.expert, item.warm_index, i, i});
    ++batches_.back().end;
  }
  return true;
}

bool JobWorker::is_done() const {
  const std::uint32_t done = std::atomic_ref(board_.cpu_job.done_seqno).load(std::memory_order_acquire);
  return static_cast<std::int32_t>(done - seqno_) >= 0;
}

// A batch's `down` comes after the next batch's gate and up, so that other threads have time to finish its inputs.
void JobWorker::list_tasks(int owner, std::vector<Task>& tasks) const {
  const FeedForward& layer = board_.layers[layer_];
  const auto add = [&](int batch, int first, int end) {
    if (batch < 0 || batch >= std::ssize(batches_)) return;
    for (int piece = first_piece(batches_[batch].expert, owner, threads_); piece < end; piece += threads_) {
      if (piece >= first) tasks.push_back({batch, piece});
    }
  };
  tasks.clear();
  for (int batch = 0; batch <= std::ssize(batches_); ++batch) {
    add(batch, 0, blocks_of(layer));
    add(batch - 1, blocks_of(layer), pieces_of(layer));
  }
}

void JobWorker::plan_reads() {
  const Warming& warming = warmings_[layer_ % 2];
  const WarmHint& hint = warming.hint;
  auto next_ranges = warming.first_ranges;
  cold_.clear();
  reads_.clear();
  first_reads_.clear();
  std::int64_t work = 0;
  for (const Task& task : tasks_) {
    const Batch& batch = batches_[task.batch];
    const bool predicted =
        hint.layer() == layer_ && batch.warm_index < hint.count() && hint.expert(batch.warm_index) == batch.expert;
    first_reads_.push_back(reads_.size());
    for_each_range(board_.layers[layer_], board_.layout, batch.expert, task.piece, [&](const TileRange& range) {
      if (!predicted || warming.ends[next_ranges[batch.warm_index]++] > warming.queue.asked()) cold_.add(range.bytes());
      work += std::ssize(range.bytes()) * (batch.end - batch.first);
      reads_.push_back({cold_.added(), work});
    });
  }
}

void JobWorker::run_cpu_job() {
  // Taking a task from a thread that is about to run it from its cache would only delay it.
  constexpr std::chrono::microseconds kPatience{8};
  constexpr std::chrono::microseconds kLongWait{100};
  list_tasks(index_, tasks_);
  plan_reads();
  gathered_ = nullptr;
  while (!is_done()) {
    while (try_task(index_, tasks_)) {
    }
    report_tasks();
    for (const auto idle_since = Clock::now(); !is_done() && !try_task(index_, tasks_); cpu::spin_pause()) {
      const auto idle = Clock::now() - idle_since;
      if (idle > kPatience && !try_others() && idle > kLongWait) std::this_thread::yield();
    }
  }
}

bool JobWorker::try_others() {
  for (int i = 1; i < threads_; ++i) {
    const int owner = (index_ + i) % threads_;
    list_tasks(owner, others_tasks_);
    if (!try_task(owner, others_tasks_)) continue;
    report_tasks();
    return true;
  }
  return false;
}

// Runs the owner's next task, unless it has none left or that one's inputs are not there yet.
bool JobWorker::try_task(int owner, std::span<const Task> tasks) {
  std::atomic<std::uint64_t>& claims = board_.claims[owner].word;
  std::uint64_t seen = claims.load(std::memory_order_acquire);
  const bool begun = seen >> 32 == seqno_;
  const std::size_t next = begun ? static_cast<std::uint32_t>(seen) : 0;
  if (next >= tasks.size() || (!begun && is_done())) return false;
  const Batch& batch = batches_[tasks[next].batch];
  const int part = tasks[next].piece - blocks_of(board_.layers[layer_]);
  if (part >= 0 && gathered_ != &batch && !has_hidden(batch)) return false;
  if (!claims.compare_exchange_strong(seen, std::uint64_t{seqno_} << 32 | (next + 1))) return false;
  const bool own = owner == index_;
  if (own) next_read_ = first_reads_[next];
  part < 0 ? make_hidden(batch, tasks[next].piece, own) : make_results(batch, part, own);
  ++unreported_;
  return true;
}

void JobWorker::report_tasks() {
  const int count = std::exchange(unreported_, 0);
  const auto total = std::ssize(batches_) * pieces_of(board_.layers[layer_]);
  if (count == 0 || board_.finished_tasks.fetch_add(count) + count < total) return;
  board_.finished_tasks.store(0, std::memory_order_relaxed);
  std::atomic_ref(board_.cpu_job.done_seqno).store(seqno_, std::memory_order_release);
}

bool JobWorker::has_hidden(const Batch& batch) const {
  const int blocks = blocks_of(board_.layers[layer_]);
  int made = 0;  // all are read, so that the cache misses overlap
  for (int block = 0; block < blocks; ++block) {
    made += board_.hidden[(batch.end - 1) * blocks + block].seqno.load(std::memory_order_acquire) == seqno_ ? 1 : 0;
  }
  return made == blocks;
}

// Memory should stay busy while cached tiles are multiplied. So the prefetch of the uncached ranges is spread over all
// the work, each finished before it is needed, and the next layer's predicted experts follow.
Prefetcher& JobWorker::pace_prefetches(std::span<const std::byte> weights, int slabs, int rows, bool own) {
  constexpr int kFreePace = 192;  // bytes that memory delivers in about the time of a slab's arithmetic
  if (!own) {
    stolen_.clear();
    stolen_.add(weights);
    stolen_.ask_until(stolen_.added());
    return stolen_;
  }
  const std::int64_t work_before = next_read_ > 0 ? reads_[next_read_ - 1].work_end : 0;
  const Read& read = reads_[next_read_++];
  cold_.ask_until(read.cold_end);
  std::int64_t bytes = std::int64_t{kFreePace} * slabs * rows;
  constexpr std::size_t kLookAhead = 24;
  for (std::size_t i = next_read_; i < std::min(reads_.size(), next_read_ + kLookAhead); ++i) {
    const std::int64_t due = reads_[i].cold_end - cold_.asked();
    bytes = std::max(bytes, due * (read.work_end - work_before) / (reads_[i - 1].work_end - work_before));
  }
  Prefetcher& ahead = cold_.asked() < cold_.added() ? cold_ : latest_warming().queue;
  ahead.set_pace(static_cast<int>((bytes + slabs - 1) / slabs));
  return ahead;
}

void JobWorker::multiply(const TileRange& range, const Batch& batch, bool own, const auto& row_of, int partial_sums,
                         const auto& out_of) {
  const int rows = batch.end - batch.first;
  std::array<const ExpertInput*, kMostCpuJobRows> inputs;
  std::array<float*, kMostCpuJobRows> outputs;
  for (int i = 0; i < rows; ++i) {
    inputs[i] = row_of(i);
    outputs[i] = out_of(i);
  }
  const std::span<const std::byte> weights = range.bytes();
  multiply_expert({.weights = weights.data(),
                   .type = range.stack.type,
                   .layout = range.layout,
                   .rows = range.count * kTileRows,
                   .columns = range.stack.columns,
                   .partial_sums = partial_sums,
                   .count = rows,
                   .inputs = inputs.data(),
                   .outputs = outputs.data()},
                  pace_prefetches(weights, ceil_div(range.count * range.stack.columns, kSlab), rows, own));
}

void JobWorker::make_hidden(const Batch& batch, int block, bool own) {
  const FeedForward& layer = board_.layers[layer_];
  std::array<std::array<float, std::size_t{2} * kInputBlock>, kMostCpuJobRows> values;  // gate, then up
  const auto input = [&](int i) { return &rows_[items_[batch.first + i].sent.row * layer.gate.columns / kInputBlock]; };
  int column = 0;
  for_each_range(layer, board_.layout, batch.expert, block, [&](const TileRange& range) {
    multiply(range, batch, own, input, kExpertSplits, [&](int i) { return &values[i][column]; });
    column += kInputBlock;
  });
  for (int i = 0; i < batch.end - batch.first; ++i) {
    CpuJobBoard::HiddenBlock& made = board_.hidden[(batch.first + i) * blocks_of(layer) + block];
    made.block = hidden_input(values[i].data(), &values[i][kInputBlock]);
    made.seqno.store(seqno_, std::memory_order_release);
  }
}

void JobWorker::make_results(const Batch& batch, int part, bool own) {
  const FeedForward& layer = board_.layers[layer_];
  const int blocks = blocks_of(layer);
  if (std::exchange(gathered_, &batch) != &batch) {
    for (int i = 0; i < (batch.end - batch.first) * blocks; ++i) {
      hidden_[i] = board_.hidden[batch.first * blocks + i].block;
    }
  }
  for_each_range(layer, board_.layout, batch.expert, blocks + part, [&](const TileRange& range) {
    const auto input = [&](int i) { return &hidden_[i * blocks]; };
    float* first_result = board_.results + range.first * kTileRows;
    multiply(range, batch, own, input, 1,
             [&](int i) { return first_result + items_[batch.first + i].place * layer.down.rows; });
  });
}

}  // namespace outrider::ops

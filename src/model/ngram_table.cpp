#include "model/ngram_table.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <stdexcept>
#include <stop_token>
#include <utility>

#include "formats/load_threads.h"
#include "formats/mapped_file.h"

namespace outrider {
namespace {

// The row's token, and then those before it on its path.
using Ngram = std::array<std::int32_t, 1 + ops::kPrecedingTokens>;

Ngram longest_ngram(const NgramConfig& config, const ops::Step& step, const ops::StepSequence& sequence, int row) {
  Ngram tokens{};
  for (int place = 0, before = 0; place < config.size; ++place) {
    if (place > 1 && tokens[place - 1] == config.boundary_token) {
      tokens[place] = config.boundary_token;
    } else if (row >= 0) {
      tokens[place] = step.rows[sequence.first_row + row].token;
      row = step.rows[sequence.first_row + row].parent;
    } else {
      tokens[place] = before < sequence.start ? sequence.preceding[before] : config.boundary_token;
      ++before;
    }
  }
  return tokens;
}

}  // namespace

void find_ngram_rows(const NgramConfig& config, const ops::Step& step, std::vector<std::int64_t>& rows) {
  if (std::ranges::any_of(step.rows, [](const ops::Row& row) { return static_cast<bool>(row.token_in); })) {
    throw std::invalid_argument("the n-gram layer needs every row's token on the host");
  }
  rows.clear();
  for (const ops::StepSequence& sequence : step.sequences) {
    for (int row = 0; row < sequence.row_count; ++row) {
      const Ngram tokens = longest_ngram(config, step, sequence, row);
      std::int64_t hash = tokens[0] * config.multipliers[0];
      for (int place = 1, head = 0; place < config.size; ++place) {
        hash ^= tokens[place] * config.multipliers[place];
        for (; head < place * config.heads_per_size; ++head) {
          rows.push_back(config.head_offsets[head] + hash % config.head_rows[head]);
        }
      }
    }
  }
}

NgramTable::NgramTable(const NgramConfig& config, RowTable table, int most_rows, ops::Device& device)
    : config_(config),
      table_(std::move(table)),
      device_(device),
      embeddings_(device.allocate_host(sizeof(float) * most_rows * config.heads() * config.head_width)) {}

void NgramTable::preload() {
  preloader_ = std::jthread([this](const std::stop_token& stop) {
    for (const std::span<const std::byte> bytes : table_.mapped()) read_ahead(bytes, stop);
  });
}

ops::StepId NgramTable::feed(const ops::Step& step, const std::function<ops::StepId()>& before,
                             const std::function<ops::StepId(const float*)>& after) {
  constexpr std::size_t kBatch = 256;
  constexpr std::size_t kRowsWorthAThread = 512;
  constexpr std::size_t kMostThreads = 16;
  find_ngram_rows(config_, step, rows_);
  const ops::StepId queued = before();
  // A step that has left the device's queue has ended.
  if (reader_ && queued - *reader_ < ops::kMaxQueuedSteps) device_.wait_for(*reader_);
  auto* embeddings = reinterpret_cast<float*>(embeddings_.get());
  const auto read = [&](std::size_t batch) {
    const std::span rest = std::span(rows_).subspan(batch * kBatch);
    read_batch(rest.first(std::min(kBatch, rest.size())), embeddings + batch * kBatch * table_.columns());
  };
  on_load_threads((rows_.size() + kBatch - 1) / kBatch, read, std::min(rows_.size() / kRowsWorthAThread, kMostThreads));
  return reader_.emplace(after(embeddings));
}

// Page faults would read a disk one row after the other, and requests cost more than the rows that are in memory.
void NgramTable::read_batch(std::span<const std::int64_t> rows, float* out) {
  constexpr std::chrono::microseconds kSlowRow(8);
  constexpr int kWaryRows = 4096;
  const int count = static_cast<int>(rows.size());
  if (wary_rows_ > 0) {
    table_.request(rows);
    wary_rows_ -= count;
  }
  const auto start = std::chrono::steady_clock::now();
  table_.read(rows, {out, rows.size() * table_.columns()});
  if (std::chrono::steady_clock::now() - start > count * kSlowRow) wary_rows_ = kWaryRows;
}

}  // namespace outrider

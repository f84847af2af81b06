#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

#include "formats/row_table.h"
#include "model/checkpoint/config.h"
#include "ops/step.h"

namespace outrider {

// Gives each row of the step the table's rows for it, one for each head. They depend only on the row's own path.
// Throws std::invalid_argument for a row whose token the host does not know.
void find_ngram_rows(const NgramConfig& config, const ops::Step& step, std::vector<std::int64_t>& rows);

// The n-gram embeddings, which stay in their mapped files. The host reads the few that a step needs.
class NgramTable {
 public:
  explicit NgramTable(RowTable table) : table_(std::move(table)) {}

  // Brings the whole table into the file cache, on a thread of its own. read() need not wait for that.
  void preload();
  // Many rows are read on several threads.
  void read(std::span<const std::int64_t> rows, float* out);

 private:
  void read_batch(std::span<const std::int64_t> rows, float* out);

  RowTable table_;
  // While this is above zero, rows are taken to come from a disk. It counts down the rows that are read quickly.
  std::atomic<int> wary_rows_ = 1;
  std::jthread preloader_;
};

}  // namespace outrider

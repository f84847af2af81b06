#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "formats/row_table.h"
#include "model/checkpoint/config.h"
#include "ops/device.h"

namespace outrider {

// Gives each row of the step the table's rows for it, one for each head. They depend only on the row's own path.
// Throws std::invalid_argument for a row whose token the host does not know.
void find_ngram_rows(const NgramConfig& config, const ops::Step& step, std::vector<std::int64_t>& rows);

// The n-gram embeddings, which stay in their mapped files. The host reads the few that a step needs.
class NgramTable {
 public:
  // `config` and `device` must outlive it.
  NgramTable(const NgramConfig& config, RowTable table, int most_rows, ops::Device& device);

  // Brings the whole table into the file cache, on a thread of its own. Steps need not wait for that.
  void preload();

  // Reads the step's embeddings while the device runs what `before` queues, and then gives them to `after`, whose
  // result it returns. So no kernel waits for the host, however slow the disk is. They are always at one address.
  ops::StepId feed(const ops::Step& step, const std::function<ops::StepId()>& before,
                   const std::function<ops::StepId(const float*)>& after);

 private:
  void read_batch(std::span<const std::int64_t> rows, float* out);

  const NgramConfig& config_;
  RowTable table_;
  ops::Device& device_;
  std::vector<std::int64_t> rows_;
  ops::Buffer embeddings_;
  std::optional<ops::StepId> reader_;  // the last step that was given them
  // While this is above zero, rows are taken to come from a disk. It counts down the rows that are read quickly.
  std::atomic<int> wary_rows_ = 1;
  std::jthread preloader_;
};

}  // namespace outrider

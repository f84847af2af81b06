// The vision tower on a device: it turns an image into one embedding for each of its tokens. It works in short pieces,
// so that other work can come between them. An image's rows depend on that image alone.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "ops/device.h"
#include "ops/vision.h"
#include "vision/pixels.h"
#include "vision/tower_weights.h"

namespace outrider::vision {

struct TowerOptions {
  int max_tokens = 0;  // of an image
  int ring_rows = 0;   // at least as many; see Tower::rows()
  int spare_rows = 0;
  // Leaves the weights and the rows in host memory, and takes a GPU's memory only from begin() to the last piece.
  bool sparing = false;
};

// In bytes.
struct TowerSizes {
  std::size_t weights = 0;
  std::size_t rows = 0;
  std::size_t work = 0;  // for the largest image
};

class Tower {
 public:
  static TowerSizes sizes(const TowerConfig& config, ops::Device& device, const TowerOptions& options);

  // It must not outlive the device, but may outlive the files.
  Tower(const TowerFiles& files, ops::Device& device, const TowerOptions& options);

  [[nodiscard]] const TowerOptions& options() const { return options_; }
  // A ring of FP32 embeddings, which the device can read. The spare rows follow it, for the caller's own use.
  [[nodiscard]] std::byte* rows() const { return rows_.get(); }
  [[nodiscard]] std::size_t row_bytes() const { return sizeof(float) * config_.output; }

  // Starts on an image of whole tokens, whose token i will go to row (first + i) % ring_rows. Throws ops::OutOfMemory.
  void begin(const Pixels& pixels, int first);
  [[nodiscard]] bool is_busy() const { return job_.has_value(); }
  // Runs the next piece, and waits for it.
  void advance();
  // Drops the image, if there is one.
  void stop();

 private:
  // Offsets in the working memory.
  struct Work {
    int piece = 0;  // in patches
    std::size_t pixels = 0;
    std::size_t residual = 0;
    std::size_t heads = 0;
    std::size_t narrow = 0;  // a piece's activations, as wide as the residual stream
    std::size_t wide = 0;    // and as wide as any
    std::size_t stage = 0;   // the weights in use, if the tower is sparing
    std::size_t bytes = 0;
  };
  // Every patch goes through a pass before any goes through the next.
  enum class Pass : std::uint8_t { Embed, Project, Attend, Merge };
  struct Job {
    ops::PatchGrid grid;
    Work work;
    int first_row = 0;
    int stage = 0;
    Pass pass = Pass::Embed;
    int next_patch = 0;
  };
  class Piece;

  static Work lay_out_work(const TowerConfig& config, ops::Device& device, const TowerOptions& options, int patches);
  [[nodiscard]] bool keeps_work() const { return !options_.sparing && !device_.traits().shares_host_memory; }

  ops::Device& device_;
  TowerConfig config_;
  TowerOptions options_;
  std::vector<Stage> stages_;
  ops::Buffer weights_{nullptr, nullptr};
  ops::Buffer rows_{nullptr, nullptr};
  ops::Buffer work_{nullptr, nullptr};
  std::optional<Job> job_;
};

}  // namespace outrider::vision

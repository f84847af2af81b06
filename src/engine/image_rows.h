// Gives prefill the embeddings of images. A chunk waits until the tower has encoded the images that it touches, in
// turns that are no longer than a chunk's. One request at a time has the tower, and with it the tower's ring of rows,
// where prompt index i is at row i % ring_rows.
//
// A cached prefix ends at a page, which is usually inside a turn's last image. So the last rows of recent images are
// kept, and an image that is sent again is not encoded again.
#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/sequence.h"

namespace outrider {

namespace vision {
class Tower;
struct Pixels;
struct TowerOptions;
}  // namespace vision

class ImageRows {
 public:
  static vision::TowerOptions tower_options(int max_tokens, int max_prefill_rows);

  // The tower is null if the model cannot see.
  ImageRows(vision::Tower* tower, Model& model, ops::Device& device, EngineStats& stats);

  // Whether the sequence's next rows can be prefilled now. If not, it asks for a turn.
  bool ready(const Sequence& sequence, int rows);
  // Gives those rows their embeddings and positions.
  void place(const Sequence& sequence, std::span<ops::Row> rows);
  // Runs the tower for a while, if a turn was asked for since the last. If that fails, so does the request.
  bool take_turn(std::span<Sequence* const> prompts);
  void forget(const Sequence& sequence);

 private:
  // The last rows of an image, up to a page of them.
  struct Tail {
    std::string key;
    std::uint64_t last_use = 0;
  };

  [[nodiscard]] std::span<const PromptImage> touched(const Sequence& sequence, int end) const;
  [[nodiscard]] std::optional<int> find_tail(const Sequence& sequence, const PromptImage& image);
  [[nodiscard]] ops::Handle tail_row(int tail, const PromptImage& image, int index) const;
  [[nodiscard]] ops::Handle ring_row(int index) const;
  void copy_tail(int tail, const PromptImage& image, bool to_ring);
  [[nodiscard]] std::shared_ptr<const vision::Pixels> poll_pixels(const Sequence& sequence, const PromptImage& image);
  bool advance(const Sequence& sequence);
  void release();

  vision::Tower* tower_;
  Model& model_;
  ops::Device& device_;
  EngineStats& stats_;
  ops::Handle rows_;
  std::vector<Tail> tails_;
  std::uint64_t uses_ = 0;
  std::optional<RequestId> owner_;
  int encoded_end_ = 0;  // of the owner's last image in the ring
  int wanted_end_ = 0;   // of the owner's next chunk
  bool turn_asked_ = false;
  PromptImage in_tower_;
  std::string decoding_key_;
  std::future<std::shared_ptr<const vision::Pixels>> decoding_;
};

}  // namespace outrider

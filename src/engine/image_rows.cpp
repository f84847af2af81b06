#include "engine/image_rows.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "engine/prompt_images.h"
#include "vision/image.h"
#include "vision/tower.h"

namespace outrider {
namespace {

constexpr int kTails = 64;
constexpr double kTurnSeconds = 0.04;
constexpr double kSlowTurnSeconds = 0.25;  // on a device whose prefill chunks take as long
constexpr std::chrono::microseconds kDecoderWait{500};

int end_of(const PromptImage& image) { return image.first + image.image->tokens(); }
int tail_start(const PromptImage& image) { return std::max(image.first, end_of(image) - ops::kPageTokens); }

}  // namespace

// The ring holds a chunk, and all of an image that begins in its last row.
vision::TowerOptions ImageRows::tower_options(int max_tokens, int max_prefill_rows) {
  return {
      .max_tokens = max_tokens, .ring_rows = max_prefill_rows + max_tokens, .spare_rows = kTails * ops::kPageTokens};
}

ImageRows::ImageRows(vision::Tower* tower, Model& model, ops::Device& device, EngineStats& stats)
    : tower_(tower), model_(model), device_(device), stats_(stats), tails_(kTails) {
  if (tower != nullptr) rows_ = model.handles().add(tower->rows(), tower->row_bytes());
}

// Gives the images from the sequence's next row up to `end`, but for those that are in the ring.
std::span<const PromptImage> ImageRows::touched(const Sequence& sequence, int end) const {
  const int start = std::max(sequence.prefilled(), owner_ == sequence.id() ? encoded_end_ : 0);
  const std::vector<PromptImage>& images = sequence.request().images;
  const auto first = std::ranges::find_if(images, [&](const PromptImage& image) { return end_of(image) > start; });
  return {first, std::find_if(first, images.end(), [&](const PromptImage& image) { return image.first >= end; })};
}

// Gives the tail that holds all the rows that the sequence still needs of the image.
std::optional<int> ImageRows::find_tail(const Sequence& sequence, const PromptImage& image) {
  if (std::max(sequence.prefilled(), image.first) < tail_start(image)) return std::nullopt;
  const auto tail = std::ranges::find(tails_, image.image->key(sequence.request().cache_scope), &Tail::key);
  if (tail == tails_.end()) return std::nullopt;
  tail->last_use = ++uses_;
  return static_cast<int>(tail - tails_.begin());
}

ops::Handle ImageRows::tail_row(int tail, const PromptImage& image, int index) const {
  return rows_.at(tower_->options().ring_rows + tail * ops::kPageTokens + index - tail_start(image));
}

ops::Handle ImageRows::ring_row(int index) const { return rows_.at(index % tower_->options().ring_rows); }

void ImageRows::copy_tail(int tail, const PromptImage& image, bool to_ring) {
  for (int index = tail_start(image); index < end_of(image);) {
    const int ring = tower_->options().ring_rows;
    const int count = std::min(end_of(image) - index, ring - index % ring);
    std::byte* kept = model_.handles().address(tail_row(tail, image, index));
    std::byte* in_ring = model_.handles().address(ring_row(index));
    device_.copy(to_ring ? in_ring : kept, to_ring ? kept : in_ring, count * tower_->row_bytes());
    index += count;
  }
}

bool ImageRows::ready(const Sequence& sequence, int rows) {
  const int end = sequence.prefilled() + rows;
  const std::span<const PromptImage> missing = touched(sequence, end);
  if (missing.empty()) return true;
  if (owner_ != sequence.id()) {
    const auto has_tail = [&](const PromptImage& image) { return find_tail(sequence, image).has_value(); };
    if (std::ranges::all_of(missing, has_tail)) return true;
    if (owner_) return false;
    owner_ = sequence.id();
  }
  wanted_end_ = end;
  turn_asked_ = true;
  return false;
}

void ImageRows::place(const Sequence& sequence, std::span<ops::Row> rows) {
  const int start = sequence.prefilled();
  const int end = start + static_cast<int>(rows.size());
  for (const PromptImage& image : sequence.request().images) {
    if (image.first >= end || end_of(image) <= start) continue;
    const std::optional<int> tail = owner_ == sequence.id() ? std::nullopt : find_tail(sequence, image);
    for (int index = std::max(start, image.first); index < std::min(end, end_of(image)); ++index) {
      rows[index - start].embedding = tail ? tail_row(*tail, image, index) : ring_row(index);
    }
  }
  if (!sequence.request().images.empty()) set_rope_offsets(sequence.request().images, start, rows);
}

// Another thread decodes. Gives null until it has.
std::shared_ptr<const vision::Pixels> ImageRows::poll_pixels(const Sequence& sequence, const PromptImage& image) {
  const std::string& scope = sequence.request().cache_scope;
  const std::string key = image.image->key(scope);
  if (!decoding_.valid()) {
    decoding_key_ = key;
    decoding_ = std::async(std::launch::async, [own = image.image, scope] { return own->pixels(scope); });
  }
  if (decoding_.wait_for(kDecoderWait) != std::future_status::ready) return nullptr;
  auto decoded = std::move(decoding_);
  // It may have been for a request that has ended since.
  return decoding_key_ == key ? decoded.get() : nullptr;
}

// Does the next piece of work for the owner, and says whether there is any.
bool ImageRows::advance(const Sequence& sequence) {
  if (!tower_->is_busy()) {
    const std::span<const PromptImage> missing = touched(sequence, wanted_end_);
    if (missing.empty()) return false;
    if (const std::optional<int> tail = find_tail(sequence, missing[0])) {
      copy_tail(*tail, missing[0], true);
      encoded_end_ = end_of(missing[0]);
      return true;
    }
    const auto pixels = poll_pixels(sequence, missing[0]);
    if (!pixels) return false;
    tower_->begin(*pixels, missing[0].first);
    in_tower_ = missing[0];
  }
  tower_->advance();
  if (tower_->is_busy()) return true;
  ++stats_.images_encoded;
  encoded_end_ = end_of(in_tower_);
  std::string key = in_tower_.image->key(sequence.request().cache_scope);
  auto tail = std::ranges::find(tails_, key, &Tail::key);
  if (tail == tails_.end()) tail = std::ranges::min_element(tails_, {}, &Tail::last_use);
  *tail = {std::move(key), ++uses_};
  copy_tail(static_cast<int>(tail - tails_.begin()), std::exchange(in_tower_, {}), false);
  return true;
}

bool ImageRows::take_turn(std::span<Sequence* const> prompts) {
  if (!owner_) return false;
  const auto found = std::ranges::find(prompts, *owner_, &Sequence::id);
  Sequence* owner = found != prompts.end() ? *found : nullptr;
  // A request that was paused, or that has used up its rows, gives way to the next.
  const bool at_work = turn_asked_ || tower_->is_busy() || decoding_.valid();
  if (owner == nullptr || (!at_work && encoded_end_ <= owner->prefilled())) release();
  if (!std::exchange(turn_asked_, false)) return false;
  const double seconds = device_.traits().batches_cheaply ? kTurnSeconds : kSlowTurnSeconds;
  try {
    const Stopwatch turn;
    double longest = 0;
    for (Stopwatch piece; turn.seconds() + longest < seconds && advance(*owner);) {
      longest = std::max(longest, piece.lap());
    }
  } catch (const std::exception& error) {
    owner->fail(error.what());
    release();
  }
  return true;
}

void ImageRows::forget(const Sequence& sequence) {
  if (owner_ == sequence.id()) release();
}

void ImageRows::release() {
  tower_->stop();
  owner_.reset();
  encoded_end_ = 0;
  turn_asked_ = false;
  in_tower_ = {};
}

}  // namespace outrider

#include "model/streamed_weights.h"

#include <algorithm>
#include <array>
#include <map>

#include "model/decoder.h"

namespace outrider {
namespace {

using enum Tensor;
using ops::CopyStream;

constexpr std::size_t kAlignment = 256;
// One role gives way in every layer before the next begins, which keeps the buffers small.
constexpr std::array kRoles = {Gate, Up, Down, DeltaQkv, Query, DeltaOut, AttentionOut, DeltaZ};

ops::Matrix* find(LayerWeights& layer, Tensor role) {
  auto& dense = std::get<ops::FeedForward>(layer.feed_forward);
  if (role == Gate) return &dense.gate;
  if (role == Up) return &dense.up;
  if (role == Down) return &dense.down;
  const bool attends = !std::holds_alternative<ops::DeltaRule>(layer.mixer);
  if (attends != (role == Query || role == AttentionOut)) return nullptr;
  return role == DeltaOut || role == AttentionOut ? &layer.mixer_out : &layer.mixer_in[role == DeltaZ ? 1 : 0];
}

}  // namespace

bool StreamedWeights::takes(Tensor role) { return std::ranges::count(kRoles, role) > 0; }

StreamedWeights::StreamedWeights(ops::Device& device, std::span<LayerWeights> layers)
    : device_(device), layers_(layers), turn_of_layer_(layers.size(), -1) {
  std::vector<StreamPlan::Entry> entries;
  for (const Tensor role : kRoles) {
    for (const int layer : spread_layers(static_cast<int>(layers.size()))) {
      ops::Matrix* matrix = find(layers[layer], role);
      if (matrix == nullptr) continue;
      const std::size_t bytes = (device.matrix_bytes(*matrix) + kAlignment - 1) / kAlignment * kAlignment;
      items_.push_back({matrix, role, layer, bytes});
      entries.push_back({layer, bytes});
    }
  }
  plan_ = StreamPlan(entries);
  for (std::size_t from_end = level().held; Item& item : items_) {
    item.from_end = from_end;
    from_end -= item.bytes;
  }
  for (LayerWeights& layer : layers) layer.streamed = this;
}

void StreamedWeights::stand_in() {
  bytes_ = plan_.largest_matrix();
  block_ = device_.allocate(bytes_);
  for (const Item& item : items_) item.matrix->data = start();
}

ops::Buffer StreamedWeights::allocate_copy(std::size_t bytes) {
  try {
    ops::Buffer pinned = device_.allocate_host(bytes);
    pinned_bytes_ += bytes;
    return pinned;
  } catch (const ops::CannotPin&) {
    return {new std::byte[bytes], [](std::byte* owned) { delete[] owned; }};
  }
}

void StreamedWeights::load(std::size_t bytes, std::size_t page_bytes, std::unique_ptr<CopyStream> copies,
                           const Load& load) {
  bytes_ = bytes / kAlignment * kAlignment;
  if (plan_.levels().back().held + page_bytes > bytes_) {
    throw ops::OutOfMemory("the KV cache does not fit beside the weights that must stay on the GPU");
  }
  block_.reset();
  block_ = device_.allocate(bytes_);
  copies_ = std::move(copies);
  first_level_ = plan_.first_within(bytes_);
  last_level_ = plan_.first_within(bytes_ - page_bytes);
  for (int index = 0; Item& item : items_) {
    // A matrix that is never resident is repacked at the block's start, before any other is in place.
    item.matrix->data = index < plan_.levels()[first_level_].streamed ? start() : home(item);
    load(item.role, item.layer, *item.matrix);
    if (index++ >= plan_.levels()[last_level_].streamed) continue;
    item.host = allocate_copy(item.bytes);
    device_.download({item.host.get(), item.bytes}, item.matrix->data);
  }
  set_level(first_level_, [&] { device_.zero(start(), room()); });
}

void StreamedWeights::give_way(std::size_t bytes) {
  const std::size_t before = room();
  if (bytes <= before) return;
  const int level = std::min(plan_.first_within(bytes_ - std::min(bytes, bytes_)), last_level_);
  set_level(level, [&] { device_.zero(start() + before, room() - before); });
}

std::optional<std::size_t> StreamedWeights::room_after_taking_back() const {
  return level_ > first_level_ ? std::optional(room_at(level_ - 1)) : std::nullopt;
}

void StreamedWeights::take_back() {
  const int before = level().streamed;
  set_level(level_ - 1, [&] {
    for (const Item& item : std::span(items_).subspan(level().streamed, before - level().streamed)) {
      item.matrix->data = home(item);
      device_.upload(home(item), {item.host.get(), item.bytes});
    }
  });
}

// The buffers move, so the copies into the old ones must end before `fill` writes there.
void StreamedWeights::set_level(int level, const std::function<void()>& fill) {
  for (int buffer = 0; buffer < CopyStream::kBuffers; ++buffer) copies_->acquire(buffer);
  level_ = level;
  fill();
  std::map<int, std::vector<Item*>> by_layer;
  for (Item& item : std::span(items_).first(this->level().streamed)) by_layer[item.layer].push_back(&item);
  turns_.clear();
  std::ranges::fill(turn_of_layer_, -1);
  for (auto& [layer, items] : by_layer) {
    turn_of_layer_[layer] = static_cast<int>(turns_.size());
    turns_.push_back(std::move(items));
  }
  restart(0);
}

void StreamedWeights::restart(std::size_t turn) {
  for (int buffer = 0; buffer < CopyStream::kBuffers; ++buffer) copies_->release(buffer);
  used_ = fetched_ = turn;
}

std::byte* StreamedWeights::buffer(std::size_t turn) const {
  return start() + room() + turn % CopyStream::kBuffers * level().buffer_bytes;
}

// After a step's last turn this fetches the next step's first ones, while the drafters run.
void StreamedWeights::fetch_ahead() {
  for (; fetched_ < used_ + CopyStream::kBuffers; ++fetched_) {
    std::byte* to = buffer(fetched_);
    for (const Item* item : turns_[fetched_ % turns_.size()]) {
      copies_->copy(static_cast<int>(fetched_ % CopyStream::kBuffers), to, {item->host.get(), item->bytes});
      to += item->bytes;
    }
  }
}

void StreamedWeights::enter(const LayerWeights& layer) {
  const int turn = turn_of_layer_[&layer - layers_.data()];
  in_turn_ = turn >= 0;
  if (!in_turn_) return;
  if (static_cast<int>(used_ % turns_.size()) != turn) restart(turn);  // The last step failed part of the way.
  fetch_ahead();
  copies_->acquire(static_cast<int>(used_ % CopyStream::kBuffers));
  std::byte* at = buffer(used_);
  for (const Item* item : turns_[turn]) {
    item->matrix->data = at;
    at += item->bytes;
  }
}

void StreamedWeights::leave() {
  if (!in_turn_) return;
  copies_->release(static_cast<int>(used_++ % CopyStream::kBuffers));
  fetch_ahead();
}

}  // namespace outrider

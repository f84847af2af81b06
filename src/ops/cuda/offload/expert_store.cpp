#include "ops/cuda/offload/expert_store.h"

#include <algorithm>
#include <functional>

#include "ops/cuda/runtime/memory.h"

namespace outrider::ops::cuda {
namespace {

// Exchanges take a few percent of the host's bandwidth at this rate, and follow a new topic within seconds.
constexpr std::chrono::milliseconds kRefillPeriod{40};
constexpr std::size_t kMostRefills = 12;

std::vector<LayerExperts> sizes_of(std::span<const OffloadedLayer> layers) {
  std::vector<LayerExperts> sizes;
  for (const OffloadedLayer& layer : layers) sizes.emplace_back(layer.routed, layer.most_choices);
  return sizes;
}

std::size_t size_block(std::span<const LayerExperts> layers, const ExpertBudget& budget) {
  const std::size_t useful = std::min(budget.cached, SlotRows::bytes_for(layers, SlotRows::all_rows(layers)));
  return std::max(std::min(budget.block, useful + budget.pages), SlotRows::bytes_for(layers, 1) + budget.pages);
}

std::size_t largest_matrix(std::span<const OffloadedLayer> layers) {
  std::size_t largest = 0;
  for (const OffloadedLayer& layer : layers) {
    largest = std::max(largest, std::ranges::max(LayerExperts(layer.routed).sizes));
    for (const Matrix& stack : stacks_of(layer.routed)) {
      largest = std::max(largest, stack.rows * row_bytes(stack.type, stack.columns));
    }
  }
  return largest;
}

}  // namespace

// The stager comes before the copies, which may pin all that is left.
ExpertStore::ExpertStore(const Card& card, cudaStream_t stream, std::span<const OffloadedLayer> layers,
                         const ExpertBudget& budget)
    : stream_(stream),
      layers_(sizes_of(layers)),
      block_bytes_(size_block(layers_, budget)),
      rows_(layers_, block_bytes_),
      most_kept_(rows_.rows_leaving(block_bytes_ - std::min(block_bytes_, budget.cached), kMaxExperts)),
      least_kept_(rows_.rows_leaving(budget.pages, most_kept_)),
      kept_(most_kept_),
      block_(allocate_zeroed(block_bytes_)),
      slots_(allocate_zeroed(layers.size() * sizeof(LayerSlots))),
      states_(allocate_zeroed(layers.size() * kMaxExperts * sizeof(ExpertState))),
      known_states_(allocate_pinned<ExpertState>(layers.size() * kMaxExperts)),
      stager_(card, budget.copy_threads, largest_matrix(layers)),
      host_(layers, least_kept_, budget, allocate_mapped) {
  check(cudaGetDevice(&card_index_));
  // With nothing known of the traffic, the first experts are as good as any.
  std::fill_n(known_states_.get(), layers.size() * kMaxExperts, ExpertState{.score = 0, .slot = kNoSlot});
  for (std::size_t layer = 0; layer < layers.size(); ++layer) {
    known_slots_.push_back(rows_.slots(layer, kept_));
    for (int expert = 0; expert < known_slots_[layer].kept; ++expert) known_states(layer)[expert].slot = expert;
    try {
      read_layer(layer, layers[layer]);
    } catch (...) {
      stager_.wait();  // the copies must outlive the writes to them
      throw;
    }
  }
  stager_.wait();
  host_.read_missing(kept_, budget.file_cache);
  stager_.trim(host_.layout() == ExpertLayout::Tiles);
  upload_slots();
}

ExpertStore::~ExpertStore() {
  if (refilling_.valid()) refilling_.wait();
  cudaStreamSynchronize(stream_);
}

void ExpertStore::read_layer(std::size_t layer, const OffloadedLayer& source) {
  const LayerSlots& slots = known_slots_[layer];
  for (int matrix = 0; matrix < kExpertMatrices; ++matrix) {
    const StoredExperts stored = source.read(matrix);
    std::vector<Move> moves;
    std::vector<Move> to_gpu;
    int expert = 0;
    for (const MatrixData& piece : stored.pieces) {
      Matrix to = on_gpu(layer, matrix, 0);
      for (int row = 0; row < piece.rows; row += to.rows, ++expert) {
        const std::byte* from = piece.bytes.data() + row * row_bytes(piece.type, piece.columns);
        if (expert < slots.kept) {
          to_gpu.push_back({on_gpu(layer, matrix, slots.indices[matrix][expert]), from, ExpertLayout::File});
        }
        if (expert < host_.for_good() || host_.layout() == ExpertLayout::File) continue;
        to.data = host_.address(layer, matrix, expert);
        moves.push_back({to, from, ExpertLayout::File, true});
      }
    }
    moves.insert(moves.end(), to_gpu.begin(), to_gpu.end());
    stager_.send(moves);
    for (int kept = 0; kept < slots.kept; ++kept) host_.let_go(layer, matrix, kept);
  }
}

int ExpertStore::experts_in(int rows) const {
  int count = 0;
  for (const LayerExperts& layer : layers_) count += std::min(rows, layer.count);
  return count;
}

KeptExperts ExpertStore::summary() const {
  KeptExperts kept = host_.summary();
  kept.count = experts_in(most_kept_);
  kept.least = experts_in(least_kept_);
  kept.block = block_bytes_;
  return kept;
}

const LayerSlots* ExpertStore::slots(std::size_t layer) const {
  return reinterpret_cast<const LayerSlots*>(slots_.get()) + layer;
}

ExpertState* ExpertStore::states(std::size_t layer) const {
  return reinterpret_cast<ExpertState*>(states_.get()) + layer * kMaxExperts;
}

std::span<ExpertState> ExpertStore::known_states(std::size_t layer) const {
  return {known_states_.get() + layer * kMaxExperts, static_cast<std::size_t>(layers_[layer].count)};
}

Matrix ExpertStore::on_gpu(std::size_t layer, int matrix, int index) const {
  Matrix one = stacks_of(host_.stacks()[layer])[matrix];
  one.data = block_.get() + index * layers_[layer].sizes[matrix];
  one.count = 1;
  return one;
}

Move ExpertStore::move(std::size_t layer, int matrix, int expert, int index) const {
  return {on_gpu(layer, matrix, index), host_.address(layer, matrix, expert), host_.layout()};
}

// Waits for the steps and for the exchanges under way, whose experts get their slots.
void ExpertStore::download_states() {
  check(cudaSetDevice(card_index_));
  check(cudaMemcpyAsync(known_states_.get(), states_.get(), layers_.size() * kMaxExperts * sizeof(ExpertState),
                        cudaMemcpyDeviceToHost, stream_));
  check(cudaStreamSynchronize(stream_));
  // Exchanges that have failed are made again, since every slot must hold an expert.
  refilling_.valid() ? refilling_.get() : copy_in(on_their_way_, true);
  for (const auto& [layer, refill] : std::exchange(on_their_way_, {})) {
    known_states(layer)[refill.expert].slot = refill.slot;
  }
}

// It waits, since kernels on other streams read them too.
void ExpertStore::upload_states() {
  check(cudaMemcpyAsync(states_.get(), known_states_.get(), layers_.size() * kMaxExperts * sizeof(ExpertState),
                        cudaMemcpyHostToDevice, stream_));
  check(cudaStreamSynchronize(stream_));
}

void ExpertStore::upload_slots() {
  std::vector<LayerSlots> tables = known_slots_;
  for (std::size_t layer = 0; layer < layers_.size() && is_whole(); ++layer) {
    for (int expert = 0; const ExpertState& state : known_states(layer)) {
      for (int matrix = 0; matrix < kExpertMatrices; ++matrix) {
        tables[layer].indices[matrix][expert] = known_slots_[layer].indices[matrix][state.slot];
      }
      ++expert;
    }
  }
  check(cudaMemcpyAsync(slots_.get(), tables.data(), std::span(tables).size_bytes(), cudaMemcpyHostToDevice, stream_));
  upload_states();
}

void ExpertStore::copy_in(const Refills& refills, bool on_one_thread) {
  std::vector<Move> staged;
  for (const auto& [layer, refill] : refills) {
    for (int matrix = 0; matrix < kExpertMatrices; ++matrix) {
      const Move one = move(layer, matrix, refill.expert, known_slots_[layer].indices[matrix][refill.slot]);
      if (host_.is_pinned(layer)) {
        check(cudaMemcpyAsync(one.to.data, one.from, layers_[layer].sizes[matrix], cudaMemcpyHostToDevice, stream_));
      } else {
        staged.push_back(one);
      }
    }
  }
  stager_.send(staged, nullptr, on_one_thread);
  stager_.wait();
  for (const auto& [layer, refill] : refills) {
    for (int matrix = 0; matrix < kExpertMatrices; ++matrix) host_.let_go(layer, matrix, refill.expert);
  }
}

// The experts in a row that goes are not moved to another. Those that are in demand soon win a slot back.
void ExpertStore::set_rows(int rows) {
  download_states();
  const std::size_t old_room = room();
  Refills refills;
  for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
    const std::span<ExpertState> states = known_states(layer);
    const int had = std::exchange(known_slots_[layer], rows_.slots(layer, rows)).kept;
    empty_slots(states, rows, kMaxExperts);
    for (int slot = had; slot < known_slots_[layer].kept; ++slot) {
      const int expert = best_missing(states);
      states[expert].slot = slot;
      refills.emplace_back(layer, Refill{expert, slot});
    }
  }
  kept_ = rows;
  if (room() > old_room) check(cudaMemsetAsync(block_.get() + old_room, 0, room() - old_room, stream_));
  copy_in(refills, false);
  upload_slots();
}

void ExpertStore::give_way(std::size_t bytes) {
  if (bytes > room()) set_rows(std::max(rows_.rows_leaving(bytes, kept_), least_kept_));
}

std::optional<std::size_t> ExpertStore::room_after_taking_back() const {
  if (kept_ == most_kept_) return std::nullopt;
  return std::max<std::int64_t>(rows_.room(next_rows()), 0);
}

void ExpertStore::take_back() { set_rows(next_rows()); }

// The last row needs no temporary slots, so it may fit where the one before it would not.
int ExpertStore::next_rows() const {
  int rows = kept_ + 1;
  while (rows < most_kept_ && rows_.room(rows) <= rows_.room(rows + 1)) ++rows;
  return rows;
}

ExpertStore::Refills ExpertStore::best_exchanges() const {
  Refills refills;
  for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
    if (host_.is_pinned(layer) || std::ranges::count(on_their_way_, layer, &Refills::value_type::first) > 0) continue;
    if (const auto best = best_exchange(known_states(layer), host_.for_good())) refills.emplace_back(layer, *best);
  }
  std::ranges::sort(refills, std::greater(), [](const auto& one) { return one.second.gain; });
  refills.resize(std::min(refills.size(), kMostRefills));
  return refills;
}

// An exchange is proposed one period before it is made, so that no step waits for the disk to bring its loser.
void ExpertStore::refill() {
  if (Clock::now() < next_refill_) return;
  if (refilling_.valid() && refilling_.wait_for(Clock::duration::zero()) != std::future_status::ready) return;
  next_refill_ = Clock::now() + kRefillPeriod;
  download_states();
  for (const auto& [layer, refill] : proposed_) {
    if (!still_applies(refill, known_states(layer))) continue;
    empty_slots(known_states(layer), refill.slot, refill.slot + 1);
    on_their_way_.emplace_back(layer, refill);
  }
  proposed_ = best_exchanges();
  upload_states();
  if (on_their_way_.empty() && proposed_.empty()) return;
  refilling_ = std::async(std::launch::async, [this] {
    copy_in(on_their_way_, true);
    for (const auto& [layer, refill] : proposed_) host_.read(layer, refill.loser);
  });
}

void ExpertStore::prepare_staging() {
  download_states();
  upload_states();
}

void ExpertStore::stage_fetches(std::size_t layer, const FetchOrders& orders) {
  std::vector<Move> moves;
  for (int matrix = 0; matrix < kExpertMatrices; ++matrix) {
    for (const int expert : std::span(orders.fetches).first(orders.fetch_count)) {
      moves.push_back(move(layer, matrix, expert, orders.indices[matrix][expert]));
    }
  }
  stager_.send(moves);
  stager_.hold_up(stream_);
}

void ExpertStore::stage_missing(std::size_t layer, int matrix, cudaEvent_t after) {
  const LayerSlots& slots = known_slots_[layer];
  std::vector<Move> moves;
  for (int expert = 0, slot = slots.kept; expert < layers_[layer].count; ++expert) {
    if (known_states(layer)[expert].slot != kNoSlot) continue;
    moves.push_back(move(layer, matrix, expert, slots.indices[matrix][slot++]));
  }
  stager_.send(moves, after);
  stager_.hold_up(stream_);
}

}  // namespace outrider::ops::cuda

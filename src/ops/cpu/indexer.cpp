// The indexer of sparse attention on the CPU. Threads share out the scoring by rows and runs of blocks.
#include "ops/cpu/indexer.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <numeric>
#include <vector>

#include "formats/half.h"
#include "ops/cpu/attention_rows.h"

namespace outrider::ops::cpu {
namespace {

constexpr int kRowsAtOnce = 64;  // bounds the scratch for scores
constexpr int kTaskBlocks = 1024;

class IndexerRun {
 public:
  IndexerRun(Context& context, const SparseAttention& op, IndexerScratch& scratch)
      : context_(context),
        kernels_(context.kernels),
        op_(op),
        shape_(op.indexer.shape),
        page_(op.page()),
        scratch_(scratch),
        places_(places_of(*context.step)),
        queries_{scratch.queries.take(places_.size() * shape_.heads * shape_.head_size),
                 shape_.heads * shape_.head_size} {
    const AttentionShape& shape = op.attention.shape;
    const int queries = op.attention.cache_only ? 0 : shape.heads * (shape.gated ? 2 : 1);
    const int before = (queries + 2 * shape.kv_heads) * shape.head_size;
    projected_ = {op.attention.projected + before, before + shape_.columns()};
  }

  ChosenKeys run() {
    const int rows = context_.rows();
    context_.for_each(rows, 32 * shape_.head_size, [&](int row) { cache_key(row); });
    if (op_.attention.cache_only) return {.extra_columns = shape_.columns()};

    const int last = std::ranges::max(places_, {}, &Place::position).position;
    const RowsOf<std::int32_t> chosen = last < op_.first_choosing() ? RowsOf<std::int32_t>{} : choose_blocks(last);
    const int most_keys = std::min(last + 1, op_.first_choosing());
    const ChosenKeys keys{.indices = {scratch_.indices.take(places_.size() * most_keys), most_keys},
                          .counts = scratch_.counts.take(rows),
                          .extra_columns = shape_.columns()};
    context_.for_each(rows, 1 + most_keys, [&](int row) {
      const int position = places_[row].position;
      keys.counts[row] = op_.seen_keys(position);
      for (int nth = 0; nth < keys.counts[row]; ++nth) {
        keys.indices[row][nth] = index_at(row, op_.seen_key(position, chosen[row], nth));
      }
    });
    return keys;
  }

 private:
  // The KV cache index of a position on the row's path.
  [[nodiscard]] int index_at(int row, int position) const {
    const BoundSequence& sequence = *places_[row].sequence;
    if (position < sequence.start || places_[row].index == places_[row].position) return position;
    while (places_[row].position > position) row = sequence.first_row + context_.step->rows[row].parent;
    return places_[row].index;
  }

  [[nodiscard]] std::byte* page_of(int row, int index) const {
    const std::size_t page = places_[row].sequence->pages[index / kPageTokens];
    return context_.step->cache + page * op_.attention.page_bytes + op_.indexer.page_offset;
  }
  [[nodiscard]] Half* recent_key(int row, int index) const {
    return reinterpret_cast<Half*>(page_of(row, index) + page_.recent_key(index));
  }
  [[nodiscard]] Half* block_key(int row, int last_index) const {
    return reinterpret_cast<Half*>(page_of(row, last_index) + page_.block_key(last_index));
  }

  // Gives the raw key of a position on the row's path, and where RoPE has it.
  RopePosition read_raw_key(int row, int position, Half* key) const {
    const BoundSequence& sequence = *places_[row].sequence;
    if (position >= sequence.start) {
      const int own = sequence.first_row + index_at(row, position) - sequence.start;
      kernels_.to_halves(projected_[own] + queries_.width, shape_.head_size, key);
      return places_[own].rope;
    }
    std::copy_n(recent_key(row, position), shape_.head_size, key);
    RopePosition rope;
    std::memcpy(rope.data(), page_of(row, position) + page_.position(position), sizeof rope);
    return rope;
  }

  // For the block that the row ends.
  void make_block_key(int row, Half* key) const {
    std::array<float, kLargestHead> mean{};
    std::array<float, kLargestHead> turns;
    for (int back = shape_.block_tokens - 1; back >= 0; --back) {
      const RopePosition rope = read_raw_key(row, places_[row].position - back, key);
      if (back == shape_.block_tokens - 1) find_turns(op_.attention, rope, turns.data());
      for (int i = 0; i < shape_.head_size; ++i) mean[i] += float_from_f16(key[i]);
    }
    for (float& value : mean) value /= static_cast<float>(shape_.block_tokens);
    norm_and_rope(kernels_, op_.attention, turns.data(), mean.data(), op_.indexer.key_norm, shape_.head_size,
                  mean.data());
    kernels_.to_halves(mean.data(), shape_.head_size, key);
  }

  void cache_key(int row) const {
    const auto& [sequence, index, position, rope] = places_[row];
    std::array<Half, kLargestHead> key;
    if (op_.ends_block(position)) {
      make_block_key(row, key.data());
      // Other branches' blocks get there when they are accepted.
      if (index == position) std::copy_n(key.data(), shape_.head_size, block_key(row, index));
    } else {
      read_raw_key(row, position, key.data());
    }
    if (page_.is_overwritten(index, sequence->start + sequence->row_count)) return;
    std::copy_n(key.data(), shape_.head_size, recent_key(row, index));
    std::memcpy(page_of(row, index) + page_.position(index), rope.data(), sizeof rope);
  }

  RowsOf<std::int32_t> choose_blocks(int last_position) {
    std::vector<int> choosing;
    for (int row = 0; row < context_.rows(); ++row) {
      if (places_[row].position >= op_.first_choosing()) choosing.push_back(row);
    }
    const int count = static_cast<int>(choosing.size());
    context_.for_each(count, 32 * shape_.head_size, [&](int i) { make_queries(choosing[i]); });
    std::int32_t* given = op_.indexer.chosen;
    const RowsOf<std::int32_t> chosen{given != nullptr ? given : scratch_.chosen.take(places_.size() * shape_.budget),
                                      shape_.budget};
    const int most_blocks = op_.full_blocks(last_position);
    const int runs = divide_up(most_blocks, kTaskBlocks);
    const Rows scores{scratch_.scores.take(std::size_t{1} * std::min(count, kRowsAtOnce) * most_blocks), most_blocks};
    for (int first = 0; first < count; first += kRowsAtOnce) {
      const int rows = std::min(kRowsAtOnce, count - first);
      context_.pool.run(rows * runs,
                        [&](int i) { score(choosing[first + i % rows], i / rows * kTaskBlocks, scores[i % rows]); });
      context_.pool.run(rows, [&](int i) { select(choosing[first + i], scores[i], chosen[choosing[first + i]]); });
    }
    return chosen;
  }

  void make_queries(int row) const {
    std::array<float, kLargestHead> turns;
    find_turns(op_.attention, places_[row].rope, turns.data());
    for (int column = 0; column < queries_.width; column += shape_.head_size) {
      norm_and_rope(kernels_, op_.attention, turns.data(), projected_[row] + column, op_.indexer.query_norm,
                    shape_.head_size, queries_[row] + column);
    }
  }

  void score(int row, int first_block, float* scores) const {
    const Place& place = places_[row];
    const int end = std::min(first_block + kTaskBlocks, op_.full_blocks(place.position));
    const int in_place = place.index == place.position ? end : op_.full_blocks(place.sequence->start - 1);
    for (int block = first_block; block < end;) {
      const int last = op_.block_start(block + 1) - 1;
      const int in_page = divide_up(kPageTokens - last % kPageTokens, shape_.block_tokens);
      const int count = block < in_place ? std::min({in_page, in_place - block, end - block}) : 1;
      const Half* keys = block < in_place ? block_key(row, last) : recent_key(row, index_at(row, last));
      kernels_.score_blocks(queries_[row], shape_.heads, shape_.head_size, keys, count, scores + block);
      block += count;
    }
  }

  void select(int row, const float* scores, std::int32_t* chosen) const {
    std::vector<std::int32_t> blocks(op_.full_blocks(places_[row].position));
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::nth_element(blocks, blocks.begin() + shape_.budget,
                             [&](int a, int b) { return scores[a] != scores[b] ? scores[a] > scores[b] : a < b; });
    std::sort(chosen, std::copy_n(blocks.begin(), shape_.budget, chosen));
  }

  Context& context_;
  const Kernels& kernels_;
  const SparseAttention& op_;
  IndexerShape shape_;
  IndexerPage page_;
  IndexerScratch& scratch_;
  std::vector<Place> places_;
  Rows queries_;
  ConstRows projected_;  // from the indexer's first column on
};

}  // namespace

ChosenKeys choose_keys(Context& context, const SparseAttention& op, IndexerScratch& scratch) {
  return IndexerRun(context, op, scratch).run();
}

}  // namespace outrider::ops::cpu

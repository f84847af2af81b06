// Attention over the paged KV cache on the CPU. Keys go through an online softmax page by page, in ranges that begin at
// fixed positions and that threads take apart. A row off the main chain of its tree gets a copy of the last pages with
// its own path put in place, so its sums are those of a chain. In sparse attention every row gathers its own pages.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

#include "ops/cpu/attention_rows.h"
#include "ops/cpu/cached_head.h"
#include "ops/cpu/operators.h"
#include "ops/four_bit_cache.h"

namespace outrider::ops::cpu {
namespace {

constexpr int kPrefillQueries = 96;                // this many share each reading of a page
constexpr std::size_t kPartialsAtOnce = 4U << 20;  // floats

// The queries of some rows of one sequence that read one key-value head.
struct Group {
  int first_row;
  int rows;
  int kv_head;
  int first_range;
  int ranges;
  std::size_t partials;  // where those of its first range begin
};

// The online softmax of a group over one range.
struct Partial {
  float* sums;
  float* peaks;
  float* totals;
};

class AttentionRun {
 public:
  AttentionRun(Context& context, const Attention& op, AttentionScratch& scratch, const BlockMask& mask,
               const ChosenKeys* chosen)
      : context_(context),
        kernels_(context.kernels),
        op_(op),
        mask_(mask),
        chosen_(chosen),
        scratch_(scratch),
        places_(places_of(*context.step)),
        size_(op.shape.head_size),
        sharing_(op.shape.heads / op.shape.kv_heads),
        query_stride_(op.shape.gated ? 2 * size_ : size_),
        first_key_column_(op.cache_only ? 0 : op.shape.heads * query_stride_),
        projected_{op.projected,
                   first_key_column_ + 2 * op.shape.kv_heads * size_ + (chosen != nullptr ? chosen->extra_columns : 0)},
        queries_{scratch.queries.take(places_.size() * op.shape.heads * size_), sharing_ * size_},
        range_keys_(context.step->kind == StepKind::Tree ? kCpuAttentionPages * kPageTokens : 1 << 30) {}

  void run() {
    if (scratch_.rope.empty() || scratch_.rope_frequencies != op_.frequencies ||
        scratch_.rope.size() != places_.size() * op_.shape.rotary_size) {
      find_rope();
    }
    context_.for_each(context_.rows(), projected_.width, [&](int row) { prepare_row(row); });
    if (op_.cache_only) return;

    const int dense_rows = context_.step->kind == StepKind::Tree ? kMaxTreeRows : divide_up(kPrefillQueries, sharing_);
    const int group_rows = chosen_ != nullptr ? 1 : dense_rows;
    std::vector<Group> groups;
    std::size_t partials = 0;
    for (const BoundSequence& sequence : context_.step->sequences) {
      // Later rows see more keys, so they go first.
      for (int end = sequence.row_count; end > 0; end -= group_rows) {
        const int rows = std::min(end, group_rows);
        const int first_range = first_key(places_[sequence.first_row + end - rows]) / range_keys_;
        const int last = chosen_ != nullptr ? last_key(sequence.first_row + end - 1) : sequence.start + end - 1;
        const int ranges = std::max(0, last / range_keys_ - first_range) + 1;
        for (int head = 0; head < op_.shape.kv_heads; ++head) {
          groups.push_back({sequence.first_row + end - rows, rows, head, first_range, ranges, partials});
          partials += ranges * partial_floats(groups.back());
        }
        if (partials > kPartialsAtOnce) {
          attend_groups(groups, partials);
          groups.clear();
          partials = 0;
        }
      }
    }
    attend_groups(groups, partials);
  }

 private:
  // In sparse attention these two count within the row's list of keys.
  [[nodiscard]] int first_key(const Place& place) const {
    if (chosen_ != nullptr) return 0;
    return std::max(op_.first_key, mask_.first_key(place.sequence->start, place.position));
  }
  [[nodiscard]] int last_key(int row) const {
    if (chosen_ != nullptr) return chosen_->counts[row] - 1;
    const Place& place = places_[row];
    return mask_.causal ? place.position : place.sequence->start + place.sequence->row_count - 1;
  }

  void find_rope() {
    const int rotary = op_.shape.rotary_size;
    scratch_.rope.resize(places_.size() * rotary);
    scratch_.rope_frequencies = op_.frequencies;
    const Rows rope{scratch_.rope.data(), rotary};
    context_.for_each(context_.rows(), 1 + 32 * rotary,
                      [&](int row) { find_turns(op_, places_[row].rope, rope[row]); });
  }

  // For a query or a key.
  void prepare_head(int row, const float* in, const float* norm, float* out) const {
    norm_and_rope(kernels_, op_, ConstRows{scratch_.rope.data(), op_.shape.rotary_size}[row], in, norm, size_, out);
    if (op_.cache_type != CacheType::Q4) return;
    for (int distance = 1; distance < size_; distance *= 2) {
      for (int step = 0; step < size_ / 2; ++step) hadamard_step(out, size_, distance, step);
    }
  }

  // The keys and the values of the page that holds `index`.
  [[nodiscard]] std::array<CachedHead, 2> page_at(const BoundSequence& sequence, int kv_head, int index) const {
    std::byte* page = context_.step->cache + sequence.pages[index / kPageTokens] * op_.page_bytes + op_.page_offset;
    const auto head = [&](int number) {
      return CachedHead(kernels_, page + number * head_page_bytes(size_, op_.cache_type), size_, op_.cache_type);
    };
    return {head(kv_head), head(op_.shape.kv_heads + kv_head)};
  }
  [[nodiscard]] float* queries_of(int kv_head, int row) const { return queries_[kv_head * places_.size() + row]; }

  void prepare_row(int row) const {
    const ConstRows keys_and_values{projected_[row] + first_key_column_, size_};
    std::array<float, kLargestHead> head;
    for (int kv_head = 0; kv_head < op_.shape.kv_heads; ++kv_head) {
      const auto [keys, values] = page_at(*places_[row].sequence, kv_head, places_[row].index);
      prepare_head(row, keys_and_values[kv_head], op_.key_norm, head.data());
      keys.write(places_[row].index % kPageTokens, head.data());
      values.write(places_[row].index % kPageTokens, keys_and_values[op_.shape.kv_heads + kv_head]);
    }
    if (op_.cache_only) return;
    const float scale = 1 / std::sqrt(static_cast<float>(size_));
    for (int j = 0; j < op_.shape.heads; ++j) {
      float* query = Rows{queries_of(j / sharing_, row), size_}[j % sharing_];
      prepare_head(row, ConstRows{projected_[row], query_stride_}[j], op_.query_norm, head.data());
      std::fill_n(query, size_, 0.0F);
      kernels_.add_scaled(head.data(), scale, size_, query);
    }
  }

  [[nodiscard]] std::size_t partial_floats(const Group& group) const {
    return std::size_t{16} * divide_up(group.rows * sharing_ * (size_ + 2), 16);
  }

  [[nodiscard]] Partial partial_of(const Group& group, int range) const {
    const std::size_t count = static_cast<std::size_t>(group.rows) * sharing_;
    float* sums = partials_ + group.partials + range * partial_floats(group);
    return {.sums = sums, .peaks = sums + count * size_, .totals = sums + count * (size_ + 1)};
  }

  void attend_groups(std::span<const Group> groups, std::size_t partials) {
    if (groups.empty()) return;
    partials_ = scratch_.partials.take(partials);
    std::vector<std::pair<const Group*, int>> tasks;
    for (const Group& group : groups) {
      for (int range = 0; range < group.ranges; ++range) tasks.emplace_back(&group, range);
    }
    context_.pool.run(static_cast<int>(tasks.size()), [&](int i) { attend_range(*tasks[i].first, tasks[i].second); });
    const int values = static_cast<int>(std::min(partials / groups.size(), kPartialsAtOnce));
    context_.for_each(static_cast<int>(groups.size()), values, [&](int i) { merge_ranges(groups[i]); });
  }

  void attend_range(const Group& group, int range) const {
    const BoundSequence& sequence = *places_[group.first_row].sequence;
    const Partial partial = partial_of(group, range);
    const int count = group.rows * sharing_;
    std::fill(partial.sums, partial.peaks, 0.0F);
    std::fill_n(partial.peaks, count, kNoScore);
    std::fill_n(partial.totals, count, 0.0F);
    if (chosen_ != nullptr) return attend_chosen(group, range, partial);

    const std::span places = std::span(places_).subspan(group.first_row, group.rows);
    const int chain_rows =
        static_cast<int>(std::ranges::count_if(places, [](Place p) { return p.index == p.position; }));
    const int last_position = std::ranges::max(places, {}, &Place::position).position;
    const int begin = (group.first_range + range) * range_keys_;
    std::vector<int> ends(count);
    for (int base = std::max(begin, first_key(places[0]) / kPageTokens * kPageTokens);
         base <= last_position && base - begin < range_keys_; base += kPageTokens) {
      for (int i = 0; i < count; ++i) ends[i] = last_key(group.first_row + i / sharing_) + 1 - base;
      const auto attend_rows = [&](int first, int rows, const Half* keys, const Half* values) {
        const int query = first * sharing_;
        kernels_.attend_page({.head_size = size_,
                              .keys = keys,
                              .values = values,
                              .count = rows * sharing_,
                              .queries = queries_of(group.kv_head, group.first_row + first),
                              .first = std::max(0, first_key(places[first]) - base),
                              .ends = &ends[query],
                              .peaks = partial.peaks + query,
                              .totals = partial.totals + query,
                              .sums = Rows{partial.sums, size_}[query]});
      };
      const auto [keys, values] = page_at(sequence, group.kv_head, base);
      alignas(64) std::array<HeadHalves, 2> copy;
      // At the far end of a sliding window each row begins at a key of its own.
      if (first_key(places.back()) > std::max(base, first_key(places[0]))) {
        for (int r = 0; r < group.rows; ++r) attend_rows(r, 1, keys.view(copy[0]), values.view(copy[1]));
        continue;
      }
      const int sharing_rows = base + kPageTokens <= sequence.start ? group.rows : chain_rows;
      attend_rows(0, sharing_rows, keys.view(copy[0]), values.view(copy[1]));
      if (sharing_rows == group.rows) continue;

      keys.read(0, kPageTokens, copy[0].data());
      values.read(0, kPageTokens, copy[1].data());
      for (int r = sharing_rows; r < group.rows; ++r) {
        if (places[r].position < base) continue;
        place_path(group.first_row + r, group.kv_head, base, copy[0].data(), copy[1].data());
        attend_rows(r, 1, copy[0].data(), copy[1].data());
      }
    }
  }

  void attend_chosen(const Group& group, int range, const Partial& partial) const {
    const int row = group.first_row;
    const int end = std::min(chosen_->counts[row], (range + 1) * range_keys_);
    alignas(64) std::array<HeadHalves, 2> gathered{};
    std::vector<int> ends;
    for (int base = range * range_keys_; base < end; base += kPageTokens) {
      ends.assign(sharing_, std::min(kPageTokens, end - base));
      for (int nth = 0; nth < ends[0]; ++nth) {
        const int index = chosen_->indices[row][base + nth];
        const auto page = page_at(*places_[row].sequence, group.kv_head, index);
        page[0].read(index % kPageTokens, 1, RowsOf<Half>{gathered[0].data(), size_}[nth]);
        page[1].read(index % kPageTokens, 1, RowsOf<Half>{gathered[1].data(), size_}[nth]);
      }
      kernels_.attend_page({.head_size = size_,
                            .keys = gathered[0].data(),
                            .values = gathered[1].data(),
                            .count = sharing_,
                            .queries = queries_of(group.kv_head, row),
                            .ends = ends.data(),
                            .peaks = partial.peaks,
                            .totals = partial.totals,
                            .sums = partial.sums});
    }
  }

  // Puts the row and its ancestors at their positions in the page that begins at `base`.
  void place_path(int row, int kv_head, int base, Half* keys, Half* values) const {
    const BoundSequence& sequence = *places_[row].sequence;
    for (; row >= sequence.first_row; row = sequence.first_row + context_.step->rows[row].parent) {
      const int offset = places_[row].position - base;
      if (offset < 0 || offset >= kPageTokens) continue;
      const auto page = page_at(sequence, kv_head, places_[row].index);
      page[0].read(places_[row].index % kPageTokens, 1, RowsOf<Half>{keys, size_}[offset]);
      page[1].read(places_[row].index % kPageTokens, 1, RowsOf<Half>{values, size_}[offset]);
    }
  }

  void merge_ranges(const Group& group) const {
    for (int query = 0; query < group.rows * sharing_; ++query) {
      const int row = group.first_row + query / sharing_;
      const int head = group.kv_head * sharing_ + query % sharing_;
      const int ranges = last_key(row) / range_keys_ - group.first_range + 1;
      float peak = kNoScore;
      for (int range = 0; range < ranges; ++range) peak = std::max(peak, partial_of(group, range).peaks[query]);
      float total = 0;
      for (int range = 0; range < ranges; ++range) {
        const Partial partial = partial_of(group, range);
        total += partial.totals[query] * std::exp(partial.peaks[query] - peak);
      }
      float* out = Rows{rows_of(op_.out)[row], size_}[head];
      std::fill_n(out, size_, 0.0F);
      for (int range = 0; range < ranges; ++range) {
        const Partial partial = partial_of(group, range);
        kernels_.add_scaled(Rows{partial.sums, size_}[query], std::exp(partial.peaks[query] - peak) / total, size_,
                            out);
      }
      if (op_.shape.gated)
        kernels_.sigmoid_gate(ConstRows{projected_[row], query_stride_}[head] + size_, out, size_, out);
    }
  }

  Context& context_;
  const Kernels& kernels_;
  const Attention& op_;
  BlockMask mask_;
  const ChosenKeys* chosen_;  // null unless the attention is sparse
  AttentionScratch& scratch_;
  std::vector<Place> places_;
  int size_;
  int sharing_;  // query heads for each key-value head
  int query_stride_;
  int first_key_column_;
  ConstRows projected_;
  Rows queries_;    // [kv_heads * rows, sharing * size]
  int range_keys_;  // prefill has rows enough to keep the threads busy, so it takes all keys as one range
  float* partials_ = nullptr;
};

}  // namespace

void attend(Context& context, const Attention& op, AttentionScratch& scratch, const BlockMask& mask,
            const ChosenKeys* chosen) {
  AttentionRun(context, op, scratch, mask, chosen).run();
}

}  // namespace outrider::ops::cpu

// Sparse attention against the formulas of its contract, in double precision. The reference keeps its own history of
// every sequence and knows nothing of pages. The device's choice of blocks is checked first, and then attended to.
#include "ops/sparse_attention.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <deque>
#include <functional>
#include <numeric>
#include <vector>

#include "gpu.h"
#include "ops/workbench.h"

namespace outrider::ops {
namespace {

struct Variant {
  AttentionShape shape;
  IndexerShape indexer;
  int first_key = 0;
  CacheType cache_type = CacheType::F16;
};

const Variant kSmall{{4, 2, 64, 32, false, true}, {4, 64, 4, 6}};
const Variant kPublished{{24, 2, 256, 64, false, true}, {4, 128, 4, 512}};
const std::vector<Variant> kOthers = {{{12, 1, 256, 64, false, true}, {4, 128, 4, 9}},
                                      {{3, 1, 128, 64, true}, {16, 256, 4, 5}},
                                      {{2, 2, 64, 32}, {3, 32, 16, 2}},
                                      {{16, 1, 64, 64}, {2, 64, 1, 37}}};

Variant for_mtp(Variant variant) {
  variant.first_key = 1;
  return variant;
}

struct Token {
  std::vector<double> projected;  // from the keys on
  std::array<int, 3> offsets{};
};

// The input of a step for one sequence.
struct Part {
  int sequence = 0;
  std::vector<int> parents;
  Grid in;
  std::vector<std::array<int, 3>> offsets;

  [[nodiscard]] Part chain_of(std::span<const int> rows) const {
    Part part{sequence, chain(static_cast<int>(rows.size())), in.pick(rows)};
    for (const int row : rows) part.offsets.push_back(offsets[row]);
    return part;
  }
};

std::vector<int> range(int first, int count) {
  std::vector<int> rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

class Rig {
 public:
  Rig(Workbench& bench, const Variant& variant, int sequences, int context, int most_rows)
      : bench_(bench),
        shape_(variant.shape),
        index_(variant.indexer),
        observer_(bench.observer(most_rows, shape_.heads * shape_.head_size)),
        projected_(bench.floats(most_rows, query_columns() + kept_columns())),
        most_rows_(most_rows),
        histories_(sequences),
        findings(fmt::format("Sparse attention, {} heads on {} of {}, indexer {} x {}, {} blocks of {}, first key {}",
                             shape_.heads, shape_.kv_heads, shape_.head_size, index_.heads, index_.head_size,
                             index_.budget, index_.block_tokens, variant.first_key)) {
    Random random;  // every rig of a variant has the same weights
    for (int pair = 0; pair < shape_.rotary_size / 2; ++pair) {
      frequencies_.push_back(static_cast<float>(std::pow(1e5, -2.0 * pair / shape_.rotary_size)));
    }
    for (int i = 0; i < 4; ++i) norms_.at(i) = random.norm_weights(i < 2 ? shape_.head_size : index_.head_size);
    const std::size_t kv_bytes = layer_page_bytes(shape_, variant.cache_type);
    op_ = {.attention = {.shape = shape_,
                         .projected = projected_,
                         .query_norm = bench.upload(norms_[0]),
                         .key_norm = bench.upload(norms_[1]),
                         .epsilon = 1e-2F,
                         .frequencies = bench.upload(frequencies_),
                         .page_bytes = 512 + kv_bytes + IndexerPage{index_}.bytes(),
                         .page_offset = 512,
                         .first_key = variant.first_key,
                         .cache_type = variant.cache_type,
                         .out = observer_.operand},
           .indexer = {.shape = index_,
                       .query_norm = bench.upload(norms_[2]),
                       .key_norm = bench.upload(norms_[3]),
                       .page_offset = 512 + kv_bytes,
                       .max_context = context,
                       .chosen = reinterpret_cast<std::int32_t*>(bench.floats(most_rows, index_.budget))}};
    const int pages = (context + kPageTokens - 1) / kPageTokens;
    const std::vector<int> shuffled = bench.random.shuffled(sequences * pages);
    cache_ = bench.allocate(shuffled.size() * op_.attention.page_bytes);
    pages_ = RowsOfPages{bench.upload(shuffled), pages};
  }

  // Runs of rows have positions as an image's do.
  Part draw(int sequence, std::vector<int> parents, bool cache_only = false) {
    const int rows = static_cast<int>(parents.size());
    Part part{sequence, std::move(parents),
              bench_.random.grid(rows, (cache_only ? 0 : query_columns()) + kept_columns())};
    for (int row = 0; row < rows; ++row) {
      const int token = bench_.random.below(3) == 0 ? bench_.random.below(30) : 0;
      part.offsets.push_back({-token, token / 5 - token, token % 5 - token});
    }
    return part;
  }

  [[nodiscard]] int index_column(const Part& part) const { return part.in.columns - index_.columns(); }
  [[nodiscard]] std::vector<int> choice(int row) const {
    return {chosen_.begin() + row * index_.budget, chosen_.begin() + (row + 1) * index_.budget};
  }

  // Each part starts at the end of its sequence's history, which does not change.
  Grid run(StepKind kind, const std::vector<Part>& parts) {
    BoundStep step{.kind = kind, .cache = cache_};
    Grid in;
    for (const Part& part : parts) {
      add_sequence(step, {.start = length(part.sequence), .pages = pages_[part.sequence]}, part.parents);
      for (int row = 0; row < part.in.rows; ++row) step.rows[in.rows + row].rope_offsets = part.offsets[row];
      in.append(part.in);
    }
    op_.attention.cache_only = in.columns == kept_columns();
    bench_.write(projected_, in);
    bench_.device.run(step, op_.attention.cache_only ? Device::kUnrecorded : program_, [&] {
      SparseMixer::of(bench_.device)->apply(op_);
      if (!op_.attention.cache_only) bench_.device.apply(observer_.project);
    });
    if (op_.attention.cache_only) return {};
    chosen_.resize(static_cast<std::size_t>(in.rows) * index_.budget);
    bench_.device.download(std::as_writable_bytes(std::span(chosen_)),
                           reinterpret_cast<std::byte*>(op_.indexer.chosen));
    return bench_.read(observer_.project.out, in.rows, observer_.columns());
  }

  // Checks every `spacing`th row of each part, from its last.
  Grid run_checked(StepKind kind, const std::vector<Part>& parts, int spacing = 1) {
    const Grid out = run(kind, parts);
    for (int first = 0; const Part& part : parts) {
      for (int row = part.in.rows - 1; row >= 0; row -= spacing) {
        const std::string where =
            fmt::format("row {} of a {} of {} at {}", row, kind == StepKind::Tree ? "tree" : "prefill", part.in.rows,
                        length(part.sequence));
        check_row(part, row, choice(first + row), out.slice(first + row, 1), where);
      }
      first += part.in.rows;
    }
    return out;
  }

  // Adds the path to that row, by default the last, to the history. The part must have been run.
  void accept(const Part& part, int last = -1) {
    const std::vector<int> path = path_to(part.parents, last < 0 ? part.in.rows - 1 : last);
    if (path.back() >= std::ssize(path)) {
      KeepPaths op{.cache = cache_, .page_bytes = op_.attention.page_bytes, .path_count = 1};
      op.add_heads(op_.attention.page_offset, 2 * shape_.kv_heads, shape_.head_size, op_.attention.cache_type);
      op_.page().add_strips(op_.indexer.page_offset, op);
      op.paths[0] = {pages_[part.sequence], nullptr, length(part.sequence), static_cast<int>(path.size())};
      std::ranges::copy(path, op.paths[0].rows.begin());
      bench_.device.keep(op);
    }
    for (const int row : path) remember(part, row);
  }
  void forget(int sequence, int kept) { histories_[sequence].resize(kept); }
  [[nodiscard]] int length(int sequence) const { return static_cast<int>(histories_[sequence].size()); }

  // Caches so many random tokens. `change` may edit each chunk's inputs.
  void fill(int sequence, int tokens, const std::function<void(Part&)>& change = {}) {
    while (tokens > 0) {
      const bool aligned = length(sequence) % kPageTokens == 0 && most_rows_ >= kPageTokens;
      const int rows = std::min(tokens, aligned ? most_rows_ / kPageTokens * kPageTokens : kMaxTreeRows);
      Part part = draw(sequence, chain(rows), true);
      if (change) change(part);
      run(aligned ? StepKind::Prefill : StepKind::Tree, {part});
      accept(part);
      tokens -= rows;
    }
  }

 private:
  struct RowsOfPages {
    const int* data = nullptr;
    int width = 0;
    const int* operator[](int sequence) const { return data + sequence * width; }
  };

  [[nodiscard]] int query_stride() const { return shape_.head_size * (shape_.gated ? 2 : 1); }
  [[nodiscard]] int query_columns() const { return shape_.heads * query_stride(); }
  [[nodiscard]] int kept_columns() const { return 2 * shape_.kv_heads * shape_.head_size + index_.columns(); }

  void remember(const Part& part, int row) {
    const double* end = part.in[row] + part.in.columns;
    histories_[part.sequence].push_back({{end - kept_columns(), end}, part.offsets[row]});
  }

  [[nodiscard]] Grid rotated(const double* head, const Grid& norm, int position, const Token& token) const {
    Grid x(1, norm.columns);
    std::copy_n(head, norm.columns, x[0]);
    x = normalised(x, norm, op_.attention.epsilon);
    Grid turned = x;
    for (int pair = 0; pair < shape_.rotary_size / 2; ++pair) {
      const int a = shape_.rotate_neighbours ? 2 * pair : pair;
      const int b = shape_.rotate_neighbours ? a + 1 : a + shape_.rotary_size / 2;
      const double angle = static_cast<float>(position + token.offsets.at(pair % 3)) * frequencies_[pair];
      turned[0][a] = x[0][a] * std::cos(angle) - x[0][b] * std::sin(angle);
      turned[0][b] = x[0][b] * std::cos(angle) + x[0][a] * std::sin(angle);
    }
    return turned;
  }

  // For the last token of `history`.
  [[nodiscard]] std::vector<double> block_scores(const std::deque<Token>& history) const {
    const int size = index_.head_size;
    const int position = static_cast<int>(history.size()) - 1;
    const double* own = &history.back().projected[kept_columns() - index_.columns()];
    Grid queries;
    for (int head = 0; head < index_.heads; ++head) {
      queries.append(rotated(own + head * size, norms_[2], position, history.back()));
    }
    std::vector<double> scores;
    for (int first = op_.attention.first_key; first + index_.block_tokens <= position + 1;
         first += index_.block_tokens) {
      std::vector<double> mean(size);
      for (int at = first; at < first + index_.block_tokens; ++at) {
        const double* raw = &history[at].projected[kept_columns() - size];
        for (int i = 0; i < size; ++i) mean[i] += raw[i] / index_.block_tokens;
      }
      const Grid key = rotated(mean.data(), norms_[3], first, history[first]);
      double score = 0;
      for (int head = 0; head < index_.heads; ++head) score += std::max(0.0, dot(queries[head], key[0], size));
      scores.push_back(score);
    }
    return scores;
  }

  // FP16 keys may put scores that are all but equal in the other order.
  [[nodiscard]] std::string fault_of_choice(const std::vector<int>& chosen, std::vector<double> scores) const {
    if (chosen.front() < 0 || chosen.back() >= std::ssize(scores) ||
        std::ranges::adjacent_find(chosen, std::greater_equal()) != chosen.end()) {
      return fmt::format("the blocks {} ... {} do not rise within {}", chosen.front(), chosen.back(), scores.size());
    }
    double worst = INFINITY;
    for (const int block : chosen) worst = std::min(worst, std::exchange(scores[block], -1));
    const auto best = std::ranges::max_element(scores);
    if (*best <= worst + 3e-3 * std::sqrt(index_.heads * index_.head_size)) return "";
    return fmt::format("block {} scores {} and was left out for one of {}", best - scores.begin(), *best, worst);
  }

  [[nodiscard]] Grid attended(const std::deque<Token>& history, const std::vector<int>& seen, const double* in) const {
    const int size = shape_.head_size;
    const int sharing = shape_.heads / shape_.kv_heads;
    Grid out(1, shape_.heads * size);
    Grid keys;
    for (int head = 0; head < shape_.heads; ++head) {
      if (head % sharing == 0) {
        keys = {};
        for (const int at : seen) {
          keys.append(rotated(&history[at].projected[head / sharing * size], norms_[1], at, history[at]));
        }
      }
      const double* own = in + head * query_stride();
      const Grid query = rotated(own, norms_[0], static_cast<int>(history.size()) - 1, history.back());
      double* sums = out[0] + head * size;
      double total = 0;
      for (int nth = 0; nth < keys.rows; ++nth) {
        const double weight = std::exp(dot(query[0], keys[nth], size) / std::sqrt(size));
        const double* value = &history[seen[nth]].projected[(shape_.kv_heads + head / sharing) * size];
        total += weight;
        for (int d = 0; d < size; ++d) sums[d] += weight * value[d];
      }
      for (int d = 0; d < size; ++d) sums[d] *= (shape_.gated ? sigmoid(own[size + d]) : 1) / total;
    }
    return out;
  }

  void check_row(const Part& part, int row, std::vector<int> chosen, const Grid& out, const std::string& where) {
    const int start = length(part.sequence);
    for (const int ancestor : path_to(part.parents, row)) remember(part, ancestor);
    const std::deque<Token>& history = histories_[part.sequence];
    const std::vector<double> scores = block_scores(history);
    const int blocks = static_cast<int>(scores.size());
    if (blocks <= index_.budget) chosen = range(0, blocks);
    const std::string fault = blocks > index_.budget ? fault_of_choice(chosen, scores) : "";
    findings.add(where + ", choice", fault);
    if (fault.empty()) {
      std::vector<int> seen;
      const auto start_of = [&](int block) { return op_.attention.first_key + block * index_.block_tokens; };
      for (const int block : chosen) {
        for (int at = start_of(block); at < start_of(block + 1); ++at) seen.push_back(at);
      }
      for (int at = start_of(blocks); at < std::ssize(history); ++at) seen.push_back(at);
      // The reference does not round keys and values, so it differs by what the cache's type loses.
      const double rms = std::array{4e-3, 0.03, 0.3}.at(static_cast<int>(op_.attention.cache_type));
      findings.add(where, difference(out, observer_.seen(attended(history, seen, part.in[row])), {rms, rms / 3}));
    }
    forget(part.sequence, start);
  }

  Workbench& bench_;
  AttentionShape shape_;
  IndexerShape index_;
  Observer observer_;
  float* projected_;
  int most_rows_;
  int program_ = bench_.new_program();
  SparseAttention op_;
  std::vector<float> frequencies_;
  std::array<Grid, 4> norms_;  // of the queries and the keys, and then of the indexer's
  std::byte* cache_ = nullptr;
  RowsOfPages pages_;
  std::vector<std::deque<Token>> histories_;
  std::vector<int> chosen_;

 public:
  Findings findings;
};

// Decodes rounds of random trees for sequences of these lengths, and accepts a random path of each. A twin of each
// sequence takes the accepted tokens one at a time, which must give the same bits.
void check_rounds(Workbench& bench, const Variant& variant, const std::vector<int>& lengths, int rounds,
                  int spacing = 1) {
  const int count = static_cast<int>(lengths.size());
  const int longest = std::ranges::max(lengths);
  Rig rig(bench, variant, 2 * count, longest + rounds * kMaxTreeRows, std::max(longest > 2000 ? 1024 : 64, 16 * count));
  for (int i = 0; i < count; ++i) {
    const Random before = bench.random;
    rig.fill(i, lengths[i]);
    bench.random = before;
    rig.fill(count + i, lengths[i]);
  }
  for (int round = 0; round < rounds; ++round) {
    std::vector<Part> parts;
    for (int i = 0; i < count; ++i) {
      const int rows = (round + i) % 2 == 0 ? kMaxTreeRows : 1 + bench.random.below(kMaxTreeRows);
      parts.push_back(
          rig.draw(i, variant.first_key > 0 || (round + i) % 6 == 4 ? chain(rows) : bench.random.tree(rows)));
    }
    const Grid out = rig.run_checked(StepKind::Tree, parts, spacing);
    for (int first = 0; const Part& part : parts) {
      const int last = round % 2 == 0 ? part.in.rows - 1 : bench.random.below(part.in.rows);
      for (const int row : path_to(part.parents, last)) {
        Part alone = part.chain_of({&row, 1});
        alone.sequence += count;
        rig.findings.add(fmt::format("position {}, token by token", rig.length(alone.sequence)),
                         bit_difference(rig.run(StepKind::Tree, {alone}), out.slice(first + row, 1)));
        rig.accept(alone);
      }
      rig.accept(part, last);
      first += part.in.rows;
    }
  }
}

// Reads a prompt whole and in these pieces, beside another prompt, and then decodes from it.
void check_prefill(Workbench& bench, const Variant& variant, int start, const std::vector<int>& cuts, int spacing) {
  const int rows = std::accumulate(cuts.begin(), cuts.end(), 0);
  Rig rig(bench, variant, 2, start + rows + kMaxTreeRows, rows + kPageTokens);
  rig.fill(0, start);
  rig.fill(1, start);
  const Part whole = rig.draw(0, chain(rows));
  Grid pieces;
  for (const int count : cuts) {
    const Part piece = whole.chain_of(range(pieces.rows, count));
    pieces.append(rig.run(StepKind::Prefill, {piece}));
    rig.accept(piece);
  }
  rig.forget(0, start);
  const Grid out = rig.run_checked(StepKind::Prefill, {rig.draw(1, chain(37)), whole}, spacing).slice(37, rows);
  rig.findings.add(fmt::format("prefill of {} at {} in pieces", rows, start), bit_difference(pieces, out));
  rig.accept(whole);
  rig.run_checked(StepKind::Tree, {rig.draw(0, chain(5))}, 2);
}

using SparseAttentionTest = DeviceTest;
OUTRIDER_ON_EVERY_DEVICE(SparseAttentionTest);

TEST_P(SparseAttentionTest, TreesBelowAtAndBeyondTheBudget) { check_rounds(bench(), kSmall, {0, 21, 55, 318}, 5); }

TEST_P(SparseAttentionTest, OtherShapes) {
  for (const Variant& variant : kOthers) check_rounds(bench(), variant, {30, 121}, 3, 5);
}

TEST_P(SparseAttentionTest, QuantisedCaches) {
  for (const CacheType type : {CacheType::Q8, CacheType::Q4}) {
    Variant variant = bench().on_gpu() ? kOthers[0] : kSmall;
    variant.cache_type = type;
    check_rounds(bench(), variant, {20, 120}, 2, 3);
    check_prefill(bench(), variant, 64, {128, 11}, 23);
  }
}

TEST_P(SparseAttentionTest, Prefill) {
  check_prefill(bench(), kSmall, 0, {64, 128, 70}, 3);
  for (const Variant& variant : kOthers) check_prefill(bench(), variant, 64, {128, 23}, 29);
}

// MTP's blocks begin at position 1, so they cross pages and the cuts of a prompt, and its drafts are taken back.
TEST_P(SparseAttentionTest, BlocksThatBeginAtPositionOne) {
  check_rounds(bench(), for_mtp(kSmall), {1, 24, 62, 128}, 3);
  check_prefill(bench(), for_mtp(kSmall), 64, {64, 64, 2}, 1);
  check_prefill(bench(), for_mtp(kOthers[2]), 64, {64, 64, 2}, 7);
  Rig rig(bench(), for_mtp(kSmall), 1, 160, 64);
  for (rig.fill(0, 50); rig.length(0) < 80; rig.fill(0, 3)) {
    const int accepted = rig.length(0);
    for (int draft = 0; draft < kMaxTreeRows; ++draft) {
      const Part part = rig.draw(0, chain(1));
      draft < 5 ? rig.run_checked(StepKind::Tree, {part}) : rig.run(StepKind::Tree, {part});
      rig.accept(part);
    }
    rig.forget(0, accepted);
  }
}

TEST_P(SparseAttentionTest, FarBeyondTheBudget) {
  if (!bench().on_gpu()) return check_rounds(bench(), {kSmall.shape, {4, 32, 4, 80}}, {4500}, 1, 8);
  check_rounds(bench(), {{1, 1, 64, 32}, {1, 32, 4, 700}}, {70'003, 9000}, 2, 16);
  // The scores of this chunk do not fit the scratch at once.
  check_prefill(bench(), {{1, 1, 64, 32}, {2, 32, 4, 100}}, 20'032, {320, 400}, 150);
}

TEST_P(SparseAttentionTest, PublishedShape) {
  if (!bench().on_gpu()) GTEST_SKIP() << "the smaller shapes take the same code on a CPU";
  check_rounds(bench(), kPublished, {2044, 5000}, 2, 7);
  check_prefill(bench(), kPublished, 1984, {64, 100}, 90);
  check_prefill(bench(), kPublished, 8128, {64, 100}, 90);
}

// The raw keys of most blocks are equal, and only in dimensions that RoPE leaves alone.
TEST_P(SparseAttentionTest, TiesGoToTheLowerBlock) {
  const int length = bench().on_gpu() ? 40'000 : 640;
  const std::vector<int> better{7, 100, length / 4 - 1};
  Rig rig(bench(), {{1, 1, 64, 32}, {2, 64, 4, 6}}, 1, length + kPageTokens, 1024);
  rig.fill(0, length, [&](Part& part) {
    for (int row = 0; row < part.in.rows; ++row) {
      double* key = part.in[row] + part.in.columns - 64;
      std::fill_n(key, 64, 0);
      key[40] = 1;
      key[41] = std::ranges::count(better, (rig.length(0) + row) / 4) > 0 ? 0 : 1;
    }
  });
  for (const StepKind kind : {StepKind::Tree, StepKind::Prefill}) {
    // The ReLU makes a negative product 0, and the query of zeros has products of -0.
    for (const double query : {1.0, -1.0, -0.0}) {
      Part part = rig.draw(0, chain(1));
      double* indexer = part.in[0] + rig.index_column(part);
      std::fill_n(indexer, 128, -0.0);
      indexer[40] = indexer[64 + 40] = query;
      rig.run_checked(kind, {part});
      EXPECT_EQ(rig.choice(0), query > 0 ? (std::vector{0, 1, 2, 7, 100, better[2]}) : range(0, 6)) << query;
    }
  }
}

TEST_P(SparseAttentionTest, BitsDoNotDependOnTheCardsSize) {
  if (!bench().on_gpu()) GTEST_SKIP() << "only a GPU has SMs";
  const auto outputs = [](Workbench& on) {
    Rig rig(on, kOthers[0], 1, 3200, 256);
    rig.fill(0, 3008);
    Grid out = rig.run(StepKind::Tree, {rig.draw(0, on.random.tree(kMaxTreeRows))});
    out.append(rig.run(StepKind::Prefill, {rig.draw(0, chain(100))}));
    return out;
  };
  Workbench small(open_gpu_or_skip({.portable = GetParam() == "cuda_portable", .always_large_m = true, .sm_count = 3}));
  EXPECT_EQ(bit_difference(outputs(small), outputs(bench())), "");
}

}  // namespace
}  // namespace outrider::ops

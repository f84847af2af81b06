#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "formats/half.h"
#include "ops/workbench.h"

namespace outrider::ops {
namespace {

struct Variant {
  AttentionShape shape;
  bool norms = false;
  int first_key = 0;
  CacheType cache_type = CacheType::F16;
};

const std::vector<Variant> kVariants = {{{2, 2, 128, 128}},
                                        {{9, 3, 64, 64, true}},
                                        {{6, 1, 256, 64, false, true}, true},
                                        {{16, 2, 256, 64, false, true}, true},
                                        {{16, 1, 64, 32, true, true}},
                                        {{8, 2, 128, 64}, true}};

// Sylvester's definition, H(2n) = [[H(n), H(n)], [H(n), -H(n)]] / sqrt(2).
void hadamard(std::span<double> x) {
  const std::size_t half = x.size() / 2;
  if (half == 0) return;
  hadamard(x.first(half));
  hadamard(x.last(half));
  for (std::size_t i = 0; i < half; ++i) {
    const double upper = x[i];
    x[i] = (upper + x[half + i]) / std::sqrt(2.0);
    x[half + i] = (upper - x[half + i]) / std::sqrt(2.0);
  }
}

// One attention layer over a pool of shuffled pages, which starts out full of random keys and values.
class Rig {
 public:
  Rig(Workbench& bench, const Variant& variant, const std::vector<int>& lengths, int most_rows)
      : bench_(bench),
        shape_(variant.shape),
        size_(shape_.head_size),
        observer_(bench.observer(most_rows, shape_.heads * size_)),
        projected_(bench.floats(most_rows, width(false))),
        findings(fmt::format("Attention, {} heads on {}, size {}, rotary {}{}{}{}, first key {}{}", shape_.heads,
                             shape_.kv_heads, size_, shape_.rotary_size,
                             shape_.rotate_neighbours ? " in neighbours" : "", shape_.gated ? ", gated" : "",
                             variant.norms ? ", normed" : "", variant.first_key,
                             std::array{"", ", Q8", ", Q4"}.at(static_cast<int>(variant.cache_type)))) {
    for (int pair = 0; pair < shape_.rotary_size / 2; ++pair) {
      frequencies_.push_back(static_cast<float>(std::pow(1e5, -2.0 * pair / shape_.rotary_size)));
    }
    op_ = {.shape = shape_,
           .projected = projected_,
           .epsilon = 1e-2F,
           .frequencies = bench.upload(frequencies_),
           .page_bytes = layer_page_bytes(shape_, variant.cache_type) + 1536,
           .page_offset = 512,
           .first_key = variant.first_key,
           .cache_type = variant.cache_type,
           .out = observer_.operand};
    if (variant.norms) {
      query_norm_ = bench.random.norm_weights(size_);
      key_norm_ = bench.random.norm_weights(size_);
      op_.query_norm = bench.upload(query_norm_);
      op_.key_norm = bench.upload(key_norm_);
    }
    const auto pages_for = [](int length) { return (length + kPageTokens - 1) / kPageTokens; };
    std::vector<int> free_pages =
        bench.random.shuffled(std::transform_reduce(lengths.begin(), lengths.end(), 1, std::plus(), pages_for));
    pool_.resize(free_pages.size() * op_.page_bytes / 2);
    // Any sign and mantissa, with sizes from 1/8 to 2; as scales, 256 times smaller.
    for (std::uint16_t& half : pool_) half = (bench.random.bits() & 0x8fff) | (rounds() ? 0x1000 : 0x3000);
    cache_ = reinterpret_cast<std::byte*>(bench.upload(pool_));
    for (const int length : lengths) {
      pages_.emplace_back(free_pages.end() - pages_for(length), free_pages.end());
      free_pages.resize(free_pages.size() - pages_for(length));
      device_pages_.push_back(bench.upload(pages_.back()));
    }
  }

  struct Part {
    int sequence;
    int start;
    std::vector<int> parents;
    std::uint16_t shared_pages = 0;  // with the step's first part
  };

  // Makes the sequence begin with so many of the first one's pages.
  void share(int sequence, int pages) {
    std::copy_n(pages_[0].begin(), pages, pages_[sequence].begin());
    device_pages_[sequence] = bench_.upload(pages_[sequence]);
  }

  Grid inputs(int rows, bool cache_only = false) { return bench_.random.grid(rows, width(cache_only), 1.3); }

  Grid run(StepKind kind, const std::vector<Part>& parts, const Grid& in) {
    BoundStep step{.kind = kind, .cache = cache_};
    for (const Part& part : parts) {
      add_sequence(step,
                   {.start = part.start, .pages = device_pages_[part.sequence], .shared_pages = part.shared_pages},
                   part.parents);
    }
    op_.cache_only = in.columns == width(true);
    bench_.write(projected_, in);
    bench_.device.run(step, Device::kUnrecorded, [&] {
      bench_.device.apply(op_);
      bench_.device.apply(observer_.project);
    });
    return bench_.read(observer_.project.out, in.rows, observer_.columns());
  }

  // Also checks what was cached, that nothing else in the pool changed, and as many outputs as is quick.
  Grid run_checked(StepKind kind, const std::vector<Part>& parts, const Grid& in) {
    download_pool();
    std::vector<std::uint16_t> others = pool_;
    const Grid out = run(kind, parts, in);
    download_pool();
    int first = 0;
    for (const Part& part : parts) {
      const int rows = static_cast<int>(part.parents.size());
      const std::string where = fmt::format("{} of {} at {} in a step of {}",
                                            kind == StepKind::Tree ? "tree" : "prefill", rows, part.start, in.rows);
      check_cache(part, in.slice(first, rows), where, others);
      if (!op_.cache_only) check_outputs(part, in.slice(first, rows), out.slice(first, rows), where, in.rows);
      first += rows;
    }
    if (others != pool_) findings.add(fmt::format("step of {}", in.rows), "other parts of the cache changed");
    return out;
  }

 private:
  [[nodiscard]] int query_stride() const { return shape_.gated ? 2 * size_ : size_; }
  [[nodiscard]] int width(bool cache_only) const {
    return (cache_only ? 0 : shape_.heads * query_stride()) + 2 * shape_.kv_heads * size_;
  }
  void download_pool() { bench_.device.download(std::as_writable_bytes(std::span(pool_)), cache_); }

  [[nodiscard]] bool rounds() const { return op_.cache_type != CacheType::F16; }
  [[nodiscard]] bool has_four_bits() const { return op_.cache_type == CacheType::Q4; }

  // Where in the pool one token's values are and how much they take, and likewise any scales.
  // Heads count on from the keys into the values.
  [[nodiscard]] std::array<std::pair<std::size_t, int>, 2> ranges(int sequence, int head, int index) const {
    const std::size_t first = (pages_[sequence][index / kPageTokens] * op_.page_bytes + op_.page_offset +
                               head * head_page_bytes(size_, op_.cache_type)) /
                              2;
    const int values = rounds() ? size_ / (has_four_bits() ? 4 : 2) : size_;
    const int scales = rounds() ? size_ / kCacheBlock : 0;
    const int offset = index % kPageTokens;
    return {{{first + offset * values, values}, {first + kPageTokens * values + offset * scales, scales}}};
  }
  void read_cached(int sequence, int head, int index, double* to) const {
    const auto [values, scales] = ranges(sequence, head, index);
    const auto* quants = reinterpret_cast<const std::int8_t*>(&pool_[values.first]);
    for (int i = 0; i < size_; ++i) {
      const auto level = [&] {
        return has_four_bits() ? (quants[i / 32 * 16 + i % 16] >> i % 32 / 16 * 4 & 15) - 8 : quants[i];
      };
      to[i] = float_from_f16(rounds() ? f16_from_float(level() * float_from_f16(pool_[scales.first + i / kCacheBlock]))
                                      : pool_[values.first + i]);
    }
  }

  [[nodiscard]] Grid rotated(const double* head, const Grid& norm, int position) const {
    Grid x(1, size_);
    std::copy_n(head, size_, x[0]);
    if (norm.rows > 0) x = normalised(x, norm, op_.epsilon);
    Grid turned = x;
    for (int pair = 0; pair < shape_.rotary_size / 2; ++pair) {
      const int a = shape_.rotate_neighbours ? 2 * pair : pair;
      const int b = shape_.rotate_neighbours ? a + 1 : a + shape_.rotary_size / 2;
      const double angle = static_cast<float>(position) * frequencies_[pair];
      turned[0][a] = x[0][a] * std::cos(angle) - x[0][b] * std::sin(angle);
      turned[0][b] = x[0][b] * std::cos(angle) + x[0][a] * std::sin(angle);
    }
    if (has_four_bits()) hadamard(turned.values);
    return turned;
  }

  void check_cache(const Part& part, const Grid& in, const std::string& where, std::vector<std::uint16_t>& others) {
    Grid actual(in.rows, width(true));
    Grid expected = actual;
    for (int row = 0; row < in.rows; ++row) {
      const int position = part.start + static_cast<int>(path_to(part.parents, row).size()) - 1;
      std::copy_n(in[row + 1] - width(true), width(true), expected[row]);
      for (int head = 0; head < 2 * shape_.kv_heads; ++head) {
        double* wanted = expected[row] + head * size_;
        if (head < shape_.kv_heads) std::ranges::copy(rotated(wanted, key_norm_, position).values, wanted);
        read_cached(part.sequence, head, part.start + row, actual[row] + head * size_);
        for (const auto& [at, count] : ranges(part.sequence, head, part.start + row)) {
          std::copy_n(&pool_[at], count, &others[at]);
        }
      }
    }
    const Tolerance tolerance = rounds() ? Tolerance{.rms = has_four_bits() ? 0.11 : 8e-3, .slope = 3e-4}
                                         : Tolerance{.rms = 4e-4, .slope = 1e-4};
    findings.add(where + ", cached keys | values", difference(actual, expected, tolerance));
    if (has_four_bits()) check_four_bit_blocks(actual, expected, where);
  }

  // Each block's error is orthogonal to it, and its levels fit it at least as well as those of Q4_0's plain rounding.
  void check_four_bit_blocks(const Grid& actual, const Grid& expected, const std::string& where) {
    for (std::size_t first = 0; first < actual.values.size(); first += kCacheBlock) {
      const double* wanted = &expected.values[first];
      const double extreme = std::ranges::max(std::span(wanted, kCacheBlock), {}, [](double x) { return std::abs(x); });
      std::array<double, kCacheBlock> plain{};
      for (int i = 0; i < kCacheBlock; ++i) plain.at(i) = std::min(std::rint(-8 * wanted[i] / extreme), 7.0);
      const auto fit = [&](const double* x) {
        return std::pow(dot(x, wanted, kCacheBlock), 2) / dot(x, x, kCacheBlock);
      };
      const double* cached = &actual.values[first];
      const double slope = dot(cached, wanted, kCacheBlock) / dot(wanted, wanted, kCacheBlock);
      if (std::abs(slope - 1) > 1.5e-3 || fit(cached) < 0.9997 * fit(plain.data())) {
        return findings.add(where,
                            fmt::format("block {} has a slope of {}, and fits {} times as well as plain rounding",
                                        first / kCacheBlock, slope, fit(cached) / fit(plain.data())));
      }
    }
  }

  // From the cache as the device wrote it.
  [[nodiscard]] Grid attended(const Part& part, int row, const double* in) const {
    std::vector<int> seen(part.start);
    std::iota(seen.begin(), seen.end(), 0);
    for (const int ancestor : path_to(part.parents, row)) seen.push_back(part.start + ancestor);
    const int position = static_cast<int>(seen.size()) - 1;
    const int sharing = shape_.heads / shape_.kv_heads;
    Grid queries;
    for (int head = 0; head < shape_.heads; ++head)
      queries.append(rotated(in + head * query_stride(), query_norm_, position));
    Grid out(1, shape_.heads * size_);
    std::vector<double> totals(shape_.heads);
    Grid cached(2, size_);
    for (const int index : std::span(seen).subspan(op_.first_key)) {
      for (int head = 0; head < shape_.heads; ++head) {
        if (head % sharing == 0) {
          read_cached(part.sequence, head / sharing, index, cached[0]);
          read_cached(part.sequence, shape_.kv_heads + head / sharing, index, cached[1]);
        }
        const double weight = std::exp(dot(queries[head], cached[0], size_) / std::sqrt(size_));
        totals[head] += weight;
        double* sums = out[0] + head * size_;
        const double* value = cached[1];
        for (int d = 0; d < size_; ++d) sums[d] += weight * value[d];
      }
    }
    for (int i = 0; i < out.columns; ++i) {
      const double gate = shape_.gated ? sigmoid(in[i / size_ * query_stride() + size_ + i % size_]) : 1;
      out[0][i] *= gate / totals[i / size_];
    }
    return out;
  }

  void check_outputs(const Part& part, const Grid& in, const Grid& out, const std::string& where, int step_rows) {
    constexpr long kProductsToSpend = 20'000'000;
    const long products = 2L * (part.start + in.rows) * shape_.heads * size_ * std::min(step_rows, 4 * in.rows);
    const int spacing = static_cast<int>(products / kProductsToSpend + 1) | 1;
    Grid actual;
    Grid expected;
    const int first = (in.rows - 1) % spacing;
    for (int row = first; row < in.rows; row += spacing) {
      actual.append(out.slice(row, 1));
      expected.append(observer_.seen(attended(part, row, in[row])));
    }
    findings.add(spacing == 1 ? where : fmt::format("{}, rows {} + {}i", where, first, spacing),
                 difference(actual, expected, bench_.tolerance(2)));
  }

  Workbench& bench_;
  AttentionShape shape_;
  int size_;
  Observer observer_;
  float* projected_;
  Attention op_;
  std::vector<float> frequencies_;
  Grid query_norm_;
  Grid key_norm_;
  std::vector<std::uint16_t> pool_;
  std::byte* cache_ = nullptr;
  std::vector<std::vector<int>> pages_;
  std::vector<const int*> device_pages_;

 public:
  Findings findings;
};

struct Tree {
  int start;
  int rows;
  std::uint16_t shared_pages = 0;  // with the first tree's sequence
};

// Runs the trees as one step, then decodes some of their paths token by token, which must give the same bits.
void check_trees(Workbench& bench, const Variant& variant, const std::vector<Tree>& trees) {
  std::vector<int> lengths;
  std::vector<Rig::Part> parts;
  int rows = 0;
  for (const Tree& tree : trees) {
    const int index = static_cast<int>(parts.size());
    lengths.push_back(tree.start + tree.rows);
    parts.push_back(
        {index, tree.start, index % 3 == 2 ? chain(tree.rows) : bench.random.tree(tree.rows), tree.shared_pages});
    rows += tree.rows;
  }
  Rig rig(bench, variant, lengths, rows);
  for (const Rig::Part& part : parts) {
    if (part.shared_pages > 0) rig.share(part.sequence, part.shared_pages);
  }
  const Grid in = rig.inputs(rows);
  const Grid out = rig.run_checked(StepKind::Tree, parts, in);
  int first = 0;
  for (const Rig::Part& part : std::span(parts).first(std::min<std::size_t>(parts.size(), 8))) {
    const int count = static_cast<int>(part.parents.size());
    const std::vector<int> path = path_to(part.parents, count - 1);
    Grid alone;
    for (const int row : path) {
      alone.append(
          rig.run(StepKind::Tree, {{part.sequence, part.start + alone.rows, chain(1)}}, in.slice(first + row, 1)));
    }
    rig.findings.add(fmt::format("a path of the tree of {} at {}, token by token", count, part.start),
                     bit_difference(alone, out.slice(first, count).pick(path)));
    first += count;
  }
}

using AttentionTest = DeviceTest;
OUTRIDER_ON_EVERY_DEVICE(AttentionTest);

TEST_P(AttentionTest, OneRow) {
  for (const int start : {0, 64, 700}) check_trees(bench(), kVariants[start % 3 + 1], {{start, 1}});
}

TEST_P(AttentionTest, TreesOfSeveralSequences) {
  for (const auto& variant : kVariants)
    check_trees(bench(), variant, {{0, 13}, {61, 16}, {56, 16}, {254, 8}, {1, 2}, {128, 3}});
}

TEST_P(AttentionTest, LongContexts) {
  check_trees(bench(), kVariants[1], {{4221, 8}, {2046, 13}, {1023, 3}});
  check_trees(bench(), kVariants[2], {{4300, 4}, {5, 1}});
  check_trees(bench(), kVariants[5], {{13000, 2}});
  // Trees that cross the end of a page, where the GPU's splits begin again and beyond.
  check_trees(bench(), kVariants[5], {{4090, 16}, {4094, 12}, {4025, 16}, {8188, 16}, {4150, 16}});
}

// Hopper's kernels for heads of 256 have splits of their own, which recur after 32,768 keys.
TEST_P(AttentionTest, LongContextsWithLargeHeads) {
  if (!bench().on_gpu()) return check_trees(bench(), kVariants[2], {{506, 8}});
  for (const int rows : {1, 2, 4, 8}) check_trees(bench(), kVariants[3], {{1023 + 1024 * (rows % 3), rows}});
  check_trees(bench(), kVariants[3], {{2044, 16}, {2554, 12}, {120, 16}, {510, 5}, {1000, 16}});
  check_trees(bench(), kVariants[2], {{62'460, 12}, {29'694, 6}});
  check_trees(bench(), kVariants[2], {{70'001, 3}});
}

TEST_P(AttentionTest, SharedPrefixes) {
  check_trees(bench(), kVariants[2], {{700, 3}, {640, 4, 10}});
  check_trees(
      bench(), kVariants[bench().on_gpu() ? 3 : 1],
      {{1100, 4}, {1024, 5, 16}, {1300, 3, 17}, {900, 2}, {1100, 9, 13}, {800, 1, 12}, {200, 2, 3}, {600, 4, 2}});
}

// Each of a GPU's blocks gets several tasks, of few rows and of many.
TEST_P(AttentionTest, MixedTrees) {
  std::vector<Tree> trees{{1500, 2}};
  for (int i = 1; i < (bench().on_gpu() ? 30 : 3); ++i) {
    const int start = 300 + bench().random.below(1200);
    trees.push_back({start, 1 + 5 * i % 16, static_cast<std::uint16_t>(i % 2 * start / kPageTokens / 2)});
  }
  check_trees(bench(), kVariants[3], trees);
}

TEST_P(AttentionTest, FullStep) {
  std::vector<Tree> trees(kMaxStepSequences);
  for (int i = 0; i < kMaxStepSequences; ++i) trees[i] = {bench().random.below(200), i % 6 == 0 && i > 0 ? 7 : 1};
  check_trees(bench(), kVariants[1], trees);
  if (bench().on_gpu()) check_trees(bench(), kVariants[3], trees);
}

TEST_P(AttentionTest, EarlyKeysAreLeftOut) {
  for (const int first_key : {1, 70, 300}) {
    auto variant = kVariants[first_key % 3 + 1];
    variant.first_key = first_key;
    check_trees(bench(), variant, {{first_key, 8}, {first_key + 250, 3}});
    Rig rig(bench(), variant, {400}, 70);
    rig.run_checked(StepKind::Prefill, {{0, (first_key + 63) / 64 * 64, chain(70)}}, rig.inputs(70));
  }
}

void check_prefill(Workbench& bench, const Variant& variant, int start, const std::vector<int>& cuts) {
  const int rows = std::accumulate(cuts.begin(), cuts.end(), 0);
  Rig rig(bench, variant, {start + rows}, rows);
  const Grid in = rig.inputs(rows);
  Grid pieces;
  for (const int count : cuts) {
    pieces.append(rig.run(StepKind::Prefill, {{0, start + pieces.rows, chain(count)}}, in.slice(pieces.rows, count)));
  }
  const Grid whole = rig.run_checked(StepKind::Prefill, {{0, start, chain(rows)}}, in);
  rig.findings.add(fmt::format("prefill of {} at {} in pieces", rows, start), bit_difference(pieces, whole));
}

TEST_P(AttentionTest, Prefill) {
  check_prefill(bench(), kVariants[0], 0, {192, 448, 60});
  check_prefill(bench(), kVariants[1], 0, {64, 128, 108});
  check_prefill(bench(), kVariants[2], 64, {128, 1});
  check_prefill(bench(), kVariants[3], 0, {64, 7});
  check_prefill(bench(), kVariants[4], 0, {64, 136});
  check_prefill(bench(), kVariants[5], 128, {63});
  check_prefill(bench(), kVariants[1], 0, {1});
}

TEST_P(AttentionTest, PrefillAfterALongContext) {
  check_prefill(bench(), {{2, 1, 64, 64}, true}, 4160, {64, 30});
  if (!bench().on_gpu()) return;
  // These cross the end of one of Hopper's splits, and the place where the splits recur.
  check_prefill(bench(), kVariants[3], 3456, {640, 64, 500});
  check_prefill(bench(), kVariants[2], 32'704, {64, 90});
}

TEST_P(AttentionTest, SeveralPrompts) {
  const std::vector<Rig::Part> parts{
      {0, 64, chain(70)}, {1, bench().on_gpu() ? 4032 : 0, chain(130)}, {2, 0, chain(3)}};
  Rig rig(bench(), kVariants[2], {134, parts[1].start + 130, 3}, 203);
  const Grid in = rig.inputs(203);
  const Grid together = rig.run_checked(StepKind::Prefill, parts, in);
  Grid apart;
  for (const Rig::Part& part : parts) {
    apart.append(rig.run(StepKind::Prefill, {part}, in.slice(apart.rows, static_cast<int>(part.parents.size()))));
  }
  rig.findings.add("three prompts, one at a time", bit_difference(apart, together));
}

void check_quantised_cache(Workbench& bench, CacheType type) {
  for (const int index : {1, 3, 5}) {
    Variant variant = kVariants[index];
    variant.cache_type = type;
    check_trees(bench, variant, {{0, 13}, {61, 16}, {300, 5}});
    check_trees(bench, variant, {{index == 1 ? 8300 : 200, 1}});
    check_prefill(bench, variant, 64, {64, 70});
  }
}

TEST_P(AttentionTest, EightBitCache) { check_quantised_cache(bench(), CacheType::Q8); }
TEST_P(AttentionTest, FourBitCache) { check_quantised_cache(bench(), CacheType::Q4); }

TEST_P(AttentionTest, CacheOnly) {
  for (const auto& variant : {kVariants[1], kVariants[2]}) {
    Rig rig(bench(), variant, {300, 100}, 200);
    const Grid before = rig.run(StepKind::Tree, {{0, 0, chain(13)}}, rig.inputs(13));
    const Grid after =
        rig.run_checked(StepKind::Tree, {{0, 250, bench().random.tree(10)}, {1, 63, chain(3)}}, rig.inputs(13, true));
    rig.findings.add("the output after caching", bit_difference(after, before));
    rig.run_checked(StepKind::Prefill, {{0, 64, chain(200)}}, rig.inputs(200, true));
  }
}

}  // namespace
}  // namespace outrider::ops

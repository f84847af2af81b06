// Quantised products that unpack a span of a panel once, into the first-level cache, and then pass the rows over it.
// They serve the generic types, and the others when there are many rows.
#include <cstddef>
#include <cstdint>

#include "ops/cpu/kernels/block_product.h"
#include "ops/cpu/kernels/entries.h"
#include "ops/cpu/kernels/generic_codec.h"
#include "ops/cpu/kernels/tiles.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {
namespace {

// A span of this many rows' inputs, and their sums for kPatchOutputs outputs, stay in the second-level cache.
constexpr int kPatchRows = 80;
constexpr int kPatchPanels = kPatchOutputs / kPanelRows;

struct SpanProduct {
  const std::byte* weights;
  const std::byte* next_weights;
  int bytes;  // of either
  int first_block;
  int blocks;
  const InputBlock* const* inputs;  // of each row
  InputBits bits;
  int rows;
  Floats (*sums)[2];
};

template <Dot kDot, class Codec>
[[gnu::noinline]] void add_staged(const Codec& first_vector, const Codec& second_vector, const SpanProduct& span) {
  constexpr int kTileRows = tile_rows(kDot);
  const Codec codecs[2] = {first_vector, second_vector};
  // The next span is asked for a little at a time, so that it arrives while this one is multiplied.
  constexpr int kWidestBlock = 24 * kPanelRows;
  const int stride = span.bytes / ((span.rows + kTileRows - 1) / kTileRows * kSpanBlocks);
  const std::byte* wanted = span.next_weights;
  for_each_tile<kTileRows>(span.rows, [&]<int kRows>(int first) __attribute__((always_inline)) {
    const InputBlock* inputs[kRows];
    OUTRIDER_UNROLL
    for (int r = 0; r < kRows; ++r) inputs[r] = span.inputs[first + r] + span.first_block;
    Floats(*sums)[2] = span.sums + first;
    for (int block = 0, blocks = span.blocks; block < blocks; ++block) {
      prefetch<kWidestBlock>(wanted);
      wanted += stride;
      add_block<kDot>(codecs, block, inputs, sums);
      OUTRIDER_UNROLL
      for (const InputBlock*& input : inputs) ++input;
    }
  });
}

// One vector's rows of a block, with the true quants in 16 bits.
struct WideBlock {
  Words pairs[kBlockGroups][2];
  Floats scales[2];
  Floats negated_minima[2];
};

template <int Parts, bool HasMinimum>
struct Wide {
  static constexpr int kParts = Parts;
  static constexpr bool kHasMinimum = HasMinimum;
  const WideBlock* blocks;

  OUTRIDER_INLINE static int start(const InputBlock& /*input*/, int /*part*/) { return 0; }
  [[nodiscard]] OUTRIDER_INLINE Floats scale(int block, int part) const { return blocks[block].scales[part]; }
  [[nodiscard]] OUTRIDER_INLINE Floats negated_minimum(int block, int part) const {
    return blocks[block].negated_minima[part];
  }
  [[nodiscard]] OUTRIDER_INLINE Words pairs(int block, int group, int odd) const {
    return blocks[block].pairs[group][odd];
  }
};

template <class Codec>
OUTRIDER_INLINE void widen_block(const Codec& codec, int block, WideBlock& wide) {
  const auto offset = static_cast<std::uint16_t>(codec.offset());
  OUTRIDER_UNROLL
  for (int pair = 0; pair < 2 * kBlockGroups; ++pair) {
    wide.pairs[pair / 2][pair % 2] = as<Words>(as<Pairs>(codec.pairs(block, pair / 2, pair % 2)) - offset);
  }
  OUTRIDER_UNROLL
  for (int part = 0; part < Codec::kParts; ++part) {
    wide.scales[part] = codec.scale(block, part);
    if constexpr (Codec::kHasMinimum) wide.negated_minima[part] = codec.negated_minimum(block, part);
  }
}

template <class Codec>
[[gnu::noinline]] void add_widened(const Codec (&codecs)[2], const SpanProduct& span) {
  WideBlock wide[2][kSpanBlocks];
  for (int v = 0; v < 2; ++v) {
    const Codec codec = codecs[v];
    for (int block = 0; block < span.blocks; ++block) widen_block(codec, block, wide[v][block]);
  }
  add_staged<Dot::Pairs, Wide<Codec::kParts, Codec::kHasMinimum>>({wide[0]}, {wide[1]}, span);
}

template <class Codec, Dot kDot = Dot::Bytes>
void add_byte_span(const SpanProduct& span) {
  UnpackedSpan vectors[2];
  for (int v = 0; v < 2; ++v) {
    const Codec codec({span.weights, v});
    for (int block = 0; block < span.blocks; ++block) {
      OUTRIDER_UNROLL
      for (int group = 0; group < kBlockGroups; ++group) vectors[v].quants[block][group] = codec.quants(block, group);
      OUTRIDER_UNROLL
      for (int part = 0; part < Codec::kParts; ++part) {
        vectors[v].scales[block][part] = codec.scale(block, part);
        if constexpr (Codec::kHasMinimum) vectors[v].negated_minima[block][part] = codec.negated_minimum(block, part);
      }
    }
  }
  using Staged = Unpacked<Codec::kParts, Codec::kHasMinimum, Codec::kTopQuant>;
  add_staged<kDot, Staged>({vectors, Codec::offset() / 32}, {vectors + 1, Codec::offset() / 32}, span);
}

template <class Codec>
void add_pair_span(const SpanProduct& span) {
  if constexpr (kIsNeon) {
    add_byte_span<Codec, Dot::Pairs>(span);
  } else {
    add_widened<Codec>({Codec({span.weights, 0}), Codec({span.weights, 1})}, span);
  }
}

template <class Format>
void add_generic_span(const SpanProduct& span) {
  UnpackedSpan vectors[2];
  unpack_span<Format>(span.weights, span.blocks, vectors);
  using Codec = Unpacked<Format::kParts, Format::kHasMinimum>;
  const Codec codecs[2] = {{vectors, kQuantOffset<Format> / 32}, {vectors + 1, kQuantOffset<Format> / 32}};
  if (span.bits == InputBits::Eight && (kQuantOffset<Format> < 128 || kMultipliesWholeBytes)) {
    add_staged<Dot::Bytes>(codecs[0], codecs[1], span);
  } else if (span.rows < kLeastWidenedRows || kIsNeon) {
    add_staged<Dot::Pairs>(codecs[0], codecs[1], span);
  } else if constexpr (!kIsNeon) {
    add_widened(codecs, span);
  }
}

struct Staging {
  void (*add)(const SpanProduct& span);
  BlockSize stored;
};

template <WeightType kType, class Codec>
Staging staging_of(bool bytes) {
  constexpr BlockSize kStored = block_size(kType);
  if constexpr (kType == WeightType::Q8_0 && !kIsNeon) {
    return {add_pair_span<Codec>, kStored};
  } else if constexpr (is_generic(kType)) {
    return {add_generic_span<Codec>, kStored};
  } else {
    return {bytes ? add_byte_span<Codec> : add_pair_span<Codec>, kStored};
  }
}

Staging staging_of(const PanelProduct& product) {
  using enum WeightType;
  const bool bytes = product.bits == InputBits::Eight;
  if (product.type == Q8_0) return staging_of<Q8_0, Q8>(bytes);
  if (product.type == Q4_K) return staging_of<Q4_K, Q4OrQ5<4>>(bytes);
  if (product.type == Q5_K) return staging_of<Q5_K, Q4OrQ5<5>>(bytes);
  if (product.type == Q6_K) return staging_of<Q6_K, Q6>(bytes);
  Staging staging{};
  with_format(product.type, [&]<class Format>(Format) {
    if constexpr (is_quantised(Format::kType)) staging = staging_of<Format::kType, Format>(bytes);
  });
  return staging;
}

class StagedProduct {
 public:
  explicit StagedProduct(const PanelProduct& product)
      : product_(product),
        staging_(staging_of(product)),
        blocks_(product.columns / kInputBlock),
        spans_((blocks_ + kSpanBlocks - 1) / kSpanBlocks),
        span_bytes_(bytes_of(kExpertSplitColumns)),
        panel_bytes_(bytes_of(product.columns)) {}

  void multiply(int first_row, int rows) {
    rows_ = rows;
    out_ = product_.out + first_row * product_.out_stride;
    for (int r = 0; r < rows; ++r) inputs_[r] = product_.blocks + source_row(product_, first_row + r) * blocks_;
    const int panels = (product_.outputs + kPanelRows - 1) / kPanelRows;
    const int most = rows < kLeastPatchedRows ? 1 : kPatchPanels;
    for (int first = 0; first < panels; first += most) {
      const int count = smaller(most, panels - first);
      add_partial_sum(first, count, 0, sums_);
      for (int partial = 1; partial < product_.partial_sums; ++partial) {
        add_partial_sum(first, count, partial, more_sums_);
        for (int i = 0; i < count * rows; ++i) {
          sums_[i][0] += more_sums_[i][0];
          sums_[i][1] += more_sums_[i][1];
        }
      }
      for (int r = 0; r < rows; ++r) {
        for (int v = 0; v < 2 * count; ++v) {
          write_outputs(product_, first_row + r, first * kPanelRows + v * kLanes, sums_[v / 2 * rows + r][v % 2]);
        }
      }
    }
  }

 private:
  // Of a panel.
  [[nodiscard]] std::ptrdiff_t bytes_of(int columns) const {
    const BlockSize stored = staging_.stored;
    return std::ptrdiff_t{(columns + stored.values - 1) / stored.values} * stored.bytes * kPanelRows;
  }

  void add_partial_sum(int first_panel, int panels, int partial, Floats (*sums)[2]) const {
    __builtin_memset(sums, 0, sizeof sums[0] * panels * rows_);
    const std::byte* patch = product_.panels + first_panel * panel_bytes_;
    for (int span = partial; span < spans_; span += product_.partial_sums) {
      int next_span = span + product_.partial_sums;
      if (next_span >= spans_) next_span = partial + 1 < product_.partial_sums ? partial + 1 : spans_;
      const std::byte* after = patch + (next_span < spans_ ? next_span * span_bytes_ : panels * panel_bytes_);
      for (int panel = 0; panel < panels; ++panel) {
        // Left to the end, the writing of the outputs would wait for memory.
        for (int r = span; r < rows_; r += spans_) {
          prefetch<kPanelRows * sizeof(float)>(out_ + r * product_.out_stride +
                                               std::ptrdiff_t{first_panel + panel} * kPanelRows);
        }
        const std::byte* weights = patch + panel * panel_bytes_ + span * span_bytes_;
        staging_.add({.weights = weights,
                      .next_weights = panel + 1 < panels ? weights + panel_bytes_ : after,
                      .bytes = static_cast<int>(span_bytes_),
                      .first_block = span * kSpanBlocks,
                      .blocks = smaller(kSpanBlocks, blocks_ - span * kSpanBlocks),
                      .inputs = inputs_,
                      .bits = product_.bits,
                      .rows = rows_,
                      .sums = sums + std::ptrdiff_t{panel} * rows_});
      }
    }
  }

  Floats sums_[kPatchPanels * kPatchRows][2];  // by panel, then row
  Floats more_sums_[kPatchPanels * kPatchRows][2];
  const InputBlock* inputs_[kPatchRows];
  const float* out_ = nullptr;
  const PanelProduct& product_;
  Staging staging_;
  int blocks_;
  int spans_;
  int rows_ = 0;
  std::ptrdiff_t span_bytes_;
  std::ptrdiff_t panel_bytes_;
};

}  // namespace

void multiply_staged(const PanelProduct& product) {
  StagedProduct staged(product);
  for (int first = 0, patches = (product.rows + kPatchRows - 1) / kPatchRows; patches > 0; --patches) {
    const int rows = (product.rows - first + patches - 1) / patches;
    staged.multiply(first, rows);
    first += rows;
  }
}

}  // namespace outrider::ops::cpu::OUTRIDER_ISA

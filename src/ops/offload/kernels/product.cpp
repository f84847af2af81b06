// The one loop of expert_product.h, for every type, layout and instruction set. A reader gives it the codes and scales
// of one block of kLanes rows, which it multiplies by each row of activations in turn.
#include <cstddef>
#include <cstdint>

#include "ops/offload/expert_product.h"
#include "ops/offload/kernels/file_readers.h"
#include "ops/offload/kernels/tile_readers.h"
#include "ops/offload/prefetcher.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {
namespace {

constexpr int kGroups = kInputBlock / 4;
constexpr int kBlocksPerAdvance = kTileRows * kSlab / (kLanes * kInputBlock);

// A type's quants as the byte products take them, which is kOffset too large.
template <class Format>
struct RaisedQuants {
  static constexpr int extreme(int sign) {
    int most = 0;
    for (int code = 0; code < 1 << Format::kCodeBits; ++code) {
      if (sign * Format::quant(code) > most) most = sign * Format::quant(code);
    }
    return most;
  }

  static constexpr int kTop = extreme(-1) + extreme(1);
  static constexpr bool kIsWholeByte = kTop > 127;
  static constexpr int kOffset = kIsWholeByte ? kWholeByteOffset : extreme(-1);
  // As many groups as 16-bit sums hold.
  static constexpr int kRun = kIsWholeByte || kMultipliesWholeBytes ? kGroups : 32767 / (2 * 127 * kTop);

  OUTRIDER_INLINE static Words of(Words codes) {
    if constexpr (kIsLinear<Format>) {
      return kOffset + Format::quant(0) == 0 ? codes : codes ^ 128 * kEachByte;
    } else {
      static constexpr std::uint32_t kTable[] = {quant_bytes<Format>(0, kOffset), quant_bytes<Format>(4, kOffset),
                                                 quant_bytes<Format>(8, kOffset), quant_bytes<Format>(12, kOffset)};
      return look_up(kTable, codes);
    }
  }
};

struct Scales {
  Floats scales[2];
  Floats negated_minima[2];
};

// The products of one block with one row of activations.
template <class Reader>
class BlockDots {
 public:
  using Format = Reader::Format;
  using Quants = RaisedQuants<Format>;

  OUTRIDER_INLINE explicit BlockDots(const ExpertInput& input) : input_(input) {}

  OUTRIDER_INLINE void add(int octet, const Codes<Words>& quants) {
    add_group(2 * octet, quants.low);
    add_group(2 * octet + 1, quants.high);
  }

  [[nodiscard]] OUTRIDER_INLINE Floats added_to(Floats sum, const Scales& scales) const {
    Floats term = scales.scales[0] * dot(0);
    if constexpr (Format::kParts == 2) term = fused(scales.scales[1], dot(1), term);
    if constexpr (Format::kHasMinimum) {
      OUTRIDER_UNROLL
      for (int part = 0; part < Format::kParts; ++part)
        term = fused(scales.negated_minima[part], input_sum(part), term);
    }
    return fused(term, splat(input_.scale), sum);
  }

 private:
  static constexpr int kPartGroups = kGroups / Format::kParts;

  OUTRIDER_INLINE void add_group(int group, Words weights) {
    const std::int8_t* inputs = Reader::kInQuantOrder ? input_.tile_quants : input_.quants;
    Ints& dot = dots_[group / kPartGroups];
    if constexpr (Quants::kIsWholeByte || kMultipliesWholeBytes) {
      dot = settled(add_whole_byte_products(dot, weights, inputs, group));
    } else {
      pairs_ = settled(add_byte_products(pairs_, weights, inputs, group));
      const int taken = group % kPartGroups + 1;
      if (taken % Quants::kRun != 0 && taken < kPartGroups) return;
      dot = add_pair_products(dot, as<Words>(pairs_), splat(0x00010001));
      pairs_ = Ints{};
    }
  }

  [[nodiscard]] OUTRIDER_INLINE Floats input_sum(int part) const {
    return splat(Format::kParts == 1 ? input_.sum : input_.half_sums[part]);
  }

  // These are whole numbers below 2^24, so nothing is rounded.
  [[nodiscard]] OUTRIDER_INLINE Floats dot(int part) const {
    if constexpr (Quants::kOffset == 0) return to_floats(dots_[part]);
    return multiply_add(input_sum(part), splat(-static_cast<float>(Quants::kOffset)), to_floats(dots_[part]));
  }

  const ExpertInput& input_;
  Ints dots_[2] = {};
  Ints pairs_{};
};

template <int kOdd, int kOctet, class Reader>
OUTRIDER_INLINE Codes<Words> quants_of(const Reader& reader, int slab) {
  const auto [low, high] = reader.template codes<kOdd, kOctet>(slab);
  return {RaisedQuants<typename Reader::Format>::of(low), RaisedQuants<typename Reader::Format>::of(high)};
}

template <int kOdd, class Reader>
OUTRIDER_INLINE Scales scales_of(const Reader& reader, int slab) {
  Scales all{};
  unrolled<Reader::Format::kParts>([&]<int kPart>() OUTRIDER_INLINE_LAMBDA {
    all.scales[kPart] = reader.template scale<kOdd>(slab, kPart);
    if constexpr (Reader::Format::kHasMinimum)
      all.negated_minima[kPart] = reader.template negated_minimum<kOdd>(slab, kPart);
  });
  return all;
}

// Unpacks a block once for all `count` rows of activations, of which it is block `in_row`.
template <int kOdd, class Reader>
OUTRIDER_INLINE void add_for_all(const Reader& reader, int slab, const ExpertInput* const* inputs, int count,
                                 std::ptrdiff_t in_row, Floats* sums) {
  Codes<Words> quants[kOctets];
  unrolled<kOctets>([&]<int kOctet>()
                        OUTRIDER_INLINE_LAMBDA { quants[kOctet] = quants_of<kOdd, kOctet>(reader, slab); });
  const Scales scales = scales_of<kOdd>(reader, slab);
  int row = 0;
  do {
    BlockDots<Reader> dots(inputs[row][in_row]);
    OUTRIDER_UNROLL
    for (int octet = 0; octet < kOctets; ++octet) dots.add(octet, quants[octet]);
    sums[row] = dots.added_to(sums[row], scales);
  } while (++row < count);
}

// With one row of activations, weights are multiplied as they are unpacked. `kTogether` blocks share their loads.
template <int kFirstOdd, int kTogether, class Reader>
OUTRIDER_INLINE Floats add_for_one(const Reader& reader, int slab, const ExpertInput* inputs, Floats sum) {
  BlockDots<Reader> first(inputs[0]);
  BlockDots<Reader> last(inputs[kTogether - 1]);
  unrolled<kOctets>([&]<int kOctet>() OUTRIDER_INLINE_LAMBDA {
    first.add(kOctet, quants_of<kFirstOdd, kOctet>(reader, slab));
    if constexpr (kTogether == 2) last.add(kOctet, quants_of<1, kOctet>(reader, slab));
  });
  sum = first.added_to(sum, scales_of<kFirstOdd>(reader, slab));
  if constexpr (kTogether == 2) sum = last.added_to(sum, scales_of<1>(reader, slab));
  return sum;
}

// One copy serves all loops, and the compiler knows that it leaves the vector registers alone.
[[gnu::noinline]] void advance(Prefetcher& ahead) { ahead.advance(); }

using Sums = Floats[kExpertSplits][kMostExpertInputs];

// Adds the products of one vector of rows to `sums`. `done` counts the blocks of the whole product.
template <class Reader, bool kHasOneInput>
OUTRIDER_INLINE void add_rows(const ExpertProduct& product, Rows rows, unsigned done, Prefetcher& ahead,
                              Sums& __restrict sums) {
  constexpr bool kMayEndOdd = column_unit(Reader::Format::kType) == kInputBlock;
  constexpr int kTogether = kHasOneInput && !kMayEndOdd ? 2 : 1;
  const int blocks = product.columns / kInputBlock;
  const int count = product.count;
  const int last_split = product.partial_sums - 1;
  const ExpertInput* const* inputs = product.inputs;
  const ExpertInput* input = inputs[0];
  for (int first = 0; first < blocks; first += Reader::kBlocks, rows.start += Reader::kBytes) {
    const Reader reader(rows);
    Floats* own = sums[static_cast<unsigned>(first) / (kExpertSplitColumns / kInputBlock) & last_split];
    Floats sum = own[0];
    for (int slab = 0; 2 * slab < Reader::kBlocks; slab += (Reader::kUnrolled + 1) / 2) {
      unrolled<Reader::kUnrolled / kTogether>([&]<int kStep>() OUTRIDER_INLINE_LAMBDA {
        constexpr int kIndex = kStep * kTogether;
        const int in_row = first + 2 * slab + kIndex;
        if (kMayEndOdd && Reader::kBlocks > 1 && in_row >= blocks) return;
        if ((kMayEndOdd || kIndex % 2 == 0) && (done + in_row) % kBlocksPerAdvance == 0) advance(ahead);
        if constexpr (kHasOneInput) {
          sum = add_for_one<kIndex % 2, kTogether>(reader, slab + kIndex / 2, input, sum);
          input += kTogether;
        } else {
          add_for_all<kIndex % 2>(reader, slab + kIndex / 2, inputs, count, in_row, own);
        }
      });
    }
    if constexpr (kHasOneInput) own[0] = sum;
  }
}

// Tiles alternate between the rows g and g + 8.
constexpr int lane_of_half(int place) { return place % (kLanes / 2) * 2 + place / (kLanes / 2); }

OUTRIDER_INLINE void store_by_halves(float* out, Floats sum) {
  const Floats sorted = rearrange<lane_of_half>(sum);
  [&]<int... kLane>(std::integer_sequence<int, kLane...>) OUTRIDER_INLINE_LAMBDA {
    store(out, __builtin_shufflevector(sorted, sorted, kLane...));
    store(out + kTileRows / 2, __builtin_shufflevector(sorted, sorted, (kLanes / 2 + kLane)...));
  }(std::make_integer_sequence<int, kLanes / 2>());
}

// A row of `down` is short, so a call for each vector of rows would cost about as much as its products.
template <class Reader, bool kHasOneInput>
void multiply(const ExpertProduct& product, Prefetcher& ahead) {
  constexpr int kPieceColumns = Reader::kBlocks * kInputBlock;
  const bool in_tiles = product.layout == ExpertLayout::Tiles;
  const int count = kHasOneInput ? 1 : product.count;
  // Of a tile, or of a row.
  const auto stride = std::ptrdiff_t{(product.columns + kPieceColumns - 1) / kPieceColumns} * Reader::kBytes;
  Sums sums;
  for (int first = 0; first < product.rows; first += kLanes) {
    for (int row = 0; row < count; ++row) {
      __builtin_prefetch(product.outputs[row] + first, 1);  // the GPU or another core had it last
      OUTRIDER_UNROLL
      for (auto& partial : sums) partial[row] = Floats{};
    }
    const Rows rows{product.weights + (in_tiles ? first / kTileRows : first) * stride, stride, first % kTileRows / 2};
    add_rows<Reader, kHasOneInput>(product, rows, first / kLanes * (product.columns / kInputBlock), ahead, sums);
    for (int row = 0; row < count; ++row) {
      Floats sum = sums[0][row];
      for (int i = 1; i < product.partial_sums; ++i) sum += sums[i][row];
      in_tiles ? store_by_halves(product.outputs[row] + first - rows.g, sum) : store(product.outputs[row] + first, sum);
    }
  }
}

// Only the types that most files hold have a second loop, for one row of activations.
template <class Reader>
MultiplyExpert loop_with(int count) {
  constexpr bool kHasSecond = !is_generic(Reader::Format::kType);
  return count == 1 ? multiply<Reader, kHasSecond> : multiply<Reader, false>;
}

MultiplyExpert loop_for(const ExpertProduct& product) {
  using enum WeightType;
  MultiplyExpert loop = nullptr;
  const auto choose = [&]<class InTiles, class InFile> {
    if (product.type != InTiles::Format::kType) return;
    loop = product.layout == ExpertLayout::Tiles ? loop_with<InTiles>(product.count) : loop_with<InFile>(product.count);
  };
  choose.operator()<Q8ChunkRows, FileReader<FileQ8>>();
  choose.operator()<Q4OrQ5ChunkRows<Q4_K>, UnrolledFileReader<FileQ4OrQ5<Q4_K>>>();
  choose.operator()<Q4OrQ5ChunkRows<Q5_K>, UnrolledFileReader<FileQ4OrQ5<Q5_K>>>();
  choose.operator()<Q6ChunkRows, UnrolledFileReader<FileQ6>>();
  with_format(product.type, [&]<class Format>(Format) {
    if constexpr (is_quantised(Format::kType))
      choose.template operator()<GenericChunkRows<Format>, FileReader<Format>>();
  });
  return loop;
}

}  // namespace

void multiply_expert(const ExpertProduct& product, Prefetcher& ahead) { loop_for(product)(product, ahead); }

}  // namespace outrider::ops::cpu::OUTRIDER_ISA

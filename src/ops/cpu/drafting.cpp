#include "ops/cpu/drafting.h"

#include <algorithm>
#include <cmath>

#include "formats/half.h"

namespace outrider::ops::cpu {
namespace {

// out += conv(in)[row]
void add_mixed(const BoundStep& step, const RowMixer& mixer, ConstRows in, int row, float* out) {
  const int groups = in.width / mixer.group;
  for (int tap = 0; tap < mixer.taps; ++tap) {
    const float* base = ConstRows{mixer.base, in.width}[tap];
    const float* deltas = ConstRows{ConstRows{mixer.deltas, mixer.delta_stride}[row], groups}[tap];
    const float* values = in[row - tap];
    for (int group = 0, column = 0; group < groups; ++group) {
      for (int i = 0; i < mixer.group; ++i, ++column) out[column] += (base[column] + deltas[group]) * values[column];
    }
    if (step.rows[row - tap].parent < 0) break;
  }
}

// Gives the columns with the largest logits of each class, in rising order.
std::vector<int> candidate_columns(const Select& op, const float* logits) {
  const auto is_larger = [&](int a, int b) { return logits[a] > logits[b]; };
  std::vector<std::vector<int>> heaps(op.classes);
  for (int column = 0; column < op.from.columns; ++column) {
    std::vector<int>& best = heaps[column / kClassRun % op.classes];
    if (std::ssize(best) == op.candidates) {
      if (!is_larger(column, best.front())) continue;
      std::ranges::pop_heap(best, is_larger);
      best.pop_back();
    }
    best.push_back(column);
    std::ranges::push_heap(best, is_larger);
  }
  std::vector<int> all;
  for (const std::vector<int>& best : heaps) all.insert(all.end(), best.begin(), best.end());
  std::ranges::sort(all);
  return all;
}

float dot(const float* values, const std::uint16_t* halves, int count) {
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += values[i] * float_from_f16(halves[i]);
  return sum;
}

Drawn select_one(const Kernels& kernels, const Select& op, const BoundDraw& draw, const float* logits,
                 const std::vector<int>& columns, std::int32_t previous) {
  using Codebook = RowsOf<const std::uint16_t>;
  const std::uint16_t* predecessor = Codebook{op.predecessors, op.rank}[previous];
  std::vector<float> context(op.rank);
  for (int r = 0; r < op.rank; ++r) {
    const float factor = op.factors != nullptr ? ConstRows{op.factors, op.rank}[draw.row][r] : 1;
    context[r] = float_from_f16(predecessor[r]) * factor;
  }
  std::vector<float> scores;
  std::vector<std::int32_t> tokens;
  for (const int column : columns) {
    tokens.push_back(op.from.tokens != nullptr ? op.from.tokens[column] : column);
    const int index = op.successors_by_column ? column : std::max(0, tokens.back());
    scores.push_back(logits[column] + dot(context.data(), Codebook{op.successors, op.rank}[index], op.rank));
  }
  const Sample among{.columns = static_cast<int>(columns.size()), .tokens = tokens.data()};
  Drawn drawn = make_draw(kernels, among, draw, scores.data());
  if (op.confidence_logits == nullptr) return drawn;

  const float logit = op.confidence_logits[draw.row] + dot(op.confidence_weights, predecessor, op.rank);
  const float confidence = 1 / (1 + std::exp(-logit - op.confidence_bias));
  for (RunnerUp& other : drawn.runners_up) other.confidence *= rest_scale(drawn.confidence, confidence);
  drawn.confidence = confidence;
  return drawn;
}

}  // namespace

void CpuDrafting::apply(const Tap& op) {
  context_.for_each(context_.rows(), op.width, [&](int row) {
    float* out = rows_of(op.out)[row] + op.first_column;
    std::fill_n(out, op.width, 0.0F);
    context_.kernels.add_scaled(ConstRows{op.residual, op.width}[row], kTapScale, op.width, out);
  });
}

void CpuDrafting::apply(const CacheLayers& op) {
  const AttentionShape& shape = op.first.shape;
  const int width = 2 * shape.kv_heads * shape.head_size;
  const Rows own{layer_.take(context_.step->rows.size() * width), width};
  Attention layer = op.first;
  layer.projected = own.data;
  for (int index = 0; index < op.layers; ++index) {
    const ConstRows all{ConstRows{op.first.projected, width}[index], op.layers * width};
    context_.for_each(context_.rows(), width, [&](int row) { std::copy_n(all[row], width, own[row]); });
    attend(context_, layer, attention_);
    layer.key_norm += shape.head_size;
    layer.page_offset += layer_page_bytes(shape, layer.cache_type);
  }
}

void CpuDrafting::apply(const BlockAttention& op) { attend(context_, op.attention, attention_, op.mask); }

void CpuDrafting::apply(const MixInput& op) {
  const Rows normed = rows_of(op.in.normed);
  context_.for_each(context_.rows(), normed.width, [&](int row) {
    std::fill_n(rows_of(op.out)[row], normed.width, 0.0F);
    add_mixed(*context_.step, op.mixer, {normed.data, normed.width}, row, rows_of(op.out)[row]);
  });
}

void CpuDrafting::apply(const MixResidual& op) {
  const Rows residual = rows_of(op.residual);
  context_.for_each(context_.rows(), residual.width, [&](int row) {
    add_mixed(*context_.step, op.mixer, {op.in, residual.width}, row, residual[row]);
    context_.refresh_norm(op.residual, row);
  });
}

void CpuDrafting::apply(const Select& op) {
  const BoundStep& step = *context_.step;
  const int draws = static_cast<int>(step.draws.size());
  const ConstRows logits{op.from.logits, op.from.stride};
  std::vector<std::vector<int>> columns(draws);
  context_.for_each(draws, op.from.columns, [&](int i) { columns[i] = candidate_columns(op, logits[i]); });
  drawn_.assign(draws, {});
  context_.for_each(static_cast<int>(step.sequences.size()), 1 + op.candidates * op.rank, [&](int index) {
    const BoundSequence& block = step.sequences[index];
    const auto first_draw_from = [&](int row) {
      return static_cast<int>(std::ranges::lower_bound(step.draws, row, {}, &BoundDraw::row) - step.draws.begin());
    };
    const int first = first_draw_from(block.first_row);
    for (int i = first; i < first_draw_from(block.first_row + block.row_count); ++i) {
      BoundDraw draw = step.draws[i];
      for (int j = first; j < i && draw.recent_count < kMaxRecentTokens; ++j) {
        draw.recent[draw.recent_count++] = drawn_[j].token;
      }
      const std::int32_t previous = i == first ? input_token(step.rows[block.first_row]) : drawn_[i - 1].token;
      drawn_[i] = select_one(context_.kernels, op, draw, logits[i], columns[i], previous);
    }
  });
}

}  // namespace outrider::ops::cpu

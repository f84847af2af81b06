// The arithmetic of a StreamUpdate. Several kernels apply one, and all must give the same bits.
#pragma once

#include "ops/cuda/primitives/residual.cuh"
#include "ops/streams.h"

namespace outrider::ops::cuda {

// These three load an update's terms, for one column or four. What it lacks counts as a zero, or as a gain of one.
template <class Values>
OUTRIDER_DEVICE Values load_old(const StreamSet& streams, const StreamUpdate& update, int row, int stream, int column) {
  const bool replaces = update.output != nullptr && update.gains == nullptr;
  return replaces ? Values{} : at<Values>(streams.at(row, stream) + column);
}

template <class Values>
OUTRIDER_DEVICE Values load_output(const StreamSet& streams, const StreamUpdate& update, int row, int column) {
  return update.output != nullptr ? at<Values>(update.output + row * streams.width + column) : Values{};
}

OUTRIDER_DEVICE float load_gain(const StreamSet& streams, const StreamUpdate& update, int row, int stream) {
  return update.gains != nullptr ? update.gains[row * streams.count + stream] : 1;
}

OUTRIDER_DEVICE float updated(float old, float gain, float output) { return fmaf(gain, output, old); }

OUTRIDER_DEVICE float4 updated(float4 old, float gain, float4 output) {
  return {updated(old.x, gain, output.x), updated(old.y, gain, output.y), updated(old.z, gain, output.z),
          updated(old.w, gain, output.w)};
}

OUTRIDER_DEVICE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

// A block updates one stream of a row, and gives `use` its new values, four columns at a time.
OUTRIDER_DEVICE void update_stream(const StreamSet& streams, const StreamUpdate& update, int row, int stream,
                                   auto&& use) {
  constexpr int kBatch = 3;
  const int stride = 4 * thread_count();
  const float gain = load_gain(streams, update, row, stream);
#pragma unroll 1
  for (int first = 4 * thread_index(); first < streams.width; first += kBatch * stride) {
    std::array<float4, kBatch> values;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = first + i * stride < streams.width ? first + i * stride : first;
      values[i] = updated(load_old<float4>(streams, update, row, stream, column), gain,
                          load_output<float4>(streams, update, row, column));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = first + i * stride;
      if (column >= streams.width) break;
      if (update.output != nullptr) at<float4>(streams.at(row, stream) + column) = values[i];
      use(column, values[i]);
    }
  }
}

}  // namespace outrider::ops::cuda

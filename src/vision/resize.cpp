#include "vision/resize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "formats/load_threads.h"

namespace outrider::vision {
namespace {

constexpr int kFractionBits = 22;  // of a weight
constexpr int kHalf = 1 << (kFractionBits - 1);
constexpr int kRowsPerTask = 64;
constexpr std::size_t kMostThreads = 4;

double bicubic(double x) {
  constexpr double kSlope = -0.5;
  x = std::abs(x);
  if (x < 1) return ((kSlope + 2) * x - (kSlope + 3)) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * kSlope : 0;
}

// The inputs of one output, along one axis.
struct Taps {
  int first = 0;
  std::vector<int> weights;
};

std::vector<Taps> plan_axis(int inputs, int outputs) {
  const double scale = static_cast<double>(inputs) / outputs;
  const double stretch = std::max(scale, 1.0);
  std::vector<Taps> plan(outputs);
  for (int output = 0; output < outputs; ++output) {
    const double centre = (output + 0.5) * scale;
    Taps& taps = plan[output];
    taps.first = std::max(0, static_cast<int>(std::lround(centre - 2 * stretch)));
    std::vector<double> exact(std::min(inputs, static_cast<int>(std::lround(centre + 2 * stretch))) - taps.first);
    for (int i = 0; i < std::ssize(exact); ++i) exact[i] = bicubic((taps.first + i - centre + 0.5) * (1 / stretch));
    const double total = std::accumulate(exact.begin(), exact.end(), 0.0);
    for (const double weight : exact) {
      taps.weights.push_back(static_cast<int>(weight / total * (1 << kFractionBits) + (weight < 0 ? -0.5 : 0.5)));
    }
  }
  return plan;
}

std::uint8_t to_level(int sum) { return std::clamp((sum + kHalf) >> kFractionBits, 0, 255); }

template <class Work>
void for_each_row(int rows, const Work& work) {
  const auto task = [&](std::size_t index) {
    const int first = static_cast<int>(index) * kRowsPerTask;
    for (int y = first; y < std::min(rows, first + kRowsPerTask); ++y) work(y);
  };
  on_load_threads((rows + kRowsPerTask - 1) / kRowsPerTask, task, kMostThreads);
}

Pixels resize_across(const Pixels& in, int width) {
  const std::vector<Taps> plan = plan_axis(in.size.width, width);
  Pixels out({width, in.size.height});
  for_each_row(in.size.height, [&](int y) {
    std::uint8_t* to = out.row(y);
    for (const Taps& taps : plan) {
      const std::uint8_t* from = in.row(y) + 3 * taps.first;
      std::array<int, 3> sums{};
      for (const int weight : taps.weights) {
        for (int& sum : sums) sum += *from++ * weight;
      }
      for (const int sum : sums) *to++ = to_level(sum);
    }
  });
  return out;
}

Pixels resize_down(const Pixels& in, int height) {
  constexpr int kRun = 3 * kTokenSide * 4;
  const std::vector<Taps> plan = plan_axis(in.size.height, height);
  Pixels out({in.size.width, height});
  const int row_bytes = static_cast<int>(in.row_bytes());
  for_each_row(height, [&](int y) {
    for (int start = 0; start < row_bytes; start += kRun) {
      const int count = std::min(row_bytes - start, int{kRun});
      const std::uint8_t* from = in.row(plan[y].first) + start;
      std::array<int, kRun> run{};
      int* sums = run.data();
      for (const int weight : plan[y].weights) {
        for (int i = 0; i < count; ++i) sums[i] += from[i] * weight;
        from += row_bytes;
      }
      std::transform(sums, sums + count, out.row(y) + start, to_level);
    }
  });
  return out;
}

}  // namespace

Size fitted_size(Size size, int max_tokens) {
  constexpr double kTokenPixels = kTokenSide * kTokenSide;
  const double pixels = static_cast<double>(size.width) * size.height;
  const auto in_tokens = [&](const auto& count) {
    return Size{static_cast<int>(count(static_cast<double>(size.width))) * kTokenSide,
                static_cast<int>(count(static_cast<double>(size.height))) * kTokenSide};
  };
  // As in Python, a half goes to the even number.
  const Size nearest = in_tokens([](double side) { return std::nearbyint(side / kTokenSide); });
  const int tokens = nearest.width / kTokenSide * (nearest.height / kTokenSide);
  if (tokens > max_tokens) {
    const double shrink = std::sqrt(pixels / (max_tokens * kTokenPixels));
    return in_tokens([&](double side) { return std::max(1.0, std::floor(side / shrink / kTokenSide)); });
  }
  if (tokens >= kLeastImageTokens) return nearest;
  const double grow = std::sqrt(kLeastImageTokens * kTokenPixels / pixels);
  return in_tokens([&](double side) { return std::ceil(side * grow / kTokenSide); });
}

Pixels resize(Pixels pixels, Size size) {
  if (size.width != pixels.size.width) pixels = resize_across(pixels, size.width);
  if (size.height != pixels.size.height) pixels = resize_down(pixels, size.height);
  return pixels;
}

}  // namespace outrider::vision

#include "spec/planner/kalman_filter.h"

#include <algorithm>
#include <numeric>

namespace outrider::spec {
namespace {

void add_scaled(double* to, const double* from, double factor, std::size_t count) {
  if (factor == 0) return;
  for (std::size_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

}  // namespace

double KalmanFilter::predict(std::span<const double> features) const {
  return std::inner_product(features.begin(), features.end(), weights_.begin(), 0.0);
}

void KalmanFilter::add_noise(std::span<const double> direction, double variance) {
  const std::size_t size = weights_.size();
  for (std::size_t i = 0; i < size; ++i) {
    add_scaled(&covariance_[i * size], direction.data(), variance * direction[i], size);
  }
}

double KalmanFilter::prepare_update(std::span<const double> features) {
  const std::size_t size = weights_.size();
  std::ranges::fill(gain_, 0.0);
  for (std::size_t i = 0; i < size; ++i) add_scaled(gain_.data(), &covariance_[i * size], features[i], size);
  return std::max(0.0, std::inner_product(features.begin(), features.end(), gain_.begin(), 0.0));
}

void KalmanFilter::update(double innovation, double variance) {
  add_scaled(weights_.data(), gain_.data(), innovation / variance, weights_.size());
  add_noise(gain_, -1 / variance);
}

}  // namespace outrider::spec

#pragma once

#include <span>
#include <vector>

namespace outrider::spec {

// A Kalman filter whose state is the weights of a linear model.
class KalmanFilter {
 public:
  explicit KalmanFilter(int size) : weights_(size), covariance_(weights_.size() * size), gain_(size) {}

  [[nodiscard]] std::span<double> weights() { return weights_; }
  [[nodiscard]] std::span<const double> weights() const { return weights_; }
  [[nodiscard]] double predict(std::span<const double> features) const;
  [[nodiscard]] double variance(int weight) const { return covariance_[weight * (weights_.size() + 1)]; }

  // These add process noise to one weight, or to all of them along a direction.
  void add_noise(int weight, double variance) { covariance_[weight * (weights_.size() + 1)] += variance; }
  void add_noise(std::span<const double> direction, double variance);

  // Gives the variance of predict(features), and prepares update() for a measurement at these features.
  double prepare_update(std::span<const double> features);
  // `variance` is the innovation's: the result of prepare_update() plus the measurement noise.
  void update(double innovation, double variance);

 private:
  std::vector<double> weights_;
  std::vector<double> covariance_;
  std::vector<double> gain_;
};

}  // namespace outrider::spec

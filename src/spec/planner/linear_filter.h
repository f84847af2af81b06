#pragma once

#include <span>
#include <vector>

namespace outrider::spec {

// A Kalman filter over the weights of a linear model: their best estimate, and how unsure it is.
class LinearFilter {
 public:
  explicit LinearFilter(int size) : weights_(size), covariance_(weights_.size() * size), gain_(size) {}

  [[nodiscard]] std::span<double> weights() { return weights_; }
  [[nodiscard]] std::span<const double> weights() const { return weights_; }
  [[nodiscard]] double predict(std::span<const double> features) const;
  [[nodiscard]] double doubt(int weight) const { return covariance_[weight * (weights_.size() + 1)]; }

  // Adds doubt about one weight, or about moving them all along a direction.
  void loosen(int weight, double variance) { covariance_[weight * (weights_.size() + 1)] += variance; }
  void loosen(std::span<const double> direction, double variance);

  // Gives the variance of predict(). correct() then takes in an observation of these features.
  double aim(std::span<const double> features);
  // `variance` is that of the error: the result of aim() plus the noise.
  void correct(double error, double variance);

 private:
  std::vector<double> weights_;
  std::vector<double> covariance_;
  std::vector<double> gain_;
};

}  // namespace outrider::spec

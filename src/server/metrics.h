#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/generator.h"

namespace outrider {

struct ModelStatus;

// What /metrics reports. Any thread may call it.
class Metrics {
 public:
  Metrics();
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;
  ~Metrics();

  void count_error(int status);
  void observe_first_token(double seconds);
  void observe_end(const std::string& api, const std::string& outcome, const Summary& summary, double seconds);

  // In Prometheus's text format.
  [[nodiscard]] std::string report(const std::vector<ModelStatus>& models) const;

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

}  // namespace outrider

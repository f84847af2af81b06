#pragma once

#include <atomic>
#include <cstdint>

#include "server/dialects/dialect.h"
#include "server/http.h"
#include "server/metrics.h"

namespace outrider {

// Lets a request in, and hands it to whatever answers its path.
class Routes final : public HttpHandler {
 public:
  explicit Routes(ServerOptions options);

  // Call it once.
  void set_model(ServedModel model);

  void handle(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) override;
  void refuse(const HttpRequest& request, const ApiError& error, Exchange& exchange) override;

 private:
  void route(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange);
  [[nodiscard]] HttpResponse get(const std::string& path) const;
  [[nodiscard]] HttpResponse health() const;
  void post(const HttpRequest& request, std::size_t key_index, const std::shared_ptr<Exchange>& exchange);
  void send_error(const std::string& path, const ApiError& error, Exchange& exchange);
  // Throws a 503 while it is loading.
  [[nodiscard]] const ServedModel& model() const;
  [[nodiscard]] std::string describe_models(bool as_list) const;

  ServerOptions options_;
  Metrics metrics_;
  std::int64_t started_;
  ServedModel model_;
  std::atomic<bool> ready_ = false;
};

}  // namespace outrider

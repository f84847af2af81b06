#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "server/http.h"
#include "server/metrics.h"
#include "server/model_pool.h"
#include "server/route_table.h"

namespace outrider {

// Lets a request in, hands it to whatever answers its path, and logs what came of it.
class Routes final : public HttpHandler {
 public:
  Routes(ServerOptions options, ModelPool& models);

  void handle(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) override;
  void refuse(const HttpRequest& request, const ApiError& error, Exchange& exchange) override;

 private:
  // A request to a ModelRoute, after its head.
  struct Call {
    const ModelRoute& route;
    std::shared_ptr<Exchange> exchange;
    std::string label;  // for the log
    std::string model;  // that the query names
    std::size_t key_index;
  };

  void route(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange);
  [[nodiscard]] HttpResponse get(const std::string& path) const;
  [[nodiscard]] HttpResponse health() const;
  void read_call(const HttpRequest& request, const Call& call);
  // On the request's own thread.
  void answer_call(const Call& call, HttpBody& body, const std::stop_token& gone);
  void send_error(std::string_view path, const std::string& label, const ApiError& error, Exchange& exchange);
  [[nodiscard]] std::string describe_models(const std::string& path) const;

  ServerOptions options_;
  ModelPool& models_;
  Metrics metrics_;
  std::int64_t started_;
};

}  // namespace outrider

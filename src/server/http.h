// HTTP as the rest of the server sees it. Only http_server.cpp knows Beast and Asio.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/api_error.h"
#include "server/byte_budget.h"
#include "server/server.h"

namespace outrider {

// The head of a request. Its body is read only if the handler asks for it.
struct HttpRequest {
  std::string method;  // HEAD arrives as GET
  std::string path;    // without the query or a final slash
  std::string query;
  std::string peer;                                         // the client's address
  std::map<std::string, std::string, std::less<>> headers;  // names in lower case

  [[nodiscard]] std::string_view header(std::string_view name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? std::string_view() : found->second;
  }
};

// A request's body. Until it is destroyed, it counts against ServerOptions::max_in_flight_bytes.
struct HttpBody {
  explicit HttpBody(ByteBudget& budget) : share(budget) {}

  std::string text;
  ByteBudget::Share share;
};

// The refusal of a body for which the budget has no room.
ApiError too_much_in_flight(const ServerOptions& options);

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "application/json";
  HttpHeaders headers;
};

// Told, on the connection's strand, what befalls a request whose response is not yet complete.
class ExchangeWatcher {
 public:
  virtual ~ExchangeWatcher() = default;
  virtual void on_hang_up() = 0;   // also when the client is dropped for not reading
  virtual void on_silence() = 0;   // a stream has carried nothing for one heartbeat
  virtual void on_shutdown() = 0;  // the response must end now
};

// One request's way back to its client. A connection's work runs on a strand: one task at a time, in order. Any thread
// may call post() and is_open(); the rest is for the strand, and does nothing once the client has gone.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual void post(std::function<void()> task) = 0;
  // Reads the body, and gives it to `task` on a thread of its own, so that slow work holds up no other request. The
  // token tells that the client has gone. If the body cannot be read, HttpHandler::refuse() is called instead.
  using BodyTask = std::function<void(HttpBody&, const std::stop_token&)>;
  virtual void read_body(BodyTask task) = 0;
  [[nodiscard]] virtual bool is_open() const = 0;

  virtual void watch(std::weak_ptr<ExchangeWatcher> watcher) = 0;
  // Adds to the headers of the response, however it is sent.
  virtual void add_headers(const HttpHeaders& headers) = 0;
  virtual void send(HttpResponse response) = 0;
  // Server-sent events. The first call sends the headers.
  virtual void stream(std::string_view events) = 0;
  virtual void end_stream(std::string_view events) = 0;
};

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;
  // Called on the strand. The exchange must come to send() or end_stream().
  virtual void handle(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) = 0;
  // For a request that could not be read; it holds as much as is known.
  virtual void refuse(const HttpRequest& request, const ApiError& error, Exchange& exchange) = 0;
};

// Listens, on threads of its own, from construction on.
class HttpServer {
 public:
  HttpServer(const ServerOptions& options, HttpHandler& handler);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  [[nodiscard]] std::string url() const;
  // Stops listening, and gives running requests `grace` to end. Returns once nothing holds an Exchange any more.
  void shut_down(std::chrono::milliseconds grace);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace outrider

// The HTTP server. It takes its port when constructed and answers /health at once, so that a model can load behind it.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "engine/generator.h"

namespace outrider {

class ChatFormat;

struct ServerOptions {
  std::string host = "127.0.0.1";
  std::uint16_t port = 8080;                 // 0 takes any free port
  std::vector<std::string> api_keys;         // clients with different keys share no cached prefix; none asks for none
  std::vector<std::string> allowed_hosts;    // Host names accepted besides localhost and IP addresses; "*" is any
  std::vector<std::string> allowed_origins;  // web pages that may call, such as https://chat.example; "*" is any
  std::size_t max_body_bytes = std::size_t{32} << 20;
  // For all requests that are being read and prepared, and as much again for all replies that clients have yet to read.
  std::size_t max_in_flight_bytes = std::size_t{256} << 20;
  int max_connections = 512;
  std::chrono::milliseconds heartbeat = std::chrono::seconds(5);
  std::chrono::milliseconds io_timeout = std::chrono::seconds(60);  // for a client that stops sending or reading
  std::chrono::milliseconds shutdown_grace = std::chrono::seconds(10);
};

// What is pointed to must outlive Server::serve().
struct ServedModel {
  std::string name;
  Generator* generator = nullptr;
  const ChatFormat* chat = nullptr;
  Sampling sampling;          // for the fields that a request leaves out
  std::stop_token cancelled;  // Each request is prepared with a copy, in which this tells that its client has gone.
};

class Server {
 public:
  // Throws if the address cannot be bound. Until serve(), requests that need the model get 503.
  explicit Server(const ServerOptions& options);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  // Such as http://127.0.0.1:8080, with the port that was bound.
  [[nodiscard]] std::string url() const;

  // Serves until SIGINT or SIGTERM, then gives running requests `shutdown_grace` to end. A second signal ends the
  // process at once. `on_ready` is called once requests are served and signals are caught.
  // If the generator fails for good, /health says so for a moment, and then this throws.
  void serve(ServedModel model, const std::function<void()>& on_ready = [] {});

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace outrider

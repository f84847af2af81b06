// The HTTP server. It takes its port when constructed and answers /health at once, so that a model can load behind it.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "engine/generator.h"

namespace outrider {

class ChatFormat;

// What the server's owner says of every reply. All but the cap hold only where a request is silent.
struct ReplyDefaults {
  std::optional<bool> think;
  std::optional<int> think_budget;
  std::string template_kwargs;    // a JSON object, or empty
  std::optional<int> max_tokens;  // which no request may exceed
};

struct ServerOptions {
  std::string host = "127.0.0.1";
  std::uint16_t port = 8080;                 // 0 takes any free port
  std::vector<std::string> api_keys;         // clients with different keys share no cached prefix; none asks for none
  std::vector<std::string> allowed_hosts;    // Host names accepted besides localhost and IP addresses; "*" is any
  std::vector<std::string> allowed_origins;  // web pages that may call, such as https://chat.example; "*" is any
  std::size_t max_body_bytes = std::size_t{32} << 20;
  // For all requests that are being read and prepared, and as much again for all replies that clients have yet to read.
  std::size_t max_in_flight_bytes = std::size_t{256} << 20;
  int max_connections = 768;
  std::chrono::milliseconds heartbeat = std::chrono::seconds(5);
  std::chrono::milliseconds io_timeout = std::chrono::seconds(60);  // for a client that stops sending or reading
  std::chrono::milliseconds shutdown_grace = std::chrono::seconds(10);
  int max_loaded_models = 1;
  std::chrono::milliseconds idle_unload{0};  // after which an unused model is unloaded; 0 keeps it
  ReplyDefaults defaults;
};

// The server sets the name, `cancelled` and the defaults.
struct ServedModel {
  std::string name;
  Generator* generator = nullptr;
  const ChatFormat* chat = nullptr;
  Sampling sampling;          // for the fields that a request leaves out
  std::stop_token cancelled;  // Each request is prepared with a copy, in which this tells that its client has gone.
  ReplyDefaults defaults;
  int max_requests = 1;  // that run at once
};

struct OwnedModel {
  ServedModel served;
  std::shared_ptr<const void> owner;  // of what `served` points to; the model is unloaded by dropping it
};

struct ModelSource {
  std::vector<std::string> names;  // that requests may use; replies carry the first
  std::function<OwnedModel()> load;
};

class Server {
 public:
  // Throws if the address cannot be bound. Until serve() has loaded a model, requests that need one get 503.
  explicit Server(const ServerOptions& options);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  // Such as http://127.0.0.1:8080, with the port that was bound.
  [[nodiscard]] std::string url() const;

  // Loads the first model, and the others when requests name them. Serves until SIGINT or SIGTERM, then gives running
  // requests `shutdown_grace` to end. A second signal ends the process at once. `on_ready` is called once requests are
  // served and signals are caught. If a generator fails for good, /health says so for a moment, and then this throws.
  void serve(std::vector<ModelSource> models, const std::function<void()>& on_ready = [] {});

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace outrider

#include "server/server.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "server/http.h"
#include "server/model_pool.h"
#include "server/routes.h"

namespace outrider {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{50};
constexpr std::chrono::seconds kFailureNotice{2};  // for which /health reports a failed engine before the server ends

std::atomic<bool> signalled = false;

// The second signal needs no other thread, since any of them may be what the shutdown is stuck on.
void on_signal(int number) {
  if (signalled.exchange(true)) _exit(128 + number);
}

void catch_signals() {
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

struct Server::Parts {
  explicit Parts(const ServerOptions& options)
      : shutdown_grace(options.shutdown_grace), models(options), routes(options, models), http(options, routes) {}

  std::chrono::milliseconds shutdown_grace;
  ModelPool models;
  Routes routes;
  HttpServer http;
};

Server::Server(const ServerOptions& options) : parts_(std::make_unique<Parts>(options)) {}
Server::~Server() = default;

std::string Server::url() const { return parts_->http.url(); }

void Server::serve(std::vector<ModelSource> models, const std::function<void()>& on_ready) {
  ModelPool& pool = parts_->models;
  pool.open(std::move(models));
  catch_signals();
  on_ready();
  while (!signalled && !pool.failure()) std::this_thread::sleep_for(kWatchInterval);
  pool.stop_loading();
  if (signalled) {
    parts_->http.shut_down(parts_->shutdown_grace);
  } else {
    spdlog::error("the engine has failed, so the server is shutting down");
    std::this_thread::sleep_for(kFailureNotice);
    parts_->http.shut_down({});
  }
  pool.close();
  if (const auto failure = pool.failure()) throw std::runtime_error("the engine has failed: " + *failure);
}

}  // namespace outrider

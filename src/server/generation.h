#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "server/dialects/dialect.h"
#include "server/http.h"
#include "server/metrics.h"

namespace outrider {

// The exception being handled, as a client should see it.
ApiError current_api_error();

// One request from its submission to its last byte. It lives on its connection's strand; the generator's listener keeps
// it alive, and does no more than post updates there.
class Generation final : public ExchangeWatcher, public std::enable_shared_from_this<Generation> {
 public:
  struct Caller {
    std::shared_ptr<Exchange> exchange;
    std::function<void(const ApiError&)> send_error;  // in place of a response that has not begun
    std::chrono::steady_clock::time_point arrival;
    std::string label;  // begins the request's line in the log: the client, the route and the model
  };

  Generation(const Dialect& dialect, Job job, Caller caller, Generator& generator, Metrics& metrics);

  void start();

  void on_hang_up() override;
  void on_silence() override;
  void on_shutdown() override;

 private:
  void submit();
  void on_update(const Update& update);
  void relay(const Update& update);
  [[nodiscard]] std::string write(std::vector<ReplyEvent> events) const;
  void finish(const Summary& summary, std::string events);
  void fail(const ApiError& error);
  void record(const Summary& summary) const;
  [[nodiscard]] double seconds_since_arrival() const;

  const Dialect& dialect_;
  Job job_;
  Caller caller_;
  Generator& generator_;
  Metrics& metrics_;
  RequestId id_ = 0;
  std::uint64_t seed_;
  bool has_tokens_ = false;
  const char* outcome_ = nullptr;  // set once the client has had its last byte, or has gone
};

}  // namespace outrider

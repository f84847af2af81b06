#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "server/dialects/dialect.h"
#include "server/http.h"
#include "server/metrics.h"

namespace outrider {

// The exception being handled, as a client should see it.
ApiError current_api_error();

// One request from its submission to its last byte. It lives on its connection's strand; the generator's listener keeps
// it alive, and does no more than post updates there. Each choice is a request of its own to the generator, and is made
// only when its turn comes. If one fails, they all do.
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
  // So that one request cannot fill the queue, which all share.
  static constexpr int kMaxChoicesAtOnce = 64;

  struct Choice {
    PreparedRequest prepared;
    std::unique_ptr<ReplyWriter> writer;
    RequestId id = 0;
    bool prefilled = false;
    const char* outcome = nullptr;  // set once all of it is written, or none is wanted any more

    [[nodiscard]] bool stopped() const { return prepared.parser.stopped() || writer->is_full(); }
  };

  void submit(int index, Choice& choice);
  void submit_ready();
  [[nodiscard]] int unfinished() const;
  [[nodiscard]] std::uint64_t seed_of(int index) const;
  void on_update(int index, const Update& update);
  void relay(int index, Choice& choice, const Update& update);
  [[nodiscard]] std::string write(const Choice& choice, std::vector<ReplyEvent> events) const;
  std::string finish(int index, Choice& choice, const Summary& summary);
  void abandon(const char* outcome);
  void fail(const ApiError& error);
  void record(const Choice& choice, const Summary& summary) const;
  [[nodiscard]] double seconds_since_arrival() const;

  const Dialect& dialect_;
  Job job_;
  Caller caller_;
  Generator& generator_;
  Metrics& metrics_;
  Request shared_;                 // what the other choices take from the first
  std::deque<int> ready_;          // choices that wait only for room
  std::map<int, Choice> running_;  // by index, until their last update
  bool has_tokens_ = false;
  bool over_ = false;  // the client has had its last byte, or has gone
};

}  // namespace outrider

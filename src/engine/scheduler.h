#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/prefill.h"
#include "engine/round.h"

namespace outrider {

// Continuous batching: admits requests in order, and shares the device between prefill and decoding.
class Scheduler {
 public:
  // `publish` is told of the stats and of how many more requests have ended, before their listeners are.
  using Publisher = std::function<void(const EngineStats& stats, int ended)>;

  Scheduler(Model& model, ops::Device& device, const MemoryPlan& plan, Residency& residency, Speculator& speculator,
            Masks& masks, EngineStats& stats, Publisher publish, vision::Tower* tower = nullptr);

  void add(std::unique_ptr<Sequence> sequence);
  void cancel(RequestId id);
  void cancel_all();
  [[nodiscard]] bool idle() const { return waiting_.empty() && running_.empty(); }
  // Whether advance() has nothing to do but see whether a copy has ended, which it must even when idle.
  [[nodiscard]] bool waits_for_copies() const { return running_.empty() && residency_.copying(); }
  // Runs some prefill, a round, or both. Once it is idle, every listener has had its summary.
  void advance();
  // Says why, once the device is lost. Every request fails from then on.
  [[nodiscard]] const std::optional<std::string>& failure() const { return failure_; }

 private:
  void cancel_if(const std::function<bool(const Sequence&)>& chosen);
  void poll_copies();
  void admit();
  void order_prompts();
  [[nodiscard]] bool prefill_is_due(int decoding) const;
  bool prefill();
  void make_room();
  void lend_pages();
  void decode(bool stalled);
  void check_device();
  void retire();
  void deliver();

  bool asynchronous_;
  ops::Device& device_;
  int max_requests_;
  Residency& residency_;
  EngineStats& stats_;
  Publisher publish_;
  Prefill prefill_;
  Round round_;
  std::deque<std::unique_ptr<Sequence>> waiting_;   // paused ones first
  std::vector<std::unique_ptr<Sequence>> running_;  // the oldest first
  std::vector<std::unique_ptr<Sequence>> ended_;    // until their listeners have been told
  std::vector<Sequence*> prompts_;
  std::vector<Sequence*> decoding_;
  bool full_ = false;  // the first in the queue does not fit, and no request or copy has ended since
  std::optional<std::string> failure_;
  int prefill_steps_ = 0;
  double prefill_seconds_ = 0;  // of the last step
  double round_seconds_ = 0;    // of recent rounds
  Stopwatch since_prefill_;
};

}  // namespace outrider

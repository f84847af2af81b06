// One rank's connections: the leader's to every follower, or a follower's to the leader. It watches them, so that a
// rank which dies, stops or is cut off is named on all the others. The first failure is final.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/ranks/message.h"
#include "engine/ranks/socket.h"

namespace outrider::ranks {

class Team {
 public:
  using Clock = std::chrono::steady_clock;
  using OnFailure = std::function<void(const std::string& why)>;

  Team(int rank, int ranks, std::chrono::seconds timeout);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  // `where` is the rank's machine or card, for messages.
  void add(int rank, const std::string& where, Socket socket);
  [[nodiscard]] bool has(int rank) const { return links_.contains(rank); }
  // Such as "rank 1 (10.0.0.2)".
  [[nodiscard]] std::string name(int rank) const;

  // Sends to every connection. Any thread may call it. A connection that fails makes the team fail, and nothing is
  // thrown.
  void post(const std::string& message);
  // Waits for the next queued message from a rank. It and the other waits throw ops::DeviceLost if the team fails.
  std::string take(int rank);
  [[nodiscard]] bool has_message(int rank);
  // Every rank calls these. The first gives all the notes to the leader alone, and the second to every rank.
  std::vector<std::string> gather(const std::string& note);
  std::vector<std::string> swap(const std::string& note);
  template <Plain T>
  std::vector<T> swap_values(const T& own) {
    std::vector<T> all;
    for (const std::string& note : swap(pack(own))) all.push_back(Reader(note).next<T>());
    return all;
  }

  // Any thread may call these. Every rank reports each job of copies once, and the leader waits for its first error.
  void report_copies(std::uint64_t job, const std::string& error);
  std::string await_copies(std::uint64_t job);

  // The leader is stalled if one of these lasts too long, since it is then waiting for another rank's exchange.
  class Busy {
   public:
    explicit Busy(Team& team) : team_(team) { team.busy_since_ = Clock::now(); }
    Busy(const Busy&) = delete;
    Busy& operator=(const Busy&) = delete;
    ~Busy() { team_.busy_since_ = Clock::time_point::max(); }

   private:
    Team& team_;
  };
  // Ranks tell the leader how many steps they have begun, which shows who is behind.
  void count_step() { ++steps_; }
  // Until then steps may take ten times as long, since they load kernels and touch weights for the first time.
  void end_warm_up() { warm_ = true; }
  [[nodiscard]] bool is_warm() const { return warm_; }

  // It runs once, on any thread, when the others have been told. Replacing it waits for a call under way.
  void on_failure(OnFailure callback);
  void fail(const std::string& why);
  // Fails for an error on this rank. A failed exchange only follows from a lost rank, so that is waited for first.
  void fail(const std::exception& error);
  [[nodiscard]] std::optional<std::string> failure() const;
  void check() const;

  // The leader tells the followers to end, and waits for them to close their connections.
  void dismiss();

 private:
  struct Link {
    std::string name;
    Socket socket;
    std::mutex sending;
    std::deque<std::string> queue;  // guarded by Team::mutex_, like `open`
    bool open = true;
    std::atomic<std::uint64_t> steps = 0;
    std::jthread reader;
    std::jthread beater;
  };
  struct Copies {
    int reports = 0;
    std::string error;
  };

  static void send(Link& link, const std::string& message);
  void read(Link& link);
  bool handle(Link& link, std::string message);
  void beat(Link& link, const std::stop_token& stop);
  void watch(const std::stop_token& stop);
  void count_copies(std::uint64_t job, const std::string& error);
  [[nodiscard]] std::vector<Link*> all_links();

  int rank_;
  int ranks_;
  std::chrono::seconds timeout_;
  std::atomic<std::uint64_t> steps_ = 0;
  std::atomic<Clock::time_point> busy_since_ = Clock::time_point::max();
  std::atomic<bool> warm_ = false;
  std::mutex callback_mutex_;
  OnFailure on_failure_;

  mutable std::mutex mutex_;  // guards the members from here on; only the rank's own thread adds links
  std::condition_variable changed_;
  std::optional<std::string> failure_;
  bool failing_ = false;
  bool ending_ = false;
  std::map<std::uint64_t, Copies> copies_;
  std::map<int, Link> links_;

  std::jthread watcher_;
};

}  // namespace outrider::ranks

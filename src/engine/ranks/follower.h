// The ranks that follow: threads of the leader, its child processes, or those of another node.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <thread>

#include "engine/options.h"
#include "engine/ranks/rank.h"
#include "engine/ranks/socket.h"
#include "engine/ranks/team.h"

namespace outrider::ranks {

// The word after RankOptions::program.
inline constexpr const char* kFollowCommand = "follow";

// What a follower is given by the process that starts it. The rest comes from the leader.
struct Seat {
  std::filesystem::path model;
  EngineOptions options;  // from for_rank()
  int rank = 0;
  std::string leader;  // its host, if that is another machine
  Way way;
};

// One further rank of this machine: a thread if the seat's way is between threads, and else a process.
class Follower {
 public:
  Follower(const Seat& seat, Socket to_leader);
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;
  // The leader must have dismissed it, or failed. A process that does not end in a few seconds is killed.
  ~Follower();

 private:
  std::jthread thread_;
  pid_t process_ = 0;
};

// These return when the leader dismisses the rank. If any rank fails they call `end_process`, on any thread.
// The first is for the process of a Follower. The second joins RankOptions::leader with all the ranks of this machine.
void follow_parent(const Team::OnFailure& end_process);
void follow_leader(const std::filesystem::path& model, const EngineOptions& options,
                   const Team::OnFailure& end_process);

}  // namespace outrider::ranks

#include "engine/ranks/follower.h"

#include <spawn.h>
#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <list>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "engine/ranks/join.h"
#include "engine/ranks/settings.h"

namespace outrider::ranks {
namespace {

// A child process finds its seat on its standard input, and its connection to the leader here.
constexpr int kLeaderDescriptor = 3;
constexpr std::chrono::seconds kEndTime{3};

void serve(const Seat& seat, Team& team, std::optional<Rank>& rank, std::vector<std::string>& notes) {
  EngineOptions options = seat.options;
  options.images = false;
  const std::string settings = team.take(0).substr(sizeof(Topic));
  shared_fields(options, Reader(settings));
  rank.emplace(seat.model, options, team, seat.way, notes);
  if (!seat.leader.empty()) spdlog::info("rank {} is loaded, and follows the leader at {}", seat.rank, seat.leader);
  while (true) {
    // This finds a fault of the device's, and lets the CPU's expert threads rest.
    if (!team.has_message(0)) rank->loaded().device().wait();
    const std::string message = team.take(0);
    if (message == pack(Topic::Stop)) return;
    rank->obey(message);
  }
}

void follow(const Seat& seat, Socket to_leader, const Team::OnFailure& end_process) {
  const RankOptions& ranks = seat.options.ranks;
  Team team(seat.rank, rank_count(ranks), std::chrono::seconds(ranks.timeout_seconds));
  team.on_failure(end_process);
  team.add(0, seat.leader, std::move(to_leader));
  std::vector<std::string> notes;
  // It outlasts the handler, since its device would wait for exchanges that the others will never make.
  std::optional<Rank> rank;
  try {
    serve(seat, team, rank, notes);
  } catch (const std::exception& error) {
    team.fail(error);
  }
}

pid_t spawn(const Seat& seat, const Socket& to_leader) {
  const auto [ours, input] = Socket::pair();
  Writer writer;
  writer(seat.model.native(), seat.rank, seat.leader, seat.way.address);
  machine_fields(seat.options, writer);
  ours.send(writer.bytes);

  posix_spawn_file_actions_t files{};
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input.descriptor(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, to_leader.descriptor(), kLeaderDescriptor);
  // Whatever a library prints must stay out of the leader's results.
  posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
  posix_spawn_file_actions_addclosefrom_np(&files, kLeaderDescriptor + 1);
  // A terminal or systemd signals all processes at once, and the leader needs the ranks to finish its requests.
  sigset_t blocked{};
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGINT);
  sigaddset(&blocked, SIGTERM);
  posix_spawnattr_t attributes{};
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

  std::string name = program_invocation_short_name;
  std::string command = kFollowCommand;
  const std::array<char*, 3> words{name.data(), command.data()};
  pid_t process = 0;
  const int error =
      posix_spawn(&process, seat.options.ranks.program.c_str(), &files, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start a rank");
  return process;
}

}  // namespace

Follower::Follower(const Seat& seat, Socket to_leader) {
  if (seat.way.threads) {
    thread_ = std::jthread([seat, socket = std::move(to_leader)]() mutable { follow(seat, std::move(socket), {}); });
  } else {
    process_ = spawn(seat, to_leader);
  }
}

Follower::~Follower() {
  if (process_ == 0) return;
  for (const auto deadline = Team::Clock::now() + kEndTime; Team::Clock::now() < deadline;) {
    if (waitpid(process_, nullptr, WNOHANG) != 0) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  kill(process_, SIGKILL);
  waitpid(process_, nullptr, 0);
}

void follow_parent(const Team::OnFailure& end_process) {
  // The process would otherwise be listed by the last part of the path that started it.
  prctl(PR_SET_NAME, program_invocation_short_name);
  std::string given;
  try {
    given = Socket(dup(STDIN_FILENO)).receive();
  } catch (const Disconnected&) {
    throw std::runtime_error("only Outrider itself starts this command; a further machine takes --node-rank");
  }
  Reader reader(given);
  Seat seat{.model = reader.next<std::string>()};
  reader(seat.rank, seat.leader, seat.way.address);
  machine_fields(seat.options, reader);
  follow(seat, Socket(kLeaderDescriptor), end_process);
}

void follow_leader(const std::filesystem::path& model, const EngineOptions& options,
                   const Team::OnFailure& end_process) {
  std::vector<std::string> notes;
  const EngineOptions chosen = choose_ranks(model, options, notes);
  for (const std::string& note : notes) spdlog::info("{}", note);
  const auto here = static_cast<int>(chosen.ranks.devices.size());
  const int first = chosen.ranks.node_rank * here;
  const auto seat_of = [&](int rank, const Socket& leader) {
    return Seat{model, for_rank(chosen, rank), rank, leader.peer_host(), {.address = leader.own_host()}};
  };
  std::list<Follower> others;
  for (int rank = first + 1; rank < first + here; ++rank) {
    Socket leader = join_leader(chosen.ranks, rank);
    const Seat seat = seat_of(rank, leader);
    others.emplace_back(seat, std::move(leader));
  }
  Socket leader = join_leader(chosen.ranks, first);
  const Seat seat = seat_of(first, leader);
  follow(seat, std::move(leader), end_process);
}

}  // namespace outrider::ranks

#include "engine/ranks/join.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <spdlog/spdlog.h>

#include <chrono>
#include <future>
#include <optional>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "engine/ranks/message.h"
#include "engine/startup/cache_identity.h"

namespace outrider::ranks {
namespace {

constexpr std::chrono::minutes kJoinTime{10};
constexpr std::chrono::seconds kHandshakeTime{5};
constexpr std::chrono::milliseconds kRetry{100};
constexpr std::size_t kMostBytes = 1024;  // of a message in the handshake

// Other builds must be able to read all of the handshake, to be refused by name. So its layout must not change.
struct Application {
  Digest build{};
  std::int32_t rank = 0;
  std::int32_t ranks = 0;
  std::int32_t nodes = 0;
};

Digest challenge() {
  Digest nonce{};
  if (RAND_bytes(nonce.data(), nonce.size()) != 1) throw std::runtime_error("there are no random numbers");
  return nonce;
}

// The role keeps one end's proof from being played back as the other's.
Digest proof(const std::string& secret, const std::string& role, const Digest& leaders, const Digest& followers) {
  const std::string text = pack(role, leaders, followers);
  Digest mac{};
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(), mac.data(), nullptr) == nullptr) {
    throw std::runtime_error("there is no HMAC-SHA256");
  }
  return mac;
}

bool same(const Digest& a, const Digest& b) { return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0; }

template <class T>
T receive(const Socket& socket) {
  const std::string message = socket.receive(kMostBytes);
  if (message.size() != sizeof(T)) throw Disconnected("is not an Outrider rank");
  return Reader(message).next<T>();
}

Application hear(const Socket& caller, const std::string& secret) {
  const Digest own = challenge();
  caller.send(pack(own));
  const auto theirs = receive<Digest>(caller);
  const bool proved = same(receive<Digest>(caller), proof(secret, "follower", own, theirs));
  caller.send(pack(proved ? proof(secret, "leader", own, theirs) : Digest{}));
  if (!proved) throw Disconnected("has another secret");
  return receive<Application>(caller);
}

// The time limit is on the whole handshake, so that no caller can hold up the others by sending slowly.
std::optional<Application> hear_in_time(const Socket& caller, const std::string& secret) {
  const std::string host = caller.peer_host();
  std::future<Application> heard = std::async(std::launch::async, [&] { return hear(caller, secret); });
  if (heard.wait_for(kHandshakeTime) != std::future_status::ready) caller.shut_down();
  try {
    return heard.get();
  } catch (const Disconnected& error) {
    spdlog::warn("a caller from {} may not join: it {}", host, error.what());
    return std::nullopt;
  }
}

std::string objection(const Application& own, const Application& theirs, const Team& team) {
  const int per_node = own.ranks / own.nodes;
  if (theirs.build != own.build) return "runs another build of Outrider, or another C library, than the leader";
  if (theirs.nodes != own.nodes) return fmt::format("has --nodes {}, and the leader {}", theirs.nodes, own.nodes);
  if (theirs.ranks != own.ranks) {
    return fmt::format("has {} ranks on its node, and the leader {}", theirs.ranks / own.nodes, per_node);
  }
  if (theirs.rank < per_node || theirs.rank >= own.ranks || team.has(theirs.rank)) {
    return fmt::format("has --node-rank {}, as another node does", theirs.rank / per_node);
  }
  return "";
}

Application application(const RankOptions& options, int rank) {
  return {build_identity(), rank, static_cast<int>(options.devices.size()) * options.nodes, options.nodes};
}

}  // namespace

std::string admit_nodes(const RankOptions& options, Team& team) {
  const Socket listener = Socket::listen(options.leader);
  const Application own = application(options, 0);
  const auto missing_nodes = [&] {
    std::vector<int> nodes;
    for (int rank = own.ranks / own.nodes; rank < own.ranks; ++rank) {
      const int node = rank / (own.ranks / own.nodes);
      if (!team.has(rank) && (nodes.empty() || nodes.back() != node)) nodes.push_back(node);
    }
    return fmt::format("{}", fmt::join(nodes, ", "));
  };
  spdlog::info("waiting on {} for --node-rank {}", options.leader, missing_nodes());
  // Debian and Ubuntu resolve a machine's own name to 127.0.1.1, so a name that the others know can still lead here.
  if (const std::string host = listener.own_host(); host.starts_with("127.") || host == "::1") {
    spdlog::warn("no other machine can reach {}; for them, give --leader this machine's address on their network",
                 host);
  }
  std::string own_host;
  for (const auto deadline = Team::Clock::now() + kJoinTime; !missing_nodes().empty();) {
    team.check();
    if (Team::Clock::now() > deadline) {
      throw std::runtime_error(
          fmt::format("--node-rank {} did not join in {} minutes", missing_nodes(), kJoinTime.count()));
    }
    std::optional<Socket> caller = listener.accept(kRetry);
    const std::optional<Application> theirs = caller ? hear_in_time(*caller, options.secret) : std::nullopt;
    if (!theirs) continue;
    const std::string host = caller->peer_host();
    const std::string why = objection(own, *theirs, team);
    const std::string refusal = why.empty() ? why : fmt::format("rank {} ({}) {}", theirs->rank, host, why);
    caller->send(refusal);
    if (!refusal.empty()) throw std::runtime_error(refusal);
    own_host = caller->own_host();
    team.add(theirs->rank, host, std::move(*caller));
  }
  return own_host;
}

Socket join_leader(const RankOptions& options, int rank) {
  const Application own = application(options, rank);
  std::optional<Socket> leader = Socket::connect(options.leader);
  if (!leader) spdlog::info("waiting for the leader at {}", options.leader);
  for (const auto deadline = Team::Clock::now() + kJoinTime; !leader; leader = Socket::connect(options.leader)) {
    if (Team::Clock::now() > deadline) {
      throw std::runtime_error(
          fmt::format("no leader answered at {} in {} minutes", options.leader, kJoinTime.count()));
    }
    std::this_thread::sleep_for(kRetry);
  }
  try {
    // The leader hears one caller at a time.
    leader->limit_silence(kJoinTime);
    const auto theirs = receive<Digest>(*leader);
    const Digest mine = challenge();
    leader->send(pack(mine));
    leader->send(pack(proof(options.secret, "follower", theirs, mine)));
    if (!same(receive<Digest>(*leader), proof(options.secret, "leader", theirs, mine))) {
      throw Disconnected("has another secret");
    }
    leader->send(pack(own));
    if (const std::string refusal = leader->receive(kMostBytes); !refusal.empty()) throw std::runtime_error(refusal);
  } catch (const Disconnected& error) {
    throw std::runtime_error(fmt::format("the leader at {} {}", options.leader, error.what()));
  }
  return std::move(*leader);
}

}  // namespace outrider::ranks

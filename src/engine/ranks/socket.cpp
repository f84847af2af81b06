#include "engine/ranks/socket.h"

#include <fmt/core.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstdint>
#include <memory>
#include <system_error>

namespace outrider::ranks {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Addresses resolve(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  const std::string port = colon == std::string::npos ? "" : address.substr(colon + 1);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  std::uint16_t number = 0;
  const char* const end = port.data() + port.size();
  if (host.empty() || std::from_chars(port.data(), end, number).ptr != end || number == 0) {
    throw std::invalid_argument(fmt::format("--leader must be HOST:PORT, not \"{}\"", address));
  }
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &found); error != 0) {
    throw std::runtime_error(fmt::format("cannot find the leader {}: {}", host, gai_strerror(error)));
  }
  return {found, freeaddrinfo};
}

template <class Value>
void set_option(const Socket& socket, int level, int option, const Value& value) {
  setsockopt(socket.descriptor(), level, option, &value, sizeof value);
}

Socket open_for(const addrinfo& address) { return Socket(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0)); }

std::string host_of(int descriptor, int (*get_name)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  get_name(descriptor, address, &size);
  getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  // A socket that listens on all IPv6 addresses gives IPv4 ones with this before them.
  constexpr std::string_view kMapped = "::ffff:";
  const std::string text = host.data();
  return text.starts_with(kMapped) ? text.substr(kMapped.size()) : text;
}

[[noreturn]] void disconnected(int error) {
  if (error == EAGAIN) throw Disconnected("has stopped answering");
  if (error == 0 || error == EPIPE || error == ECONNRESET) throw Disconnected("closed the connection");
  throw Disconnected("cannot be reached: " + std::generic_category().message(error));
}

}  // namespace

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::pair<Socket, Socket> Socket::pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot connect the ranks");
  }
  return {Socket(ends[0]), Socket(ends[1])};
}

Socket Socket::listen(const std::string& address) {
  const Addresses found = resolve(address);
  Socket socket = open_for(*found);
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(socket.descriptor_, found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(socket.descriptor_, SOMAXCONN) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot listen for the other nodes on " + address);
  }
  return socket;
}

std::optional<Socket> Socket::connect(const std::string& address) {
  const Addresses found = resolve(address);
  for (const addrinfo* each = found.get(); each != nullptr; each = each->ai_next) {
    Socket socket = open_for(*each);
    set_option(socket, SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_sec = 5});
    if (::connect(socket.descriptor_, each->ai_addr, each->ai_addrlen) != 0) continue;
    set_option(socket, SOL_SOCKET, SO_SNDTIMEO, timeval{});
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    return socket;
  }
  return std::nullopt;
}

std::optional<Socket> Socket::accept(std::chrono::milliseconds wait) const {
  pollfd waiting{.fd = descriptor_, .events = POLLIN};
  if (poll(&waiting, 1, static_cast<int>(wait.count())) <= 0) return std::nullopt;
  Socket socket(accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC));
  if (socket.descriptor_ < 0) return std::nullopt;
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

std::string Socket::own_host() const { return host_of(descriptor_, getsockname); }
std::string Socket::peer_host() const { return host_of(descriptor_, getpeername); }

void Socket::send(std::string_view message) const {
  const std::uint64_t size = message.size();
  const std::string whole = std::string(reinterpret_cast<const char*>(&size), sizeof size).append(message);
  for (std::string_view rest = whole; !rest.empty();) {
    const ssize_t sent = ::send(descriptor_, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) disconnected(errno);
    if (sent > 0) rest.remove_prefix(sent);
  }
}

void Socket::read(char* to, std::size_t bytes) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t got = recv(descriptor_, to + done, bytes - done, 0);
    if (got == 0 || (got < 0 && errno != EINTR)) disconnected(got == 0 ? 0 : errno);
    if (got > 0) done += got;
  }
}

std::string Socket::receive(std::size_t most_bytes) const {
  std::uint64_t size = 0;
  read(reinterpret_cast<char*>(&size), sizeof size);
  if (size > most_bytes) throw Disconnected("is not an Outrider rank");
  std::string message(size, '\0');
  read(message.data(), size);
  return message;
}

void Socket::limit_silence(std::chrono::seconds limit) const {
  set_option(*this, SOL_SOCKET, SO_RCVTIMEO, timeval{.tv_sec = limit.count()});
}

void Socket::shut_down() const { shutdown(descriptor_, SHUT_RDWR); }

}  // namespace outrider::ranks

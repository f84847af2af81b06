#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace outrider::ranks {

// Its text completes a sentence about the other end, as in "rank 1 closed the connection".
class Disconnected : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Owns a stream socket that carries whole messages. One thread may send while another receives.
class Socket {
 public:
  explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  // Two ends that no other program can reach.
  static std::pair<Socket, Socket> pair();
  // `address` is HOST:PORT, or [HOST]:PORT for IPv6. These throw std::runtime_error for one that cannot be used.
  static Socket listen(const std::string& address);
  // Gives nothing if nobody answers there yet.
  static std::optional<Socket> connect(const std::string& address);
  [[nodiscard]] std::optional<Socket> accept(std::chrono::milliseconds wait) const;

  [[nodiscard]] int descriptor() const { return descriptor_; }
  // Numeric, and without the port.
  [[nodiscard]] std::string own_host() const;
  [[nodiscard]] std::string peer_host() const;

  // These throw Disconnected.
  void send(std::string_view message) const;
  [[nodiscard]] std::string receive(std::size_t most_bytes = std::string::npos) const;
  // From now on receive() fails after so long without a byte.
  void limit_silence(std::chrono::seconds limit) const;
  // Ends the calls that other threads are blocked in.
  void shut_down() const;

 private:
  void read(char* to, std::size_t bytes) const;

  int descriptor_;
};

}  // namespace outrider::ranks

// What ranks tell each other outside the collectives. All run one build, so plain data travels as it lies in memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace outrider::ranks {

// The first byte of a message between two ranks.
enum class Topic : std::uint8_t {
  // A Team acts on these as they arrive.
  Heartbeat,
  Failed,
  Copied,
  Stop,
  // It queues the others.
  Note,
  Allocate,
  Free,
  Upload,
  Copy,
  Zero,
  StartCopies,
  AddHandles,
  Run,
  KeepPaths,
  FillSharedBlock,
  Plan,
  Finish,
};

template <class T>
concept Plain = std::is_trivially_copyable_v<T>;

class Writer {
 public:
  template <class... Values>
  void operator()(const Values&... values) {
    (put(values), ...);
  }

  std::string bytes;

 private:
  template <Plain T>
  void put(const T& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  template <class T>
  void put(std::span<const T> items) {
    put(items.size());
    if constexpr (Plain<T>) {
      bytes.append(reinterpret_cast<const char*>(items.data()), items.size_bytes());
    } else {
      for (const T& item : items) put(item);
    }
  }
  template <class T>
  void put(const std::vector<T>& items) {
    put(std::span<const T>(items));
  }
  void put(const std::string& text) { put(std::span<const char>(text)); }
};

// The bytes must outlive it.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class... Values>
  void operator()(Values&... values) {
    (get(values), ...);
  }
  template <class T>
  T next() {
    T value{};
    get(value);
    return value;
  }
  // Gives a span of bytes in place.
  std::span<const std::byte> view() { return std::as_bytes(std::span(take(next<std::size_t>()))); }

 private:
  std::string_view take(std::size_t count) {
    if (count > rest_.size()) throw std::runtime_error("a message between ranks is cut short");
    const std::string_view first = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return first;
  }

  template <Plain T>
  void get(T& value) {
    std::memcpy(static_cast<void*>(&value), take(sizeof value).data(), sizeof value);
  }
  template <class T>
  void get(std::vector<T>& items) {
    items.clear();
    for (auto count = next<std::size_t>(); count > 0; --count) get(items.emplace_back());
  }
  void get(std::string& text) { text = take(next<std::size_t>()); }

  std::string_view rest_;
};

template <class... Values>
std::string pack(const Values&... values) {
  Writer writer;
  writer.bytes.reserve(64);  // or GCC 12 warns of an overflow of the string's own buffer
  writer(values...);
  return std::move(writer.bytes);
}

}  // namespace outrider::ranks

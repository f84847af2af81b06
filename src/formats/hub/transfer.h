// One HTTP GET, through libcurl.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "formats/hub/settings.h"

namespace outrider::hub {

// The server was not reached, broke off or is overloaded. Another try may work.
class TransientError : public std::runtime_error {
 public:
  explicit TransientError(const std::string& text, std::optional<std::chrono::seconds> wait = {},
                          bool unreachable = false)
      : std::runtime_error(text), asked_wait(wait), is_unreachable(unreachable) {}

  std::optional<std::chrono::seconds> asked_wait;  // by the server
  bool is_unreachable;                             // no connection was made
};

struct Reply {
  long status = 0;
  std::string error_code;  // the hub's name for a refusal, such as GatedRepo
  std::string next_page;

  [[nodiscard]] bool succeeded() const { return status == 200 || status == 206; }
};

struct ByteRange {
  std::uint64_t begin = 0;
  std::optional<std::uint64_t> end;  // the file's, if empty
};

// Takes the pieces of a successful reply's body, each with its offset in the file. It may throw.
using BodySink = std::function<void(std::uint64_t offset, std::string_view bytes)>;

// Asks for the range. A server may start from 0 instead, but the sink gets nothing past the range's end. Follows
// redirects. The token goes only to the endpoint's own scheme, host and port.
Reply get(const Settings& settings, const std::string& url, ByteRange range, const BodySink& sink);

// Percent-encoding, of the slash too.
std::string escape(std::string_view text);
std::string unescape(std::string_view text);

}  // namespace outrider::hub

#pragma once

#include <string>
#include <string_view>

namespace outrider {

// Turns a stream of bytes into valid UTF-8. Each bad sequence becomes U+FFFD, however the stream is cut.
class Utf8Decoder {
 public:
  // Returns the whole characters so far, and holds the bytes of an unfinished one.
  std::string push(std::string_view bytes);
  // Returns U+FFFD if a character is unfinished.
  std::string finish();

 private:
  std::string held_;
};

std::string to_valid_utf8(std::string_view bytes);

// Follows a stream of bytes that must stay valid UTF-8.
class Utf8Check {
 public:
  // Whether the bytes may come next.
  bool read(std::string_view bytes);
  [[nodiscard]] bool in_character() const { return bytes_due_ > 0; }

 private:
  int bytes_due_ = 0;
  unsigned char last_byte_ = 0;
};

// JSON's grammar allows an escape for half a surrogate pair, but strict parsers do not. It becomes that of U+FFFD.
void replace_lone_surrogates(std::string& json);

}  // namespace outrider

#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/reply.h"
#include "chat/reply/argument_writer.h"

namespace outrider {

// An event, and the bytes of the reply that it stands for.
struct ReplyPiece {
  ReplyEvent::Kind kind = ReplyEvent::Kind::Content;
  std::string text;
  std::size_t begin = 0;
  std::size_t end = 0;
};

// Makes the events of calls. Each `end` says how far the reply has been read.
class CallWriter {
 public:
  void announce(std::string name, std::size_t begin, std::size_t end);
  // A key that comes again with the same value is dropped. With another it is written again, and clients take the last.
  void begin_argument(const std::string& key, ArgumentWriter writer, std::size_t end);
  void add_text(std::string_view text, std::size_t end);
  void add_json(const std::string& json, std::size_t end);  // a piece of the arguments as they are given out
  void close(std::size_t end);
  void close_with(const std::string& arguments, std::size_t end);  // in place of all arguments

  [[nodiscard]] bool announced() const { return announced_; }
  [[nodiscard]] bool has_argument(std::string_view key) const { return values_.contains(key); }
  // What has been made since the last time.
  std::vector<ReplyPiece> take();

 private:
  void end_argument(std::size_t end);

  bool announced_ = false;
  std::map<std::string, std::string, std::less<>> values_;  // as JSON
  std::string key_;
  std::optional<ArgumentWriter> argument_;
  std::optional<std::string> earlier_value_;  // of a key that has come again
  std::size_t reported_ = 0;
  std::vector<ReplyPiece> pieces_;
};

}  // namespace outrider

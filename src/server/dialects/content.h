// The content of messages and tool results, as text for the model.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "chat/conversation.h"
#include "engine/request.h"
#include "server/request_json.h"

namespace outrider {

// Adds a piece on a line of its own. As in training, an image has no line break around it.
void append_line(std::string& text, std::string piece);

// A part of a kind that is not known here is shown as JSON, so none is lost. One that the model cannot read, such as
// audio, becomes a sentence that says so.
class ContentReader {
 public:
  struct Unreadable {
    Field part;
    const char* kind;  // "an image"
  };

  // Images go to the conversation, unless the reader is null or off.
  ContentReader(Conversation& conversation, const vision::ImageReader* images)
      : conversation_(conversation), images_(images) {}

  // A string, a part or an array of parts.
  std::string read_content(const Field& content);
  std::string read_part(const Field& part);
  // An entry of the list of images that Ollama's messages have.
  std::string read_image(const Field& image);
  // Content, or any other JSON.
  std::string read_result(const Field& result);
  // An API's own item or block as JSON, without these keys, its ids, and what only its maker could decrypt.
  std::string read_record(const Field& record, std::initializer_list<std::string_view> skipped = {});
  std::string placeholder(const char* kind, const std::string& details = {});

  // The first that was met outside results and records since the last call.
  std::optional<Unreadable> take_unreadable();
  [[noreturn]] void refuse(const Unreadable& unreadable) const;
  [[nodiscard]] bool replaced_any() const { return replaced_any_; }

 private:
  std::optional<std::string> read_known_part(const Field& part, bool in_result);
  [[nodiscard]] bool sees() const;
  std::optional<std::string> show_image(const Field& part, const char* kind);
  std::string read_attachment(const Field& part, const char* kind, bool in_result);
  std::string read_parts(const Field& content, bool in_result);
  void write_json(const Field& value, bool of_api, std::string& out);

  Conversation& conversation_;
  const vision::ImageReader* images_;
  std::optional<Unreadable> unreadable_;
  bool replaced_any_ = false;
};

}  // namespace outrider

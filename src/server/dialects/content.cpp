#include "server/dialects/content.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/beast/core/detail/base64.hpp>
#include <utility>

#include "chat/prompt/images.h"
#include "server/dialects/image_part.h"
#include "text/utf8.h"

namespace outrider {
namespace {

constexpr auto kNowhere = std::string_view::npos;

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// These keys are for servers and SDKs, and say nothing to a model.
bool is_bookkeeping(std::string_view key) {
  return is_among(key, {"type", "cache_control", "prompt_cache_breakpoint", "logprobs", "caller", "_meta"});
}

bool is_opaque(std::string_view key) { return key.starts_with("encrypted_") || key == "fingerprint"; }

const char* media_kind(std::string_view type) {
  const auto names = [&](std::string_view word) { return type.substr(0, 64).find(word) != kNowhere; };
  if (names("image") || names("screenshot")) return "an image";
  if (names("audio")) return "audio";
  return names("video") ? "a video" : nullptr;
}

// Null unless the part holds or points to something that is not text. Rows of data may have such a type too.
const char* attachment_kind(const Field& part) {
  if (!part.is_object()) return nullptr;
  const std::string_view type = part.peek_text("type");
  const char* kind = type.empty() && part.peek("image_url").is_object() ? "an image" : media_kind(type);
  if (is_among(type, {"file", "input_file", "container_upload"})) kind = "a file";
  if (part.peek("blob") && part.peek("mimeType")) return "a file";
  if (type == "document") {
    return is_among(part.peek("source").peek_text("type"), {"base64", "url", "file"}) ? "a file" : nullptr;
  }
  if (kind == nullptr) return nullptr;
  for (const char* key :
       {"image_url", "image", "image_embeds", "source", "data", "base64", "url", "file", "file_id", "file_data",
        "file_url", "input_audio", "audio_url", "audio", "video_url", "video", "video_id"}) {
    if (part.peek(key)) return kind;
  }
  return nullptr;
}

// The text of a file that is sent along, unless it is of another kind.
std::optional<std::string> attached_text(const Field& part) {
  namespace base64 = boost::beast::detail::base64;
  std::string_view data = (part.peek("file") ? part.peek("file") : part).peek_text("file_data");
  std::string_view format = part.peek("source").peek_text("media_type");
  if (data.empty()) data = part.peek("source").peek_text("data");
  if (is_data_url(data)) {
    format = data.substr(5, data.find(';') - 5);
    data.remove_prefix(data.find(',') + 1);
  }
  if (data.empty() || format == "application/pdf" || !is_base64(data)) return std::nullopt;
  std::string code(data);
  std::erase_if(code, [](char c) { return c == '\n' || c == '\r'; });
  std::string text(code.size() + 3, '\0');
  text.resize(base64::decode(text.data(), code.data(), code.size()).first);
  if (text.starts_with("%PDF-") || text.find('\0') != kNowhere) return std::nullopt;
  if (Utf8Check check; !check.read(text) || check.in_character()) return std::nullopt;
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

// Whatever an attachment says in words: its name, its address, a caption.
void list_details(const Field& value, std::string_view key, std::string& out, std::string_view shown_data = {}) {
  if (!value || is_bookkeeping(key) || is_among(key, {"detail", "transformations", "citations", "image_embeds"}))
    return;
  if (value.is_object()) {
    for (const Field& member : value.members()) {
      // An image that is shown needs no word of its format.
      const bool is_shown = !shown_data.empty() && (value.peek_text(member.key()).data() == shown_data.data() ||
                                                    std::ranges::count(kMediaTypeKeys, member.key()) > 0);
      if (!is_shown) list_details(member, member.key(), out, shown_data);
    }
    return;
  }
  const std::string text = value.is_string() ? value.text() : value.json();
  const bool payload =
      is_among(key, {"data", "file_data", "base64", "blob", "image", "audio", "video"}) && is_base64(text);
  if (!payload && !is_data_url(text)) out += fmt::format("{}{}: {}", out.empty() ? "" : "; ", key, text);
}

// In a tool's result, an object with other keys beside its text is a row of data.
bool has_only_text(const Field& part) {
  return std::ranges::all_of(part.members(), [](const Field& member) {
    return !member || is_bookkeeping(member.key()) || is_among(member.key(), {"text", "citations", "annotations"});
  });
}

}  // namespace

void append_line(std::string& text, std::string piece) {
  if (text.empty()) return text.swap(piece);
  if (piece.empty()) return;
  if (!ends_with_image(text) && !starts_with_image(piece)) text += '\n';
  text += piece;
}

std::string ContentReader::placeholder(const char* kind, const std::string& details) {
  replaced_any_ = true;
  return fmt::format("[There was {} here, which could not be shown to you.{}{}]", kind, details.empty() ? "" : " ",
                     details);
}

bool ContentReader::sees() const { return images_ != nullptr && images_->is_on(); }

std::optional<std::string> ContentReader::show_image(const Field& part, const char* kind) {
  if (!sees() || !is_among(kind, {"an image", "a file"})) return std::nullopt;
  const std::string_view data = find_image_data(part, kind == std::string_view("a file"));
  if (data.empty()) return std::nullopt;
  std::string details;
  list_details(part, "", details, data);
  return (details.empty() ? "" : "[" + details + "]") + add_image(conversation_, read_image_data(part, data, *images_));
}

std::string ContentReader::read_attachment(const Field& part, const char* kind, bool in_result) {
  if (std::optional<std::string> shown = show_image(part, kind)) return std::move(*shown);
  std::string details;
  list_details(part, "", details);
  if (std::optional<std::string> text = kind == std::string_view("a file") ? attached_text(part) : std::nullopt) {
    return details.empty() ? std::move(*text) : fmt::format("[{}]\n{}", details, *text);
  }
  if (!in_result && !unreadable_) unreadable_ = {part, kind};
  return placeholder(kind, details);
}

std::optional<std::string> ContentReader::read_known_part(const Field& part, bool in_result) {
  if (part.is_string()) return part.text();
  if (!part.is_object()) return std::nullopt;
  if (const char* kind = attachment_kind(part)) return read_attachment(part, kind, in_result);
  const std::string_view type = part.peek_text("type");
  std::string text;
  const auto add_labelled = [&](std::initializer_list<const char*> keys) {
    for (const char* key : keys) {
      const Field value = part[key];
      if (value.is_string()) append_line(text, fmt::format("[{}: {}]", key, value.text()));
      if (value.is_array() && value.size() > 0) append_line(text, fmt::format("[{}: {}]", key, read_record(value)));
    }
  };
  if (is_among(type, {"", "text", "input_text", "output_text", "reasoning_text", "summary_text"})) {
    const bool has_text = part["text"].is_string();
    if (has_text ? in_result && !has_only_text(part) : type.empty() || part["text"] || !has_only_text(part)) {
      return std::nullopt;
    }
    text = part.peek_text("text");
    add_labelled({"citations", "annotations"});
    return text;
  }
  if (type == "refusal" && part["refusal"].is_string()) return part["refusal"].text();
  if (type == "tool_reference" && part["tool_name"].is_string()) {
    return "[The tool " + part["tool_name"].text() + " is available.]";
  }
  if (type == "search_result" && part["content"].is_array()) {
    add_labelled({"source", "title"});
    append_line(text, read_parts(part["content"], in_result));
    return text;
  }
  if (const Field source = part["source"];
      type == "document" && is_among(source.peek_text("type"), {"text", "content"})) {
    add_labelled({"title", "context"});
    append_line(text, read_parts(source.any_of({"data", "content"}), in_result));
    return text;
  }
  return std::nullopt;
}

std::string ContentReader::read_parts(const Field& content, bool in_result) {
  if (!content) return {};
  std::string text;
  bool any_known = false;
  for (const Field& part : content.is_array() ? content.items() : std::vector{content}) {
    std::optional<std::string> piece = read_known_part(part, in_result);
    any_known = any_known || piece;
    if (!piece) write_json(part, !in_result, piece.emplace());
    append_line(text, std::move(*piece));
  }
  if (in_result && content.is_array() && !any_known) {
    std::ranges::replace(text, '\n', ',');  // Each row is one line of JSON.
    return "[" + text + "]";
  }
  return text;
}

std::string ContentReader::read_part(const Field& part) { return read_parts(part, false); }
std::string ContentReader::read_result(const Field& result) { return read_parts(result, true); }

std::string ContentReader::read_image(const Field& image) {
  if (const std::string data = image.is_string() ? image.text() : "";
      sees() && (is_data_url(data) || is_base64(data))) {
    return add_image(conversation_, read_image_data(image, data, *images_));
  }
  if (!unreadable_) unreadable_ = {image, "an image"};
  return placeholder("an image");
}

std::string ContentReader::read_content(const Field& content) {
  return content.is_array() || content.is_object() ? read_parts(content, false) : content.text_or("");
}

std::string ContentReader::read_record(const Field& record, std::initializer_list<std::string_view> skipped) {
  std::string out;
  if (!record.is_object() || attachment_kind(record) != nullptr) {
    write_json(record, true, out);
    return out;
  }
  for (const Field& member : record.members()) {
    const std::string& key = member.key();
    if (!member || is_opaque(key) || is_among(key, skipped)) continue;
    if ((is_bookkeeping(key) && key != "type") || is_among(key, {"id", "call_id", "tool_use_id"})) continue;
    out += (out.empty() ? "" : ",") + json_string(key) + ':';
    write_json(member, true, out);
  }
  return "{" + out + "}";
}

void ContentReader::write_json(const Field& value, bool of_api, std::string& out) {
  if (const char* kind = attachment_kind(value)) {
    const std::optional<std::string> shown = show_image(value, kind);
    out += shown ? *shown : json_string(read_attachment(value, kind, true));
  } else if (of_api && value.is_string() && is_data_url(value.text())) {
    const char* media = media_kind(value.text().substr(0, 10));
    out += json_string(placeholder(media != nullptr ? media : "a file"));
  } else if (value.is_object() || value.is_array()) {
    out += value.is_object() ? '{' : '[';
    const char* separator = "";
    for (const Field& child : value.is_object() ? value.members() : value.items()) {
      if (of_api && (is_opaque(child.key()) || child.key() == "cache_control")) continue;
      out += std::exchange(separator, ",");
      if (value.is_object()) out += json_string(child.key()) + ':';
      write_json(child, of_api, out);
    }
    out += value.is_object() ? '}' : ']';
  } else {
    out += value ? value.json() : "null";
  }
}

void ContentReader::refuse(const Unreadable& unreadable) const {
  const bool is_image = unreadable.kind == std::string_view("an image");
  if (is_image && sees()) {
    unreadable.part.reject(
        "is an image that is not in the request: this server opens no URL, path or file id. "
        "Send its bytes in base64");
  }
  unreadable.part.reject(
      fmt::format("is {} that the model cannot read: {}. Send the message without it", unreadable.kind,
                  is_image && images_ != nullptr
                      ? images_->why_off()
                      : fmt::format("this server takes only text{} and UTF-8 text files, and opens no URL",
                                    sees() ? ", images" : "")));
}

std::optional<ContentReader::Unreadable> ContentReader::take_unreadable() { return std::exchange(unreadable_, {}); }

}  // namespace outrider

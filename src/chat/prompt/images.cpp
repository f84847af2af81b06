#include "chat/prompt/images.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <stdexcept>
#include <utility>

#include "text/utf8.h"
#include "vision/image.h"

namespace outrider {
namespace {

using jinja::Value;

// The image's index stands between them.
constexpr char kOpen = '\xFB';
constexpr char kClose = '\xFA';

struct Mark {
  std::size_t begin = 0;
  std::size_t end = 0;
  std::size_t index = 0;
};

std::vector<Mark> find_marks(std::string_view content) {
  std::vector<Mark> marks;
  for (std::size_t at = content.find(kOpen); at != std::string_view::npos; at = content.find(kOpen, at + 1)) {
    std::size_t index = 0;
    const auto [end, error] = std::from_chars(content.begin() + at + 1, content.end(), index);
    if (error != std::errc() || end == content.end() || *end != kClose) continue;
    marks.push_back({at, static_cast<std::size_t>(end + 1 - content.begin()), index});
  }
  return marks;
}

Value text_value(std::string_view text) { return Value::text(jinja::Text(to_valid_utf8(text))); }

}  // namespace

std::string add_image(Conversation& conversation, std::shared_ptr<const vision::Image> image) {
  if (conversation.images.size() == vision::kMaxImages) {
    throw std::invalid_argument(
        fmt::format("{} is one image too many: a request may have {}", image->name(), vision::kMaxImages));
  }
  conversation.images.push_back(std::move(image));
  return kOpen + std::to_string(conversation.images.size() - 1) + kClose;
}

bool starts_with_image(std::string_view content) { return content.starts_with(kOpen); }
bool ends_with_image(std::string_view content) { return content.ends_with(kClose); }

Value content_value(std::string_view content) {
  const std::vector<Mark> marks = find_marks(content);
  if (marks.empty()) return text_value(content);
  jinja::List parts;
  std::size_t from = 0;
  const auto add_text = [&](std::size_t end) {
    if (end == from) return;
    parts.push_back(
        Value::dict({{"type", Value::string("text")}, {"text", text_value(content.substr(from, end - from))}}));
  };
  for (const Mark& mark : marks) {
    add_text(mark.begin);
    parts.push_back(Value::dict({{"type", Value::string("image")}}));
    from = mark.end;
  }
  add_text(content.size());
  return Value::list(std::move(parts));
}

void check_image_roles(const Conversation& conversation, std::span<const Message> messages) {
  std::vector<bool> shown(conversation.images.size());
  for (const Message& message : messages) {
    for (const Mark& mark : find_marks(message.content)) {
      if (mark.index >= shown.size() || shown[mark.index]) throw std::invalid_argument("a message is not UTF-8");
      shown[mark.index] = message.role != Role::System;
    }
  }
  if (const auto lost = std::ranges::find(shown, false); lost != shown.end()) {
    throw std::invalid_argument(conversation.images[lost - shown.begin()]->name() +
                                " is an image where the model takes none; put it in a user message or a tool's result");
  }
}

std::vector<PromptImage> expand_images(const Tokenizer& tokenizer, const Conversation& conversation,
                                       std::span<const Message> messages, std::vector<TokenId>& tokens) {
  if (conversation.images.empty()) return {};
  const std::optional<TokenId> placeholder = tokenizer.find_added("<|image_pad|>");
  if (!placeholder || std::ranges::count(tokens, *placeholder) != std::ssize(conversation.images)) {
    throw std::invalid_argument(conversation.images[0]->name() +
                                " cannot be shown: the model's chat template or vocabulary has no place for an image");
  }
  std::vector<PromptImage> images;
  std::vector<TokenId> expanded;
  auto from = tokens.begin();
  for (const Message& message : messages) {
    for (const Mark& mark : find_marks(message.content)) {
      const auto place = std::find(from, tokens.end(), *placeholder);
      expanded.insert(expanded.end(), std::exchange(from, place + 1), place);
      images.push_back({static_cast<int>(expanded.size()), conversation.images[mark.index]});
      expanded.insert(expanded.end(), images.back().image->tokens(), *placeholder);
    }
  }
  expanded.insert(expanded.end(), from, tokens.end());
  tokens = std::move(expanded);
  return images;
}

// The last go first, so that the pixels that are still at hand afterwards are those that the engine needs first.
void check_images(const Request& request, const std::stop_token& cancelled) {
  for (auto placed = request.images.rbegin(); placed != request.images.rend(); ++placed) {
    if (cancelled.stop_requested()) throw std::runtime_error("the request was cancelled");
    placed->image->check(request.cache_scope);
  }
}

}  // namespace outrider

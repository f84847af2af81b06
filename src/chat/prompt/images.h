// Images on their way through a chat template. A message's content has a mark for each, made of bytes that UTF-8 never
// uses, so that no text can imitate one.
#pragma once

#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "chat/conversation.h"
#include "chat/jinja/value.h"
#include "engine/request.h"
#include "text/tokenizer.h"

namespace outrider {

// Gives the mark to put in a message's content. Throws std::invalid_argument if there are too many.
std::string add_image(Conversation& conversation, std::shared_ptr<const vision::Image> image);
bool starts_with_image(std::string_view content);
bool ends_with_image(std::string_view content);

// The content as a template takes it: a string, or a list of parts if it has images.
jinja::Value content_value(std::string_view content);

// Throws std::invalid_argument unless each image is in a message whose role may have one.
void check_image_roles(const Conversation& conversation, std::span<const Message> messages);
// Repeats each of the template's placeholders for every token of its image. `messages` are those that it was given.
std::vector<PromptImage> expand_images(const Tokenizer& tokenizer, const Conversation& conversation,
                                       std::span<const Message> messages, std::vector<TokenId>& tokens);

// Decodes those that were not seen lately, so that a damaged one is a std::invalid_argument before the request is
// submitted, and not a failure after. The request's cache scope must be final.
void check_images(const Request& request, const std::stop_token& cancelled = {});

}  // namespace outrider

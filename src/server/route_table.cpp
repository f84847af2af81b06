#include "server/route_table.h"

#include <algorithm>
#include <array>

#include "server/dialects/tokenizer_routes.h"

namespace outrider {
namespace {

constexpr auto kRoutes = std::to_array<ModelRoute>({
    {.method = "POST", .path = "/v1/completions", .dialect = &kCompletions},
    {.method = "POST", .path = "/v1/chat/completions", .dialect = &kChatCompletions},
    {.method = "POST", .path = "/v1/responses", .dialect = &kResponses},
    {.method = "POST", .path = "/v1/messages", .dialect = &kMessages},
    {.method = "POST", .path = "/v1/messages/count_tokens", .answer = count_message_tokens},
    {.method = "POST", .path = "/infill", .dialect = &kInfill},
    {.method = "POST", .path = "/tokenize", .answer = tokenize},
    {.method = "POST", .path = "/detokenize", .answer = detokenize},
    {.method = "POST", .path = "/apply-template", .answer = apply_template},
    {.method = "GET", .path = "/props", .answer = describe_properties},
    {.method = "GET", .path = "/tokenizer_info", .answer = describe_tokenizer},
});

}  // namespace

const ModelRoute* find_model_route(std::string_view path) {
  const auto* found = std::ranges::find(kRoutes, path, &ModelRoute::path);
  return found == kRoutes.end() ? nullptr : found;
}

}  // namespace outrider

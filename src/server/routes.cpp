#include "server/routes.h"

#include <fmt/chrono.h>
#include <spdlog/spdlog.h>

#include "server/access.h"
#include "server/dialects/reply_json.h"
#include "server/generation.h"
#include "server/page/files.h"

namespace outrider {
namespace {

constexpr std::string_view kCountTokensPath = "/v1/messages/count_tokens";

const Dialect* find_dialect(std::string_view path) {
  if (path == "/v1/completions") return &kCompletions;
  if (path == "/v1/chat/completions") return &kChatCompletions;
  if (path == "/v1/responses") return &kResponses;
  return path == "/v1/messages" ? &kMessages : nullptr;
}

HttpResponse page_file(std::string_view text, const std::string& type) {
  return {.body = std::string(text),
          .content_type = type + "; charset=utf-8",
          .headers = {{"Content-Security-Policy", "default-src 'self'; img-src data:; frame-ancestors 'none'"}}};
}

Job read_job(const Dialect& dialect, const Field& body, const ServedModel& model) {
  try {
    return dialect.read(body, model);
  } catch (const FarTooLong& overflow) {
    const ApiError error = dialect.overflow(overflow.estimated_tokens, model.generator->context_tokens());
    throw ApiError(error.status, fmt::format("{} (the count is an estimate)", error.what()), error.code);
  }
}

// OpenAI's clients want /v1 in their base URL and Anthropic's do not, so either is often set up wrongly.
std::string_view base_url_advice(const std::string& path) {
  if (find_dialect("/v1" + path) != nullptr || path == "/models") return "; add /v1 to the client's base URL";
  return path.starts_with("/v1/v1/") ? "; remove /v1 from the client's base URL" : "";
}

ApiError no_route(const std::string& method, const std::string& path) {
  return {404,
          fmt::format("this server does not implement {} {}{}", method, path.substr(0, 200), base_url_advice(path)),
          "not_found"};
}

}  // namespace

Routes::Routes(ServerOptions options) : options_(std::move(options)), started_(unix_seconds()) {}

void Routes::set_model(ServedModel model) {
  model_ = std::move(model);
  ready_ = true;
}

const ServedModel& Routes::model() const {
  if (!ready_) throw ApiError(503, "the model is still loading", "loading");
  return model_;
}

void Routes::handle(HttpRequest request, const std::shared_ptr<Exchange>& exchange) {
  try {
    exchange->add_headers(cors_headers(request, options_));
    route(request, exchange);
  } catch (const std::exception&) {
    send_error(request.path, current_api_error(), *exchange);
  }
}

void Routes::refuse(const HttpRequest& request, const ApiError& error, Exchange& exchange) {
  exchange.add_headers(cors_headers(request, options_));
  send_error(request.path, error, exchange);
}

void Routes::route(HttpRequest& request, const std::shared_ptr<Exchange>& exchange) {
  check_host_and_origin(request, options_);
  // A browser sends its preflight without the key.
  if (request.method == "OPTIONS") return exchange->send({.content_type = "text/plain"});
  if (request.path.size() > 1 && request.path.ends_with('/')) request.path.pop_back();
  if (request.path != "/health") check_api_key(request, options_);
  const bool takes_post = find_dialect(request.path) != nullptr || request.path == kCountTokensPath;
  if (takes_post && request.method == "POST") return post(request, exchange);
  if (takes_post) {
    exchange->add_headers({{"Allow", "POST"}});
    throw ApiError(405, request.path + " takes POST");
  }
  if (request.method != "GET") throw no_route(request.method, request.path);
  exchange->send(get(request.path));
}

HttpResponse Routes::get(const std::string& path) const {
  if (path == "/health") {
    if (ready_) return {.body = R"({"status":"ok"})"};
    return {.status = 503, .body = R"({"status":"loading"})", .headers = {{"Retry-After", "1"}}};
  }
  if (path == "/v1/models" || path.starts_with("/v1/models/")) return {.body = describe_models(path == "/v1/models")};
  if (path == "/metrics") {
    return {.body = metrics_.report(model().generator->stats()), .content_type = "text/plain; version=0.0.4"};
  }
  if (path == "/") return page_file(kPageHtml, "text/html");
  if (path == "/page.css") return page_file(kPageCss, "text/css");
  if (path == "/page.js") return page_file(kPageJs, "text/javascript");
  throw no_route("GET", path);
}

void Routes::post(HttpRequest& request, const std::shared_ptr<Exchange>& exchange) {
  if (const auto encoding = request.header("content-encoding"); !encoding.empty() && encoding != "identity") {
    throw ApiError(415, fmt::format("Content-Encoding {} is not supported; send the body uncompressed", encoding));
  }
  Generation::Caller caller{.exchange = exchange,
                            .send_error = [this, exchange, path = request.path](
                                              const ApiError& error) { send_error(path, error, *exchange); },
                            .arrival = std::chrono::steady_clock::now()};
  exchange->offload([this, &model = model(), dialect = find_dialect(request.path), body = std::move(request.body),
                     caller = std::move(caller)]() mutable {
    Exchange& client = *caller.exchange;
    if (!client.is_open()) return;
    try {
      const JsonNode json = parse_request_json(std::move(body));
      if (dialect == nullptr) {
        return client.post(
            [&client, count = count_message_tokens(Field(json), model)] { client.send({.body = count}); });
      }
      client.post([generation = std::make_shared<Generation>(*dialect, read_job(*dialect, Field(json), model), caller,
                                                             *model.generator, metrics_)] { generation->start(); });
    } catch (const std::exception&) {
      client.post([send_error = caller.send_error, error = current_api_error()] { send_error(error); });
    }
  });
}

void Routes::send_error(const std::string& path, const ApiError& error, Exchange& exchange) {
  metrics_.count_error(error.status);
  // Neither the message nor an unknown path is logged: they may quote the client.
  if (const Dialect* dialect = find_dialect(path)) {
    spdlog::warn("{} request refused with status {}{}{}", dialect->name, error.status, error.code.empty() ? "" : " ",
                 error.code);
  }
  HttpResponse response{
      .status = error.status,
      .body = (path.starts_with("/v1/messages") ? anthropic_error_body(error) : openai_error_body(error)) + '\n'};
  if (error.status == 429 || error.status == 503) response.headers.emplace_back("Retry-After", "1");
  // Basic makes a browser ask for the key.
  if (error.status == 401) {
    response.headers.emplace_back("WWW-Authenticate",
                                  path.starts_with("/v1/") ? "Bearer" : R"(Basic realm="Outrider")");
  }
  exchange.send(std::move(response));
}

// One shape that OpenAI's and Anthropic's clients can both read. Codex wants `models`, its own catalogue, beside it.
std::string Routes::describe_models(bool as_list) const {
  const std::string& name = model().name;
  const int context = model().generator->context_tokens();
  const Json entry = {{"id", name},
                      {"object", "model"},
                      {"type", "model"},
                      {"display_name", name},
                      {"created", started_},
                      {"created_at", fmt::format("{:%FT%TZ}", fmt::gmtime(started_))},
                      {"owned_by", "outrider"},
                      {"lifecycle", "active"},
                      {"context_length", context},
                      {"max_model_len", context},
                      {"max_input_tokens", context - 1}};
  if (!as_list) return dump(entry);
  return dump({{"object", "list"},
               {"data", Json::array({entry})},
               {"has_more", false},
               {"first_id", name},
               {"last_id", name},
               {"models", Json::array()}});
}

}  // namespace outrider

#include "server/routes.h"

#include <fmt/chrono.h>
#include <spdlog/spdlog.h>

#include <algorithm>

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

Job read_job(const Dialect& dialect, const Field& body, const ServedModel& model) {
  try {
    return dialect.read(body, model);
  } catch (const FarTooLong& overflow) {
    throw estimated_overflow(dialect, overflow, model.generator->context_tokens());
  }
}

// An upper estimate of what a parsed body takes. For a list of small numbers that is many times its text.
std::size_t parsed_bytes(std::string_view body) {
  const std::size_t values = std::ranges::count_if(body, [](char c) { return c == ',' || c == '[' || c == '{'; });
  return body.size() + std::min(values, kMaxJsonValues) * sizeof(JsonNode);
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

void Routes::handle(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) {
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

void Routes::route(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) {
  check_host_and_origin(request, options_);
  // A browser sends its preflight without the key.
  if (request.method == "OPTIONS") return exchange->send({.content_type = "text/plain"});
  const std::size_t key_index = request.path == "/health" ? 0 : check_api_key(request, options_);
  const bool takes_post = find_dialect(request.path) != nullptr || request.path == kCountTokensPath;
  if (takes_post && request.method == "POST") return post(request, key_index, exchange);
  if (takes_post) {
    exchange->add_headers({{"Allow", "POST"}});
    throw ApiError(405, request.path + " takes POST");
  }
  if (request.method != "GET") throw no_route(request.method, request.path);
  exchange->send(get(request.path));
}

HttpResponse Routes::get(const std::string& path) const {
  if (path == "/health") return health();
  if (path == "/v1/models" || path.starts_with("/v1/models/")) return {.body = describe_models(path == "/v1/models")};
  if (path == "/metrics") {
    return {.body = metrics_.report(model().generator->stats()), .content_type = "text/plain; version=0.0.4"};
  }
  if (auto file = page_file(path)) return std::move(*file);
  throw no_route("GET", path);
}

HttpResponse Routes::health() const {
  if (!ready_) return {.status = 503, .body = R"({"status":"loading"})", .headers = {{"Retry-After", "1"}}};
  if (model_.generator->failure()) return {.status = 503, .body = R"({"status":"failed"})"};
  return {.body = R"({"status":"ok"})"};
}

void Routes::post(const HttpRequest& request, std::size_t key_index, const std::shared_ptr<Exchange>& exchange) {
  if (const auto encoding = request.header("content-encoding"); !encoding.empty() && encoding != "identity") {
    throw ApiError(415, fmt::format("Content-Encoding {} is not supported; send the body uncompressed", encoding));
  }
  if (const auto failure = model().generator->failure()) {
    throw ApiError(503, "the engine has failed: " + *failure, "engine_failed");
  }
  exchange->read_body([this, exchange, key_index, path = request.path](HttpBody& body, const std::stop_token& gone) {
    // A reply's writer refers to this copy, so the caller holds it for as long as the Generation lives.
    const auto model = std::make_shared<ServedModel>(model_);
    model->cancelled = gone;
    const Generation::Caller caller{
        .exchange = exchange,
        .send_error = [this, exchange, path, model](const ApiError& error) { send_error(path, error, *exchange); },
        .arrival = std::chrono::steady_clock::now()};
    Exchange& client = *exchange;
    try {
      if (!body.share.resize(parsed_bytes(body.text))) throw too_much_in_flight(options_);
      const JsonNode json = parse_request_json(std::move(body.text));
      const Dialect* dialect = find_dialect(path);
      if (dialect == nullptr) {
        return client.post(
            [&client, count = count_message_tokens(Field(json), *model)] { client.send({.body = count}); });
      }
      Job job = read_job(*dialect, Field(json), *model);
      job.prepared.request.cache_scope.insert(0, fmt::format("{}:", key_index));
      client.post([generation = std::make_shared<Generation>(*dialect, std::move(job), caller, *model_.generator,
                                                             metrics_)] { generation->start(); });
    } catch (const std::exception&) {
      if (gone.stop_requested()) return;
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

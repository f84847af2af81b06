#include "server/routes.h"

#include <fmt/chrono.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <charconv>

#include "chat/prompt/images.h"
#include "server/access.h"
#include "server/dialects/reply_json.h"
#include "server/generation.h"
#include "server/page/files.h"

namespace outrider {
namespace {

constexpr std::string_view kModelsPath = "/v1/models";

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
  if (find_model_route("/v1" + path) != nullptr || path == "/models") return "; add /v1 to the client's base URL";
  return path.starts_with("/v1/v1/") ? "; remove /v1 from the client's base URL" : "";
}

ApiError no_route(const std::string& method, const std::string& path) {
  return {404,
          fmt::format("this server does not implement {} {}{}", method, path.substr(0, 200), base_url_advice(path)),
          "not_found"};
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const std::string_view digits = text.substr(i + 1, 2);
    unsigned char byte = 0;
    const bool is_escape = text[i] == '%' && digits.size() == 2 &&
                           std::from_chars(digits.begin(), digits.end(), byte, 16).ptr == digits.end();
    decoded += is_escape ? static_cast<char>(byte) : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

std::string model_in_query(const std::string& query) {
  constexpr std::string_view kKey = "&model=";
  const std::size_t key = ("&" + query).find(kKey);
  if (key == std::string::npos) return {};
  const std::size_t value = key + kKey.size() - 1;
  return percent_decoded(query.substr(value, query.find('&', value) - value));
}

// What a client wrote must neither forge a line of the log, nor steer a terminal, nor fill a disk.
std::string for_log(std::string_view text, std::size_t most_bytes) {
  std::string shown;
  for (const unsigned char byte : text.substr(0, most_bytes)) {
    shown += byte >= ' ' && byte < 0x7F ? std::string(1, static_cast<char>(byte)) : fmt::format("\\x{:02x}", byte);
  }
  return text.size() > most_bytes ? shown + "..." : shown;
}

// The query is left out, since some clients put a key there.
std::string label_of(const HttpRequest& request) {
  return fmt::format("{} {} {}", request.peer, for_log(request.method, 20), for_log(request.path, 100));
}

}  // namespace

Routes::Routes(ServerOptions options, ModelPool& models)
    : options_(std::move(options)), models_(models), started_(unix_seconds()) {}

void Routes::handle(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) {
  try {
    exchange->add_headers(cors_headers(request, options_));
    route(request, exchange);
  } catch (const std::exception&) {
    send_error(request.path, label_of(request), current_api_error(), *exchange);
  }
}

void Routes::refuse(const HttpRequest& request, const ApiError& error, Exchange& exchange) {
  exchange.add_headers(cors_headers(request, options_));
  send_error(request.path, label_of(request), error, exchange);
}

void Routes::route(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) {
  const auto send = [&](HttpResponse response) {
    // Probes and scrapers ask every few seconds, and would bury all else.
    const bool is_poll = request.path == "/health" || request.path == "/metrics";
    spdlog::log(is_poll ? spdlog::level::trace : spdlog::level::info, "{}: {}", label_of(request), response.status);
    exchange->send(std::move(response));
  };
  check_origin(request, options_);
  // A probe may know the server by any name, and learns only whether it is up.
  const bool is_probe = request.path == "/health";
  if (!is_probe) check_host(request, options_);
  // A browser sends its preflight without the key.
  if (request.method == "OPTIONS") return send({.content_type = "text/plain"});
  const std::size_t key_index = is_probe ? 0 : check_api_key(request, options_);
  if (const ModelRoute* found = find_model_route(request.path)) {
    if (request.method == found->method) {
      return read_call(request, {*found, exchange, label_of(request), model_in_query(request.query), key_index});
    }
    exchange->add_headers({{"Allow", std::string(found->method)}});
    throw ApiError(405, fmt::format("{} takes {}", request.path, found->method));
  }
  if (request.method != "GET") throw no_route(request.method, request.path);
  send(get(request.path));
}

HttpResponse Routes::get(const std::string& path) const {
  if (path == "/health") return health();
  if (path == kModelsPath || path.starts_with("/v1/models/")) return {.body = describe_models(path)};
  if (path == "/metrics") {
    return {.body = metrics_.report(models_.statuses()), .content_type = "text/plain; version=0.0.4"};
  }
  if (auto file = page_file(path)) return std::move(*file);
  throw no_route("GET", path);
}

HttpResponse Routes::health() const {
  if (!models_.is_open()) return {.status = 503, .body = R"({"status":"loading"})", .headers = {{"Retry-After", "1"}}};
  if (models_.failure()) return {.status = 503, .body = R"({"status":"failed"})"};
  return {.body = R"({"status":"ok"})"};
}

void Routes::read_call(const HttpRequest& request, const Call& call) {
  if (const auto encoding = request.header("content-encoding"); !encoding.empty() && encoding != "identity") {
    throw ApiError(415, fmt::format("Content-Encoding {} is not supported; send the body uncompressed", encoding));
  }
  models_.check_usable();
  call.exchange->read_body([this, call](HttpBody& body, const std::stop_token& gone) {
    try {
      answer_call(call, body, gone);
    } catch (const std::exception&) {
      if (gone.stop_requested()) return spdlog::info("{}: the client has gone", call.label);
      call.exchange->post([this, call, error = current_api_error()] {
        send_error(call.route.path, call.label, error, *call.exchange);
      });
    }
  });
}

void Routes::answer_call(const Call& call, HttpBody& body, const std::stop_token& gone) {
  const auto arrival = std::chrono::steady_clock::now();
  if (!body.share.resize(parsed_bytes(body.text))) throw too_much_in_flight(options_);
  const JsonNode json = parse_request_json(call.route.method == "GET" ? "{}" : std::move(body.text));
  const Field fields(json);
  const std::string_view name = fields.peek_text("model");
  const std::shared_ptr<const ServedModel> model = models_.acquire(name.empty() ? call.model : name, gone);
  const std::string label = fmt::format("{} to {}", call.label, model->name);
  Exchange& client = *call.exchange;
  if (call.route.dialect == nullptr) {
    std::string reply = call.route.answer(fields, *model);
    spdlog::info("{}: 200", label);
    return client.post([&client, reply = std::move(reply)] { client.send({.body = reply}); });
  }
  // The caller holds the model for as long as the Generation lives, which keeps it loaded for the reply's writer.
  const auto send_refusal = [this, call, model](const ApiError& error) {
    send_error(call.route.path, call.label, error, *call.exchange);
  };
  const Generation::Caller caller{
      .exchange = call.exchange, .send_error = send_refusal, .arrival = arrival, .label = label};
  Job job = read_job(*call.route.dialect, fields, *model);
  job.prepared.request.cache_scope.insert(0, fmt::format("{}:", call.key_index));
  check_images(job.prepared.request, gone);
  client.post([generation = std::make_shared<Generation>(*call.route.dialect, std::move(job), caller, *model->generator,
                                                         metrics_)] { generation->start(); });
}

void Routes::send_error(std::string_view path, const std::string& label, const ApiError& error, Exchange& exchange) {
  metrics_.count_error(error.status);
  spdlog::warn("{}: refused with status {}: {}", label, error.status, for_log(error.what(), 300));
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
std::string Routes::describe_models(const std::string& path) const {
  const auto describe = [this](const ModelStatus& model) {
    Json entry = {{"id", model.name},
                  {"object", "model"},
                  {"type", "model"},
                  {"display_name", model.name},
                  {"created", started_},
                  {"created_at", fmt::format("{:%FT%TZ}", fmt::gmtime(started_))},
                  {"owned_by", "outrider"},
                  {"lifecycle", "active"},
                  {"state", std::string(model.state)}};
    if (const std::optional<int> context = model.context_tokens) {
      entry.update({{"context_length", *context}, {"max_model_len", *context}, {"max_input_tokens", *context - 1}});
    }
    if (model.sees) entry["input_modalities"] = *model.sees ? Json::array({"text", "image"}) : Json::array({"text"});
    if (const std::optional<int> cap = options_.defaults.max_tokens) entry["max_tokens"] = *cap;
    return entry;
  };
  if (path != kModelsPath) return dump(describe(models_.status(percent_decoded(path.substr(kModelsPath.size() + 1)))));
  const std::vector<ModelStatus> models = models_.statuses();
  Json entries = Json::array();
  for (const ModelStatus& model : models) entries.push_back(describe(model));
  return dump({{"object", "list"},
               {"data", entries},
               {"has_more", false},
               {"first_id", models.front().name},
               {"last_id", models.back().name},
               {"models", Json::array()}});
}

}  // namespace outrider

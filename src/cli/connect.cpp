#include "cli/connect.h"

#include <curl/curl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "cli/console.h"
#include "server/api_error.h"
#include "server/request_json.h"

namespace outrider::cli {
namespace {

constexpr const char* kKeyVariable = "OUTRIDER_API_KEY";
constexpr std::size_t kMaxReplyBytes = 1 << 20;
constexpr int kMostTokens = std::numeric_limits<int>::max();

struct Target {
  std::string url;  // without /v1
  std::string key;
  std::string model;
  int context_tokens = 0;
  int output_tokens = 0;
  bool sees = false;
};

std::string server_url(const Arguments& arguments) {
  std::string url = arguments.connect.url;
  if (url.empty()) {
    std::string host = arguments.server.host;
    if (host == "0.0.0.0" || host == "::") host = host == "::" ? "::1" : "127.0.0.1";
    url = fmt::format("{}:{}", host.find(':') == std::string::npos ? host : "[" + host + "]", arguments.server.port);
  }
  url.erase(url.find_last_not_of('/') + 1);
  if (url.ends_with("/v1")) url.resize(url.size() - 3);
  return url.find("://") == std::string::npos ? "http://" + url : url;
}

struct Reply {
  long status = 0;
  JsonNode json;
};

// A POST if there is a body, and then it may wait for a model to load.
Reply ask(const Target& target, const std::string& path, const std::string& body = {}) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(), curl_easy_cleanup);
  CURL* curl = handle.get();
  std::string text;
  const curl_write_callback keep = [](char* bytes, std::size_t, std::size_t size, void* to) {
    return static_cast<std::string*>(to)->append(bytes, size).size() > kMaxReplyBytes ? 0 : size;
  };
  curl_easy_setopt(curl, CURLOPT_URL, (target.url + path).c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, body.empty() ? 10L : 600L);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, keep);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &text);
  if (!body.empty()) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.c_str());
  if (!target.key.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, target.key.c_str());
  }
  if (const CURLcode code = curl_easy_perform(curl); code != CURLE_OK) {
    throw std::runtime_error(fmt::format("no answer from {}: {}; start outrider serve, or give its --port or --url",
                                         target.url, curl_easy_strerror(code)));
  }
  Reply reply;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  if (reply.status == 401) {
    throw std::runtime_error(fmt::format("{} wants {} key; put it in {}, or give --api-key-file", target.url,
                                         target.key.empty() ? "a" : "another", kKeyVariable));
  }
  reply.json = parse_request_json(std::move(text));
  return reply;
}

std::runtime_error refusal(const Target& target, const Reply& reply) {
  return std::runtime_error(fmt::format("{} answered with status {}: {}", target.url, reply.status,
                                        Field(reply.json).peek("error").peek_text("message")));
}

// Leaves the context at 0 for a model that has never been loaded.
void read_model(Target& target) {
  const Reply reply = ask(target, "/v1/models");
  if (reply.status != 200) throw refusal(target, reply);
  std::vector<std::string> names;
  for (const Field& model : Field(reply.json)["data"].items()) {
    names.push_back(model["id"].text());
    if (target.model.empty()) target.model = names.back();
    if (target.model != names.back()) continue;
    if (!model["context_length"]) return;
    target.context_tokens = model["context_length"].integer(1, kMostTokens);
    target.sees = std::ranges::count(model["input_modalities"].items(), "image", &Field::text) > 0;
    // The tools keep this much of the context free, so a small context must not be given the usual 32,000.
    const int cap = model["max_tokens"] ? model["max_tokens"].integer(1, kMostTokens) : kMostTokens;
    target.output_tokens = std::min(std::clamp(target.context_tokens / 8, 1, 32'000), cap);
    return;
  }
  throw std::runtime_error(
      fmt::format("{} has no model {}; it has {}", target.url, target.model, fmt::join(names, ", ")));
}

Target find_target(const Arguments& arguments) {
  const std::vector<std::string>& keys = arguments.server.api_keys;
  Target target{.url = server_url(arguments), .key = keys.empty() ? "" : keys[0], .model = arguments.connect.model};
  try {
    read_model(target);
    if (target.context_tokens > 0) return target;
    note(fmt::format("loading {}, to learn how much context fits", target.model));
    const Reply loaded =
        ask(target, "/v1/messages/count_tokens",
            fmt::format(R"({{"model":{},"messages":[{{"role":"user","content":"Hi"}}]}})", json_string(target.model)));
    read_model(target);
    if (target.context_tokens == 0) throw refusal(target, loaded);
    return target;
  } catch (const ApiError&) {
    throw std::runtime_error(fmt::format("what answers at {} is not an Outrider server", target.url));
  }
}

// The output is meant for eval, and the model's name comes from the server.
std::string shell_word(std::string_view text) {
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? R"('\'')" : std::string(1, c);
  return word + "'";
}

// Settings name the key's variable, so that they can be shown and committed.
std::string shell_key(const Target& target) {
  return target.key.empty() ? "none" : fmt::format(R"("${{{}:?}}")", kKeyVariable);
}

struct ToolSettings {
  std::string text;
  std::string usage;
  int least_context = 0;  // below which the tool's own prompt and reserve leave little room
};

ToolSettings for_claude(const Target& target) {
  std::string text = fmt::format("export ANTHROPIC_BASE_URL={}\nexport ANTHROPIC_AUTH_TOKEN={}\n",
                                 shell_word(target.url), shell_key(target));
  // Side requests and subagents ask for a model by its tier.
  for (const char* tier : {"", "DEFAULT_FABLE_", "DEFAULT_OPUS_", "DEFAULT_SONNET_", "DEFAULT_HAIKU_"}) {
    text += fmt::format("export ANTHROPIC_{}MODEL={}\n", tier, shell_word(target.model));
  }
  text += fmt::format("export CLAUDE_CODE_MAX_CONTEXT_TOKENS={}\nexport CLAUDE_CODE_MAX_OUTPUT_TOKENS={}\n",
                      target.context_tokens, target.output_tokens);
  return {text, "run these lines in the shell that will run claude", 64 << 10};
}

// An inline table, since keys that followed a [table] in the user's file would fall into it.
ToolSettings for_codex(const Target& target) {
  constexpr const char* kText = R"(model = {}
model_provider = "outrider"
model_context_window = {}
model_auto_compact_token_limit = {}
model_providers.outrider = {{ name = "Outrider", base_url = {}, wire_api = "responses"{} }}
)";
  return {fmt::format(kText, json_string(target.model), target.context_tokens,
                      target.context_tokens - target.output_tokens, json_string(target.url + "/v1"),
                      target.key.empty() ? "" : fmt::format(R"(, env_key = "{}")", kKeyVariable)),
          "put these lines at the top of ~/.codex/config.toml, in place of any with the same keys", 32 << 10};
}

ToolSettings for_opencode(const Target& target) {
  constexpr const char* kText = R"({{
  "$schema": "https://opencode.ai/config.json",
  "model": {},
  "provider": {{
    "outrider": {{
      "npm": "@ai-sdk/openai-compatible",
      "name": "Outrider",
      "options": {{"baseURL": {}{}}},
      "models": {{{}: {{"limit": {{"context": {}, "output": {}}}{}}}}}
    }}
  }}
}}
)";
  return {fmt::format(kText, json_string("outrider/" + target.model), json_string(target.url + "/v1"),
                      target.key.empty() ? "" : fmt::format(R"(, "apiKey": "{{env:{}}}")", kKeyVariable),
                      json_string(target.model), target.context_tokens, target.output_tokens,
                      target.sees ? R"(, "modalities": {"input": ["text", "image"], "output": ["text"]})" : ""),
          "save this as opencode.json in your project, or merge it into ~/.config/opencode/opencode.json", 32 << 10};
}

ToolSettings for_aider(const Target& target) {
  constexpr const char* kText = R"({{
  {0}: {{
    "max_input_tokens": {1},
    "max_output_tokens": {2},
    "max_tokens": {2},
    "input_cost_per_token": 0,
    "output_cost_per_token": 0,
    "supports_vision": {3},
    "litellm_provider": "openai",
    "mode": "chat"
  }}
}}
)";
  const std::string model = "openai/" + target.model;
  return {fmt::format(kText, json_string(model), target.context_tokens - target.output_tokens, target.output_tokens,
                      target.sees),
          fmt::format("save this as .aider.model.metadata.json in your project or home, and run: "
                      "OPENAI_API_BASE={} OPENAI_API_KEY={} aider --model {}",
                      shell_word(target.url + "/v1"), shell_key(target), shell_word(model)),
          16 << 10};
}

}  // namespace

void connect(const Arguments& arguments) {
  const Target target = find_target(arguments);
  const auto tool = static_cast<std::size_t>(arguments.connect.tool);
  const ToolSettings settings = std::array{for_claude, for_codex, for_opencode, for_aider}.at(tool)(target);
  print(stdout, settings.text);
  note(settings.usage);
  if (!target.key.empty()) note(fmt::format("the settings read the key from the variable {}", kKeyVariable));
  if (target.context_tokens < settings.least_context) {
    note(fmt::format("a context of {} tokens is small for {}; serve with --ctx {}k or more if that fits",
                     target.context_tokens, kClientNames.at(tool), settings.least_context >> 10));
  }
}

}  // namespace outrider::cli

#include "server/access.h"

#include <arpa/inet.h>

#include <algorithm>
#include <boost/beast/core/detail/base64.hpp>

namespace outrider {
namespace {

bool same_ignoring_case(std::string_view a, std::string_view b) {
  return std::ranges::equal(a, b, [](unsigned char x, unsigned char y) { return std::tolower(x) == std::tolower(y); });
}

std::string host_name(std::string_view host) {
  if (host.starts_with('[')) return std::string(host.substr(1, host.find(']') - 1));
  return std::string(host.substr(0, host.find(':')));
}

// Only a name can be made to point here by someone else, so any address will do.
bool host_allowed(const std::string& name, const ServerOptions& options) {
  in6_addr address{};
  return inet_pton(AF_INET, name.c_str(), &address) == 1 || inet_pton(AF_INET6, name.c_str(), &address) == 1 ||
         same_ignoring_case(name, "localhost") || same_ignoring_case(name, options.host) ||
         std::ranges::any_of(options.allowed_hosts, [&](const std::string& allowed) {
           return allowed == "*" || same_ignoring_case(host_name(allowed), name);
         });
}

bool origin_allowed(std::string_view origin, const ServerOptions& options) {
  return std::ranges::any_of(options.allowed_origins, [&](std::string_view allowed) {
    if (allowed.ends_with('/')) allowed.remove_suffix(1);
    return allowed == "*" || same_ignoring_case(allowed, origin);
  });
}

// Takes the same time wherever the first difference lies.
bool is_key(std::string_view given, std::string_view key) {
  unsigned difference = given.size() == key.size() ? 0 : 1;
  for (std::size_t i = 0; i < given.size(); ++i) difference |= static_cast<unsigned>(given[i] ^ key[i % key.size()]);
  return difference == 0;
}

// A bearer token, or the password that a browser asked its user for.
std::string authorization_secret(std::string_view header) {
  namespace base64 = boost::beast::detail::base64;
  const std::string_view scheme = header.substr(0, header.find(' '));
  header.remove_prefix(std::min(header.find_first_not_of(' ', scheme.size()), header.size()));
  if (same_ignoring_case(scheme, "bearer")) return std::string(header);
  if (!same_ignoring_case(scheme, "basic")) return {};
  std::string pair(header.size(), '\0');
  pair.resize(base64::decode(pair.data(), header.data(), header.size()).first);
  return pair.substr(pair.find(':') + 1);
}

}  // namespace

void check_host(const HttpRequest& request, const ServerOptions& options) {
  const std::string host(request.header("host"));
  if (!host.empty() && !host_allowed(host_name(host), options)) {
    throw ApiError(403, "this server does not answer to the name " + host_name(host) + "; add it with --allow-host");
  }
}

void check_origin(const HttpRequest& request, const ServerOptions& options) {
  const std::string host(request.header("host"));
  const std::string origin(request.header("origin"));
  const bool own = same_ignoring_case(origin, "http://" + host) || same_ignoring_case(origin, "https://" + host);
  if (!origin.empty() && !own && !origin_allowed(origin, options)) {
    throw ApiError(403, "pages from " + origin + " may not call this server; add it with --allow-origin");
  }
}

std::size_t check_api_key(const HttpRequest& request, const ServerOptions& options) {
  const std::vector<std::string>& keys = options.api_keys;
  if (keys.empty()) return 0;
  for (const std::string& given :
       {std::string(request.header("x-api-key")), authorization_secret(request.header("authorization"))}) {
    const auto found = std::ranges::find_if(keys, [&](const std::string& key) { return is_key(given, key); });
    if (found != keys.end()) return found - keys.begin();
  }
  throw ApiError(401, "the API key is missing or wrong; send it as a bearer token or in x-api-key", "invalid_api_key");
}

HttpHeaders cors_headers(const HttpRequest& request, const ServerOptions& options) {
  const std::string_view origin = request.header("origin");
  if (origin.empty() || !origin_allowed(origin, options)) return {};
  HttpHeaders headers{{"Access-Control-Allow-Origin", std::string(origin)}, {"Vary", "Origin"}};
  if (request.method == "OPTIONS") {
    headers.emplace_back("Access-Control-Allow-Methods", "GET, POST");
    headers.emplace_back("Access-Control-Allow-Headers", request.header("access-control-request-headers"));
    headers.emplace_back("Access-Control-Max-Age", "600");
  }
  return headers;
}

}  // namespace outrider

// Who may call. A web page that the user visits can reach a local port, by its own origin or by rebinding its name.
#pragma once

#include "server/http.h"

namespace outrider {

// Each throws a 403 unless its header is this server's own or was allowed.
void check_host(const HttpRequest& request, const ServerOptions& options);
void check_origin(const HttpRequest& request, const ServerOptions& options);
// Gives the index of the key that the request carries, or 0 if the server has none. Otherwise it throws a 401.
std::size_t check_api_key(const HttpRequest& request, const ServerOptions& options);
// Empty unless the request comes from an origin that was allowed.
HttpHeaders cors_headers(const HttpRequest& request, const ServerOptions& options);

}  // namespace outrider

// The routes that need a model. Routes finds the one that a request names, loads it if need be, and keeps it loaded.
#pragma once

#include <string>
#include <string_view>

#include "server/dialects/dialect.h"

namespace outrider {

struct ModelRoute {
  std::string_view method;
  std::string_view path;
  const Dialect* dialect = nullptr;  // of a route that generates
  // Any other route gives its JSON at once, on the request's own thread. The body of a GET is an empty object.
  std::string (*answer)(const Field& body, const ServedModel& model) = nullptr;
};

// Null if there is none.
const ModelRoute* find_model_route(std::string_view path);

}  // namespace outrider

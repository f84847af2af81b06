// The chat page's files, which the build puts into the program.
#pragma once

#include <optional>
#include <string_view>

#include "server/http.h"

namespace outrider {

// The reply to a GET of `path`, if that is one of the page's files.
std::optional<HttpResponse> page_file(std::string_view path);

}  // namespace outrider

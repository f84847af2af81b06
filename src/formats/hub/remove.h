// Finds and deletes downloaded models. No server is asked, and nothing outside the hubs' caches is touched.
#pragma once

#include <cstdint>
#include <string>

#include "formats/hub/resolve.h"

namespace outrider::hub {

// Takes a name of cached_models(), or any other name on a hub that can mean only one of them. Throws a line that lists
// the choices otherwise.
CachedModel find_downloaded(const std::string& model);

struct Removal {
  std::string name;
  std::uintmax_t bytes = 0;  // that are free now
};

// Leaves the files that another model needs, and those that are no part of this one.
Removal remove_model(const std::string& model);

}  // namespace outrider::hub

// The commands' side of the model hubs.
#pragma once

#include <string>

#include "formats/hub/resolve.h"

namespace outrider::cli {

// Downloads what is missing, showing progress.
hub::LocalModel fetch_model(const std::string& model, const hub::FetchOptions& options = {});

// Prints the downloaded models, one a line.
void list_models();

// Deletes a downloaded model, and says what that freed.
void remove_model(const std::string& model);

}  // namespace outrider::cli

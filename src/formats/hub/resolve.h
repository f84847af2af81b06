// From a model's name as a user types it to files on this machine.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "formats/hub/hub_model.h"
#include "formats/hub/reporter.h"

namespace outrider::hub {

struct LocalModel {
  std::string name;            // short, for clients and logs
  std::filesystem::path path;  // a GGUF file or a safetensors folder
};

// `model` is a file, a folder with an optional :selector, or what parse_hub_name() reads. What exists here wins, and
// hub_model() gives the rest. Files that lie in a hub's cache are verified however they are named.
LocalModel resolve_model(const std::string& model, const Reporter& reporter, const FetchOptions& options = {});

struct CachedModel {
  std::string name;  // for resolve_model()
  std::uintmax_t bytes = 0;
  std::filesystem::path path;      // empty for what is only partly downloaded
  std::vector<std::string> files;  // in its snapshot
};

// What the caches of all hubs hold. Asks no server.
std::vector<CachedModel> cached_models();

}  // namespace outrider::hub

// A model of a hub: updated as far as the hub allows, or else taken from the cache.
#pragma once

#include <filesystem>
#include <functional>

#include "formats/hub/file_choice.h"
#include "formats/hub/hub_name.h"
#include "formats/hub/reporter.h"

namespace outrider::hub {

struct FetchOptions {
  Role role = Role::Target;
  // Called before any weights are downloaded, with a copy of the model whose weights are zeros. It throws to refuse.
  std::function<void(const std::filesystem::path& stand_in)> check;
  // Reads every cached file to verify it, also one that has not been written since the last time.
  bool rehash = false;
  bool tower = true;  // a GGUF model comes with its mmproj file
};

// Gives the path to load. Whatever stops an update, a whole and undamaged copy in the cache is used, with a note.
std::filesystem::path hub_model(const HubName& name, const Reporter& reporter, const FetchOptions& options);

// Throws if the model at this path lies in a hub's cache, and is damaged.
void verify_if_cached(const std::filesystem::path& model, const Reporter& reporter, const FetchOptions& options);

}  // namespace outrider::hub

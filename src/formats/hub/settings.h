#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace outrider::hub {

// ModelScope's Chinese and international sites have separate accounts and repositories.
enum class Site : std::uint8_t { HuggingFace, ModelScopeCn, ModelScopeAi };
inline constexpr std::array kSites{Site::HuggingFace, Site::ModelScopeCn, Site::ModelScopeAi};

// What stands before owner/name in the name of a model there.
std::string_view name_prefix(Site site);
std::string_view default_revision(Site site);

struct Settings {
  Site site = Site::HuggingFace;
  std::string endpoint;  // with no slash at its end
  std::string token;     // empty sends none
  std::filesystem::path cache;
  std::string offline_because;  // the variable that forbids asking the hub, if one does
  std::chrono::seconds stall_timeout{30};
  std::optional<std::chrono::seconds> listing_timeout;
  std::filesystem::path certificates;  // a file or folder of authorities to trust; the system's if empty
  bool may_link = true;
  bool shows_progress = true;
};

// Reads the variables of the site's own tools, so that Outrider and they agree.
Settings settings_from_environment(Site site);

std::filesystem::path user_cache_folder();

}  // namespace outrider::hub

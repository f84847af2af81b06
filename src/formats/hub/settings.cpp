#include "formats/hub/settings.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

std::string variable(const char* name, const std::string& fallback = {}) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

// A service file or a quoted assignment leaves ~, $NAME and ${NAME} unexpanded. A name that is not set stays as it is.
fs::path path_variable(const char* name, const fs::path& fallback) {
  constexpr const char* kNameCharacters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
  std::string value = variable(name);
  for (std::size_t at = 0; (at = value.find('$', at)) != std::string::npos;) {
    const bool has_braces = value[at + 1] == '{';
    const std::size_t begin = at + (has_braces ? 2 : 1);
    const std::size_t end = std::min(value.find_first_not_of(kNameCharacters, begin), value.size());
    const char* content = std::getenv(value.substr(begin, end - begin).c_str());
    if (content == nullptr || (has_braces && value[end] != '}')) {
      ++at;
      continue;
    }
    value.replace(at, end - at + (has_braces ? 1 : 0), content);
    at += std::strlen(content);
  }
  if (value.empty()) value = fallback;
  return value == "~" || value.starts_with("~/") ? variable("HOME", ".") + value.substr(1) : value;
}

std::string first_word(std::istream&& text) {
  std::string word;
  text >> word;
  return word.starts_with("\xEF\xBB\xBF") ? word.substr(3) : word;
}

bool is_on(const char* name) {
  const std::string value = variable(name);
  return std::ranges::any_of(std::array{"1", "on", "yes", "true"},
                             [&](const char* word) { return strcasecmp(word, value.c_str()) == 0; });
}

std::optional<std::chrono::seconds> seconds_variable(const char* name) {
  constexpr long kDay = 86'400;  // libcurl counts milliseconds in an int
  long seconds = 0;
  std::istringstream(variable(name)) >> seconds;
  if (seconds <= 0) return std::nullopt;
  return std::chrono::seconds(std::min(seconds, kDay));
}

Settings hugging_face_settings() {
  const fs::path home = path_variable("HF_HOME", user_cache_folder() / "huggingface");
  std::string token = first_word(std::istringstream(variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN"))));
  if (token.empty()) token = first_word(std::ifstream(path_variable("HF_TOKEN_PATH", home / "token")));
  return {.endpoint = variable("HF_ENDPOINT", "https://huggingface.co"),
          .token = is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") ? "" : token,
          .cache = path_variable("HF_HUB_CACHE", path_variable("HUGGINGFACE_HUB_CACHE", home / "hub"))};
}

// ModelScope's own cache has no commits, so an update could not replace a model whole. Ours lies beside it.
Settings modelscope_settings(Site site) {
  return {.site = site,
          .endpoint = variable("MODELSCOPE_ENDPOINT",
                               site == Site::ModelScopeCn ? "https://modelscope.cn" : "https://www.modelscope.ai"),
          .token = first_word(std::istringstream(variable("MODELSCOPE_API_TOKEN"))),
          .cache = path_variable("MODELSCOPE_CACHE", "~/.cache/modelscope") / "outrider" / name_prefix(site)};
}

}  // namespace

fs::path user_cache_folder() { return path_variable("XDG_CACHE_HOME", "~/.cache"); }

std::string_view name_prefix(Site site) {
  if (site == Site::HuggingFace) return "";
  return site == Site::ModelScopeCn ? "modelscope.cn/" : "modelscope.ai/";
}

std::string_view default_revision(Site site) { return site == Site::HuggingFace ? "main" : "master"; }

Settings settings_from_environment(Site site) {
  Settings settings = site == Site::HuggingFace ? hugging_face_settings() : modelscope_settings(site);
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  const char* offline = variable("HF_HUB_OFFLINE").empty() ? "TRANSFORMERS_OFFLINE" : "HF_HUB_OFFLINE";
  if (is_on(offline)) settings.offline_because = offline;
  settings.stall_timeout = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT").value_or(settings.stall_timeout);
  settings.listing_timeout = seconds_variable("HF_HUB_ETAG_TIMEOUT");
  for (const char* name : {"SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}) {
    std::error_code absent;
    if (settings.certificates.empty() && fs::exists(variable(name), absent)) settings.certificates = variable(name);
  }
  settings.may_link = !is_on("HF_HUB_DISABLE_SYMLINKS");
  settings.shows_progress = !is_on("HF_HUB_DISABLE_PROGRESS_BARS");
  return settings;
}

}  // namespace outrider::hub

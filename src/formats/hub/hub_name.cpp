#include "formats/hub/hub_name.h"

#include <algorithm>
#include <cctype>

#include "formats/hub/transfer.h"

namespace outrider::hub {
namespace {

// Removes the text up to the first separator, and the separator, and returns the former.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

bool take_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// "--" is left to the cache, which writes it for the slash.
bool is_name(std::string_view part) {
  return !part.empty() && part.front() != '.' && part.find("--") == std::string_view::npos &&
         std::ranges::all_of(part, [](unsigned char c) { return std::isalnum(c) || c == '-' || c == '_' || c == '.'; });
}

std::optional<Site> take_site(std::string_view& text, std::string_view endpoint) {
  if (take_prefix(text, std::string(endpoint) + "/")) return Site::HuggingFace;
  std::string_view rest = text;
  if (!take_prefix(rest, "https://")) take_prefix(rest, "http://");
  take_prefix(rest, "www.");
  std::optional<Site> site;
  if (take_prefix(rest, "huggingface.co/") || take_prefix(rest, "hf.co/")) site = Site::HuggingFace;
  for (const Site other : {Site::ModelScopeCn, Site::ModelScopeAi}) {
    if (site || !take_prefix(rest, name_prefix(other))) continue;
    site = other;
    take_prefix(rest, "models/");
  }
  if (site) text = rest;
  return site;
}

// A revision ends at a slash, unless it is one of the hub's own refs, such as refs/pr/1.
std::string take_revision(std::string_view& path) {
  std::string revision;
  for (const char* prefix : {"refs/pr/", "refs/convert/"}) {
    if (revision.empty() && take_prefix(path, prefix)) revision = prefix;
  }
  return revision + unescape(take(path, '/'));
}

// Reads what follows the repository in an address.
bool read_page(std::string_view path, HubName& name) {
  if (name.site != Site::HuggingFace && (path == "files" || path == "summary")) return true;
  const bool is_view = name.site != Site::HuggingFace && take_prefix(path, "file/view/");
  const std::string_view page = is_view ? "blob" : take(path, '/');
  if (page != "tree" && page != "blob" && page != "resolve" && page != "raw" && page != "blame") return false;
  name.revision = take_revision(path);
  // The address of a config or a safetensors file stands for the whole repository.
  if (page == "tree" || path.ends_with(".gguf")) name.selector = unescape(path);
  return true;
}

// Reads [models/]owner/name[@revision][/path], which follows hf:// in huggingface_hub's addresses.
bool read_uri(std::string_view text, HubName& name) {
  for (const char* other_kind : {"datasets/", "spaces/", "buckets/", "kernels/"}) {
    if (text.starts_with(other_kind)) return false;
  }
  take_prefix(text, "models/");
  const std::string_view owner = take(text, '/');
  const std::size_t end = std::min(text.find_first_of("@/"), text.size());
  if (!is_name(owner) || !is_name(text.substr(0, end))) return false;
  name.repo = std::string(owner) + "/" + std::string(text.substr(0, end));
  text.remove_prefix(end);
  if (take_prefix(text, "@")) {
    name.revision = take_revision(text);
  } else if (take_prefix(text, "/") && read_page(text, name)) {
    return true;
  }
  const bool is_whole =
      text.find('/') == std::string_view::npos && (text.ends_with(".json") || text.ends_with(".safetensors"));
  if (!text.empty() && !is_whole) name.selector = text;
  return true;
}

}  // namespace

std::string HubName::text() const {
  return std::string(name_prefix(site)) + repo + (revision == default_revision(site) ? "" : "@" + revision) +
         (selector.empty() ? "" : ":" + selector);
}

std::optional<HubName> parse_hub_name(std::string_view text, std::string_view endpoint) {
  const bool is_uri = take_prefix(text, "hf://");
  const std::optional<Site> site = is_uri ? Site::HuggingFace : take_site(text, endpoint);
  if (site) text = text.substr(0, text.find_first_of("?#"));
  while (text.ends_with('/')) text.remove_suffix(1);

  HubName name{.site = site.value_or(Site::HuggingFace)};
  std::string_view place = take(text, ':');
  name.selector = text;
  if (is_uri) return read_uri(place, name) && is_contained_path(name.revision) ? std::optional(name) : std::nullopt;
  std::string_view path = take(place, '@');
  name.revision = place.empty() ? default_revision(name.site) : place;
  const std::string_view owner = take(path, '/');
  const std::string_view repo = take(path, '/');
  if (!is_name(owner) || !is_name(repo)) return std::nullopt;
  name.repo = std::string(owner) + "/" + std::string(repo);

  if (!path.empty() && !(site && read_page(path, name))) return std::nullopt;
  if (!is_contained_path(name.revision)) return std::nullopt;
  return name;
}

bool is_contained_path(std::string_view path) {
  if (path.empty() || std::ranges::any_of(path, [](unsigned char c) { return c < ' '; })) return false;
  while (!path.empty()) {
    const std::string_view part = take(path, '/');
    if (part.empty() || part == "." || part == "..") return false;
  }
  return true;
}

}  // namespace outrider::hub

#include "formats/hub/client.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "formats/hub/digest.h"

namespace outrider::hub {
namespace {

constexpr std::size_t kMaxPageBytes = std::size_t{16} << 20;
constexpr int kMaxPages = 100;
constexpr std::size_t kModelScopeListingCap = 3000;  // where it cuts a listing off without saying so

// With a whole copy in the cache, a hub that fails must not hold up the start.
constexpr std::chrono::seconds kListingTimeoutIfCached{5};
constexpr Patience kListingPatienceIfCached{.retries = 0};
constexpr Patience kFilePatienceIfCached{.retries = 2, .longest_wait = std::chrono::seconds(10)};

RemoteFile read_entry(const nlohmann::json& entry) {
  const bool is_large = entry.contains("lfs");
  RemoteFile file{
      .path = entry.at("path"), .size = entry.at("size"), .digest = (is_large ? entry["lfs"] : entry).at("oid")};
  if (!is_digest(file.digest, is_large ? kSha256Digits : kSha1Digits)) file.digest.clear();
  return file;
}

const char* token_variable(Site site) { return site == Site::HuggingFace ? "HF_TOKEN" : "MODELSCOPE_API_TOKEN"; }

std::runtime_error gated(const Settings& settings, const std::string& repo) {
  return std::runtime_error(
      fmt::format("{0} is gated: accept its terms at {1}/{0} and set HF_TOKEN", repo, settings.endpoint));
}

}  // namespace

Client::Client(Settings settings, HubName name, bool has_fallback, const Reporter& reporter)
    : settings_(std::move(settings)), name_(std::move(name)), has_fallback_(has_fallback), reporter_(reporter) {
  try {
    settings_.site == Site::HuggingFace ? list_hugging_face() : list_modelscope();
  } catch (const nlohmann::json::exception&) {
    throw not_a_hub();
  }
  std::erase_if(files_, [](const RemoteFile& file) { return !is_contained_path(file.path); });
}

void Client::list_hugging_face() {
  const std::string api = fmt::format("{}/api/models/{}", settings_.endpoint, name_.repo);
  std::string body;
  get_page(fmt::format("{}/revision/{}", api, escape(name_.revision)), body);
  commit_ = nlohmann::json::parse(body).at("sha");
  if (!is_digest(commit_, kSha1Digits)) throw not_a_hub();

  // Not by the commit, which a caching mirror may be unable to list. The digests catch a push in between.
  std::string url = fmt::format("{}/tree/{}?recursive=true", api, escape(name_.revision));
  for (int page = 0; !url.empty(); ++page) {
    if (page == kMaxPages) throw std::runtime_error(fmt::format("{} has too many files to list", name_.repo));
    url = get_page(url, body);
    for (const nlohmann::json& entry : nlohmann::json::parse(body)) {
      if (entry.at("type") == "file") files_.push_back(read_entry(entry));
    }
  }
}

void Client::list_modelscope() {
  std::string body;
  get_page(fmt::format("{}/api/v1/models/{}/repo/files?Revision={}&Recursive=True", settings_.endpoint, name_.repo,
                       escape(name_.revision)),
           body);
  const nlohmann::json entries = nlohmann::json::parse(body).at("Data").at("Files");
  if (entries.empty()) throw std::runtime_error(fmt::format("{} has no files at {}", name_.repo, name_.revision));
  if (entries.size() >= kModelScopeListingCap) {
    throw std::runtime_error(fmt::format("{} has too many files to list", name_.repo));
  }
  std::set<std::string> contents;
  for (const nlohmann::json& entry : entries) {
    if (entry.at("Type") == "tree") continue;
    RemoteFile file{.path = entry.at("Path"), .size = entry.at("Size"), .digest = entry.value("Sha256", "")};
    if (!is_digest(file.digest, kSha256Digits)) file.digest.clear();
    contents.insert(file.digest + file.path);
    files_.push_back(std::move(file));
  }
  // The listing names no commit, so its own digest stands for one.
  commit_ = sha1_of(fmt::format("{}", fmt::join(contents, "\n")));
}

std::runtime_error Client::not_a_hub() const {
  return std::runtime_error(fmt::format("{} does not answer like a {} hub", settings_.endpoint,
                                        settings_.site == Site::HuggingFace ? "Hugging Face" : "ModelScope"));
}

std::vector<std::string> Client::paths() const {
  std::vector<std::string> paths(files_.size());
  std::ranges::transform(files_, paths.begin(), &RemoteFile::path);
  return paths;
}

const RemoteFile& Client::file(const std::string& path) const {
  const auto found = std::ranges::find(files_, path, &RemoteFile::path);
  if (found == files_.end()) throw std::runtime_error(fmt::format("{} lacks the file {}", name_.repo, path));
  if (found->digest.empty()) {
    if (settings_.site == Site::HuggingFace) throw gated(settings_, name_.repo);
    throw std::runtime_error(fmt::format("{} lists no checksum for {}", settings_.endpoint, path));
  }
  return *found;
}

std::string Client::address_of(const RemoteFile& file) const {
  if (settings_.site != Site::HuggingFace) {
    return fmt::format("{}/api/v1/models/{}/repo?Revision={}&FilePath={}", settings_.endpoint, name_.repo,
                       escape(name_.revision), escape(file.path));
  }
  std::string url = fmt::format("{}/{}/resolve/{}", settings_.endpoint, name_.repo, commit_);
  for (const std::filesystem::path& part : std::filesystem::path(file.path)) url += "/" + escape(part.native());
  return url;
}

void Client::read(const RemoteFile& file, ByteRange range, const BodySink& sink) {
  Retries retries(has_fallback_ ? kFilePatienceIfCached : Patience{}, file.path, reporter_);
  const std::uint64_t end = range.end.value_or(file.size);
  std::uint64_t furthest = range.begin;
  const BodySink receive = [&](std::uint64_t offset, std::string_view bytes) {
    if (offset + bytes.size() > file.size) {
      throw std::runtime_error(
          fmt::format("the hub sends more of {} than the {} bytes it lists", file.path, file.size));
    }
    sink(offset, bytes);
    range.begin = offset + bytes.size();
    if (range.begin > furthest) retries.note_progress();
    furthest = std::max(furthest, range.begin);
  };
  while (range.begin < end) {
    try {
      ask(address_of(file), settings_.stall_timeout, range, receive);
      if (range.begin < end) throw TransientError("the reply ended early");
    } catch (const TransientError& error) {
      if (range.begin < end && !retries.wait_after(error)) throw;
    }
  }
}

std::string Client::get_page(const std::string& url, std::string& body) {
  const auto timeout =
      settings_.listing_timeout.value_or(has_fallback_ ? kListingTimeoutIfCached : settings_.stall_timeout);
  Retries retries(has_fallback_ ? kListingPatienceIfCached : Patience{}, "the listing of " + name_.repo, reporter_);
  for (bool is_first = true;; is_first = false) {
    try {
      body.clear();
      const auto receive = [&](std::uint64_t, std::string_view bytes) {
        body += bytes;
        if (body.size() > kMaxPageBytes) throw std::runtime_error(fmt::format("{} answers with over 16 MiB", url));
      };
      return ask(url, timeout, {}, receive).next_page;
    } catch (const TransientError& error) {
      // A machine that has no network should hear so soon.
      if ((error.is_unreachable && !is_first && commit_.empty()) || !retries.wait_after(error)) throw;
    }
  }
}

Reply Client::ask(const std::string& url, std::chrono::seconds timeout, ByteRange range, const BodySink& sink) {
  Settings settings = settings_;
  settings.stall_timeout = timeout;
  Reply reply = get(settings, url, range, sink);
  // The hub refuses a token that has expired or lacks a right, even for a model that needs none.
  if ((reply.status == 401 || reply.status == 403) && !settings.token.empty()) {
    settings.token.clear();
    if (Reply anonymous = get(settings, url, range, sink); anonymous.succeeded()) {
      reporter_.note(fmt::format("{} refuses your token (HTTP {}), which may have expired; going on without it",
                                 settings_.endpoint, reply.status));
      settings_.token.clear();
      return anonymous;
    }
  }
  check(reply);
  return reply;
}

void Client::check(const Reply& reply) const {
  if (reply.succeeded()) return;
  if (reply.error_code == "GatedRepo") throw gated(settings_, name_.repo);
  if (reply.error_code == "RevisionNotFound") {
    throw std::runtime_error(fmt::format("{} has no revision {}", name_.repo, name_.revision));
  }
  // The hub answers 401 for a repository that does not exist, so as not to reveal private ones.
  if (reply.status == 401 || reply.status == 404) {
    throw std::runtime_error(fmt::format(
        "{} is neither a file here nor a model on {} (HTTP {}); {}", name_.repo, settings_.endpoint, reply.status,
        settings_.token.empty() ? fmt::format("if it is private, set {}", token_variable(settings_.site))
                                : "if it is there, check your token"));
  }
  throw std::runtime_error(fmt::format("{} refuses {} (HTTP {})", settings_.endpoint, name_.repo, reply.status));
}

}  // namespace outrider::hub

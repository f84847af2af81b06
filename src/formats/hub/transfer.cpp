#include "formats/hub/transfer.h"

#include <curl/curl.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <ctime>
#include <exception>
#include <memory>

namespace outrider::hub {
namespace {

using CurlText = std::unique_ptr<char, decltype(&curl_free)>;

long status_of(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

std::string header(CURL* curl, const char* name) {
  curl_header* found = nullptr;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK ? found->value : "";
}

std::string next_page(std::string_view link) {
  const std::size_t end = link.rfind('>', link.find("rel=\"next\""));
  const std::size_t begin = link.rfind('<', end);
  if (link.find("rel=\"next\"") == std::string_view::npos || begin >= end) return {};
  return std::string(link.substr(begin + 1, end - begin - 1));
}

std::optional<std::chrono::seconds> seconds_in(std::string_view text) {
  std::uint32_t seconds = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), seconds).ec != std::errc()) return std::nullopt;
  return std::chrono::seconds(seconds);
}

// Hugging Face says when an exhausted limit ends as `RateLimit: "api";r=0;t=55`. Retry-After has seconds or a date.
std::optional<std::chrono::seconds> asked_wait(CURL* curl) {
  constexpr std::string_view kExhausted = ";r=0;t=";
  std::string limit = header(curl, "RateLimit");
  std::erase(limit, ' ');
  if (const std::size_t at = limit.find(kExhausted); at != std::string::npos) {
    if (const auto rest = seconds_in(limit.substr(at + kExhausted.size()))) return *rest + std::chrono::seconds(1);
  }
  const std::string after = header(curl, "Retry-After");
  if (const auto seconds = seconds_in(after)) return seconds;
  const std::time_t date = curl_getdate(after.c_str(), nullptr);
  if (date < 0) return std::nullopt;
  return std::chrono::seconds(std::max<std::time_t>(date - std::time(nullptr), 0));
}

struct Body {
  CURL* curl;
  const BodySink& sink;
  ByteRange range;
  std::uint64_t received = 0;
  bool is_cut = false;         // at the range's end, since the server sends more
  std::exception_ptr failure;  // must not unwind through libcurl
};

std::size_t on_body(char* data, std::size_t /*always_one*/, std::size_t size, Body* body) {
  const long status = status_of(body->curl);
  if (status != 200 && status != 206) return size;
  const std::uint64_t offset = (status == 206 ? body->range.begin : 0) + body->received;
  const std::size_t wanted = body->range.end ? std::min<std::uint64_t>(size, *body->range.end - offset) : size;
  try {
    body->sink(offset, {data, wanted});
  } catch (...) {
    body->failure = std::current_exception();
    return 0;
  }
  body->received += wanted;
  body->is_cut = wanted < size;
  return wanted;
}

}  // namespace

Reply get(const Settings& settings, const std::string& url, ByteRange range, const BodySink& sink) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(), curl_easy_cleanup);
  CURL* curl = handle.get();
  if (curl == nullptr) throw std::runtime_error("libcurl did not start");

  Body body{.curl = curl, .sink = sink, .range = range};
  std::array<char, CURL_ERROR_SIZE> error{};
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "outrider");
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR, url.starts_with("https:") ? "https" : "http,https");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, std::min<long>(10, settings.stall_timeout.count()));
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, static_cast<long>(settings.stall_timeout.count()));
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, static_cast<long>(CURL_MAX_READ_SIZE));
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, error.data());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &body);
  if (range.begin > 0 || range.end) {
    const std::string last = range.end ? std::to_string(*range.end - 1) : "";
    curl_easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-{}", range.begin, last).c_str());
  }
  if (!settings.certificates.empty()) {
    const bool is_folder = std::filesystem::is_directory(settings.certificates);
    curl_easy_setopt(curl, is_folder ? CURLOPT_CAPATH : CURLOPT_CAINFO, settings.certificates.c_str());
  }
  // libcurl keeps credentials given in these ways from any other origin that a redirect names.
  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> cookie(
      curl_slist_append(nullptr, ("Cookie: m_session_id=" + settings.token).c_str()), curl_slist_free_all);
  if (!settings.token.empty() && url.starts_with(settings.endpoint + "/")) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
    if (settings.site != Site::HuggingFace) curl_easy_setopt(curl, CURLOPT_HTTPHEADER, cookie.get());
  }

  const CURLcode result = curl_easy_perform(curl);
  if (body.failure) std::rethrow_exception(body.failure);
  const long status = status_of(curl);
  if (result != CURLE_OK && !body.is_cut) {
    curl_off_t microseconds_to_connect = 0;
    curl_easy_getinfo(curl, url.starts_with("https:") ? CURLINFO_APPCONNECT_TIME_T : CURLINFO_CONNECT_TIME_T,
                      &microseconds_to_connect);
    throw TransientError(fmt::format("no complete answer from {}: {}", settings.endpoint,
                                     error[0] != '\0' ? error.data() : curl_easy_strerror(result)),
                         std::nullopt, microseconds_to_connect == 0);
  }
  if (status == 408 || status == 429 || status >= 500) {
    const std::optional<std::chrono::seconds> wait = asked_wait(curl);
    const bool is_long = wait > std::chrono::seconds(10);
    throw TransientError(fmt::format("{} is busy or down (HTTP {}){}", settings.endpoint, status,
                                     is_long ? fmt::format(" and asks for a pause of {} s", wait->count()) : ""),
                         wait);
  }
  return {.status = status, .error_code = header(curl, "X-Error-Code"), .next_page = next_page(header(curl, "Link"))};
}

std::string escape(std::string_view text) {
  return CurlText(curl_easy_escape(nullptr, std::string(text).c_str(), 0), curl_free).get();
}

std::string unescape(std::string_view text) {
  return CurlText(curl_easy_unescape(nullptr, std::string(text).c_str(), 0, nullptr), curl_free).get();
}

}  // namespace outrider::hub

#include "formats/hub/retries.h"

#include <fmt/format.h>

#include <algorithm>
#include <thread>
#include <utility>

namespace outrider::hub {

Retries::Retries(Patience patience, std::string subject, const Reporter& reporter)
    : patience_(patience), subject_(std::move(subject)), reporter_(reporter) {}

bool Retries::wait_after(const TransientError& error) {
  const std::chrono::seconds backoff(failures_ < 0 ? 0 : 1 << std::min(failures_, 3));
  const std::chrono::seconds wait = error.asked_wait.value_or(backoff);
  if (++failures_ > patience_.retries || wait > patience_.longest_wait) return false;
  if (wait.count() > 0) {
    reporter_.note(fmt::format("downloading {}: {}; trying again in {} s", subject_, error.what(), wait.count()));
  }
  std::this_thread::sleep_for(wait);
  return true;
}

}  // namespace outrider::hub

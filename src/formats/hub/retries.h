#pragma once

#include <chrono>
#include <string>

#include "formats/hub/reporter.h"
#include "formats/hub/transfer.h"

namespace outrider::hub {

// How long a hub that fails is worth waiting for.
struct Patience {
  int retries = 5;
  std::chrono::seconds longest_wait{600};  // twice the window of Hugging Face's rate limits
};

// Waits between the tries of one request: as long as the server asks, or else for 1, 2, 4, 8 and 8 s.
class Retries {
 public:
  Retries(Patience patience, std::string subject, const Reporter& reporter);

  // Returns false at once if the request should be given up.
  [[nodiscard]] bool wait_after(const TransientError& error);
  // Bytes have arrived, so the next failure starts a new series, with no wait.
  void note_progress() { failures_ = -1; }

 private:
  Patience patience_;
  std::string subject_;
  const Reporter& reporter_;
  int failures_ = 0;
};

}  // namespace outrider::hub

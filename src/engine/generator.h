#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "engine/request.h"
#include "spec/planner/decile.h"

namespace outrider {

using RequestId = std::uint64_t;

class QueueFull : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class PromptTooLong : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// Totals since the start, and the state now.
struct EngineStats {
  int running = 0;
  int waiting = 0;
  std::int64_t prompt_tokens = 0;
  std::int64_t cached_tokens = 0;
  std::int64_t generated_tokens = 0;
  std::int64_t rounds = 0;
  double draft_seconds = 0;
  double verify_seconds = 0;
  std::vector<std::pair<std::string, DraftCounts>> by_drafter;
  std::vector<std::int64_t> rounds_by_depth;  // how often a request verified 0, 1, 2... drafts
  std::int64_t cache_tokens_used = 0;
  std::int64_t cache_tokens = 0;
  std::int64_t pauses = 0;  // of a request, for want of cache memory
  // How often decoding needed an expert that lives in host memory, and the GPU had it or not.
  std::int64_t expert_hits = 0;
  std::int64_t expert_misses = 0;
  std::int64_t experts_on_cpu = 0;  // of the misses; the others crossed the bus
  std::int64_t experts_kept = 0;    // on the GPU now, of all layers
  std::int64_t images_decoded = 0;
  std::int64_t images_encoded = 0;             // by the vision tower
  std::array<spec::Decile, 10> calibration{};  // predicted against observed acceptance
};

// Turns requests into tokens. Any thread may call it.
class Generator {
 public:
  // Called on the generator's thread between rounds, so it must only hand the update on. It may call cancel().
  using Listener = std::function<void(Update)>;

  Generator() = default;
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  virtual ~Generator() = default;

  // Throws QueueFull, PromptTooLong, or std::invalid_argument naming the field at fault.
  virtual RequestId submit(Request request, Listener listener) = 0;
  // Does nothing if the request has ended.
  virtual void cancel(RequestId id) = 0;

  [[nodiscard]] virtual int context_tokens() const = 0;
  [[nodiscard]] virtual EngineStats stats() const = 0;
  // Null, or one that is off, if the model cannot see.
  [[nodiscard]] virtual const vision::ImageReader* image_reader() const { return nullptr; }
  [[nodiscard]] virtual bool sees() const { return false; }
  // Says why, once the device is lost. By then submit() throws std::runtime_error, and all requests fail.
  [[nodiscard]] virtual std::optional<std::string> failure() const { return std::nullopt; }
};

}  // namespace outrider

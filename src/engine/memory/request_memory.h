#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "model/step_builder.h"

namespace outrider {

// Where the parts of one block of StateLayout are.
struct StateBlock {
  std::byte* data = nullptr;
  std::byte* priors = nullptr;
  ops::Handle priors_handle;
  SequenceHandles handles;
};

// The device memory that a request holds. Only Residency changes it.
class RequestMemory {
 public:
  [[nodiscard]] bool resident() const { return state_.data != nullptr; }
  // The block is another one after a pause.
  [[nodiscard]] const StateBlock& state() const { return state_; }
  // The tokens of the prompt that came from the prefix cache.
  [[nodiscard]] int cached_tokens() const { return cached_tokens_; }

 private:
  friend class Residency;

  StateBlock state_;
  std::vector<std::int32_t> pages_;
  std::vector<std::byte> swapped_;  // the state and then the pages, while the request is paused
  int cached_tokens_ = 0;
};

}  // namespace outrider

// Copies between a device's own memory and the host's, which other threads make while steps run.
#pragma once

#include <cstddef>
#include <functional>

#include "ops/device.h"

namespace outrider::ops {

class Transfers {
 public:
  Transfers() = default;
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  virtual ~Transfers() = default;

  // Null for a device whose memory is the host's and whose work has ended when a call returns.
  static Transfers* of(Device& device) { return dynamic_cast<Transfers*>(&device); }

  // Host memory for transfer(). It is page-locked while the driver allows, and never throws CannotPin.
  virtual Buffer allocate_staging(std::size_t bytes) = 0;
  // The device's thread calls this. Any thread may call the result, which waits for the work that was given before.
  virtual std::function<void()> fence() = 0;
  // Any number of threads may call this at once. It returns when the copy has ended, and neither waits for the
  // device's other work nor holds it up. Each end is from allocate(), allocate_host() or allocate_staging().
  virtual void transfer(std::byte* to, const std::byte* from, std::size_t bytes) = 0;
};

}  // namespace outrider::ops

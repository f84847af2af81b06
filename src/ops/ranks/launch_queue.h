// Lets a library put its own kernels between a GPU's operators.
#pragma once

#include <functional>

#include "ops/device.h"

namespace outrider::ops {

class LaunchQueue {
 public:
  LaunchQueue() = default;
  LaunchQueue(const LaunchQueue&) = delete;
  LaunchQueue& operator=(const LaunchQueue&) = delete;
  virtual ~LaunchQueue() = default;

  // Null on a CPU.
  static LaunchQueue* of(Device& device) { return dynamic_cast<LaunchQueue*>(&device); }

  // Makes this card the calling thread's current one. Any thread may call it.
  virtual void make_current() const = 0;
  // `launch` is given the CUDA stream, which may be capturing a graph. It is skipped while a step is only rehearsed.
  // The next operator starts when its work has ended.
  virtual void enqueue(const std::function<void(void* stream)>& launch) = 0;
};

}  // namespace outrider::ops

// Copies from the host that run beside a step's operators, into buffers that the operators read in turn.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace outrider::ops {

// The device's thread calls these, between steps or between the operators of an unrecorded step. None of them waits.
class CopyStream {
 public:
  static constexpr int kBuffers = 2;

  CopyStream() = default;
  CopyStream(const CopyStream&) = delete;
  CopyStream& operator=(const CopyStream&) = delete;
  // It waits for its copies.
  virtual ~CopyStream() = default;

  // `to` is in that buffer. The copy starts after the buffer's last release(). `from` may be pageable, which is slower.
  virtual void copy(int buffer, std::byte* to, std::span<const std::byte> from) = 0;
  // The device's later work waits for the buffer's copies so far.
  virtual void acquire(int buffer) = 0;
  // The buffer's later copies wait for the device's work so far.
  virtual void release(int buffer) = 0;
};

// A device whose memory is not the host's may be one of these.
class CopyStreams {
 public:
  CopyStreams() = default;
  CopyStreams(const CopyStreams&) = delete;
  CopyStreams& operator=(const CopyStreams&) = delete;
  virtual ~CopyStreams() = default;

  // The stream must not outlive the device.
  virtual std::unique_ptr<CopyStream> open_copy_stream() = 0;
};

}  // namespace outrider::ops

#include "ops/cuda/runtime/copy_stream.h"

#include <array>

#include "ops/cuda/runtime/handles.h"

namespace outrider::ops::cuda {
namespace {

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return Event(event);
}

class SecondStream final : public CopyStream {
 public:
  SecondStream(Context& context, int card) : context_(context), card_(card) {
    select();
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    stream_.reset(stream);
    for (int buffer = 0; buffer < kBuffers; ++buffer) {
      filled_[buffer] = make_event();
      read_[buffer] = make_event();
    }
  }

  SecondStream(const SecondStream&) = delete;
  SecondStream& operator=(const SecondStream&) = delete;
  ~SecondStream() override { cudaStreamSynchronize(stream_.get()); }

  void copy(int buffer, std::byte* to, std::span<const std::byte> from) override {
    select();
    check(cudaStreamWaitEvent(stream_.get(), read_[buffer].get()));
    check(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice, stream_.get()));
    check(cudaEventRecord(filled_[buffer].get(), stream_.get()));
  }

  void acquire(int buffer) override {
    select();
    check(cudaStreamWaitEvent(context_.stream, filled_[buffer].get()));
    context_.separate();  // With PDL a kernel loads weights before it waits.
  }

  void release(int buffer) override {
    select();
    check(cudaEventRecord(read_[buffer].get(), context_.stream));
  }

 private:
  void select() const { check(cudaSetDevice(card_)); }

  Context& context_;
  int card_;
  Stream stream_;
  std::array<Event, kBuffers> filled_;
  std::array<Event, kBuffers> read_;
};

}  // namespace

std::unique_ptr<CopyStream> open_copy_stream(Context& context, int card) {
  return std::make_unique<SecondStream>(context, card);
}

}  // namespace outrider::ops::cuda

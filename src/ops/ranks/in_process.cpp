// The collectives that need no library: copies between threads, and none at all.
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "ops/ranks/launch_queue.h"
#include "ops/ranks/open.h"
#include "ops/transfers.h"

namespace outrider::ops {
namespace {

class Silent final : public Collectives {
 public:
  using Collectives::Collectives;

  void all_gather(std::byte* /*to*/, const std::byte* /*from*/, std::size_t /*bytes*/) override {}
  void broadcast(std::byte* /*data*/, std::size_t /*bytes*/, int /*root*/) override {}
  void send(const std::byte* /*from*/, std::size_t /*bytes*/, int /*to_rank*/) override {}
  void receive(std::byte* /*to*/, std::size_t /*bytes*/, int /*from_rank*/) override {}
  void abort() override {}
};

}  // namespace

// For each sender and receiver, the data that the receiver has yet to copy.
struct InProcess::Offers {
  explicit Offers(int count) : ranks(count), data(static_cast<std::size_t>(count) * count) {}

  void set(int from, int to, const std::byte* offered) {
    const std::scoped_lock lock(mutex);
    data[from * ranks + to] = offered;
    changed.notify_all();
  }

  // With `use`, it waits for data and uses it under the lock, so that no abort lets the sender free it meanwhile.
  // Without, it waits for the data to be taken.
  void wait(int from, int to, const std::function<void(const std::byte*)>& use = {}) {
    std::unique_lock lock(mutex);
    const std::byte*& offered = data[from * ranks + to];
    changed.wait(lock, [&] { return aborted || (offered != nullptr) == static_cast<bool>(use); });
    if (aborted) throw ExchangeFailed("the exchange was aborted");
    if (use) use(offered);
  }

  int ranks;
  std::mutex mutex;  // guards the members from here on
  std::condition_variable changed;
  std::vector<const std::byte*> data;
  bool aborted = false;
};

class InProcess::End final : public Collectives {
 public:
  End(int rank, Device& device, const std::shared_ptr<Offers>& offers)
      : Collectives(rank, offers->ranks), device_(device), offers_(offers) {
    for (int other = 0; other < ranks(); ++other) {
      if (other != rank) others_.push_back(other);
    }
  }

  [[nodiscard]] bool recordable() const override { return false; }

  void all_gather(std::byte* to, const std::byte* from, std::size_t bytes) override {
    if (std::byte* own = to + rank() * bytes; own != from) device_.copy(own, from, bytes);
    exchange(from, others_, to, bytes, others_, bytes);
  }
  void broadcast(std::byte* data, std::size_t bytes, int root) override {
    root == rank() ? exchange(data, others_, nullptr, 0, {}, bytes) : receive(data, bytes, root);
  }
  void send(const std::byte* from, std::size_t bytes, int to_rank) override {
    exchange(from, {to_rank}, nullptr, 0, {}, bytes);
  }
  void receive(std::byte* to, std::size_t bytes, int from_rank) override {
    exchange(nullptr, {}, to, 0, {from_rank}, bytes);
  }

  void abort() override {
    const std::scoped_lock lock(offers_->mutex);
    offers_->aborted = true;
    offers_->changed.notify_all();
  }

 private:
  // Device::wait() would end the step that is being given.
  void finish_work() {
    if (LaunchQueue* queue = LaunchQueue::of(device_)) queue->enqueue([](void* /*stream*/) {});
    if (Transfers* transfers = Transfers::of(device_)) transfers->fence()();
  }

  void exchange(const std::byte* from, const std::vector<int>& receivers, std::byte* to, std::size_t stride,
                const std::vector<int>& senders, std::size_t bytes) {
    if (bytes == 0) return;
    finish_work();
    for (const int other : receivers) offers_->set(rank(), other, from);
    for (const int other : senders) {
      offers_->wait(other, rank(), [&](const std::byte* data) { device_.copy(to + other * stride, data, bytes); });
    }
    finish_work();
    for (const int other : senders) offers_->set(other, rank(), nullptr);
    for (const int other : receivers) offers_->wait(rank(), other);
  }

  Device& device_;
  std::shared_ptr<Offers> offers_;
  std::vector<int> others_;
};

InProcess::InProcess(int ranks) : offers_(std::make_shared<Offers>(ranks)) {}

std::unique_ptr<Collectives> InProcess::open(int rank, Device& device) const {
  return std::make_unique<End>(rank, device, offers_);
}

std::unique_ptr<Collectives> open_silent(int rank, int ranks) { return std::make_unique<Silent>(rank, ranks); }

}  // namespace outrider::ops

// The collectives of CPU ranks, over Gloo's TCP transport.
#include <gloo/allgather.h>
#include <gloo/broadcast.h>
#include <gloo/common/error.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/types.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "ops/ranks/open.h"

namespace outrider::ops {
namespace {

using GlooBuffer = gloo::transport::UnboundBuffer;

constexpr std::chrono::seconds kConnectTime{25};
constexpr std::chrono::hours kNoLimit{24 * 365};
constexpr std::uint8_t kPointToPoint = 0x40;  // a slot prefix that none of Gloo's collectives has

// Every rank sets its keys in the same order, so each set() is one swap of notes.
class SwappedStore final : public gloo::rendezvous::Store {
 public:
  explicit SwappedStore(const Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    for (const std::string& note : rendezvous_.swap_notes(key + '\n' + std::string(data.begin(), data.end()))) {
      const auto end_of_key = std::ranges::find(note, '\n');
      values_[{note.begin(), end_of_key}].assign(end_of_key + 1, note.end());
    }
  }
  std::vector<char> get(const std::string& key) override { return values_.at(key); }
  using Store::wait;
  void wait(const std::vector<std::string>& /*keys*/) override {}

 private:
  const Rendezvous& rendezvous_;
  std::map<std::string, std::vector<char>> values_;
};

// Gloo's thread spins while a rank holds the lock of a connection. If it could preempt that rank, which it does on busy
// cores, every exchange would cost a time slice. It inherits the policy of the thread that starts it.
std::shared_ptr<gloo::transport::Device> start_transport(const std::string& address) {
  const auto start = [&] {
    const sched_param priority{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
    return gloo::transport::tcp::CreateDevice(address.c_str());
  };
  return std::async(std::launch::async, start).get();
}

class Gloo final : public Collectives {
 public:
  explicit Gloo(const Rendezvous& rendezvous)
      : Collectives(rendezvous.rank, rendezvous.ranks),
        context_(std::make_shared<gloo::rendezvous::Context>(rank(), ranks())) {
    SwappedStore store(rendezvous);
    try {
      auto device = start_transport(rendezvous.address);
      context_->setTimeout(kConnectTime);
      context_->connectFullMesh(store, device);
    } catch (const gloo::Exception& error) {
      throw ExchangeFailed(std::string("Gloo cannot connect the ranks: ") + error.what());
    }
  }

  void all_gather(std::byte* to, const std::byte* from, std::size_t bytes) override {
    if (std::byte* own = to + rank() * bytes; own != from) std::copy_n(from, bytes, own);
    gloo::AllgatherOptions options(context_);
    exchange(to, ranks() * bytes, [&](std::unique_ptr<GlooBuffer>& buffer) {
      options.setOutput<char>(std::move(buffer));
      options.setTimeout(kNoLimit);
      gloo::allgather(options);
    });
  }

  void broadcast(std::byte* data, std::size_t bytes, int root) override {
    gloo::BroadcastOptions options(context_);
    exchange(data, bytes, [&](std::unique_ptr<GlooBuffer>& buffer) {
      options.setOutput<char>(std::move(buffer));
      options.setRoot(root);
      options.setTimeout(kNoLimit);
      gloo::broadcast(options);
    });
  }

  void send(const std::byte* from, std::size_t bytes, int to_rank) override {
    // Gloo's buffers are never const.
    exchange(const_cast<std::byte*>(from), bytes, [&](const std::unique_ptr<GlooBuffer>& buffer) {
      buffer->send(to_rank, gloo::Slot::build(kPointToPoint, 0));
      buffer->waitSend(kNoLimit);
    });
  }

  void receive(std::byte* to, std::size_t bytes, int from_rank) override {
    exchange(to, bytes, [&](const std::unique_ptr<GlooBuffer>& buffer) {
      buffer->recv(from_rank, gloo::Slot::build(kPointToPoint, 0));
      buffer->waitRecv(kNoLimit);
    });
  }

  // Gloo can interrupt only one wait at a time, and a collective has several.
  void abort() override {
    std::unique_lock lock(mutex_);
    aborted_ = true;
    while (in_use_ != nullptr) {
      in_use_->abortWaitRecv();
      in_use_->abortWaitSend();
      ended_.wait_for(lock, std::chrono::milliseconds(1));
    }
  }

 private:
  void use(GlooBuffer* buffer) {
    const std::scoped_lock lock(mutex_);
    in_use_ = aborted_ ? nullptr : buffer;
    ended_.notify_all();
    if (aborted_) throw ExchangeFailed("the exchange was aborted");
  }

  // If `work` takes the buffer, it must give it to something that outlasts this call.
  template <class Work>
  void exchange(std::byte* data, std::size_t bytes, Work work) {
    if (bytes == 0) return;
    std::unique_ptr<GlooBuffer> buffer = context_->createUnboundBuffer(data, bytes);
    use(buffer.get());
    try {
      work(buffer);
    } catch (const std::exception& error) {
      use(nullptr);
      throw ExchangeFailed(std::string("Gloo: ") + error.what());
    }
    use(nullptr);
  }

  std::shared_ptr<gloo::rendezvous::Context> context_;
  std::mutex mutex_;  // guards the members from here on
  std::condition_variable ended_;
  GlooBuffer* in_use_ = nullptr;
  bool aborted_ = false;
};

}  // namespace

std::unique_ptr<Collectives> open_gloo(const Rendezvous& rendezvous) { return std::make_unique<Gloo>(rendezvous); }

}  // namespace outrider::ops

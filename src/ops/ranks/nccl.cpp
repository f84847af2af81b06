// The collectives of GPU ranks. NCCL is large, so it is loaded only when ranks first need it.
#include <dlfcn.h>
#include <fmt/core.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "ops/ranks/launch_queue.h"
#include "ops/ranks/open.h"

namespace outrider::ops {
namespace {

constexpr const char* kLibrary = "libnccl.so.2";
constexpr int kOldestVersion = 21800;
constexpr int kUint8 = 1;  // of ncclDataType_t

using UniqueId = std::array<char, 128>;
using Communicator = void*;
using Stream = void*;

// The functions of nccl.h that are used here. Each gives an ncclResult_t, which is 0 for success.
struct Library {
  Library() : handle(dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL)) {
    if (handle == nullptr) {
      throw std::runtime_error(
          fmt::format("several GPUs need NCCL ({}); install libnccl2, or add a folder with {} to LD_LIBRARY_PATH",
                      dlerror(), kLibrary));
    }
    int (*get_version)(int*) = nullptr;
    find("ncclGetVersion", get_version);
    get_version(&version);
    if (version < kOldestVersion) throw std::runtime_error("several GPUs need NCCL 2.18 or later");
    find("ncclGetErrorString", error_string);
    find("ncclGetLastError", last_error);
    find("ncclGetUniqueId", get_unique_id);
    find("ncclCommInitRank", init_rank);
    find("ncclCommAbort", abort);
    find("ncclGroupStart", start_group);
    find("ncclGroupEnd", end_group);
    find("ncclAllGather", all_gather);
    find("ncclBroadcast", broadcast);
    find("ncclSend", send);
    find("ncclRecv", receive);
  }

  template <class Function>
  void find(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    if (function == nullptr) throw std::runtime_error(fmt::format("{} has no {}", kLibrary, name));
  }

  void check(int result) const {
    if (result != 0) throw ExchangeFailed(fmt::format("NCCL: {}: {}", error_string(result), last_error(nullptr)));
  }

  void* handle;
  int version = 0;
  const char* (*error_string)(int) = nullptr;
  const char* (*last_error)(Communicator) = nullptr;
  int (*get_unique_id)(UniqueId*) = nullptr;
  int (*init_rank)(Communicator*, int ranks, UniqueId, int rank) = nullptr;
  int (*abort)(Communicator) = nullptr;
  int (*start_group)() = nullptr;
  int (*end_group)() = nullptr;
  int (*all_gather)(const void* from, void* to, std::size_t count, int type, Communicator, Stream) = nullptr;
  int (*broadcast)(const void* from, void* to, std::size_t count, int type, int root, Communicator, Stream) = nullptr;
  int (*send)(const void* from, std::size_t count, int type, int peer, Communicator, Stream) = nullptr;
  int (*receive)(void* to, std::size_t count, int type, int peer, Communicator, Stream) = nullptr;
};

const Library& nccl() {
  static const Library kLoaded;
  return kLoaded;
}

std::string interface_with(const std::string& address) {
  ifaddrs* first = nullptr;
  getifaddrs(&first);
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> all(first, freeifaddrs);
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    std::array<char, NI_MAXHOST> own{};
    if (each->ifa_addr == nullptr) continue;
    getnameinfo(each->ifa_addr, sizeof(sockaddr_storage), own.data(), own.size(), nullptr, 0, NI_NUMERICHOST);
    if (own.data() == address) return each->ifa_name;
  }
  return "lo";  // which answers for all of 127.0.0.0/8
}

// NCCL takes these only from the environment. A user's own values stand.
void set_defaults(const std::string& address) {
  // Left alone, it would listen on the first outward interface, even for ranks of one machine.
  setenv("NCCL_SOCKET_IFNAME", ("=" + interface_with(address)).c_str(), 0);
  setenv("NCCL_RAS_ENABLE", "0", 0);  // a monitoring service with a port of its own
  // With registered buffers, every rank would have to capture a graph at the same step.
  setenv("NCCL_GRAPH_REGISTER", "0", 0);
}

UniqueId agree_on_id(const Rendezvous& rendezvous) {
  const std::vector<std::string> versions = rendezvous.swap_notes(std::to_string(nccl().version));
  for (int rank = 1; rank < rendezvous.ranks; ++rank) {
    if (versions[rank] == versions[0]) continue;
    throw std::runtime_error(fmt::format("rank {} has NCCL {}, and rank 0 has {}", rank, versions[rank], versions[0]));
  }
  UniqueId id{};
  if (rendezvous.rank == 0) nccl().check(nccl().get_unique_id(&id));
  rendezvous.swap_notes({id.begin(), id.end()})[0].copy(id.data(), id.size());
  return id;
}

// NCCL waits for a lost rank for ever, and cannot be aborted before it has a communicator. So another thread waits.
Communicator connect(const Rendezvous& rendezvous, const LaunchQueue& queue) {
  set_defaults(rendezvous.address);
  queue.make_current();
  const UniqueId id = agree_on_id(rendezvous);
  std::promise<void> on_card;
  std::future<void> started = on_card.get_future();
  std::packaged_task<Communicator()> task(
      [&queue, on_card = std::move(on_card), id, rank = rendezvous.rank, ranks = rendezvous.ranks]() mutable {
        queue.make_current();
        on_card.set_value();
        Communicator communicator = nullptr;
        nccl().check(nccl().init_rank(&communicator, ranks, id, rank));
        return communicator;
      });
  std::future<Communicator> connected = task.get_future();
  std::thread(std::move(task)).detach();
  started.wait();
  while (connected.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) rendezvous.check();
  return connected.get();
}

class Nccl final : public Collectives {
 public:
  Nccl(const Rendezvous& rendezvous, LaunchQueue& queue)
      : Collectives(rendezvous.rank, rendezvous.ranks), queue_(queue), communicator_(connect(rendezvous, queue)) {}

  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  // An orderly end would wait for ranks that may be gone.
  ~Nccl() override { abort(); }

  void all_gather(std::byte* to, const std::byte* from, std::size_t bytes) override {
    launch(bytes, [&](Stream stream) { return nccl().all_gather(from, to, bytes, kUint8, communicator_, stream); });
  }
  void all_gather_each(std::span<const Gather> gathers) override {
    launch(gathers.size(), [&](Stream stream) {
      // The end of a group gives the first error within it.
      nccl().start_group();
      for (const auto& [to, from, bytes] : gathers) {
        if (bytes > 0) nccl().all_gather(from, to, bytes, kUint8, communicator_, stream);
      }
      return nccl().end_group();
    });
  }
  void broadcast(std::byte* data, std::size_t bytes, int root) override {
    launch(bytes,
           [&](Stream stream) { return nccl().broadcast(data, data, bytes, kUint8, root, communicator_, stream); });
  }
  void send(const std::byte* from, std::size_t bytes, int to_rank) override {
    launch(bytes, [&](Stream stream) { return nccl().send(from, bytes, kUint8, to_rank, communicator_, stream); });
  }
  void receive(std::byte* to, std::size_t bytes, int from_rank) override {
    launch(bytes, [&](Stream stream) { return nccl().receive(to, bytes, kUint8, from_rank, communicator_, stream); });
  }

  // NCCL's abort ends the kernels at once, but returns only when the graphs that recorded them are destroyed.
  void abort() override {
    if (aborted_.exchange(true)) return;
    aborter_ = std::jthread([this] {
      // A launch that lasts longer than this is waiting for a rank, and only the abort can end it.
      const std::unique_lock lock(launching_, std::chrono::seconds(1));
      nccl().abort(communicator_);
    });
  }

 private:
  template <class Call>
  void launch(std::size_t count, Call call) {
    if (count == 0) return;
    queue_.enqueue([&](Stream stream) {
      std::unique_lock lock(launching_, std::defer_lock);
      if (!aborted_) lock.lock();
      if (aborted_) throw ExchangeFailed("the exchange was aborted");
      nccl().check(call(stream));
    });
  }

  LaunchQueue& queue_;
  Communicator communicator_;
  std::timed_mutex launching_;
  std::atomic<bool> aborted_ = false;
  std::jthread aborter_;
};

}  // namespace

int nccl_version() { return nccl().version; }

std::unique_ptr<Collectives> open_nccl(const Rendezvous& rendezvous, Device& gpu) {
  return std::make_unique<Nccl>(rendezvous, dynamic_cast<LaunchQueue&>(gpu));
}

}  // namespace outrider::ops

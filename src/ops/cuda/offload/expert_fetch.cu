// The kernels of cache_plan.h that copy experts from pinned host memory, in aligned words of 16 bytes.
#include <cuda/atomic>
#include <cuda/ptx>

#include "ops/cuda/offload/cache_plan.h"
#include "ops/cuda/primitives/instructions.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kCopyThreads = 128;  // a fetch block has so many for the bus, and as many for the staging buffer
constexpr int kPrefetchThreads = 1024;
constexpr int kWord = sizeof(uint4);

using ::cuda::std::memory_order_acquire;
using ::cuda::std::memory_order_relaxed;
using ::cuda::std::memory_order_release;

template <class T>
OUTRIDER_DEVICE auto shared_by_kernels(T& value) {
  return ::cuda::atomic_ref<T, ::cuda::thread_scope_device>(value);
}

OUTRIDER_DEVICE std::int64_t nanoseconds() { return static_cast<std::int64_t>(::cuda::ptx::get_sreg_globaltimer()); }

// An expert's matrices in three stacks, read as if they followed each other.
template <class Byte>
class Matrices {
 public:
  OUTRIDER_DEVICE Matrices(const std::array<Byte*, kExpertMatrices>& stacks, const HostCopy& host, const auto& index_of)
      : second_(host.sizes[0]), third_(second_ + host.sizes[1]) {
    const auto start = [&](int i) { return stacks[i] + static_cast<std::size_t>(index_of(i)) * host.sizes[i]; };
    start_ = start(0);
    to_second_ = start(1) - second_ - start_;
    to_third_ = start(2) - third_ - start_ - to_second_;
  }

  // A branch here would make each load wait for the one before.
  OUTRIDER_DEVICE auto& operator[](int offset) const {
    return at<uint4>(start_ + offset + (offset >= second_ ? to_second_ : 0) + (offset >= third_ ? to_third_ : 0));
  }

 private:
  int second_, third_;
  Byte* start_;
  std::ptrdiff_t to_second_, to_third_;
};

OUTRIDER_DEVICE int expert_bytes(const HostCopy& host) { return host.sizes[0] + host.sizes[1] + host.sizes[2]; }

struct Staged {
  const std::byte* start;
  int bytes;
};

OUTRIDER_DEVICE Staged find_staged(const PlanArguments& a, int expert) {
  const FetchOrders& orders = *a.orders;
  Staged staged{};
#pragma unroll
  for (int i = 0; i < Prediction::kMostStaged; ++i) {
    const int bytes = min(max(orders.staged_pieces - i * a.host.pieces, 0) * kStagePieceBytes, expert_bytes(a.host));
    if (orders.staged[i] == expert) staged = {a.host.stage + i * a.host.pieces * kStagePieceBytes, bytes};
  }
  return staged;
}

OUTRIDER_DEVICE void wait_for_prefetch(const PlanArguments& a) {
  const unsigned due = a.orders->due;
  while (static_cast<int>(shared_by_kernels(a.queue->delivered).load(memory_order_acquire) - due) < 0) {
  }
}

// One load in flight for each thread is all that the bus needs. The threads go round without a break from
// one expert to the next, so that they all end together.
OUTRIDER_DEVICE void copy_from_host(const PlanArguments& a, int thread, int threads) {
  const FetchOrders& orders = *a.orders;
  const int count = orders.fetch_count;
  const int size = expert_bytes(a.host);
  int offset = thread * kWord;
  for (int i = 0; i < count; ++i) {
    const int expert = orders.fetches[i];
    const Matrices from(a.host.stacks, a.host, [&](int /*matrix*/) { return expert; });
    const Matrices to(a.to, a.host, [&](int matrix) { return orders.indices[matrix][expert]; });
    for (offset += find_staged(a, expert).bytes; offset < size; offset += threads * kWord) {
      to[offset] = __ldcs(&from[offset]);
    }
    offset -= size;
  }
}

OUTRIDER_DEVICE void copy_from_stage(const PlanArguments& a, int thread, int threads) {
  constexpr int kLoads = 4;
  const FetchOrders& orders = *a.orders;
  if (orders.staged_pieces == 0) return;
  if (lane_index() == 0) wait_for_prefetch(a);
  __syncwarp();
#pragma unroll 1
  for (const int expert : orders.staged) {
    // An expert has no slot if the prediction was wrong, or if the CPU has taken it.
    if (expert < 0 || !orders.is_fetched[expert]) continue;
    const Staged staged = find_staged(a, expert);
    const Matrices to(a.to, a.host, [&](int matrix) { return orders.indices[matrix][expert]; });
    for (int first = thread * kWord; first < staged.bytes; first += kLoads * threads * kWord) {
      std::array<uint4, kLoads> words;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        words[i] = __ldcg(&at<uint4>(staged.start + min(first + i * threads * kWord, staged.bytes - kWord)));
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int offset = first + i * threads * kWord;
        if (offset < staged.bytes) to[offset] = words[i];
      }
    }
  }
}

OUTRIDER_DEVICE void start_prefetch(const PlanArguments& a) {
  PrefetchQueue& queue = *a.queue;
  const Prediction prediction = a.orders->next;
  wait_for_prefetch(a);
  queue.host = a.next.host;
  queue.prediction = prediction;
  queue.offered = prediction.staged_count * a.next.host.pieces;
  shared_by_kernels(queue.unclaimed).store(prediction.staged_count * a.next.host.pieces, memory_order_release);
}

__global__ void __launch_bounds__(2 * kCopyThreads) fetch_kernel(const __grid_constant__ PlanArguments a) {
  touch_arguments(a);
  pdl_wait();
  pdl_trigger();
  const int blocks = static_cast<int>(gridDim.x);
  if (thread_index() >= kCopyThreads) {
    copy_from_stage(a, block_index() * kCopyThreads + thread_index() - kCopyThreads, blocks * kCopyThreads);
  } else {
    const int thread = block_index() * kCopyThreads + thread_index();
    copy_from_host(a, thread, blocks * kCopyThreads);
    if (thread == 0 && a.choices.next_logits != nullptr) start_prefetch(a);
  }
}

// Missing experts take the temporary slots in the order of their numbers.
__global__ void __launch_bounds__(kCopyThreads) stream_kernel(const __grid_constant__ PlanArguments a, int matrix) {
  __shared__ std::array<int, kMaxExperts> slots;
  __shared__ std::array<int, kMaxExperts> indices;
  for (int i = thread_index(); i < a.experts; i += kCopyThreads) {
    slots[i] = a.states[i].slot;
    indices[i] = a.slots->indices[matrix][i];
  }
  __syncthreads();
  const int thread = block_index() * kCopyThreads + thread_index();
  const std::size_t size = a.host.sizes[matrix];
  std::size_t offset = std::size_t{kWord} * thread;
  for (int expert = 0, temporary = a.slots->kept; expert < a.experts; ++expert) {
    const bool missing = slots[expert] == kNoSlot;
    const int index = indices[missing ? temporary++ : slots[expert]];
    if (thread == 0) a.orders->indices[matrix][expert] = index;
    if (!missing || !a.host.pinned) continue;
    const std::byte* from = a.host.stacks[matrix] + expert * size;
    std::byte* to = a.to[matrix] + index * size;
    for (; offset < size; offset += std::size_t{kWord} * gridDim.x * kCopyThreads) {
      at<uint4>(to + offset) = __ldcs(&at<uint4>(from + offset));
    }
    offset -= size;
  }
}

// Returns how many pieces were unclaimed before this warp took one, or 0 if it is time to end.
OUTRIDER_DEVICE int claim_piece(PrefetchQueue& queue, std::int64_t start) {
  constexpr std::int64_t kPatience = 4'000'000;       // in nanoseconds, like the others
  constexpr std::int64_t kLongestLife = 500'000'000;  // a card that drives a display allows a kernel a few seconds
  constexpr int kNap = 200;
  const auto unclaimed = shared_by_kernels(queue.unclaimed);
  const std::int64_t end = min(nanoseconds() + kPatience, start + kLongestLife);
  for (bool first = true; nanoseconds() < end; first = false) {
    if (first || unclaimed.load(memory_order_relaxed) > 0) {
      if (const int left = unclaimed.fetch_sub(1, memory_order_acquire); left > 0) return left;
    }
    __nanosleep(kNap);
  }
  return 0;
}

// Each warp claims and copies pieces by itself.
__global__ void __launch_bounds__(kPrefetchThreads) prefetch_kernel(PrefetchQueue* queue) {
  constexpr int kLoads = kStagePieceBytes / (kWarp * kWord);
  const std::int64_t start = nanoseconds();
  while (true) {
    const int left = __shfl_sync(kAllLanes, lane_index() == 0 ? claim_piece(*queue, start) : 0, 0);
    if (left == 0) return;
    __syncwarp();
    const HostCopy host = queue->host;
    const int piece = queue->prediction.staged_count * host.pieces - left;
    const int expert = queue->prediction.staged[piece / host.pieces];
    const Matrices from(host.stacks, host, [&](int /*matrix*/) { return expert; });
    const int first = piece % host.pieces * kStagePieceBytes + lane_index() * kWord;
    const int last = expert_bytes(host) - kWord;
    std::byte* to = host.stage + piece * kStagePieceBytes + lane_index() * kWord;
    std::array<uint4, kLoads> words;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) words[i] = __ldcs(&from[min(first + i * kWarp * kWord, last)]);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) at<uint4>(to + i * kWarp * kWord) = words[i];
    __syncwarp();
    if (lane_index() == 0) shared_by_kernels(queue->delivered).fetch_add(1, memory_order_release);
  }
}

}  // namespace

// Of a layer that is not pinned nothing is fetched, and the kernel only hands on the prediction.
void fetch_experts(Context& context, const PlanArguments& arguments) {
  context.launch(fetch_kernel, {dim3(arguments.host.pinned ? context.card.sm_count : 1), 2 * kCopyThreads}, arguments);
}

void stream_matrix(cudaStream_t stream, PlanArguments arguments, int matrix) {
  constexpr int kBlocks = 96;
  std::array<void*, 2> pointers{&arguments, &matrix};
  check(cudaLaunchKernel(stream_kernel, arguments.host.pinned ? kBlocks : 1, kCopyThreads, pointers.data(), 0, stream));
}

// The kernel asks for all the shared memory, so that the steps' kernels keep to the other SMs.
void launch_prefetch(const Card& card, cudaStream_t stream, PrefetchQueue* queue) {
  check(cudaFuncSetAttribute(prefetch_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, card.shared_bytes));
  std::array<void*, 1> arguments{static_cast<void*>(&queue)};
  check(cudaLaunchKernel(prefetch_kernel, card.reserved_sms, kPrefetchThreads, arguments.data(), card.shared_bytes,
                         stream));
}

}  // namespace outrider::ops::cuda

#include "ops/cuda/runtime/nvml.h"

#include <cuda_runtime.h>
#include <dlfcn.h>

#include <array>
#include <cstdint>

#include "ops/cuda/runtime/handles.h"

namespace outrider::ops::cuda::nvml {
namespace {

using Handle = struct Opaque*;

struct Memory {
  std::uint64_t total;
  std::uint64_t free;
  std::uint64_t used;
};

// The library comes with the driver, so a program that linked it would not start on a machine without one.
template <class... Arguments>
bool call(const char* name, Arguments... arguments) {
  static void* const kLibrary = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  void* function = kLibrary != nullptr ? dlsym(kLibrary, name) : nullptr;
  return function != nullptr && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

// NVML numbers the cards in another order than CUDA, and ignores CUDA_VISIBLE_DEVICES.
Handle find_card(int index) {
  static const bool kStarted = call("nvmlInit_v2");
  std::array<char, 32> bus{};
  check(cudaDeviceGetPCIBusId(bus.data(), static_cast<int>(bus.size()), index));
  Handle card = nullptr;
  return kStarted && call("nvmlDeviceGetHandleByPciBusId_v2", bus.data(), &card) ? card : nullptr;
}

}  // namespace

std::optional<std::size_t> free_bytes(int index) {
  Handle card = find_card(index);
  Memory memory{};
  if (card == nullptr || !call("nvmlDeviceGetMemoryInfo", card, &memory) || memory.total == 0) return std::nullopt;
  return memory.free;
}

bool drives_display(int index) {
  Handle card = find_card(index);
  int active = 0;
  return card != nullptr && call("nvmlDeviceGetDisplayActive", card, &active) && active != 0;
}

}  // namespace outrider::ops::cuda::nvml

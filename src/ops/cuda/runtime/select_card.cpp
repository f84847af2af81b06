#include "ops/cuda/runtime/select_card.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "ops/cuda/runtime/built_features.h"
#include "ops/cuda/runtime/handles.h"
#include "ops/cuda/runtime/memory.h"
#include "ops/cuda/runtime/nvml.h"
#include "ops/cuda/stand_in.h"

namespace outrider::ops {
namespace cuda {
namespace {

constexpr int kSmallestSharedBytes = 99 << 10;  // sm_86, sm_89 and sm_120

int attribute(cudaDeviceAttr name, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, index));
  return value;
}

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

int count_cards() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary) {
    if (const int driver = driver_version(); driver > 0 && driver / 1000 < CUDART_VERSION / 1000) {
      throw std::runtime_error(explain_old_driver(driver, CUDART_VERSION));
    }
    throw NoGpuDriver(fmt::format("no NVIDIA driver for CUDA {} is installed", CUDART_VERSION / 1000));
  }
  if (status == cudaErrorSystemDriverMismatch) {
    throw std::runtime_error("the NVIDIA driver's library and its kernel module differ, as after an update; reboot");
  }
  check(status);
  return count;
}

CardInfo read_card(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index));
  const StandIn pretended = stand_in.value_or(StandIn{});
  std::error_code ignored;
  CardInfo card{.index = index,
                .name = properties.name,
                .major = properties.major,
                .minor = properties.minor,
                .sm_count = pretended.sm_count > 0 ? pretended.sm_count : properties.multiProcessorCount,
                .total = properties.totalGlobalMem,
                .free = nvml::free_bytes(index),
                .integrated = pretended.integrated || properties.integrated != 0,
                .wsl = pretended.wsl || std::filesystem::exists("/dev/dxg", ignored)};
  card.watchdog = pretended.display || card.wsl || attribute(cudaDevAttrKernelExecTimeout, index) != 0;
  card.display = card.watchdog || nvml::drives_display(index);
  return card;
}

// The default is found once, since this process's own context makes its card look fuller than the others.
const CardInfo& find_card(const std::vector<CardInfo>& cards, const CudaOptions& options) {
  if (options.index) return choose_card(cards, options.index);
  static const int kDefault = choose_card(cards, std::nullopt).index;
  return choose_card(cards, kDefault);
}

BuiltFeatures check_kernels(const CardInfo& card) {
#ifdef OUTRIDER_QUICK_KERNELS
  throw std::runtime_error("this build's kernels are not optimised; build it with -DOUTRIDER_QUICK_KERNELS=OFF");
#endif
  if (const std::optional<BuiltFeatures> built = built_features()) return *built;
  throw std::runtime_error(
      fmt::format("this build has no kernels for the {}{}; build it with -DOUTRIDER_CUDA_ARCHITECTURES={}{}{}",
                  card.name, driver_version() < CUDART_VERSION ? " that so old a driver can compile" : "", card.major,
                  card.minor, card.major == 9 ? "a" : ""));
}

int calm_pace(int index) {
  constexpr double kShareOfPeak = 0.88;
  const int memory_clock = attribute(cudaDevAttrMemoryClockRate, index);
  const int bus_bits = attribute(cudaDevAttrGlobalMemoryBusWidth, index);
  if (memory_clock == 0 || bus_bits == 0) return 0;
  const double bytes_per_cycle = 2.0 * memory_clock / attribute(cudaDevAttrClockRate, index) * bus_bits / 8;
  return static_cast<int>(1024 * attribute(cudaDevAttrMultiProcessorCount, index) / (kShareOfPeak * bytes_per_cycle));
}

Card plan_for(const CardInfo& info, BuiltFeatures built, const CudaOptions& options) {
  int l2_bytes = attribute(cudaDevAttrL2CacheSize, info.index);
  int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, info.index);
  if (stand_in && stand_in->sm_count > 0) {
    l2_bytes = stand_in->l2_bytes;
    shared_bytes = std::min(shared_bytes, stand_in->shared_bytes);
    built = {.capability_9 = built.capability_9 && stand_in->capability_9};
  }
  if (options.portable) {
    shared_bytes = kSmallestSharedBytes;
    built = {};
  }
  return {.sm_count = options.sm_count > 0 ? options.sm_count : info.sm_count,
          .l2_bytes = l2_bytes,
          .shared_bytes = shared_bytes,
          .cycles_per_kilobyte = calm_pace(info.index),
          .has_pdl = built.capability_9,
          .has_wgmma = built.warpgroups,
          .has_tma = built.capability_9,
          .always_large_m = options.always_large_m,
          .pairs_kernels = shared_bytes >= kRoomySharedBytes,
          .serial_streams = info.wsl};
}

MemoryRules rules_for(const std::vector<CardInfo>& cards, const CardInfo& chosen, const CudaOptions& options) {
  // CUDA promises one address only if every visible card has the attribute.
  const auto has_one_address = [](const CardInfo& card) {
    return !card.wsl && attribute(cudaDevAttrCanUseHostPointerForRegisteredMem, card.index) != 0;
  };
  MemoryRules rules{.registers_in_place = std::ranges::all_of(cards, has_one_address),
                    .pages_silently = cards.front().wsl,
                    .integrated = attribute(cudaDevAttrIntegrated, chosen.index) != 0,
                    .pinned_limit = options.pinned_limit};
  if (stand_in && stand_in->pinned_limit) {
    rules.pinned_limit = std::min(*stand_in->pinned_limit, options.pinned_limit.value_or(SIZE_MAX));
  }
  return rules;
}

// The driver does not say what a context takes. It is all that is in use if this process has the card to itself, and
// otherwise no more than a fixed part and a stack for every thread that the card can run.
std::size_t context_bytes(int index) {
  constexpr std::size_t kFixedBytes = std::size_t{320} << 20;
  constexpr std::size_t kThreadBytes = 1280;
  const MemoryInfo info = card_memory();
  return std::min(info.total - info.free, kFixedBytes + kThreadBytes *
                                                            attribute(cudaDevAttrMultiProcessorCount, index) *
                                                            attribute(cudaDevAttrMaxThreadsPerMultiProcessor, index));
}

}  // namespace

SelectedCard select_card(const CudaOptions& options) {
  const std::vector<CardInfo> cards = list_cards();
  const CardInfo& info = find_card(cards, options);
  check(cudaSetDevice(info.index));
  set_memory_rules(rules_for(cards, info, options));
  const Card card = plan_for(info, check_kernels(info), options);
  return {info, card, context_bytes(info.index)};
}

}  // namespace cuda

std::vector<CardInfo> list_cards() {
  std::vector<CardInfo> cards(cuda::count_cards());
  for (int index = 0; index < std::ssize(cards); ++index) cards[index] = cuda::read_card(index);
  return cards;
}

std::string describe_cuda(const CudaOptions& options) {
  const std::vector<CardInfo> cards = list_cards();
  const CardInfo& card = cuda::find_card(cards, options);
  const int version = cuda::driver_version();
  std::string driver;
  if (std::ifstream("/sys/module/nvidia/version") >> driver) driver += ' ';
  return fmt::format("{}{}, driver {}for CUDA {}.{}", cards.size() > 1 ? fmt::format("cuda:{}, ", card.index) : "",
                     describe(card), driver, version / 1000, version % 1000 / 10);
}

}  // namespace outrider::ops

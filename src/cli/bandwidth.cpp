#include "cli/bandwidth.h"

#include <algorithm>
#include <functional>

#include "engine/stopwatch.h"
#include "ops/transfers.h"

namespace outrider::cli {
namespace {

// Well beyond the caches, if there is that much to spare.
std::size_t large_bytes(const ops::Device& device) {
  return std::min(device.memory().free / 4, std::size_t{512} << 20) / 256 * 256;
}

double best_rate(ops::Device& device, std::size_t bytes, const std::function<void()>& move) {
  double best = 0;
  for (int pass = 0; pass < 5; ++pass) {
    const Stopwatch watch;
    move();
    device.wait();
    best = std::max(best, static_cast<double>(bytes) / watch.seconds());
  }
  return best;
}

}  // namespace

double copy_bandwidth(ops::Device& device) {
  const std::size_t bytes = large_bytes(device);
  const ops::Buffer block = device.allocate(2 * bytes);
  device.zero(block.get(), bytes);  // on a CPU, pages that were never written are all one page
  return best_rate(device, 2 * bytes, [&] { device.copy(block.get() + bytes, block.get(), bytes); });
}

double bus_bandwidth(ops::Device& gpu) {
  const std::size_t bytes = large_bytes(gpu) / 4;
  const ops::Buffer block = gpu.allocate(bytes);
  const ops::Buffer host = ops::Transfers::of(gpu)->allocate_staging(bytes);
  return best_rate(gpu, bytes, [&] { gpu.upload(block.get(), {host.get(), bytes}); });
}

}  // namespace outrider::cli

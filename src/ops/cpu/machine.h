// What this process may use of the machine, within its affinity and its container's limits.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "ops/device.h"

namespace outrider::ops::cpu {

// `root` is the folder that holds proc and sys.
int usable_cores(const std::filesystem::path& root = "/");
// Leaves out the slow cores of a processor with two kinds, such as a GB10's.
int usable_big_cores(const std::filesystem::path& root = "/");
// Counts each hardware thread of a core.
int usable_threads(const std::filesystem::path& root = "/");
MemoryInfo usable_memory(const std::filesystem::path& root = "/");
// What a GPU that has no memory of its own may take. Its driver would count the page cache as used. A part is left to
// the host's programs, since the GPU's pages cannot be swapped out.
MemoryInfo memory_for_integrated_gpu(const std::filesystem::path& root = "/");
std::string processor_name(const std::filesystem::path& root = "/");

// Of cores with these values in Linux's cpu_capacity.
int count_big_cores(const std::vector<std::size_t>& capacities);

struct Bandwidth {
  int threads = 0;
  double bytes_per_second = 0;
};

// How fast 1, 2, 4... threads, and at last `most_threads`, read memory. It takes a few tenths of a second.
std::vector<Bandwidth> measure_bandwidth(int most_threads);

// Takes twice as many of `cores` as saturate memory: plain decoding gains nothing beyond that point, but prefill and
// drafts do more arithmetic for each byte. A few cores are all taken, unmeasured.
int choose_threads(int cores, const std::function<std::vector<Bandwidth>(int)>& measure);
// The choice for this machine, made once.
int default_threads();

}  // namespace outrider::ops::cpu

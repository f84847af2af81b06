// What this process may use of the machine, within its affinity and its container's limits.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "ops/device.h"

namespace outrider::ops::cpu {

// `root` is the folder that holds proc and sys.
int usable_cores(const std::filesystem::path& root = "/");
// Counts each hardware thread of a core.
int usable_threads(const std::filesystem::path& root = "/");
MemoryInfo usable_memory(const std::filesystem::path& root = "/");
std::string processor_name(const std::filesystem::path& root = "/");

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

// Reads the limits from /proc and the cgroup files, and measures the memory's bandwidth.
#include "ops/cpu/machine.h"

#include <fmt/core.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "ops/cpu/thread_pool.h"

namespace outrider::ops::cpu {
namespace {

using std::filesystem::path;

// The numbers that a file begins with. "max" and -1 stand for no limit, and end the list.
std::vector<std::size_t> numbers_in(const path& file) {
  std::ifstream in(file);
  std::vector<std::size_t> numbers;
  for (std::int64_t number = 0; in >> number && number >= 0;) numbers.push_back(number);
  return numbers;
}

std::optional<std::size_t> number_in(const path& file) {
  const std::vector<std::size_t> numbers = numbers_in(file);
  return numbers.empty() ? std::nullopt : std::optional(numbers[0]);
}

// From a file of lines that begin with a name and a number.
std::size_t named_number(const path& file, std::string_view wanted) {
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);) {
    std::istringstream words(line);
    std::string name;
    std::size_t number = 0;
    if (words >> name >> number && name == wanted) return number;
  }
  return 0;
}

// The process's control groups and all above them, in version 2 and in version 1's tree for `controller`.
std::vector<path> control_groups(const path& root, const std::string& controller) {
  std::vector<path> groups;
  std::ifstream in(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(in, id, ':') && std::getline(in, controllers, ':') && std::getline(in, group);) {
    path folder = root / "sys/fs/cgroup";
    if (!controllers.empty()) {
      if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
      folder /= controller;
    }
    groups.push_back(folder);
    for (const path& name : path(group).relative_path()) groups.push_back(folder /= name);
  }
  return groups;
}

// Each core's speed as the scheduler rates it, or 0.
std::vector<std::size_t> core_capacities(const path& root) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return std::vector<std::size_t>(std::thread::hardware_concurrency());
  std::set<std::size_t> cores;  // each known by its first hardware thread
  std::vector<std::size_t> capacities;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const path folder = root / fmt::format("sys/devices/system/cpu/cpu{}", cpu);
    if (cores.insert(number_in(folder / "topology/thread_siblings_list").value_or(cpu)).second) {
      capacities.push_back(number_in(folder / "cpu_capacity").value_or(0));
    }
  }
  return capacities;
}

int within_quota(std::size_t cores, const path& root) {
  for (const path& group : control_groups(root, "cpu")) {
    std::vector<std::size_t> share = numbers_in(group / "cpu.max");  // quota and period
    if (const auto quota = number_in(group / "cpu.cfs_quota_us")) {
      share = {*quota, number_in(group / "cpu.cfs_period_us").value_or(0)};
    }
    if (share.size() == 2 && share[1] > 0) cores = std::min(cores, share[0] / share[1]);
  }
  return std::max(1, static_cast<int>(cores));
}

// One word of each cache line, fetched ahead as the kernels do.
std::uint64_t read_lines(const std::uint64_t* words, std::size_t count) {
  constexpr std::size_t kLine = 8;
  constexpr std::size_t kAhead = 512;
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < count; i += kLine) {
    __builtin_prefetch(words + std::min(i + kAhead, count - 1), 0, 2);
    sum += words[i];
  }
  return sum;
}

}  // namespace

int usable_cores(const path& root) { return within_quota(core_capacities(root).size(), root); }

// A step waits for its slowest task. But where the big cores are few, the others have too much of the speed to idle.
int count_big_cores(const std::vector<std::size_t>& capacities) {
  const auto is_big = [&](std::size_t capacity) { return 5 * capacity >= 4 * std::ranges::max(capacities); };
  const auto big = std::ranges::count_if(capacities, is_big);
  return static_cast<int>(3 * big >= std::ssize(capacities) ? big : std::ssize(capacities));
}

int usable_big_cores(const path& root) { return within_quota(count_big_cores(core_capacities(root)), root); }

int usable_threads(const path& root) {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return within_quota(known ? CPU_COUNT(&allowed) : std::thread::hardware_concurrency(), root);
}

std::string processor_name(const path& root) {
  std::ifstream in(root / "proc/cpuinfo");
  for (std::string line; std::getline(in, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  // Arm's processors give only numbers there, so the machine's name stands in.
  for (const char* file : {"proc/device-tree/model", "sys/class/dmi/id/product_name"}) {
    if (std::string name; std::getline(std::ifstream(root / file), name) && !name.empty())
      return name.substr(0, name.find('\0'));
  }
  return "unnamed";
}

std::vector<Bandwidth> measure_bandwidth(int most_threads) {
  constexpr std::size_t kPieceBytes = 2 << 20;
  constexpr std::size_t kPieceWords = kPieceBytes / sizeof(std::uint64_t);
  // Well beyond the caches, which grow with the cores, if there is that much to spare.
  const std::size_t wanted = std::clamp(16 * most_threads, 128, 1024);
  const int pieces = static_cast<int>(std::clamp<std::size_t>(usable_memory().free / 4 / kPieceBytes, 1, wanted));
  const std::unique_ptr<std::uint64_t[], void (*)(void*)> words(
      static_cast<std::uint64_t*>(std::aligned_alloc(kPieceBytes, pieces * kPieceBytes)), std::free);
  if (!words) throw std::bad_alloc();
  madvise(words.get(), pieces * kPieceBytes, MADV_HUGEPAGE);
  ThreadPool(most_threads).run(pieces, [&](int piece) { std::fill_n(&words[piece * kPieceWords], kPieceWords, 1); });

  std::vector<Bandwidth> results;
  std::atomic<std::uint64_t> sum = 0;
  int first = 0;  // each pass goes on where the last ended, so that it finds nothing cached
  for (int threads = 1; results.empty() || results.back().threads < most_threads; threads *= 2) {
    Bandwidth& result = results.emplace_back(Bandwidth{.threads = std::min(threads, most_threads)});
    const int count = std::min(pieces, 32 * result.threads);
    ThreadPool pool(result.threads);
    for (int pass = 0; pass < 3; ++pass, first += count) {
      const auto start = std::chrono::steady_clock::now();
      pool.run(count, [&](int i) { sum += read_lines(&words[(first + i) % pieces * kPieceWords], kPieceWords); });
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
      result.bytes_per_second =
          std::max(result.bytes_per_second, static_cast<double>(count * kPieceBytes) / took.count());
    }
  }
  return results;
}

int choose_threads(int cores, const std::function<std::vector<Bandwidth>(int)>& measure) {
  constexpr int kFew = 8;
  constexpr double kSaturated = 0.9;
  if (cores <= kFew) return cores;
  const std::vector<Bandwidth> curve = measure(cores);
  const double peak = std::ranges::max(curve, {}, &Bandwidth::bytes_per_second).bytes_per_second;
  const auto saturates = [&](const Bandwidth& point) { return point.bytes_per_second >= kSaturated * peak; };
  return std::clamp(2 * std::ranges::find_if(curve, saturates)->threads, kFew, cores);
}

int default_threads() {
  static const int threads = choose_threads(usable_big_cores(), measure_bandwidth);
  return threads;
}

MemoryInfo usable_memory(const path& root) {
  MemoryInfo memory{.free = named_number(root / "proc/meminfo", "MemAvailable:") * 1024,
                    .total = named_number(root / "proc/meminfo", "MemTotal:") * 1024};
  for (const path& group : control_groups(root, "memory")) {
    const auto apply_limit = [&](const char* limit_file, const char* usage_file, const std::string& prefix) {
      const auto limit = number_in(group / limit_file);
      if (!limit) return;
      // Cached files count as used, but give way.
      const std::size_t cached = named_number(group / "memory.stat", prefix + "active_file") +
                                 named_number(group / "memory.stat", prefix + "inactive_file");
      const std::size_t used = std::max(number_in(group / usage_file).value_or(0), cached) - cached;
      memory.total = std::min(memory.total, *limit);
      memory.free = std::min(memory.free, *limit - std::min(*limit, used));
    };
    apply_limit("memory.max", "memory.current", "");
    apply_limit("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  }
  return memory;
}

MemoryInfo memory_for_integrated_gpu(const path& root) {
  constexpr std::size_t kLeastSpared = std::size_t{512} << 20;
  constexpr std::size_t kMostSpared = std::size_t{4} << 30;
  MemoryInfo memory = usable_memory(root);
  memory.free -= std::min(memory.free, std::clamp(memory.total / 16, kLeastSpared, kMostSpared));
  return memory;
}

}  // namespace outrider::ops::cpu

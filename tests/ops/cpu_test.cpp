// The CPU device's threads and its view of the machine.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "ops/cpu/machine.h"
#include "ops/cpu/open.h"
#include "ops/cpu/thread_pool.h"

namespace outrider::ops::cpu {
namespace {

using std::chrono_literals::operator""ms;

TEST(ThreadPoolTest, RunsEveryTaskOnceWithFarMoreThreadsThanCores) {
  ThreadPool pool(4 * usable_cores() + 8);
  for (int job = 0; job < 2000; ++job) {
    std::vector<int> runs(job % 37);
    pool.run(job % 37, [&](int task) { ++runs[task]; });
    ASSERT_EQ(runs, std::vector(job % 37, 1));
  }
}

TEST(ThreadPoolTest, SleepsWhenIdleAndWakesForWork) {
  ThreadPool pool(3);
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(100ms);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 50);
  // These tasks end only if all three threads take one.
  std::atomic<int> started = 0;
  pool.run(3, [&](int) {
    ++started;
    while (started < 3) std::this_thread::sleep_for(1ms);
  });
}

TEST(ThreadCountTest, FollowsThePointWhereMemorySaturates) {
  // Each thread reads 10 GB/s, up to the machine's limit.
  const auto limited_to = [](double limit) {
    return [limit](int most) {
      std::vector<Bandwidth> curve;
      for (int threads = 1; threads <= most; threads *= 2) curve.push_back({threads, std::min(1e10 * threads, limit)});
      return curve;
    };
  };
  EXPECT_EQ(choose_threads(64, limited_to(85e9)), 16);
  EXPECT_EQ(choose_threads(64, limited_to(600e9)), 64);
  EXPECT_EQ(choose_threads(16, limited_to(20e9)), 8);
  EXPECT_EQ(choose_threads(6, nullptr), 6);
}

TEST(ThreadCountTest, BandwidthIsMeasuredUpToTheLastThread) {
  std::vector<int> counts;
  for (const Bandwidth& point : measure_bandwidth(3)) {
    counts.push_back(point.threads);
    EXPECT_GT(point.bytes_per_second, 1e7);
    EXPECT_LT(point.bytes_per_second, 1e12);
  }
  EXPECT_EQ(counts, (std::vector{1, 2, 3}));
}

TEST(CpuMemoryTest, IsCommittedOnlyWhenUsed) {
  constexpr std::size_t kBytes = 256 << 20;
  const std::size_t page = sysconf(_SC_PAGESIZE);
  const auto device = open_cpu({.threads = 1});
  const Buffer buffer = device->allocate(kBytes);
  std::vector<unsigned char> resident(kBytes / page);
  ASSERT_EQ(mincore(buffer.get() - reinterpret_cast<std::uintptr_t>(buffer.get()) % page, kBytes, resident.data()), 0);
  EXPECT_LT(std::ranges::count(resident, 1), resident.size() / 10);
}

class MachineTest : public testing::Test {
 protected:
  MachineTest() { write("proc/meminfo", "MemTotal:  8000 kB\nMemFree:  100 kB\nMemAvailable:  6000 kB\n"); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& file, const std::string& text) const {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text;
  }

  std::filesystem::path root_ = std::filesystem::path(testing::TempDir()) / ("machine-" + std::to_string(getpid()));
};

TEST_F(MachineTest, WithoutLimitsAllIsUsable) {
  const int cores = usable_cores(root_);
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(usable_cores(root_), cores);
  EXPECT_EQ(usable_memory(root_).total, 8000 * 1024);
  EXPECT_EQ(usable_memory(root_).free, 6000 * 1024);
}

TEST_F(MachineTest, HardwareThreadsOfOneCoreCountOnce) {
  for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_CONF); ++cpu) {
    write("sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list", "0-1023\n");
  }
  EXPECT_EQ(usable_cores(root_), 1);
  EXPECT_GE(usable_threads(root_), usable_threads());
}

TEST(ThreadCountTest, LeavesOutLittleCoresUnlessTheBigAreFew) {
  const auto big_among = [](std::initializer_list<std::pair<int, std::size_t>> clusters) {
    std::vector<std::size_t> capacities;
    for (const auto& [count, capacity] : clusters) capacities.insert(capacities.end(), count, capacity);
    return count_big_cores(capacities);
  };
  EXPECT_EQ(big_among({{5, 718}, {5, 997}, {5, 731}, {4, 1017}, {1, 1024}}), 10);
  EXPECT_EQ(big_among({{12, 1024}}), 12);
  EXPECT_EQ(big_among({{16, 0}}), 16);
  EXPECT_EQ(big_among({{1, 1024}, {7, 600}}), 8);
}

TEST_F(MachineTest, EachCoresCapacityIsRead) {
  if (usable_cores(root_) < 2) GTEST_SKIP() << "there is only one core";
  for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_CONF); ++cpu) {
    write("sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/cpu_capacity", cpu % 2 == 0 ? "1024\n" : "512\n");
  }
  EXPECT_LT(usable_big_cores(root_), usable_cores(root_));
}

TEST_F(MachineTest, AnArmProcessorIsNamedAfterItsMachine) {
  write("proc/cpuinfo", "processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd85\n");
  write("sys/class/dmi/id/product_name", "A workstation\n");
  EXPECT_EQ(processor_name(root_), "A workstation");
  write("proc/device-tree/model", std::string("A board") + '\0');
  EXPECT_EQ(processor_name(root_), "A board");
}

TEST_F(MachineTest, AnIntegratedGpuMayTakeThePageCacheButNotTheWholeMachine) {
  constexpr std::size_t kGibibyte = 1 << 30;
  const auto free_with = [&](int total, int available) {
    write("proc/meminfo", "MemTotal: " + std::to_string(total << 20) +
                              " kB\nMemFree: 1024 kB\nMemAvailable: " + std::to_string(available << 20) + " kB\n");
    return memory_for_integrated_gpu(root_).free;
  };
  EXPECT_EQ(free_with(120, 110), 106 * kGibibyte);
  EXPECT_EQ(free_with(8, 6), 11 * kGibibyte / 2);
  EXPECT_EQ(free_with(120, 2), 0);
}

TEST_F(MachineTest, ALimitOnAParentGroupCounts) {
  write("proc/self/cgroup", "0::/jobs/this\n");
  write("sys/fs/cgroup/jobs/cpu.max", "150000 100000\n");
  write("sys/fs/cgroup/jobs/memory.max", "5000\n");
  write("sys/fs/cgroup/jobs/memory.current", "4000\n");
  write("sys/fs/cgroup/jobs/memory.stat", "anon 1000\ninactive_file 2000\nactive_file 500\n");
  write("sys/fs/cgroup/jobs/this/memory.max", "max\n");
  EXPECT_EQ(usable_cores(root_), 1);
  EXPECT_EQ(usable_threads(root_), 1);
  EXPECT_EQ(usable_memory(root_).total, 5000);
  EXPECT_EQ(usable_memory(root_).free, 3500);
}

TEST_F(MachineTest, FirstVersionGroupsCount) {
  write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "6000\n");
  EXPECT_EQ(usable_cores(root_), 1);
  EXPECT_EQ(usable_memory(root_).total, 5000);
  EXPECT_EQ(usable_memory(root_).free, 0);
}

}  // namespace
}  // namespace outrider::ops::cpu

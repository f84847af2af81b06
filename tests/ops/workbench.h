// Every operator test runs on every device, whose name ends the test's: --gtest_filter='*/cuda' picks one.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ops/device.h"
#include "ops/numbers.h"
#include "ops/weights.h"

namespace outrider::ops {

inline constexpr float kEpsilon = 1e-6F;

// Reads an operand out through a product with the identity. A CPU would take long over a wide one, so there the
// columns are folded onto a prime number of outputs.
struct Observer {
  Operand operand;
  Project project;

  [[nodiscard]] int columns() const { return project.matrices[0].rows; }
  [[nodiscard]] Grid seen(const Grid& operand_values) const;
};

// A device and the memory that one test uses. All that is sized by rows has room for padded_rows().
class Workbench {
 public:
  explicit Workbench(std::unique_ptr<Device> opened) : owned_(std::move(opened)), device(*owned_) {}

  std::byte* allocate(std::size_t bytes);
  template <class T>
  T* upload(const std::vector<T>& values) {
    std::byte* to = allocate(values.size() * sizeof(T));
    device.upload(to, std::as_bytes(std::span(values)));
    return reinterpret_cast<T*>(to);
  }
  float* upload(const Grid& values);
  float* floats(int rows, int columns);
  void write(float* to, const Grid& values);
  Grid read(const float* from, int rows, int columns);

  Matrix empty_matrix(const Weights& weights);
  Matrix matrix(const Weights& weights);
  Operand operand(int rows, int width);
  Residual residual(int rows, const Grid& norm, float epsilon = kEpsilon);
  Observer observer(int rows, int width);

  // A GPU rounds both inputs of a product to FP16. `scale` allows for several products in a row.
  [[nodiscard]] Tolerance tolerance(double scale = 1) const;
  [[nodiscard]] bool on_gpu() const { return device.traits().asynchronous; }
  int new_program() { return programs_++; }

 private:
  std::unique_ptr<Device> owned_;
  std::vector<Buffer> buffers_;
  int programs_ = 0;

 public:
  Device& device;
  Random random;
};

// Adds the sequence with a row for each parent.
void add_sequence(BoundStep& step, BoundSequence sequence, std::span<const int> parents);
void set_replay(BoundSequence& sequence, std::span<const int> path);

// Turns the problems of one case into one failure of a few lines.
class Findings {
 public:
  explicit Findings(std::string subject) : subject_(std::move(subject)) {}
  Findings(const Findings&) = delete;
  Findings& operator=(const Findings&) = delete;
  ~Findings();

  void add(const std::string& where, const std::string& problem);  // "" is no problem

 private:
  std::string subject_;
  std::string details_;
  int count_ = 0;
};

class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  Workbench& bench() { return *bench_; }
  // Gives another device of the test's kind, or null if it has marked the test as skipped.
  static std::unique_ptr<Device> open();

  std::unique_ptr<Workbench> bench_;
};

#ifdef __aarch64__
#define OUTRIDER_VECTOR_CPUS "cpu_neon"
#else
#define OUTRIDER_VECTOR_CPUS "cpu_avx2", "cpu_avx512", "cpu_vnni"
#endif

#define OUTRIDER_ON_EVERY_DEVICE(Suite)                                                                             \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("cpu_portable", OUTRIDER_VECTOR_CPUS, "cuda", "cuda_portable"), \
                           [](const auto& test) { return test.param; })

}  // namespace outrider::ops

// Stands in for the GPU in a build without CUDA.
#include <memory>

#include "ops/cuda/cards.h"
#include "ops/cuda/open.h"

namespace outrider::ops {

namespace {

constexpr const char* kNoCuda = "this build has no CUDA support; ./run.sh adds it if it finds a card and the toolkit";

}  // namespace

std::unique_ptr<Device> open_cuda(const CudaOptions& /*options*/) { throw NoGpuDriver(kNoCuda); }

std::vector<CardInfo> list_cards() { throw NoGpuDriver(kNoCuda); }

std::string describe_cuda(const CudaOptions& options) { return open_cuda(options)->name(); }

}  // namespace outrider::ops

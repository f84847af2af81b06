#pragma once

#include <cstdint>
#include <span>

#include "model/step_builder.h"
#include "ops/device.h"

namespace outrider {

// Takes the steps of a Model that has no weights of its own, since ranks hold them.
class StepRunner {
 public:
  // Model::run(), run_mtp() and run_block().
  enum class Network : std::uint8_t { Target, Mtp, Block };

  StepRunner() = default;
  StepRunner(const StepRunner&) = delete;
  StepRunner& operator=(const StepRunner&) = delete;
  virtual ~StepRunner() = default;

  // `handles` is the Model's table, which only grows.
  virtual ops::StepId run(Network network, const ops::Step& step, int shortlist, const ops::HandleTable& handles) = 0;
  virtual void keep_paths(std::span<const AcceptedPath> paths, const ops::HandleTable& handles) = 0;
};

}  // namespace outrider

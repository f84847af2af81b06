// Stands in for gloo.cpp in a build without Gloo.
#include <memory>
#include <stdexcept>

#include "ops/ranks/open.h"

namespace outrider::ops {

std::unique_ptr<Collectives> open_gloo(const Rendezvous& /*rendezvous*/) {
  throw std::runtime_error("CPU ranks need Gloo, which this build lacks; install libgloo-dev and build again");
}

}  // namespace outrider::ops

// Opens one rank's end of the collectives, in one of four forms.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ops/collectives.h"
#include "ops/device.h"

namespace outrider::ops {

// How processes find each other.
struct Rendezvous {
  int rank = 0;
  int ranks = 1;
  std::string address = "127.0.0.1";  // numeric; the library listens there and nowhere else
  // Takes a note from every rank, and gives them all by rank. It throws if a rank is lost.
  std::function<std::vector<std::string>(const std::string& own)> swap_notes;
  // Throws if a rank is lost.
  std::function<void()> check;
};

// Every rank calls the same one of these at the same time. They throw std::runtime_error if the library is absent.
// Neither has a time limit for an exchange: the caller watches the ranks, and calls Collectives::abort().
std::unique_ptr<Collectives> open_gloo(const Rendezvous& rendezvous);
std::unique_ptr<Collectives> open_nccl(const Rendezvous& rendezvous, Device& gpu);

// Loads NCCL, and gives its version. Throws std::runtime_error saying how to get it.
int nccl_version();

// Exchanges nothing, so that one rank's share of a step can be timed alone. Its results mean nothing.
std::unique_ptr<Collectives> open_silent(int rank, int ranks);

// Ranks that are threads of one process, each with a device of its own. An exchange is a copy between the devices,
// for which the threads wait, so it cannot be recorded. The devices may all be on one card.
class InProcess {
 public:
  explicit InProcess(int ranks);

  // The result may outlive this object. Aborting one rank's end aborts them all.
  [[nodiscard]] std::unique_ptr<Collectives> open(int rank, Device& device) const;

 private:
  struct Offers;
  class End;

  std::shared_ptr<Offers> offers_;
};

}  // namespace outrider::ops

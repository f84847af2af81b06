// Chooses a card, checks that the driver and this build can use it, and finds what the launch plans need to know.
#pragma once

#include <cstddef>

#include "ops/cuda/cards.h"
#include "ops/cuda/open.h"
#include "ops/cuda/runtime/card.h"

namespace outrider::ops::cuda {

// Every block of the experts' kernels sorts a step's choices in shared memory. The largest step needs this much.
inline constexpr int kRoomySharedBytes = 160 << 10;

struct SelectedCard {
  CardInfo info;
  Card card;
  std::size_t context_bytes = 0;
};

// Makes it the calling thread's current card. Throws as open_cuda() does.
SelectedCard select_card(const CudaOptions& options);

}  // namespace outrider::ops::cuda

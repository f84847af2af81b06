// What the driver's management library knows of a card. Unlike CUDA it answers without a context, and under WSL2 it
// counts the memory of Windows' programs. Containers may lack it.
#pragma once

#include <cstddef>
#include <optional>

namespace outrider::ops::cuda::nvml {

// These take CUDA's index of a card.
std::optional<std::size_t> free_bytes(int index);
bool drives_display(int index);

}  // namespace outrider::ops::cuda::nvml

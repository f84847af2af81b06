// The part of cards.h that needs no CUDA.
#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "ops/cuda/cards.h"

namespace outrider::ops {

const CardInfo& choose_card(std::span<const CardInfo> cards, std::optional<int> index) {
  const auto merit = [](const CardInfo& card) {
    return std::pair(card.is_supported(), card.free.value_or(card.total));
  };
  const auto chosen =
      index ? std::ranges::find(cards, *index, &CardInfo::index) : std::ranges::max_element(cards, {}, merit);
  if (chosen == cards.end()) {
    std::string known;
    for (const CardInfo& card : cards) {
      known += fmt::format("{}cuda:{} ({})", known.empty() ? "" : ", ", card.index, card.name);
    }
    throw std::runtime_error(fmt::format("there is no cuda:{}; this machine has {}", index.value_or(0), known));
  }
  if (!chosen->is_supported()) {
    throw std::runtime_error(fmt::format("the {} is too old; compute capability 8.0 is the least", chosen->name));
  }
  return *chosen;
}

std::string describe(const CardInfo& card) {
  return fmt::format("{}, compute capability {}.{}, {} multiprocessors{}{}", card.name, card.major, card.minor,
                     card.sm_count, card.wsl ? ", under WSL2" : "", card.display ? ", with a display" : "");
}

std::string explain_old_driver(int driver, int toolkit) {
  constexpr int kOldestToolkit = 12;  // its later releases run on any driver for CUDA 12
  const int major = toolkit / 1000;
  const char* release = major == 12 ? " (release 525)" : (major == 13 ? " (release 580)" : "");
  const bool older_helps = driver / 1000 >= kOldestToolkit;
  return fmt::format(
      "the NVIDIA driver is too old: it is for CUDA {}.{}, and this build needs one for CUDA {}{}; {}", driver / 1000,
      driver % 1000 / 10, major, release,
      older_helps ? fmt::format("update it, or build with a toolkit of CUDA {}", driver / 1000) : "update it");
}

}  // namespace outrider::ops

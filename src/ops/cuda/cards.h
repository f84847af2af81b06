// The GPUs of this machine. This header needs no CUDA, and a build without CUDA has it too.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace outrider::ops {

// A plan leaves this much more free on a card that drives a display, for windows that are opened later.
inline constexpr std::size_t kDisplayBytes = std::size_t{768} << 20;

struct CardInfo {
  int index = 0;  // CUDA's
  std::string name;
  int major = 0;  // of the compute capability
  int minor = 0;
  int sm_count = 0;
  std::size_t total = 0;
  std::optional<std::size_t> free;  // unknown without NVML, and where the memory is the host's
  bool integrated = false;          // its memory is the host's
  bool display = false;
  bool watchdog = false;  // the system stops a kernel that runs for seconds
  bool wsl = false;

  [[nodiscard]] bool is_supported() const { return major >= 8; }
};

// It makes no context on any card. It throws as open_cuda() does, and never gives an empty list.
std::vector<CardInfo> list_cards();

// Gives the card that is asked for, or else the supported one with most free memory. Throws std::runtime_error.
const CardInfo& choose_card(std::span<const CardInfo> cards, std::optional<int> index);

std::string describe(const CardInfo& card);

// Says why a driver for CUDA `driver` cannot run a build with CUDA `toolkit`. Both are 1000 major + 10 minor.
std::string explain_old_driver(int driver, int toolkit);

}  // namespace outrider::ops

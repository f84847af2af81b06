#include "engine/ranks/card_sharing.h"

#include <fmt/core.h>

#include <algorithm>

#include "engine/startup/shared_block.h"

namespace outrider::ranks {
namespace {

// These are estimates, since a rank's plan is known only when the ranks have met.
constexpr std::size_t kRankOverhead = std::size_t{1536} << 20;  // the driver, NCCL, scratch memory and headroom
constexpr std::size_t kLeastShare = std::size_t{2} << 30;       // a layer, the embedding and their cache

std::size_t free_memory(const ops::CardInfo& card) {
  return less(card.free.value_or(card.total), card.display ? ops::kDisplayBytes : 0);
}

bool has_room(const ops::CardInfo& card) { return free_memory(card) >= kRankOverhead + kLeastShare; }

}  // namespace

std::vector<ops::CardInfo> cards_of_one_kind(std::span<const ops::CardInfo> cards, std::optional<int> first) {
  const ops::CardInfo& best = ops::choose_card(cards, first);
  std::vector<ops::CardInfo> chosen{best};
  for (const bool roomy : {true, false}) {
    for (const ops::CardInfo& card : cards) {
      const bool alike = card.index != best.index && card.major == best.major && card.minor == best.minor;
      if (alike && has_room(card) == roomy) chosen.push_back(card);
    }
  }
  return chosen;
}

std::vector<int> cards_to_share(std::span<const ops::CardInfo> cards, std::size_t needed,
                                std::optional<std::size_t> limit, std::vector<std::string>& notes) {
  std::vector<int> chosen;
  std::size_t room = 0;
  for (const ops::CardInfo& card : cards) {
    const std::size_t free = free_memory(card);
    if (has_room(card)) {
      chosen.push_back(card.index);
      room += less(std::min(free, limit.value_or(free)), kRankOverhead);
    } else if (&card != &cards.front()) {
      notes.push_back(fmt::format("GPU {} is not used: it has only {} free", card.index, format_bytes(free)));
    }
  }
  if (chosen.size() < 2) return {};
  if (room >= needed) return chosen;
  notes.push_back(
      fmt::format("only one of {} GPUs is used: together they have about {} for a model that needs {}, and "
                  "several cannot stream it from the host",
                  chosen.size(), format_bytes(room), format_bytes(needed)));
  return {};
}

}  // namespace outrider::ranks

// Which cards a model gets when no flag names them. Other programs may have filled some, and a card that cannot hold
// its rank would end a start that one card alone could make.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/cuda/cards.h"

namespace outrider::ranks {

// Gives the card that one rank would take, and then the others that give the same bits, those that are full last.
std::vector<ops::CardInfo> cards_of_one_kind(std::span<const ops::CardInfo> cards, std::optional<int> first);

// Gives those of the cards that have room for a rank, or none if they are fewer than two or together have less than
// `needed`. `limit` is --gpu-memory. A note says why a card is left out.
std::vector<int> cards_to_share(std::span<const ops::CardInfo> cards, std::size_t needed,
                                std::optional<std::size_t> limit, std::vector<std::string>& notes);

}  // namespace outrider::ranks

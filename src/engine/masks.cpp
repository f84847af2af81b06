#include "engine/masks.h"

#include <algorithm>

namespace outrider {
namespace {

bool allows_any(std::span<const std::uint32_t> mask, int token_count) {
  if (std::ranges::any_of(mask.first(token_count / 32), [](std::uint32_t word) { return word != 0; })) return true;
  return token_count % 32 != 0 && (mask[token_count / 32] & ((1U << token_count % 32) - 1)) != 0;
}

}  // namespace

Masks::Masks(Model& model, ops::Device& device)
    : device_(device),
      words_((model.config().vocabulary + 31) / 32),
      token_count_(model.options().token_count),
      host_(words_ * model.options().max_draws),
      buffer_(device.allocate(host_.size() * sizeof(std::uint32_t))),
      masks_(model.handles().add(buffer_.get(), words_ * sizeof(std::uint32_t))) {}

std::optional<ops::Handle> Masks::add(Constraint& constraint) {
  if (!constraint.fill_mask(next())) return ops::Handle{};
  if (!allows_any(next(), token_count_)) return std::nullopt;
  return masks_.at(used_++);
}

ops::Handle Masks::add_required(Constraint& constraint) {
  if (const auto mask = add(constraint)) return *mask;
  throw std::runtime_error("the output constraint allows no token here");
}

ops::Handle Masks::add_only(TokenId token) {
  std::ranges::fill(next(), 0);
  next()[token / 32] = 1U << token % 32;
  return masks_.at(used_++);
}

void Masks::upload() {
  if (used_ > 0) device_.upload(buffer_.get(), std::as_bytes(std::span(host_).first(used_ * words_)));
}

}  // namespace outrider

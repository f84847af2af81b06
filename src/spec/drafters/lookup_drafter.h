#pragma once

#include "spec/drafters/drafter.h"

namespace outrider::spec {

// Proposes what followed the longest earlier match of the text's end, all at once.
class LookupDrafter final : public Drafter {
 public:
  [[nodiscard]] std::string_view name() const override { return "lookup"; }
  std::unique_ptr<State> open(const Text& text) override;
  int extend(std::span<const Job> jobs) override;
};

}  // namespace outrider::spec

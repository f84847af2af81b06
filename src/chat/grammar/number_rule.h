// Which numbers may be written, judged on their text as it grows.
#pragma once

#include <optional>
#include <string_view>

#include "chat/grammar/decimal.h"

namespace outrider::grammar {

class NumberRule {
 public:
  struct Bound {
    Decimal value;
    bool open = false;  // the value itself is left out
  };

  void raise_minimum(const Bound& bound);
  void lower_maximum(const Bound& bound);
  // Returns false, and changes nothing, if the steps have no common multiple of at most 18 digits.
  bool add_step(const Decimal& step);
  // No point and no exponent may be written. The rule must have a whole step.
  void keep_to_digits() { digits_only_ = true; }
  // Most clients read a fraction into a double, which must not land on an open bound. Call this last.
  void close_bounds();

  [[nodiscard]] bool contains(const Decimal& value) const;
  // Whether the text is an allowed number, and whether more text can make it one.
  [[nodiscard]] bool allows(std::string_view text) const;
  [[nodiscard]] bool allows_prefix(std::string_view text) const;

  [[nodiscard]] bool digits_only() const { return digits_only_; }
  // How many numbers it allows, or fewer.
  [[nodiscard]] double count() const;

 private:
  struct Spelling;
  struct Side;
  [[nodiscard]] std::optional<Spelling> split(std::string_view text) const;
  [[nodiscard]] Side side(bool negative) const;
  [[nodiscard]] bool allows_mantissa(const Spelling& spelling) const;
  [[nodiscard]] bool allows_exponent(const Spelling& spelling) const;

  std::optional<Bound> low_;
  std::optional<Bound> high_;
  std::optional<Decimal> step_;
  bool digits_only_ = false;
};

}  // namespace outrider::grammar

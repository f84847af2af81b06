// Exact decimal numbers. A double would lose the digits of a bound or of a constant.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

namespace outrider::grammar {

class Decimal {
 public:
  Decimal() = default;
  // `text` is a JSON number, though it may have leading zeros or end with its point.
  explicit Decimal(std::string_view text);

  [[nodiscard]] bool is_zero() const { return digits_.empty(); }
  [[nodiscard]] bool is_negative() const { return negative_; }
  [[nodiscard]] bool is_whole() const { return exponent_ >= 0; }
  // The value is digits() times ten to the exponent(). The digits neither begin nor end with a zero.
  [[nodiscard]] const std::string& digits() const { return digits_; }
  [[nodiscard]] int exponent() const { return exponent_; }
  // How many digits stand before the point. It is negative if zeros follow the point.
  [[nodiscard]] int magnitude() const { return static_cast<int>(digits_.size()) + exponent_; }

  [[nodiscard]] Decimal negated() const;
  [[nodiscard]] Decimal shifted(int places) const;  // times ten to this power
  // These two are for values that are not negative. A step is positive and has at most 18 digits.
  [[nodiscard]] Decimal plus_unit(int place) const;  // plus ten to this power, which is at most exponent()
  [[nodiscard]] Decimal rounded_up_to(const Decimal& step) const;

  [[nodiscard]] double to_double() const;
  // One spelling for all the numbers that a client would take for equal.
  [[nodiscard]] std::string canonical() const;

  friend bool operator==(const Decimal&, const Decimal&) = default;
  friend std::strong_ordering operator<=>(const Decimal& a, const Decimal& b);

 private:
  Decimal(std::string digits, int exponent);
  [[nodiscard]] std::string digits_down_to(int place) const;

  bool negative_ = false;
  std::string digits_;
  int exponent_ = 0;
};

}  // namespace outrider::grammar

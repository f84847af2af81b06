#include "chat/grammar/decimal.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace outrider::grammar {
namespace {

constexpr int kLargestExponent = 1'000'000;  // beyond it, exponents are taken for equal
constexpr int kLongestWhole = 400;

void add(std::string& digits, std::uint64_t amount) {
  for (auto at = digits.rbegin(); at != digits.rend() && amount > 0; ++at, amount /= 10) {
    amount += *at - '0';
    *at = static_cast<char>('0' + (amount % 10));
  }
  if (amount > 0) digits.insert(0, std::to_string(amount));
}

}  // namespace

Decimal::Decimal(std::string digits, int exponent) : digits_(std::move(digits)) {
  digits_.erase(0, digits_.find_first_not_of('0'));
  if (digits_.empty()) return;
  const std::size_t length = digits_.find_last_not_of('0') + 1;
  exponent_ = exponent + static_cast<int>(digits_.size() - length);
  digits_.resize(length);
}

Decimal::Decimal(std::string_view text) {
  const std::size_t mark = std::min(text.find_first_of("eE"), text.size());
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  int exponent = 0;
  for (const char c : text.substr(mark)) {
    if (is_digit(c)) exponent = std::min((10 * exponent) + (c - '0'), kLargestExponent);
  }
  if (text.find('-', mark) != std::string_view::npos) exponent = -exponent;
  if (const std::size_t point = text.find('.'); point < mark) exponent -= static_cast<int>(mark - point - 1);
  std::string digits;
  std::ranges::copy_if(text.substr(0, mark), std::back_inserter(digits), is_digit);
  *this = Decimal(std::move(digits), exponent);
  negative_ = text.starts_with('-') && !is_zero();
}

Decimal Decimal::negated() const {
  Decimal result = *this;
  result.negative_ = !negative_ && !is_zero();
  return result;
}

Decimal Decimal::shifted(int places) const {
  Decimal result = *this;
  if (!is_zero()) result.exponent_ += places;
  return result;
}

std::string Decimal::digits_down_to(int place) const {
  std::string digits = digits_;
  digits.resize(is_zero() ? 0 : std::max(magnitude() - place, 0), '0');
  return digits;
}

Decimal Decimal::plus_unit(int place) const {
  std::string digits = digits_down_to(place);
  add(digits, 1);
  return {std::move(digits), place};
}

Decimal Decimal::rounded_up_to(const Decimal& step) const {
  std::string units = digits_down_to(step.exponent_);
  if (!is_zero() && exponent_ < step.exponent_) add(units, 1);
  const std::uint64_t factor = std::stoull(step.digits_);
  std::uint64_t remainder = 0;
  for (const char c : units) remainder = ((10 * remainder) + (c - '0')) % factor;
  add(units, (factor - remainder) % factor);
  return {std::move(units), step.exponent_};
}

double Decimal::to_double() const {
  return std::strtod(fmt::format("{}0{}e{}", negative_ ? "-" : "", digits_, exponent_).c_str(), nullptr);
}

std::string Decimal::canonical() const {
  if (is_zero()) return "0";
  if (!is_whole() || magnitude() > kLongestWhole) return fmt::format("{}", to_double() + 0.0);
  return (negative_ ? "-" : "") + digits_down_to(0);
}

std::strong_ordering operator<=>(const Decimal& a, const Decimal& b) {
  const auto sign = [](const Decimal& x) { return x.is_zero() ? 0 : x.negative_ ? -1 : 1; };
  if (sign(a) != sign(b)) return sign(a) <=> sign(b);
  const Decimal& left = a.negative_ ? b : a;
  const Decimal& right = a.negative_ ? a : b;
  if (left.magnitude() != right.magnitude()) return left.magnitude() <=> right.magnitude();
  return left.digits_ <=> right.digits_;
}

}  // namespace outrider::grammar

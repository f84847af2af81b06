#include "chat/grammar/number_rule.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>

namespace outrider::grammar {
namespace {

constexpr std::size_t kStepDigits = 18;
constexpr std::uint64_t kStepLimit = 1'000'000'000'000'000'000;
constexpr std::size_t kExponentDigits = 3;
constexpr int kLargestExponent = 999;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool is_above(const Decimal& value, const std::optional<NumberRule::Bound>& high) {
  return high && (high->open ? value >= high->value : value > high->value);
}

std::string_view take_digits(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return digits;
}

bool take(std::string_view& text, std::string_view choices) {
  const bool found = !text.empty() && choices.find(text[0]) != std::string_view::npos;
  if (found) text.remove_prefix(1);
  return found;
}

}  // namespace

struct NumberRule::Spelling {
  bool negative = false;
  std::string_view mantissa;  // without its sign
  std::string_view whole;
  std::optional<std::string_view> fraction;
  std::optional<std::string_view> exponent;
  char exponent_sign = 0;
};

// The sizes of the allowed numbers of one sign.
struct NumberRule::Side {
  Bound low;
  std::optional<Bound> high;
  std::optional<Decimal> step;

  [[nodiscard]] bool has_between(const Decimal& from, const std::optional<Decimal>& before) const {
    Decimal least = std::max(from, low.value);
    if (low.open && least == low.value) {
      least = least.plus_unit(std::min(least.exponent(), step ? step->exponent() : -kLargestExponent));
    }
    if (step) least = least.rounded_up_to(*step);
    return (!before || least < *before) && !is_above(least, high);
  }
};

void NumberRule::raise_minimum(const Bound& bound) {
  if (!low_ || bound.value > low_->value || (bound.value == low_->value && bound.open)) low_ = bound;
}

void NumberRule::lower_maximum(const Bound& bound) {
  if (!is_above(bound.value, high_)) high_ = bound;
}

bool NumberRule::add_step(const Decimal& step) {
  const Decimal& other = step_ ? *step_ : step;
  const int place = std::min(step.exponent(), other.exponent());
  if (std::max(step.magnitude(), other.magnitude()) - place > static_cast<int>(kStepDigits)) return false;
  const std::uint64_t a = std::stoull(step.shifted(-place).canonical());
  const std::uint64_t b = std::stoull(other.shifted(-place).canonical());
  if (a / std::gcd(a, b) >= kStepLimit / b + 1) return false;
  step_ = Decimal(std::to_string(std::lcm(a, b))).shifted(place);
  return true;
}

void NumberRule::close_bounds() {
  const auto close = [](std::optional<Bound>& bound, double inwards) {
    if (!bound || !bound->open) return;
    const double next = std::nextafter(bound->value.to_double(), inwards);
    if (std::isfinite(next)) bound = Bound{.value = Decimal(fmt::format("{}", next))};
  };
  if (step_) return;
  close(low_, kInfinity);
  close(high_, -kInfinity);
}

bool NumberRule::contains(const Decimal& value) const {
  if (is_above(value, high_) || (low_ && (low_->open ? value <= low_->value : value < low_->value))) return false;
  if (!step_ || value.is_zero()) return true;
  if (value.exponent() < step_->exponent()) return false;
  // A step has fewer than 64 factors of two or five, so further zeros decide nothing.
  const Decimal size = Decimal(value.digits()).shifted(std::min(value.exponent(), step_->exponent() + 64));
  return size.rounded_up_to(*step_) == size;
}

double NumberRule::count() const {
  if (!low_ || !high_) return kInfinity;
  const double width = high_->value.to_double() - low_->value.to_double();
  if (!step_) return width > 0 ? kInfinity : 1;
  const bool on_steps = contains(low_->value) && contains(high_->value);
  return std::floor(width / step_->to_double()) + (on_steps ? 1 : low_->open && high_->open ? -1 : 0);
}

std::optional<NumberRule::Spelling> NumberRule::split(std::string_view text) const {
  Spelling spelling{.negative = take(text, "-")};
  const std::string_view unsigned_text = text;
  spelling.whole = take_digits(text);
  if (spelling.whole.size() > 1 && spelling.whole[0] == '0') return std::nullopt;
  const bool goes_on = !spelling.whole.empty() && !digits_only_;
  if (goes_on && take(text, ".")) spelling.fraction = take_digits(text);
  spelling.mantissa = unsigned_text.substr(0, unsigned_text.size() - text.size());
  if (goes_on && !spelling.mantissa.ends_with('.') && take(text, "eE")) {
    spelling.exponent_sign = text.starts_with('-') ? '-' : text.starts_with('+') ? '+' : '\0';
    take(text, "+-");
    spelling.exponent = take_digits(text);
    if (spelling.exponent->size() > kExponentDigits) return std::nullopt;
  }
  return text.empty() ? std::optional(spelling) : std::nullopt;
}

NumberRule::Side NumberRule::side(bool negative) const {
  const auto mirrored = [](const std::optional<Bound>& bound) {
    return bound ? std::optional(Bound{.value = bound->value.negated(), .open = bound->open}) : std::nullopt;
  };
  const std::optional<Bound> low = negative ? mirrored(high_) : low_;
  Side side{.high = negative ? mirrored(low_) : high_, .step = step_};
  if (low && !low->value.is_negative()) side.low = *low;
  // A minus sign must not be a way to write zero where nothing below it is allowed, nor a second way to write it.
  if (negative && side.low.value.is_zero() && (digits_only_ || (side.high && side.high->value.is_zero()))) {
    side.low.open = true;
  }
  return side;
}

// The digits so far fix an interval. More whole digits, or an exponent, move it by powers of ten. Only the scientific
// form, with one digit before the point, is given credit for an exponent that has not begun: otherwise no mask would
// ever turn a digit away.
bool NumberRule::allows_mantissa(const Spelling& spelling) const {
  const Side sizes = side(spelling.negative);
  if (spelling.whole.empty()) return sizes.has_between(Decimal(), std::nullopt);
  const Decimal from(spelling.mantissa);
  const Decimal before = from.plus_unit(-static_cast<int>(spelling.fraction.value_or("").size()));
  if (sizes.has_between(from, before)) return true;
  const bool scientific = !step_ && spelling.whole.size() == 1;
  if (spelling.whole == "0" || (spelling.fraction && !scientific)) return false;
  int places = scientific ? -kLargestExponent : 1;
  if (!sizes.low.value.is_zero()) places = std::max(places, sizes.low.value.magnitude() - from.magnitude());
  for (; places <= kLargestExponent && !is_above(from.shifted(places), sizes.high); ++places) {
    if (sizes.has_between(from.shifted(places), before.shifted(places))) return true;
  }
  return false;
}

bool NumberRule::allows_exponent(const Spelling& spelling) const {
  const Decimal mantissa = spelling.negative ? Decimal(spelling.mantissa).negated() : Decimal(spelling.mantissa);
  const bool may_rise = spelling.exponent_sign != '-';
  const bool may_fall = spelling.exponent_sign == '-' || (spelling.exponent_sign == 0 && spelling.exponent->empty());
  const int written = spelling.exponent->empty() ? 0 : std::stoi(std::string(*spelling.exponent));
  int scale = 1;
  for (std::size_t digits = spelling.exponent->size(); digits <= kExponentDigits; ++digits, scale *= 10) {
    for (int places = written * scale; places < (written + 1) * scale; ++places) {
      if (may_rise && contains(mantissa.shifted(places))) return true;
      if (may_fall && contains(mantissa.shifted(-places))) return true;
    }
  }
  return false;
}

bool NumberRule::allows(std::string_view text) const {
  return !text.empty() && text.back() >= '0' && text.back() <= '9' && split(text) && contains(Decimal(text));
}

bool NumberRule::allows_prefix(std::string_view text) const {
  if (text.empty() && allows_prefix("-")) return true;
  const std::optional<Spelling> spelling = split(text);
  return spelling && (spelling->exponent ? allows_exponent(*spelling) : allows_mantissa(*spelling));
}

}  // namespace outrider::grammar

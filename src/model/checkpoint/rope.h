#pragma once

#include <optional>
#include <vector>

namespace outrider {

class Gguf;
class JsonObject;
template <typename Source>
class Settings;

// RoPE, stretched by YaRN if `factor` is above 1.
struct Rope {
  double base = 10'000;
  double factor = 1;
  int original_context = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;  // YaRN's blend begins and ends at whole pairs
  std::optional<double> attention_factor;

  // For ops::Attention, which rotates the first `size` dimensions of a head.
  [[nodiscard]] std::vector<float> frequencies(int size) const;
  [[nodiscard]] float scale() const;
};

// `context` is the file's stated length. Both throw FileError for any scaling but YaRN.
Rope read_rope(const Settings<Gguf>& settings, int context);
Rope read_rope(const Settings<JsonObject>& settings, int context);
// Gives the share of a head's dimensions that is rotated.
double read_rotary_share(const Settings<JsonObject>& settings, double usual);

}  // namespace outrider

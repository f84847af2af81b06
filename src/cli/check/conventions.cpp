#include "cli/check/conventions.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <vector>

#include "cli/check/divergence.h"
#include "cli/check/scorer.h"
#include "cli/table.h"
#include "model/checkpoint/tensor_table.h"

namespace outrider::cli {
namespace {

constexpr double kQwen35RopeBase = 1e7;

std::vector<double> losses_with(const Subject& subject, const ModelConfig& config, const Reading& reading = {}) {
  return Scorer(subject.checkpoint.with_config(config), subject.options).losses(subject.text.tokens, reading);
}

// By how many nats a token the first reading predicts the text better than the second.
Estimate advantage(std::span<const double> first, std::span<const double> second) {
  std::vector<double> gains(first.size());
  std::ranges::transform(second, first, gains.begin(), std::minus());
  return estimate(gains);
}

// Neighbouring tokens are not independent, and a model that was trained in stages may like an earlier stage's setting a
// little better. So the advantage must be both sure and large.
bool is_clear(Estimate gain) { return gain.mean > 0.1 && gain.mean > 5 * gain.error; }

std::string in_words(Estimate gain) {
  return fmt::format("{:.2f} +- {:.2f} nats a token {}", std::abs(gain.mean), gain.error,
                     gain.mean > 0 ? "better" : "worse");
}

// On a short text many bases do about equally well, so a file that departs from the known one must earn that.
void judge_known_base(const Subject& subject, std::span<const double> losses, Findings& findings) {
  ModelConfig config = subject.checkpoint.config();
  const double own = config.rope.base;
  if (own == kQwen35RopeBase) {
    return findings.judge("RoPE base", true, fmt::format("{:.0f}, as in Qwen's own configurations", own));
  }
  config.rope.base = kQwen35RopeBase;
  const Estimate gain = advantage(losses, losses_with(subject, config));
  findings.judge("RoPE base", is_clear(gain),
                 fmt::format("{:.0f}, where Qwen's own configurations have {:.0f}; it predicts the text {}", own,
                             kQwen35RopeBase, in_words(gain)));
}

// Too small a base shows only at long range, so the repeated prose is also read far from the first. There a larger base
// helps many a sound model too, but then at a price on the text as it is.
void judge_unknown_base(const Subject& subject, std::span<const double> losses, Findings& findings) {
  constexpr int kLongestGap = 3000;
  constexpr double kLeastFarGain = 0.5;  // nats a token
  const std::span<const TokenId> tokens = subject.text.tokens;
  ModelConfig config = subject.checkpoint.config();
  const double own = config.rope.base;
  const Reading far{.gap_start = subject.text.repeat_start,
                    .gap = std::clamp(config.context - static_cast<int>(tokens.size()), 0, kLongestGap)};
  config.rope.base = own / 10;
  const Estimate smaller = advantage(losses_with(subject, config), losses);
  config.rope.base = own * 10;
  const Estimate larger = advantage(losses_with(subject, config), losses);
  std::string text =
      fmt::format("{:.0f}; a tenth predicts the text {}, and ten times {}", own, in_words(smaller), in_words(larger));
  bool is_wrong = is_clear(smaller) || is_clear(larger);
  if (!is_wrong && larger.mean > -2 * larger.error) {
    const std::vector<double> own_far = losses_with(subject, subject.checkpoint.config(), far);
    const Estimate larger_far = advantage(losses_with(subject, config, far), own_far);
    text += fmt::format(", or at long range {}", in_words(larger_far));
    is_wrong = is_clear(larger_far) && larger_far.mean > kLeastFarGain;
  }
  findings.judge("RoPE base", !is_wrong, text);
}

}  // namespace

// Such a model's factors are trained as 1 + w from w = 0, so few end below 0. Without the 1, about half are.
void examine_norms(const Subject& subject, Findings& findings) {
  constexpr double kMostNegative = 0.25;
  const ModelConfig& config = subject.checkpoint.config();
  if (!config.traits.norms_less_one) return;
  TensorTable table(subject.checkpoint);
  std::vector<double> factors;
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    for (const Tensor norm : {Tensor::MixerNorm, Tensor::FeedForwardNorm}) {
      std::ranges::copy(table.values(norm, layer), std::back_inserter(factors));
    }
  }
  const double negative = static_cast<double>(std::ranges::count_if(factors, [](double x) { return x < 0; })) /
                          static_cast<double>(factors.size());
  const bool has_one = negative <= kMostNegative;
  findings.judge("norms", has_one,
                 fmt::format("the layers' factors average {:.2f}, and {} are negative{}", estimate(factors).mean,
                             percent(negative), has_one ? "" : "; they seem to lack their 1"));
}

void examine_value_heads(const Subject& subject, std::span<const double> losses, Findings& findings) {
  ModelConfig config = subject.checkpoint.config();
  if (config.delta.key_heads <= 1 || config.delta.value_heads == config.delta.key_heads) return;  // there is one order
  config.delta.tiled_heads = !config.delta.tiled_heads;
  const Estimate gain = advantage(losses_with(subject, config), losses);
  findings.judge("value heads", !is_clear(gain),
                 fmt::format("the other order predicts the text {}{}", in_words(gain),
                             is_clear(gain) ? "; the file was converted wrongly" : ""));
}

void examine_rope_base(const Subject& subject, std::span<const double> losses, Findings& findings) {
  const std::string& architecture = subject.checkpoint.config().architecture;
  if (architecture.starts_with("qwen35") || architecture == "qwen4exp") {
    judge_known_base(subject, losses, findings);
  } else {
    judge_unknown_base(subject, losses, findings);
  }
}

// Both norms draft after the same tokens, so the difference has a much smaller error than either share.
void examine_mtp_norm(const Subject& subject) {
  ModelConfig config = subject.checkpoint.config();
  if (config.streams.count == 0 || !config.has_mtp) return;
  const auto accepted = [&](bool each_stream) {
    config.mtp_norms_each_stream = each_stream;
    Scorer scorer(subject.checkpoint.with_config(config), subject.options, true);
    return scorer.accepted_drafts(subject.text.without_repeat());
  };
  const std::vector<double> together = accepted(false);
  const std::vector<double> apart = accepted(true);
  const Estimate gain = advantage(together, apart);
  const char* verdict =
      gain.mean > 0 ? "the second is accepted more; please report this" : "the first is accepted more";
  Findings::tell("MTP norm",
                 fmt::format("of {} first drafts, {:.1f}% are accepted with one norm over all streams, which is used, "
                             "and {:.1f}% with one over each (+- {:.1f} between them): {}",
                             together.size(), 100 * estimate(together).mean, 100 * estimate(apart).mean,
                             100 * gain.error, std::abs(gain.mean) > 2 * gain.error ? verdict : "no clear difference"));
}

}  // namespace outrider::cli

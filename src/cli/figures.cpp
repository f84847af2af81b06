#include "cli/figures.h"

#include <fmt/format.h>

namespace outrider::cli {
namespace {

std::string speed(int tokens, double seconds) {
  return tokens > 0 && seconds > 0 ? fmt::format(", {:.1f} tok/s", tokens / seconds) : "";
}

}  // namespace

std::string figures(const Summary& summary) {
  // The first token comes with the prompt.
  const int decoded = summary.generated_tokens - 1;
  std::string line = fmt::format("prompt {} tokens{}{} | reply {} tokens{}", summary.prompt_tokens,
                                 summary.cached_tokens > 0 ? fmt::format(" ({} cached)", summary.cached_tokens) : "",
                                 speed(summary.prompt_tokens - summary.cached_tokens, summary.prompt_seconds),
                                 summary.generated_tokens, speed(decoded, summary.decode_seconds));
  const SpeculationReport& speculation = summary.speculation;
  if (speculation.total.drafted > 0) {
    line += fmt::format(" | {:.2f} tokens a round, {} of {} drafts accepted",
                        static_cast<double>(decoded) / speculation.rounds, speculation.total.accepted,
                        speculation.total.drafted);
  }
  if (speculation.undraftable > 0) line += fmt::format(" | {} undraftable", speculation.undraftable);
  if (!speculation.reason.empty()) line += " | " + speculation.reason;
  return line;
}

std::string short_figures(const Summary& summary) {
  const int decoded = summary.generated_tokens - 1;
  const SpeculationReport& speculation = summary.speculation;
  return fmt::format("prompt {} tokens | reply {} tokens{} | {}", summary.prompt_tokens, summary.generated_tokens,
                     speed(decoded, summary.decode_seconds),
                     speculation.total.drafted > 0
                         ? fmt::format("{:.1f} tokens a round", static_cast<double>(decoded) / speculation.rounds)
                         : "no drafts (/figures)");
}

}  // namespace outrider::cli

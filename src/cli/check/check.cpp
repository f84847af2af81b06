#include "cli/check/check.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <numbers>
#include <numeric>
#include <optional>
#include <stdexcept>

#include "cli/check/conventions.h"
#include "cli/check/divergence.h"
#include "cli/check/replies.h"
#include "cli/check/scorer.h"
#include "cli/console.h"
#include "cli/load.h"
#include "engine/stopwatch.h"
#include "ops/cpu/machine.h"
#include "ops/cuda/open.h"

namespace outrider::cli {
namespace {

// Two paths that only round differently stay far below this, though a router's near tie may fall either way.
constexpr double kMostRoundingKl = 0.1;
constexpr std::size_t kComparedTokens = 129;  // few, since a large model on a CPU reads about ten a second

void describe_model(const std::string& name, const Subject& subject) {
  const ModelConfig& config = subject.checkpoint.config();
  Findings::tell("outrider", OUTRIDER_VERSION);
  Findings::tell(
      "model",
      fmt::format(
          "{}: {}, {} layers of width {}, {}", name, config.architecture, config.layers.size(), config.width,
          config.experts > 0 ? fmt::format("{} of {} experts", config.active_experts, config.experts) : "dense"));
  Findings::tell("weights", weights_text(subject.checkpoint));
  Findings::tell("processor", ops::cpu::processor_name());
}

// Returns whether the model runs on a GPU.
bool examine_replies(const Subject& subject, Findings& findings) {
  Engine engine(subject.checkpoint.path(), subject.options);
  Findings::tell("runs on",
                 engine.on_gpu() ? ops::describe_cuda({.index = subject.options.gpu_index}) : engine.device_name());
  Findings::tell("memory plan", describe(engine.memory_plan()));
  for (const std::string& line : engine.notes()) Findings::tell("note", line);
  findings.attempt("known answers", [&] { examine_known_answers(subject, engine, findings); });
  findings.attempt("tool call", [&] { examine_tool_call(subject, engine, findings); });
  findings.attempt("drafts", [&] { examine_drafts(subject, engine, findings); });
  return engine.on_gpu();
}

double total(std::span<const double> losses) { return std::reduce(losses.begin(), losses.end()); }

double perplexity(const CheckText& text, std::span<const double> losses) {
  return std::exp(total(losses.first(text.repeat_start)) / static_cast<double>(text.repeat_start - 1));
}

// Bits for each byte do not depend on the tokenizer. SmolLM2-135M needs 0.94 for the prose and 0.42 for the code.
void judge_perplexity(const Subject& subject, std::span<const double> losses, Findings& findings) {
  constexpr double kMostBitsIfTrained = 2;  // on the text that suits the model better
  constexpr double kMostProseBits = 1.5;
  constexpr double kMostCodeBits = 0.9;
  constexpr double kMostRepeatShare = 0.5;
  const CheckText& text = subject.text;
  const double prose_nats = total(losses.first(text.code_start));
  const double code_nats = total(losses.first(text.repeat_start).subspan(text.code_start));
  const double prose = prose_nats / std::numbers::ln2 / static_cast<double>(kProse.size());
  const double code = code_nats / std::numbers::ln2 / static_cast<double>(kCode.size());
  const bool is_capable = subject.must_be_capable();
  findings.judge(
      "perplexity",
      is_capable ? prose <= kMostProseBits && code <= kMostCodeBits : std::min(prose, code) <= kMostBitsIfTrained,
      fmt::format("{:.2f} over {} tokens; {:.2f} bits a byte of prose and {:.2f} of code, where {}",
                  perplexity(text, losses), text.repeat_start, prose, code,
                  is_capable ? fmt::format("the limits are {} and {}", kMostProseBits, kMostCodeBits)
                             : fmt::format("one must be under {}", kMostBitsIfTrained)));

  const double share = total(losses.subspan(text.repeat_start)) / prose_nats;
  const std::string recall = fmt::format("the prose costs {:.0f}% as many bits when it comes again", 100 * share);
  if (share > kMostRepeatShare && !is_capable)
    return Findings::tell("recall", recall + "; not judged in so small or coarse a model");
  findings.judge("recall", share <= kMostRepeatShare, recall);
}

void judge_rounding(std::string_view subject, const Divergence& divergence, Findings& findings) {
  findings.judge(subject, divergence.kl.mean <= kMostRoundingKl, divergence.text());
}

void compare_with_cpu(const Subject& subject, std::span<const TokenId> tokens, std::span<const Logprobs> on_gpu,
                      Findings& findings) {
  EngineOptions options = subject.options;
  options.device = DeviceChoice::Cpu;
  try {
    Scorer on_cpu(subject.checkpoint, options);
    judge_rounding("GPU against CPU", diverge(on_gpu, on_cpu, tokens), findings);
  } catch (const ops::OutOfMemory& error) {
    Findings::tell("GPU against CPU", fmt::format("skipped: {}", error.what()));
  }
}

void compare_with_fp16_cache(const Subject& subject, std::span<const TokenId> tokens) {
  EngineOptions options = subject.options;
  options.cache_type = CacheChoice::F16;
  const std::vector<Logprobs> exact = Scorer(subject.checkpoint, options).predictions(tokens);
  Scorer rounded(subject.checkpoint, subject.options);
  Findings::tell("KV cache", diverge(exact, rounded, tokens).text());
}

// The model is loaded once for each thing that it is compared with, and never twice at a time.
void examine_predictions(const Subject& subject, bool on_gpu, const std::optional<Subject>& other, Findings& findings) {
  const std::span<const TokenId> tokens = subject.text.without_repeat();
  std::vector<Logprobs> reference;
  std::vector<double> other_losses;
  if (other) {
    const auto keep = [&](std::size_t, Logprobs&& prediction) { reference.push_back(std::move(prediction)); };
    findings.attempt("against",
                     [&] { other_losses = Scorer(other->checkpoint, other->options).losses(tokens, {.visit = keep}); });
  }

  const std::span<const TokenId> few = tokens.subspan(subject.text.code_start).first(kComparedTokens);
  std::vector<double> losses;
  std::vector<Logprobs> prefilled;
  {
    Scorer scorer(subject.checkpoint, subject.options);
    losses = scorer.losses(subject.text.tokens);
    judge_perplexity(subject, losses, findings);
    if (!other_losses.empty()) {
      Findings::tell("against", fmt::format("{}; perplexity {:.2f} there", diverge(reference, scorer, tokens).text(),
                                            perplexity(subject.text, other_losses)));
      reference.clear();
    }
    prefilled = scorer.predictions(few);
    findings.attempt("decoding", [&] {
      judge_rounding("decoding", diverge(prefilled, scorer, few, ops::StepKind::Tree), findings);
    });
  }
  if (subject.options.cache_type != CacheChoice::F16) {
    findings.attempt("KV cache", [&] { compare_with_fp16_cache(subject, tokens); });
  }
  findings.attempt("value heads", [&] { examine_value_heads(subject, losses, findings); });
  findings.attempt("RoPE base", [&] { examine_rope_base(subject, losses, findings); });
  if (!on_gpu) return Findings::tell("GPU against CPU", "skipped: the model runs on the CPU");
  findings.attempt("GPU against CPU", [&] { compare_with_cpu(subject, few, prefilled, findings); });
}

}  // namespace

void check(const Arguments& arguments) {
  constexpr int kRequests = 8;
  constexpr int kLeastContext = 1024;
  EngineOptions options = arguments.engine;
  options.max_requests = kRequests;
  options.context_tokens = options.context_tokens.value_or(Scorer::kMaxTokens);
  if (options.context_tokens < kLeastContext)
    throw UsageError(fmt::format("check needs a --ctx of {} or more", kLeastContext));
  EngineOptions other_options = options;
  other_options.draft.clear();
  const hub::LocalModel local = fetch_loadable(arguments.model, options, true);
  const Subject subject(local.path, options);
  std::optional<Subject> other;
  if (!arguments.against.empty()) {
    other.emplace(fetch_loadable(arguments.against, other_options, true).path, other_options);
    if (other->text.tokens != subject.text.tokens) {
      throw std::runtime_error(
          fmt::format("{} has another tokenizer, so the two cannot be compared", arguments.against));
    }
  }

  const Stopwatch watch;
  Findings findings;
  describe_model(local.name, subject);
  if (other) Findings::tell("other weights", weights_text(other->checkpoint));
  const bool on_gpu = examine_replies(subject, findings);
  findings.attempt("norms", [&] { examine_norms(subject, findings); });
  findings.attempt("perplexity", [&] { examine_predictions(subject, on_gpu, other, findings); });
  findings.attempt("MTP norm", [&] { examine_mtp_norm(subject); });
  print(stdout, fmt::format("{} in {:.0f} s\n", findings.failed().empty() ? "passed" : "FAILED", watch.seconds()));
  if (!findings.failed().empty()) {
    throw std::runtime_error(fmt::format("implausible: {}", fmt::join(findings.failed(), ", ")));
  }
}

}  // namespace outrider::cli

#include "cli/doctor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/chat_format.h"
#include "cli/bandwidth.h"
#include "cli/choosing.h"
#include "cli/console.h"
#include "cli/downloads.h"
#include "cli/load.h"
#include "engine/engine.h"
#include "engine/startup/memory_plan.h"
#include "engine/updates.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "ops/cpu/machine.h"
#include "ops/cpu/open.h"
#include "ops/cuda/cards.h"
#include "ops/cuda/open.h"

namespace outrider::cli {
namespace {

// In bytes a second.
struct Rates {
  double host = 0;
  double gpu = 0;
  double bus = 0;
};

void report(std::string_view subject, std::string_view finding) {
  print(stdout, fmt::format("{:<16}{}\n", subject, finding));
}

std::string rate_text(double bytes_per_second) { return fmt::format("{:.1f} GB/s", bytes_per_second / 1e9); }

std::string memory_text(const ops::MemoryInfo& memory) {
  return fmt::format("{} free of {}", format_bytes(memory.free), format_bytes(memory.total));
}

void examine_cpu(const EngineOptions& options, Rates& rates) {
  const int cores = ops::cpu::usable_cores();
  const std::vector<ops::cpu::Bandwidth> curve = ops::cpu::measure_bandwidth(cores);
  const int threads =
      std::min(options.threads > 0 ? options.threads : ops::cpu::default_threads(), ops::cpu::usable_threads());
  std::vector<std::string> points;
  for (const ops::cpu::Bandwidth& point : curve) {
    points.push_back(fmt::format("{} with {}", rate_text(point.bytes_per_second), point.threads));
    if (point.threads < 2 * threads) rates.host = std::max(rates.host, point.bytes_per_second);
  }
  report("processor", fmt::format("{}; usable cores {}, hardware threads {}", ops::cpu::processor_name(), cores,
                                  ops::cpu::usable_threads()));
  report("kernels", ops::open_cpu({.threads = threads})->name());
  report("host memory", memory_text(ops::cpu::usable_memory()));
  report("host reads", fmt::format("{} thread{}", fmt::join(points, ", "), cores == 1 ? "" : "s"));
}

void report_cards(const std::vector<ops::CardInfo>& cards) {
  for (const ops::CardInfo& card : cards) {
    report(fmt::format("cuda:{}", card.index),
           fmt::format("{}; {}{}", describe(card),
                       card.free ? memory_text({*card.free, card.total}) : format_bytes(card.total),
                       card.is_supported() ? "" : "; too old"));
  }
}

// The limit is known only by trying.
std::string try_pinning(ops::Device& device) {
  constexpr std::size_t kPiece = std::size_t{128} << 20;
  const std::size_t most = std::min(ops::cpu::usable_memory().free / 2, std::size_t{4} << 30);
  std::vector<ops::Buffer> pieces;
  try {
    while ((pieces.size() + 1) * kPiece <= most) pieces.push_back(device.allocate_host(kPiece));
  } catch (const ops::CannotPin&) {
    return "at most about " + format_bytes((pieces.size() + 1) * kPiece);
  }
  return "at least " + format_bytes(pieces.size() * kPiece);
}

// Gives what a model may take of both memories.
Machine examine_gpu(const EngineOptions& options, Rates& rates) {
  Machine machine{.host = ops::cpu::usable_memory().free};
  std::vector<ops::CardInfo> cards;
  std::unique_ptr<ops::Device> device;
  try {
    cards = ops::list_cards();
    report_cards(cards);
    device = ops::open_cuda({.index = options.gpu_index});
  } catch (const std::runtime_error& error) {
    report("GPU", fmt::format("none: {}", error.what()));
    return machine;
  }
  const ops::MemoryInfo memory = device->memory();
  report("GPU", ops::describe_cuda({.index = options.gpu_index}));
  report("GPU memory", memory_text(memory));
  rates.gpu = copy_bandwidth(*device);
  report("GPU copies", rate_text(rates.gpu) + ", reads and writes together");
  rates.bus = bus_bandwidth(*device);
  report("bus", rate_text(rates.bus) + " to the GPU");
  if (cards.front().wsl) report("pinned memory", try_pinning(*device));
  if (options.device == DeviceChoice::Cpu) return machine;
  machine.gpu = std::min(memory.context + memory.free - std::min(memory.free, memory.display),
                         options.gpu_memory_bytes.value_or(memory.total));
  if (cards.front().integrated) machine.host = 0;
  return machine;
}

// Gives the reason why there is no usable draft model, if so, and then takes it out of the options.
std::optional<std::string> fetch_draft(EngineOptions& options, const ModelConfig& target) {
  std::string reason = "no draft model is named with --draft";
  try {
    if (!options.draft.empty()) {
      const auto check = [&](const std::filesystem::path& path) { const DraftCheckpoint checked(path, target); };
      options.draft = fetch_model(options.draft, {.role = hub::Role::Draft, .check = check}).path;
      check(options.draft);
      return std::nullopt;
    }
  } catch (const std::runtime_error& error) {
    reason = error.what();
  }
  options.draft.clear();
  return reason;
}

std::string verdict(bool in_use, DrafterChoice choice) {
  if (in_use) return "can run";
  return choice == DrafterChoice::Auto ? "off: with a fixed depth only one drafter works" : "off: --spec leaves it out";
}

// What the bandwidths allow, if routing is even.
double speed_limit(const Engine& engine, const Rates& rates) {
  const MemoryPlan& plan = engine.memory_plan();
  const auto experts = static_cast<double>(plan.token_reads.experts);
  const double bytes = static_cast<double>(plan.token_reads.dense) + experts;
  if (!engine.on_gpu()) return rates.host / bytes;
  if (plan.streaming.least > 0) {
    return 1 / std::max(bytes / rates.gpu, static_cast<double>(plan.streaming.least) / rates.bus);
  }
  const double misses_rate = plan.experts.cpu_threads > 0 ? rates.bus + rates.host : rates.bus;
  return 1 / std::max(bytes / rates.gpu, experts * (1 - plan.experts.kept_share()) / misses_rate);
}

std::string try_decoding(Engine& engine, std::vector<TokenId> prompt, double limit) {
  const int room = engine.context_tokens() - static_cast<int>(prompt.size());
  if (room < 2) return "not measured: the context is too short";
  const int tokens = std::min(static_cast<int>(std::clamp(limit, 4.0, 128.0)), room);
  Request request{.prompt = std::move(prompt), .max_tokens = tokens};
  request.speculation = SpeculationMode::Never;
  const Summary summary = Updates(engine, std::move(request)).take_all().back().update.summary.value();
  if (summary.reason == FinishReason::Failed) throw std::runtime_error(summary.error);
  return fmt::format("{:.1f} tok/s without drafts, over {} tokens",
                     (summary.generated_tokens - 1) / summary.decode_seconds, summary.generated_tokens);
}

void examine_model(const hub::LocalModel& local, EngineOptions options, const Rates& rates) {
  const Checkpoint checkpoint(local.path);
  const ModelConfig& config = checkpoint.config();
  report("model",
         fmt::format(
             "{}: {}, {} layers, {}", local.name, config.architecture, config.layers.size(),
             config.experts > 0 ? fmt::format("{} of {} experts", config.active_experts, config.experts) : "dense"));
  const ChatFormat chat(checkpoint);
  options.token_count = chat.tokenizer().size();
  const std::optional<std::string> no_draft = fetch_draft(options, config);
  Engine engine(local.path, options);
  const MemoryPlan& plan = engine.memory_plan();
  report("runs on", engine.device_name());
  report("memory plan", describe(plan));
  for (const std::string& line : engine.notes()) report("note", line);
  const DrafterChoice choice = options.speculation.drafters;
  const std::vector<std::string>& in_use = engine.drafters();
  const auto mtp = std::ranges::count(in_use, "mtp");
  const auto lookup = std::ranges::count(in_use, "lookup");
  report("mtp drafter", config.has_mtp ? verdict(mtp > 0, choice) : "cannot run: " + checkpoint.why_no_mtp());
  report("lookup drafter", verdict(lookup > 0, choice));
  report("block drafter", no_draft ? "cannot run: " + *no_draft : verdict(std::ssize(in_use) > mtp + lookup, choice));
  const double limit = speed_limit(engine, rates);
  report("expected speed", fmt::format("up to {:.1f} tok/s without drafts{}: a token reads {} of weights", limit,
                                       plan.experts.count > 0 ? " if all experts are used alike" : "",
                                       format_bytes(plan.token_reads.dense + plan.token_reads.experts)));
  report("measured speed", try_decoding(engine, chat.tokenizer().encode_plain("Once upon a time"), limit));
}

}  // namespace

void doctor(const Arguments& arguments) {
  Rates rates;
  examine_cpu(arguments.engine, rates);
  const Machine machine = examine_gpu(arguments.engine, rates);
  if (arguments.model.empty()) {
    const std::vector<std::string> lines = recommend(machine);
    for (std::size_t i = 0; i < lines.size(); ++i) report(i == 0 ? "recommended" : "or", lines[i]);
    return;
  }
  // A draft that cannot run is a finding here, and no refusal.
  EngineOptions without_draft = arguments.engine;
  without_draft.draft.clear();
  without_draft.speculation = {};
  examine_model(fetch_loadable(arguments.model, without_draft), arguments.engine, rates);
}

}  // namespace outrider::cli

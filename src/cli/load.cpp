#include "cli/load.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "cli/console.h"
#include "cli/downloads.h"
#include "engine/stopwatch.h"
#include "model/checkpoint/checkpoint.h"

namespace outrider::cli {

RunningModel load_model(const std::string& model, EngineOptions options) {
  const hub::LocalModel local = fetch_model(model);
  if (!options.draft.empty()) options.draft = fetch_model(options.draft).path;
  const Stopwatch watch;
  // First, so that a fault in the tokenizer or the template shows before the weights are read.
  ChatFormat chat{Checkpoint(local.path)};
  options.token_count = chat.tokenizer().size();
  auto engine = std::make_unique<Engine>(local.path, options);

  std::string drafters = fmt::format("{}", fmt::join(engine->drafters(), ", "));
  if (const std::size_t last = drafters.rfind(','); last != std::string::npos) drafters.replace(last, 1, " and");
  note(fmt::format("loaded {} on {} in {:.1f} s; {}", local.name, engine->device_name(), watch.seconds(),
                   drafters.empty() ? "speculation is off" : "drafting with " + drafters));
  note(describe(engine->memory_plan()));
  for (const std::string& line : engine->notes()) note(line);
  return {.name = local.name, .chat = std::move(chat), .engine = std::move(engine)};
}

}  // namespace outrider::cli

#include "cli/load.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "cli/console.h"
#include "cli/downloads.h"
#include "engine/ranks/loaded_ranks.h"
#include "engine/stopwatch.h"
#include "formats/companions.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "ops/cuda/open.h"

namespace outrider::cli {
namespace {

namespace fs = std::filesystem;

ChatFormat open_chat(const fs::path& model, const ChatOptions& options) {
  const Checkpoint checkpoint(model);
  if (options.chat_template.empty() && options.template_kwargs.empty()) return ChatFormat(checkpoint);
  const Tokenizer tokenizer = read_tokenizer(checkpoint);
  ChatSettings settings = read_chat_settings(checkpoint, tokenizer);
  if (!options.chat_template.empty()) settings.chat_template = options.chat_template;
  try {
    ChatFormat chat(tokenizer, settings);
    // A fault must show now, and not in every request.
    static_cast<void>(
        chat.prompt_tokens({.messages = {{.content = "Hi"}}, .template_kwargs = options.template_kwargs}));
    return chat;
  } catch (const std::exception& error) {
    const char* flag = options.chat_template.empty() ? "--chat-template-kwargs" : "--chat-template";
    throw UsageError(fmt::format("with {}, {}", flag, error.what()));
  }
}

void check_files(const fs::path& path) {
  if (companion_mark(path.filename().native()).is_certain || is_draft(path)) return;
  const ChatFormat checked{Checkpoint(path)};
}

// Whoever has a GPU that cannot be used may not want the download.
void note_unusable_gpu() {
  try {
    ops::open_cuda();
  } catch (const ops::NoGpuDriver&) {
    return;
  } catch (const std::runtime_error& error) {
    note(fmt::format("the model will run on the CPU: {}", error.what()));
  }
}

}  // namespace

void check_loadable(const fs::path& model, EngineOptions options, const ChatOptions& chat) {
  options.token_count = open_chat(model, chat).tokenizer().size();
  LoadedRanks::check(model, options);
}

hub::LocalModel fetch_loadable(const std::string& model, EngineOptions& options, bool rehash, const ChatOptions& chat) {
  bool lacks_draft = !options.draft.empty();
  const auto fetch_draft = [&](const fs::path& target) {
    if (!lacks_draft) return;
    const auto check = [&](const fs::path& draft) {
      EngineOptions with_draft = options;
      with_draft.draft = draft;
      check_loadable(target, with_draft, chat);
    };
    options.draft = fetch_model(options.draft, {.role = hub::Role::Draft, .check = check, .rehash = rehash}).path;
    lacks_draft = false;
  };
  // The draft is fetched while the model is only a stand-in, so that a wrong draft does not cost the model's download.
  const auto check = [&](const fs::path& stand_in) {
    if (options.device == DeviceChoice::Auto) note_unusable_gpu();
    fetch_draft(stand_in);
    check_loadable(stand_in, options, chat);
  };
  hub::LocalModel local =
      fetch_model(model, {.check = check, .rehash = rehash, .tower = options.images && options.mmproj.empty()});
  fetch_draft(local.path);
  return local;
}

void pull(const std::string& model, bool with_tower) {
  print(
      stdout,
      fetch_model(model, {.role = hub::Role::Either, .check = check_files, .tower = with_tower}).path.native() + "\n");
}

RunningModel load_model(const hub::LocalModel& local, EngineOptions options, const ChatOptions& chat_options) {
  const Stopwatch watch;
  // First, so that a fault in the tokenizer or the template shows before the weights are read.
  ChatFormat chat = open_chat(local.path, chat_options);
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

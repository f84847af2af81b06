// The only source that includes CLI11, which reads the command line and the configuration file and writes the help.
#include "cli/arguments.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <list>
#include <sstream>
#include <vector>

#include "cli/flags.h"
#include "cli/settings.h"
#include "cli/suggestion.h"

namespace outrider::cli {
namespace {

constexpr const char* kExamples = R"(Examples:
  outrider run Qwen/Qwen3.5-0.8B
  outrider serve unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M --port 8080
  outrider connect claude
  outrider bench model.gguf --concurrency 1,8
Each command has its own --help.)";

void add_flag(CLI::App& command, const Flag& flag, Settings& typed) {
  const auto keep = [&flag, &typed](const std::string& value) { typed.push_back({&flag, value, flag.name()}); };
  if (flag.kind == Flag::Kind::Toggle) {
    CLI::Option* option = command.add_flag_callback(flag.names, [keep] { keep(""); }, flag.help)->group(flag.heading);
    // Or --think=false would be read as saying nothing.
    if (flag.opposite != nullptr) option->disable_flag_override();
    return;
  }
  // each() sees the values as typed. A callback of CLI11 2.4 gets "%%" after a "{}".
  CLI::Option* option = command.add_option(flag.names, CLI::callback_t(), flag.help)->each(keep);
  option->type_name(flag.placeholder);
  if (flag.names.starts_with('-')) {
    option->take_all()->group(flag.heading);
  } else if (flag.kind == Flag::Kind::Repeats) {
    option->expected(1, -1)->allow_extra_args();
  }
}

std::string see_help(const CommandFlags& command) { return fmt::format("see outrider {} --help", command.name); }

UsageError unknown_flag(const CommandFlags& command, const std::string& word) {
  return UsageError(
      fmt::format("unknown flag {}; {}", word, advise_on_flag(word, command).value_or(see_help(command))));
}

UsageError unknown_command(const std::list<CommandFlags>& commands, const std::string& word) {
  std::vector<std::string> known{"--help", "--version"};
  for (const CommandFlags& command : commands) known.push_back(command.name);
  return UsageError(fmt::format("unknown {} {}; {}", word.starts_with('-') ? "flag" : "command", word,
                                advise_on_command(word, known).value_or("see outrider --help")));
}

// CLI11 would read llama.cpp's -hf as -h, and its -np as -n with the value p.
void refuse_run_together(const CommandFlags& command, std::span<const char* const> words) {
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string word = words[i];
    if (word == "--") return;
    if (!word.starts_with('-')) continue;
    if (const Flag* flag = command.find(word)) {
      if (flag->kind != Flag::Kind::Toggle) ++i;
    } else if (const std::string name = word.substr(0, word.find('=')); name.size() > 2 && name[1] != '-') {
      if (name[1] == 'h' || advise_on_flag(name, command)) throw unknown_flag(command, name);
    }
  }
}

// CLI11 names an unknown word without a suggestion.
UsageError explain(const CLI::App& app, const std::list<CommandFlags>& commands, const CLI::ParseError& error) {
  const std::vector<std::string> unknown = app.remaining(true);
  const std::string word = unknown.empty() ? "" : unknown.front().substr(0, unknown.front().find('='));
  if (app.get_subcommands().empty()) {
    return unknown.empty() ? UsageError("a command is needed; see outrider --help") : unknown_command(commands, word);
  }
  const CommandFlags& command =
      *std::ranges::find(commands, app.get_subcommands().front()->get_name(), &CommandFlags::name);
  if (unknown.empty()) return UsageError(fmt::format("{}; {}", error.what(), see_help(command)));
  if (!word.starts_with('-')) {
    const bool may_be_prompt = command.command == Command::Run && app.remaining().empty();
    return UsageError(fmt::format("unexpected word \"{}\"; {}", unknown.front(),
                                  may_be_prompt ? "a prompt goes after -p" : see_help(command)));
  }
  if (command.find(word) == nullptr) return unknown_flag(command, word);
  return UsageError(fmt::format("{} goes after the command {}", word, command.name));
}

std::vector<ConfigEntry> read_config(const std::string& path) {
  std::istringstream text(read_config_text(path));
  CLI::ConfigTOML reader;
  reader.comment('\x01');  // The comments are gone, and CLI11 2.1 would cut a quoted value at its #.
  std::vector<ConfigEntry> entries;
  try {
    for (const CLI::ConfigItem& item : reader.from_config(text)) {
      // These two mark the start and the end of a table.
      if (item.name == "++" || item.name == "--") continue;
      entries.push_back({fmt::format("{}", fmt::join(item.parents, ".")), item.name, item.inputs});
    }
  } catch (const CLI::Error& error) {
    throw UsageError(fmt::format("{}: {}", path, error.what()));
  }
  return entries;
}

// CLI11 could apply all three, but it ranks the file above the variables, takes an empty key for none, and does not say
// where a bad value came from.
void apply_all(const CommandFlags& command, const std::list<CommandFlags>& commands, Settings settings) {
  if (const Flag* config = command.find(kConfigFlag)) {
    add_weaker(settings, read_variables(command));
    const auto named = std::ranges::find(settings.rbegin(), settings.rend(), config, &Setting::flag);
    if (named != settings.rend()) {
      add_weaker(settings, from_config(read_config(named->value), named->value, command, commands));
    }
  }
  apply_settings(settings);
  const Flag* operand = command.flags.empty() ? nullptr : &command.flags.front();
  if (operand != nullptr && command.command != Command::Doctor &&
      std::ranges::count(settings, operand, &Setting::flag) == 0) {
    throw UsageError(fmt::format("{} is required; {}", operand->names, see_help(command)));
  }
}

}  // namespace

Sampling SamplingFlags::over(Sampling defaults) const {
  defaults.temperature = temperature.value_or(defaults.temperature);
  defaults.top_k = top_k.value_or(defaults.top_k);
  defaults.top_p = top_p.value_or(defaults.top_p);
  defaults.min_p = min_p.value_or(defaults.min_p);
  defaults.presence_penalty = presence_penalty.value_or(defaults.presence_penalty);
  defaults.repetition_penalty = repetition_penalty.value_or(defaults.repetition_penalty);
  return defaults;
}

Arguments parse_arguments(std::span<const char* const> words) {
  Arguments to;
  CLI::App app("Outrider runs Qwen hybrid models, with speculation that never changes the text.", "outrider");
  app.set_version_flag("--version", "outrider " OUTRIDER_VERSION, "Print the version and exit");
  app.require_subcommand(1);
  app.footer(kExamples);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.get_formatter()->column_width(28);

  const std::list<CommandFlags> commands = describe_commands(to);
  Settings typed;
  for (const CommandFlags& command : commands) {
    CLI::App& parser = *app.add_subcommand(command.name, command.help)->group("Commands")->footer(command.examples);
    for (const Flag& flag : command.flags) add_flag(parser, flag, typed);
    if (words.size() > 1 && command.name == words[1]) refuse_run_together(command, words.subspan(2));
  }

  if (const std::string first = words.size() > 1 ? words[1] : ""; first.starts_with("-h") && first != "-h") {
    throw unknown_command(commands, first);
  }

  // "help run" is "run --help".
  std::vector<const char*> spelled(words.begin(), words.end());
  if (spelled.size() > 1 && std::string_view(spelled[1]) == "help") {
    spelled.erase(spelled.begin() + 1);
    spelled.push_back("--help");
  }
  try {
    app.parse(static_cast<int>(spelled.size()), spelled.data());
  } catch (const CLI::CallForHelp&) {
    return {.text = app.help()};
  } catch (const CLI::CallForVersion&) {
    return {.text = app.version() + "\n"};
  } catch (const CLI::ParseError& error) {
    throw explain(app, commands, error);
  }
  const CommandFlags& command =
      *std::ranges::find(commands, app.get_subcommands().front()->get_name(), &CommandFlags::name);
  to.command = command.command;
  apply_all(command, commands, std::move(typed));
  check_together(to);
  return to;
}

}  // namespace outrider::cli

#include "cli/arguments.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <limits>
#include <vector>

#include "cli/bench/workloads.h"
#include "cli/flag_values.h"
#include "cli/suggestion.h"
#include "engine/startup/tuning_file.h"
#include "formats/hub/settings.h"

namespace outrider::cli {
namespace {

constexpr int kMaxTokens = 1 << 24;
constexpr int kMaxMebibytes = 1 << 24;

constexpr const char* kExamples = R"(Examples:
  outrider run Qwen/Qwen3.5-0.8B
  outrider serve unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M --port 8080
  outrider bench model.gguf --concurrency 1,8
Each command has its own --help.)";

constexpr const char* kRunExamples = R"(Examples:
  outrider run Qwen/Qwen3.5-0.8B
  outrider run model.gguf -p "Why is the sky blue?" --temperature 0
  git diff | outrider run model.gguf -p "Write a commit message for this change."
The answer goes to stdout; reasoning and figures go to stderr.)";

constexpr const char* kServeExamples = R"(Examples:
  outrider serve Qwen/Qwen3.5-0.8B
  outrider serve model.gguf --host 0.0.0.0 --api-key SECRET --ctx 65536 --max-requests 8)";

constexpr const char* kBenchExamples = R"(Examples:
  outrider bench model.gguf
  outrider bench model.gguf --workload mixed --concurrency 1,4,16 --arms off,auto,mtp:3,mtp:7
  outrider bench model.gguf --prompt-file task.txt --prefill 0 --decode-at 0 --json)";

constexpr const char* kTuneExamples = R"(Examples:
  outrider tune model.gguf
  outrider tune model.gguf --dry-run --repeat 21)";

constexpr const char* kDoctorExamples = R"(Examples:
  outrider doctor
  outrider doctor model.gguf --gpu-memory 10)";

constexpr const char* kCheckExamples = R"(Examples:
  outrider check unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M
  outrider check model-Q4_K_M.gguf --against model-Q8_0.gguf
The report goes to stdout. The exit status is 1 if a line says FAIL.)";

constexpr const char* kPullExamples = R"(Examples:
  outrider pull Qwen/Qwen3.5-0.8B
  outrider pull unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M
  outrider pull modelscope.cn/Qwen/Qwen3.5-0.8B)";

constexpr const char* kListExamples = R"(Examples:
  outrider list
Each line has a name to give as MODEL, the size and the path.)";

// Adds flags under one heading of a command's help.
class FlagGroup {
 public:
  FlagGroup(CLI::App& command, std::string heading) : command_(command), heading_(std::move(heading)) {}

  // `take` may throw std::invalid_argument. A flag that is given again is taken again.
  CLI::Option* value(const std::string& name, const std::string& placeholder, const std::string& help,
                     const std::function<void(const std::string&)>& take) {
    const auto take_one = [name, take](const std::string& given) {
      try {
        take(given);
      } catch (const std::invalid_argument& error) {
        throw UsageError(fmt::format("{}: {}", name.substr(name.find("--")), error.what()));
      }
    };
    // each() sees the values as typed. A callback of CLI11 2.4 gets "%%" after a "{}".
    CLI::Option* option = command_.add_option(name, CLI::callback_t(), help)->each(take_one);
    return option->take_all()->type_name(placeholder)->group(heading_);
  }

  template <typename Target>
  CLI::Option* text(const std::string& name, const std::string& placeholder, const std::string& help, Target& to) {
    return value(name, placeholder, help, [&to](const std::string& given) { to = given; });
  }

  void nonempty(const std::string& name, const std::string& placeholder, const std::string& help, std::string& to) {
    value(name, placeholder, help, [&to](const std::string& given) {
      if (given.empty()) throw std::invalid_argument("the value is empty");
      to = given;
    });
  }

  void texts(const std::string& name, const std::string& placeholder, const std::string& help,
             std::vector<std::string>& to) {
    value(name, placeholder, help + "; may be repeated", [&to](const std::string& given) { to.push_back(given); });
  }

  template <typename Target, typename Number>
  CLI::Option* number(const std::string& name, const std::string& help, Target& to, Number least, Number most) {
    return value(name, std::is_integral_v<Number> ? "N" : "X", help,
                 [=, &to](const std::string& given) { to = parse_number(given, least, most); });
  }

  template <typename Target>
  void mebibytes(const std::string& name, const std::string& help, Target& to, int least) {
    value(name, "N", help, [=, &to](const std::string& given) {
      to = static_cast<std::size_t>(parse_number(given, least, kMaxMebibytes)) << 20;
    });
  }

  template <typename Item, typename Parse>
  CLI::Option* list(const std::string& name, const std::string& help, std::vector<Item>& to, Parse parse) {
    return value(name, "LIST", help, [=, &to](const std::string& given) {
      to.clear();
      for (const std::string& item : split_list(given)) to.push_back(parse(item));
    });
  }

  CLI::Option* toggle(const std::string& name, const std::string& help, const std::function<void()>& set) {
    return command_.add_flag_callback(name, set, help)->group(heading_);
  }

 private:
  CLI::App& command_;
  std::string heading_;
};

void add_device_flags(CLI::App& command, EngineOptions& to) {
  FlagGroup add(command, "Device");
  add.value("--device", "NAME", "auto, cpu or cuda (default auto)",
            [&to](const std::string& given) { to.device = parse_device(given); });
  add.number("--threads", "CPU threads (default: by the cores and the memory bandwidth)", to.threads, 1, 1024);
  to.tuning_file = hub::user_cache_folder() / kTuningFile;
  add.text("--tuning", "FILE", "What outrider tune measured (default ~/.cache/outrider/tuning.json)", to.tuning_file);
}

void add_memory_flags(CLI::App& command, EngineOptions& to) {
  FlagGroup add(command, "Memory");
  add.number("--ctx", "Tokens of prompt and reply (default: the model's, or what fits)", to.context_tokens, 2,
             kMaxTokens);
  add.value("--rope-scale", "X", "Stretch the context X times with YaRN; 1 turns it off (default: the model's)",
            [&to](const std::string& given) { to.rope_scale = parse_number(given, 1.F, 64.F); });
  add.number("--cache-tokens", "Tokens cached for all requests together (default: what fits)", to.cache_tokens, 2,
             1 << 30);
  add.value("--kv-type", "NAME", "f16, or q8_0: half the cache's memory, slightly other text (default f16)",
            [&to](const std::string& given) { to.cache_type = parse_cache_type(given); });
  add.value("--gpu-memory", "GIB", "The most GPU memory that the process may hold (default: what is free)",
            [&to](const std::string& given) {
              to.gpu_memory_bytes = static_cast<std::size_t>(parse_number(given, 0.1F, 16384.F) * 0x1p30);
            });
  add.mebibytes("--expert-cache-mb", "Leave experts in host memory, and keep this much on the GPU (default: as needed)",
                to.expert_cache_bytes, 0);
  add.toggle("--no-cpu-experts", "Fetch every expert that the GPU lacks, and leave the CPU idle",
             [&to] { to.cpu_experts = false; });
  add.mebibytes("--prefix-device-mb", "Device memory for prefix snapshots (default: a share)", to.prefix_device_bytes,
                0);
  add.mebibytes("--prefix-host-mb", "Host memory for prefix snapshots (default: a share)", to.prefix_host_bytes, 0);
}

CLI::Option* add_ladder_flag(FlagGroup& add, SpeculationOptions& to) {
  return add.value("--draft-ladder", "LIST", "Such as 1:7,4:3,16:1: up to that many requests, that many drafts",
                   [&to](const std::string& given) { to.ladder = parse_ladder(given); });
}

constexpr const char* kSpeculationHeading = "Speculation (changes the speed, never the text)";

void add_draft_flag(CLI::App& command, EngineOptions& to) {
  FlagGroup add(command, kSpeculationHeading);
  add.nonempty("--draft", "MODEL", "A DFlash, DFlash2 or DSpark draft for the model", to.draft);
}

void add_speculation_flags(CLI::App& command, SpeculationOptions& to) {
  FlagGroup add(command, kSpeculationHeading);
  add.value("--spec", "NAME", "auto, off, mtp, lookup or draft (default auto)",
            [&to](const std::string& given) { to.drafters = parse_drafters(given); });
  CLI::Option* depth = add.number("--draft-tokens", "Fix the depth, from 1 to 15 (default: planned every round)",
                                  to.draft_tokens, 1, kMaxDraftTokens);
  add_ladder_flag(add, to)->excludes(depth);
  add.number("--draft-tree", "Fix the drafts in a tree, up to 15; 0 forbids branches (default: planned)", to.tree_nodes,
             0, kMaxDraftTokens);
}

void add_sampling_flags(CLI::App& command, const std::string& heading, SamplingFlags& to) {
  FlagGroup add(command, heading);
  add.number("--temperature", "0 is greedy", to.temperature, 0.F, 100.F);
  add.number("--top-k", "Keep the N likeliest tokens; 0 keeps all", to.top_k, 0, kMaxTokens);
  add.number("--top-p", "Keep the likeliest tokens up to this total probability", to.top_p, 0.F, 1.F);
  add.number("--min-p", "Drop tokens under this share of the likeliest's probability", to.min_p, 0.F, 1.F);
  add.number("--presence-penalty", "Subtracted from the logit of a token already used", to.presence_penalty, -2.F, 2.F);
  add.number("--repetition-penalty", "Divides the logit of a token already used", to.repetition_penalty, 0.01F, 10.F);
}

void add_run_flags(CLI::App& command, RunOptions& to) {
  FlagGroup add(command, "Prompt");
  add.text("-p,--prompt", "TEXT", "Answer this and exit; piped input is added to it", to.prompt);
  CLI::Option* system = add.text("-s,--system", "TEXT", "The system message", to.system);
  add.number("-n,--max-tokens", "The most tokens of a reply; -1 is no cap", to.max_tokens, -1, kMaxTokens);
  add.number("--seed", "Repeat a sampled reply (default: random, and shown)", to.seed, std::uint64_t{0},
             std::numeric_limits<std::uint64_t>::max());
  CLI::Option* think = add.toggle("--think", "Reason before answering", [&to] { to.think = true; });
  CLI::Option* no_think = add.toggle("--no-think", "Answer at once", [&to] { to.think = false; })->excludes(think);
  // Or --think=false would be read as saying nothing.
  for (CLI::Option* flag : {think, no_think}) flag->disable_flag_override();
  add.toggle("--raw", "Continue the prompt, with no chat template", [&to] { to.raw = true; })
      ->excludes(system, think, no_think);
}

void add_serve_flags(CLI::App& command, ServerOptions& to, EngineOptions& engine) {
  FlagGroup add(command, "Server");
  // An unset shell variable, in this flag or the key, must not open the server to all.
  add.nonempty("--host", "ADDRESS", fmt::format("Where to listen (default {})", to.host), to.host);
  add.number("--port", fmt::format("0 takes any free port (default {})", to.port), to.port, 0, 65535);
  add.value("--api-key", "KEY", "Ask clients for this key; repeat it, and those with different keys share no cache",
            [&to](const std::string& given) {
              if (given.empty()) throw std::invalid_argument("the value is empty");
              to.api_keys.push_back(given);
            });
  add.texts("--allow-host", "NAME", "A Host name to accept besides localhost and IP addresses", to.allowed_hosts);
  add.texts("--allow-origin", "URL", "A web page that may call the server", to.allowed_origins);
  add.number("--max-requests", fmt::format("Requests that run at once (default {})", engine.requests_at_once()),
             engine.max_requests, 1, kMaxRequests);
  add.number("--max-waiting", fmt::format("Requests that queue behind those (default {})", engine.max_waiting),
             engine.max_waiting, 0, 1 << 16);
  add.number("--max-connections", fmt::format("Open connections (default {})", to.max_connections), to.max_connections,
             1, 1 << 16);
  add.mebibytes("--max-body-mb", fmt::format("Size of a request (default {})", to.max_body_bytes >> 20),
                to.max_body_bytes, 1);
  add.mebibytes("--max-in-flight-mb",
                fmt::format("Memory for all requests being read, and again for all unread replies (default {})",
                            to.max_in_flight_bytes >> 20),
                to.max_in_flight_bytes, 1);
}

void add_bench_flags(CLI::App& command, BenchOptions& to, SpeculationOptions& speculation) {
  const auto between = [](int least, int most) {
    return [=](const std::string& item) { return parse_number(item, least, most); };
  };
  FlagGroup add(command, "Benchmark");
  add.list("--arms",
           "Settings to compare with the first: off, auto, mtp:3, mtp:tree7, mtp:ladder... (default off,auto)", to.arms,
           parse_arm);
  add_ladder_flag(add, speculation);
  add.list("--workload", "Of code, prose, json, edit and mixed (default: the first four)", to.workloads,
           [](const std::string& item) { return std::string(kWorkloads.at(parse_choice(item, kWorkloads))); });
  add.texts("--prompt-file", "FILE", "A prompt of your own", to.prompt_files);
  add.list("--concurrency", "Requests at once (default 1,4)", to.concurrency, between(1, kMaxRequests));
  add.list("--prefill", "Prompt lengths to read; 0 for none (default 512,2048)", to.prefill, between(0, kMaxTokens));
  add.list("--decode-at", "Context lengths to decode after; 0 for none (default 2048)", to.decode_at,
           between(0, kMaxTokens));
  add.number("-n,--max-tokens", fmt::format("The most tokens of a reply (default {})", to.max_tokens), to.max_tokens, 2,
             kMaxTokens);
  add.number("--repeat", fmt::format("Runs of each arm (default {})", to.repeat), to.repeat, 1, 1000);
  add.toggle("--json", "Print JSON instead of tables", [&to] { to.json = true; });
}

void add_tune_flags(CLI::App& command, TuneOptions& to) {
  FlagGroup add(command, "Tuning");
  add.number("--repeat", fmt::format("Runs of each arm (default {})", to.repeat), to.repeat, 1, 1000);
  add.toggle("--dry-run", "Print the timings and store nothing", [&to] { to.dry_run = true; });
}

CLI::App& add_command(CLI::App& app, Arguments& to, Command which, const std::string& name, const std::string& help,
                      const std::string& examples) {
  CLI::App& command = *app.add_subcommand(name, help)->group("Commands")->footer(examples);
  command.add_option("MODEL", to.model, "A GGUF file, a folder, or an id or URL on Hugging Face or ModelScope")
      ->required()
      ->type_name("");
  command.callback([&to, which] { to.command = which; });
  return command;
}

// CLI11 names an unknown word without a suggestion, or blames the missing MODEL that it displaced.
std::string explain(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<std::string> unknown = app.remaining(true);
  const bool has_command = !app.get_subcommands().empty();
  const CLI::App& command = has_command ? *app.get_subcommands().front() : app;
  const std::string help = fmt::format("see outrider {}--help", has_command ? command.get_name() + " " : "");
  if (unknown.empty()) return fmt::format("{}; {}", has_command ? error.what() : "a command is needed", help);

  const std::string word = unknown.front().substr(0, unknown.front().find('='));
  const bool is_flag = word.starts_with('-');
  if (has_command && !is_flag) {
    const bool may_be_prompt = command.get_name() == "run" && app.remaining().empty();
    return fmt::format("unexpected word \"{}\"; {}", unknown.front(), may_be_prompt ? "a prompt goes after -p" : help);
  }
  if (has_command && command.get_option_no_throw(word) != nullptr) {
    return fmt::format("{} goes after the command {}", word, command.get_name());
  }
  if (word == "-m" || word == "--model") return fmt::format("unknown flag {}; name the model without one", word);
  std::vector<std::string> known;
  for (const CLI::Option* flag : command.get_options()) known.push_back(flag->get_name());
  for (const CLI::App* other : command.get_subcommands({})) known.push_back(other->get_name());
  const std::optional<std::string> meant = nearest_word(word, known);
  return fmt::format("unknown {} {}; {}", is_flag ? "flag" : "command", word,
                     meant ? fmt::format("did you mean {}?", *meant) : help);
}

void check_together(Arguments& arguments) {
  SpeculationOptions& speculation = arguments.engine.speculation;
  if (speculation.drafters == DrafterChoice::Off &&
      (speculation.draft_tokens || speculation.tree_nodes || !speculation.ladder.empty())) {
    throw UsageError("--spec off drafts nothing, so it excludes --draft-tokens, --draft-tree and --draft-ladder");
  }
  if (arguments.command != Command::Bench) return;

  BenchOptions& bench = arguments.bench;
  if (std::ranges::any_of(bench.arms, &Arm::on_ladder) == speculation.ladder.empty()) {
    throw UsageError("--draft-ladder and an arm such as mtp:ladder need each other");
  }
  for (Arm& arm : bench.arms) {
    if (arm.on_ladder) arm.speculation.ladder = speculation.ladder;
  }
  speculation = {};
  if (bench.workloads.empty() && bench.prompt_files.empty()) bench.workloads = {"code", "prose", "json", "edit"};
  std::erase(bench.prefill, 0);
  std::erase(bench.decode_at, 0);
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

  CLI::App& run = add_command(app, to, Command::Run, "run", "Answer a prompt, or chat", kRunExamples);
  CLI::App& serve =
      add_command(app, to, Command::Serve, "serve", "Serve the OpenAI and Anthropic APIs", kServeExamples);
  CLI::App& bench = add_command(app, to, Command::Bench, "bench", "Measure what speculation gains", kBenchExamples);
  CLI::App& tune =
      add_command(app, to, Command::Tune, "tune", "Time the experts' schedules on this GPU", kTuneExamples);
  CLI::App& doctor =
      add_command(app, to, Command::Doctor, "doctor", "Check this machine, and how a model fits it", kDoctorExamples);
  doctor.get_option("MODEL")->required(false);
  CLI::App& check =
      add_command(app, to, Command::Check, "check", "Test whether a model's files run right here", kCheckExamples);
  add_command(app, to, Command::Pull, "pull", "Download a model and print its path", kPullExamples);
  app.add_subcommand("list", "List the downloaded models")->group("Commands")->footer(kListExamples)->callback([&to] {
    to.command = Command::List;
  });

  add_run_flags(run, to.run);
  add_serve_flags(serve, to.server, to.engine);
  add_bench_flags(bench, to.bench, to.engine.speculation);
  add_tune_flags(tune, to.tune);
  FlagGroup(check, "Check").nonempty("--against", "MODEL", "Also give the KL divergence from this model", to.against);
  add_sampling_flags(run, "Sampling (default: the model's advice)", to.sampling);
  add_sampling_flags(serve, "Sampling, where a request is silent (default: the model's advice)", to.sampling);
  add_sampling_flags(bench, "Sampling (default: greedy)", to.sampling);
  for (CLI::App* command : {&run, &serve, &doctor}) add_speculation_flags(*command, to.engine.speculation);
  for (CLI::App* command : {&run, &serve, &bench, &doctor, &check}) add_draft_flag(*command, to.engine);
  for (CLI::App* command : {&run, &serve, &bench, &tune, &doctor, &check}) add_device_flags(*command, to.engine);
  for (CLI::App* command : {&run, &serve, &bench, &doctor, &check}) add_memory_flags(*command, to.engine);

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
    throw UsageError(explain(app, error));
  }
  check_together(to);
  return to;
}

}  // namespace outrider::cli

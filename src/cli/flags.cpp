#include "cli/flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <tuple>
#include <vector>

#include "cli/bench/workloads.h"
#include "cli/examples.h"
#include "cli/flag_values.h"
#include "engine/startup/tuning_file.h"
#include "formats/hub/settings.h"
#include "vision/image.h"

namespace outrider::cli {
namespace {

constexpr int kMaxTokens = 1 << 24;
constexpr std::chrono::minutes kIdleUnloadOfSeveral{5};

void add_device_flags(Flags& command, EngineOptions& to) {
  FlagGroup add(command, "Device");
  add.value("--device", "NAME", "auto, cpu, cuda or cuda:N (default auto: the freest GPU)",
            [&to](const std::string& given) { std::tie(to.device, to.gpu_index) = parse_device(given); });
  add.number("--threads", "CPU threads (default: by the cores and the memory bandwidth)", to.threads, 1, 1024);
  to.tuning_file = hub::user_cache_folder() / kTuningFile;
  add.text("--tuning", "FILE", "What outrider tune measured (default ~/.cache/outrider/tuning.json)", to.tuning_file);
}

void add_rank_flags(Flags& command, RankOptions& to) {
  constexpr int kMost = 64;
  FlagGroup add(command, "Several GPUs or machines (the same text as one)");
  add.list("--devices", "GPUs of this machine, such as 0,1 (default: one, or all of a kind if needed)", to.devices,
           [](const std::string& item) { return parse_number(item, 0, kMost - 1); });
  add.number("--tensor-parallel", "Split every layer over N ranks (default: split by layers)", to.tensor_parallel, 1,
             kMost);
  add.toggle("--expert-parallel", "Split every layer, and give each rank whole experts",
             [&to] { to.expert_parallel = true; });
  add.number("--nodes", "Machines that share the model (default 1)", to.nodes, 1, kMost);
  add.number("--node-rank", "This machine's number; 0 leads (default 0)", to.node_rank, 0, kMost - 1);
  add.nonempty("--leader", "HOST:PORT", fmt::format("Where node 0 listens for the others (default {})", to.leader),
               to.leader);
  add.value("--rank-secret-file", "FILE", "A secret that every node has, on the file's first line",
            [&to](const std::string& given) { to.secret = read_key_file(given).front(); });
  add.number("--rank-timeout",
             fmt::format("Seconds until a silent rank counts as lost (default {})", to.timeout_seconds),
             to.timeout_seconds, 2, 86'400);
}

void add_memory_flags(Flags& command, EngineOptions& to) {
  FlagGroup add(command, "Memory");
  add.tokens("--ctx", "Tokens of prompt and reply, such as 32k (default: the model's, or what fits)", to.context_tokens,
             2, kMaxTokens);
  add.value("--rope-scale", "X", "Stretch the context X times with YaRN; 1 turns it off (default: the model's)",
            [&to](const std::string& given) { to.rope_scale = parse_number(given, 1.F, 64.F); });
  add.tokens("--cache-tokens", "Tokens cached for all requests together (default: what fits)", to.cache_tokens, 2,
             1 << 30);
  add.value("--kv-type", "NAME", "f16, q8_0 or q4_0: fewer bits save memory and change the text (default f16)",
            [&to](const std::string& given) { to.cache_type = parse_cache_type(given); });
  add.value("--gpu-memory", "GIB", "The most GPU memory that the process may hold (default: what is free)",
            [&to](const std::string& given) { to.gpu_memory_bytes = parse_bytes(given, 'G', 0.1); });
  add.mebibytes("--expert-cache-mb", "Leave experts in host memory, and keep this much on the GPU (default: as needed)",
                to.expert_cache_bytes, 0);
  add.mebibytes("--expert-host-mb",
                "Host memory for copies of experts; 0 maps them from the file (default: what is free)",
                to.expert_host_bytes, 0);
  add.value("--pinned-memory", "GIB", "The most host memory to pin (default: what the driver allows)",
            [&to](const std::string& given) { to.pinned_memory_bytes = parse_bytes(given, 'G', 0); });
  add.toggle("--no-cpu-experts", "Fetch every expert that the GPU lacks, and leave the CPU idle",
             [&to] { to.cpu_experts = false; });
  add.mebibytes("--prefix-device-mb", "Device memory for prefix snapshots (default: a share)", to.prefix_device_bytes,
                0);
  add.mebibytes("--prefix-host-mb", "Host memory for the prefix cache (default: a share)", to.prefix_host_bytes, 0);
}

// The commands that measure do without these, since a hit on the disk would pass for a fast prefill.
void add_cache_dir_flags(Flags& command, EngineOptions& to) {
  FlagGroup add(command, "Memory");
  add.nonempty("--cache-dir", "DIR", "Keep the prefix cache there too, so that it survives a restart", to.cache_dir);
  add.mebibytes("--cache-dir-mb", "The most that it may take there (default 16384)", to.cache_dir_bytes, 1);
}

Flag& add_ladder_flag(FlagGroup& add, SpeculationOptions& to) {
  return add.value(
      "--draft-ladder", "LIST", "Such as 1:7,4:3,16:1: up to that many requests, that many drafts",
      [&to](const std::string& given) { to.ladder = parse_ladder(given); }, Flag::Kind::List);
}

constexpr const char* kSpeculationHeading = "Speculation (changes the speed, never the text)";

void add_draft_flag(Flags& command, EngineOptions& to) {
  FlagGroup add(command, kSpeculationHeading);
  add.nonempty("--draft", "MODEL", "A DFlash, DFlash2 or DSpark draft for the model", to.draft);
}

void add_image_flags(Flags& command, EngineOptions& to, bool has_switch) {
  FlagGroup add(command, "Images");
  Flag& file =
      add.nonempty("--mmproj", "FILE", "The vision tower (default: the model's own, or the one beside it)", to.mmproj);
  add.tokens("--image-max-tokens", fmt::format("A larger image is scaled down (default {})", to.image_max_tokens),
             to.image_max_tokens, vision::kLowestTokenLimit, vision::kHighestTokenLimit);
  if (!has_switch) return;
  add.toggle("--no-images", "Neither download nor load the vision tower", [&to] { to.images = false; }).excludes(file);
}

void add_speculation_flags(Flags& command, SpeculationOptions& to) {
  FlagGroup add(command, kSpeculationHeading);
  add.value("--spec", "NAME", "auto, off, mtp, lookup or draft (default auto)",
            [&to](const std::string& given) { to.drafters = parse_drafters(given); });
  Flag& depth = add.number("--draft-tokens", "Fix the depth, from 1 to 15 (default: planned every round)",
                           to.draft_tokens, 1, kMaxDraftTokens);
  add_ladder_flag(add, to).excludes(depth);
  add.number("--draft-tree", "Fix the drafts in a tree, up to 15; 0 forbids branches (default: planned)", to.tree_nodes,
             0, kMaxDraftTokens);
}

void add_sampling_flags(Flags& command, const std::string& heading, SamplingFlags& to) {
  FlagGroup add(command, heading);
  add.number("--temperature", "0 is greedy", to.temperature, 0.F, 100.F);
  add.number("--top-k", "Keep the N likeliest tokens; 0 keeps all", to.top_k, 0, kMaxTokens);
  add.number("--top-p", "Keep the likeliest tokens up to this total probability", to.top_p, 0.F, 1.F);
  add.number("--min-p", "Drop tokens under this share of the likeliest's probability", to.min_p, 0.F, 1.F);
  add.number("--presence-penalty", "Subtracted from the logit of a token already used", to.presence_penalty, -2.F, 2.F);
  add.number("--repetition-penalty", "Divides the logit of a token already used", to.repetition_penalty, 0.01F, 10.F);
}

// Gives those that make no sense without a chat template.
std::array<Flag*, 5> add_chat_flags(FlagGroup& add, ChatOptions& to) {
  Flag& think = add.toggle("--think", "Reason before answering", [&to] { to.think = true; });
  Flag& no_think = add.toggle("--no-think", "Answer at once", [&to] { to.think = false; });
  think.excludes(no_think);
  think.opposite = &no_think;
  no_think.opposite = &think;
  return {&think, &no_think,
          &add.tokens("--think-budget", "Reason, for at most this many tokens", to.think_budget, 1, kMaxTokens),
          &add.value("--chat-template", "FILE", "A Jinja template, in place of the model's",
                     [&to](const std::string& given) { to.chat_template = read_template_file(given); }),
          &add.value("--chat-template-kwargs", "JSON", R"(Variables for the template: {"preserve_thinking": true})",
                     [&to](const std::string& given) { to.template_kwargs = parse_json_object(given); })};
}

void add_run_flags(Flags& command, RunOptions& to, ChatOptions& chat) {
  FlagGroup add(command, "Prompt");
  add.text("-p,--prompt", "TEXT", "Answer this and exit; piped input is added to it", to.prompt);
  Flag& system = add.text("-s,--system", "TEXT", "The system message", to.system);
  add.tokens("-n,--max-tokens", "The most tokens of a reply; -1 is no cap", to.max_tokens, -1, kMaxTokens);
  add.number("--seed", "Repeat a sampled reply (default: random, and shown)", to.seed, std::uint64_t{0},
             std::numeric_limits<std::uint64_t>::max());
  Flag& raw = add.toggle("--raw", "Continue the prompt, with no chat template", [&to] { to.raw = true; });
  raw.excludes(system);
  raw.excludes(add.texts("--image", "FILE", "A JPEG, PNG, WebP or GIF to show before the first message", to.images));
  for (Flag* flag : add_chat_flags(add, chat)) raw.excludes(*flag);
}

void add_key_flags(FlagGroup& add, const std::string& help, ServerOptions& to) {
  add.value(
      "--api-key", "KEY", help, [&to](const std::string& given) { to.api_keys.push_back(parse_nonempty(given)); },
      Flag::Kind::Secret);
  const auto take_file = [&to](const std::string& given) {
    for (const std::string& key : read_key_file(given)) to.api_keys.push_back(key);
  };
  add.value("--api-key-file", "FILE", "The same from a file, a key a line, which keeps them out of ps", take_file,
            Flag::Kind::Secret);
}

void add_model_flags(Flags& command, ServeOptions& to, ServerOptions& server) {
  FlagGroup add(command, "Models");
  add.texts("--alias", "NAME", "The name that clients see, for each model in order", to.aliases);
  add.number("--max-loaded", "Models in memory at once; give each its share with --gpu-memory (default 1)",
             server.max_loaded_models, 1, 64);
  add.value("--idle-unload", "TIME",
            "Unload a model unused for 90s, 10m, 2h... 0 never does (default 5m, or 0 for one)",
            [&to](const std::string& given) { to.idle_unload = parse_duration(given); });
}

void add_reply_flags(Flags& command, ServeOptions& to, ChatOptions& chat) {
  FlagGroup add(command, "Replies, where a request is silent");
  add_chat_flags(add, chat);
  add.value(
      "-n,--max-tokens", "N", "The most tokens of a reply, whatever a request asks; -1 is no cap",
      [&to](const std::string& given) { to.max_tokens = given == "-1" ? -1 : parse_tokens(given, 1, kMaxTokens); });
}

void add_serve_flags(Flags& command, ServerOptions& to, EngineOptions& engine) {
  FlagGroup add(command, "Server");
  // An unset shell variable, in this flag or the key, must not open the server to all.
  add.nonempty("--host", "ADDRESS", fmt::format("Where to listen (default {})", to.host), to.host);
  add.number("--port", fmt::format("0 takes any free port (default {})", to.port), to.port, 0, 65535);
  add_key_flags(add, "Ask clients for this key; repeat it, and those with different keys share no cache", to);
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

void add_bench_flags(Flags& command, BenchOptions& to, SpeculationOptions& speculation) {
  const auto between = [](int least, int most) {
    return [=](const std::string& item) { return parse_tokens(item, least, most); };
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
  add.tokens("-n,--max-tokens", fmt::format("The most tokens of a reply (default {})", to.max_tokens), to.max_tokens, 2,
             kMaxTokens);
  add.number("--repeat", fmt::format("Runs of each arm (default {})", to.repeat), to.repeat, 1, 1000);
  add.toggle("--json", "Print JSON instead of tables", [&to] { to.json = true; });
}

void add_tune_flags(Flags& command, TuneOptions& to) {
  FlagGroup add(command, "Tuning");
  add.number("--repeat", fmt::format("Runs of each arm (default {})", to.repeat), to.repeat, 1, 1000);
  add.toggle("--dry-run", "Print the timings and store nothing", [&to] { to.dry_run = true; });
}

void add_connect_flags(Flags& command, ConnectOptions& to, ServerOptions& server) {
  FlagGroup operand(command, "");
  operand.value("TOOL", "", "claude, codex, opencode or aider",
                [&to](const std::string& given) { to.tool = static_cast<Client>(parse_choice(given, kClientNames)); });
  operand.nonempty("NAME", "", "One of the server's models (default: its first)", to.model);
  FlagGroup add(command, "The running server");
  add.nonempty("--url", "URL", "Where clients reach it (default: from --host and --port)", to.url);
  add.nonempty("--host", "ADDRESS", fmt::format("As given to serve (default {})", server.host), server.host);
  add.number("--port", fmt::format("As given to serve (default {})", server.port), server.port, 1, 65535);
  add_key_flags(add, "A key of the server's", server);
}

void add_log_flag(Flags& command, const std::string& by_default, Arguments& to) {
  FlagGroup(command, "Log")
      .value("--log-level", "NAME", fmt::format("trace, debug, info, warning or error (default {})", by_default),
             [&to](const std::string& given) { to.log_level = parse_log_level(given); });
}

void add_config_flag(Flags& command) {
  // The file is read before any flag is taken.
  FlagGroup(command, "Settings")
      .value(kConfigFlag, "FILE", "Flags as TOML, such as ctx = \"32k\". Variables such as OUTRIDER_CTX override it",
             [](const std::string&) {});
}

void check_serve(Arguments& arguments) {
  ServeOptions& serve = arguments.serve;
  if (serve.aliases.size() > serve.models.size()) {
    throw UsageError("there are more aliases than models; each --alias names one, in their order");
  }
  arguments.server.defaults = {.think = arguments.chat.think,
                               .think_budget = arguments.chat.think_budget,
                               .template_kwargs = arguments.chat.template_kwargs,
                               .max_tokens = serve.max_tokens == -1 ? std::nullopt : serve.max_tokens};
  if (serve.models.size() > 1) arguments.server.idle_unload = kIdleUnloadOfSeveral;
  if (serve.idle_unload) arguments.server.idle_unload = *serve.idle_unload;
  if (arguments.engine.ranks.nodes > 1 && (serve.models.size() > 1 || arguments.server.idle_unload.count() > 0)) {
    throw UsageError("with --nodes one model stays loaded, so it excludes further models and --idle-unload");
  }
}

void check_bench(BenchOptions& bench, SpeculationOptions& speculation) {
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

const Flag* CommandFlags::find(std::string_view word) const {
  const auto found = std::ranges::find_if(
      flags, [&](const Flag& flag) { return std::ranges::count(split_list(flag.names), word) > 0; });
  return found == flags.end() ? nullptr : &*found;
}

std::list<CommandFlags> describe_commands(Arguments& to) {
  std::list<CommandFlags> commands;
  const auto add = [&](Command which, const char* name, const char* help, const char* examples) -> Flags& {
    return commands.emplace_back(CommandFlags{which, name, help, examples}).flags;
  };
  Flags& run = add(Command::Run, "run", "Answer a prompt, or chat", kRunExamples);
  Flags& serve = add(Command::Serve, "serve", "Serve the OpenAI and Anthropic APIs", kServeExamples);
  Flags& connect = add(Command::Connect, "connect", "Print a coding tool's settings for the server", kConnectExamples);
  Flags& bench = add(Command::Bench, "bench", "Measure what speculation gains", kBenchExamples);
  Flags& tune = add(Command::Tune, "tune", "Time the experts' schedules on this GPU", kTuneExamples);
  Flags& doctor = add(Command::Doctor, "doctor", "Check this machine, and how a model fits it", kDoctorExamples);
  Flags& check = add(Command::Check, "check", "Test whether a model's files run right here", kCheckExamples);
  Flags& pull = add(Command::Pull, "pull", "Download a model and print its path", kPullExamples);
  add(Command::List, "list", "List the downloaded models", kListExamples);
  Flags& show = add(Command::Show, "show", "Describe a model", kShowExamples);
  Flags& remove = add(Command::Remove, "rm", "Delete a downloaded model", kRemoveExamples);

  const std::string model_help = "A GGUF file, a folder, or an id or URL on Hugging Face or ModelScope";
  for (Flags* command : {&run, &bench, &tune, &doctor, &check, &pull, &show}) {
    FlagGroup(*command, "").text("MODEL", "", model_help, to.model);
  }
  FlagGroup(serve, "").texts("MODEL", "", model_help, to.serve.models);
  FlagGroup(remove, "").text("MODEL", "", "A name that outrider list prints", to.model);

  add_run_flags(run, to.run, to.chat);
  add_serve_flags(serve, to.server, to.engine);
  add_model_flags(serve, to.serve, to.server);
  add_reply_flags(serve, to.serve, to.chat);
  add_connect_flags(connect, to.connect, to.server);
  add_bench_flags(bench, to.bench, to.engine.speculation);
  add_tune_flags(tune, to.tune);
  FlagGroup(check, "Check").nonempty("--against", "MODEL", "Also give the KL divergence from this model", to.against);
  FlagGroup(show, "Show").toggle("--template", "Print only the chat template", [&to] { to.only_template = true; });
  add_sampling_flags(run, "Sampling (default: the model's advice)", to.sampling);
  add_sampling_flags(serve, "Sampling, where a request is silent (default: the model's advice)", to.sampling);
  add_sampling_flags(bench, "Sampling (default: greedy)", to.sampling);
  for (Flags* command : {&run, &serve, &doctor}) add_speculation_flags(*command, to.engine.speculation);
  for (Flags* command : {&run, &serve, &bench, &doctor, &check}) add_draft_flag(*command, to.engine);
  for (Flags* command : {&run, &serve, &doctor}) add_image_flags(*command, to.engine, command != &run);
  FlagGroup(pull, "Images").toggle("--no-images", "Leave out the mmproj file", [&to] { to.engine.images = false; });
  for (Flags* command : {&run, &serve, &bench, &tune, &doctor, &check}) add_device_flags(*command, to.engine);
  for (Flags* command : {&run, &serve, &bench, &doctor, &check}) add_memory_flags(*command, to.engine);
  for (Flags* command : {&run, &serve, &bench}) add_rank_flags(*command, to.engine.ranks);
  for (Flags* command : {&run, &serve}) add_cache_dir_flags(*command, to.engine);
  add_log_flag(run, "info", to);
  add_log_flag(serve, "debug", to);
  for (Flags* command : {&run, &serve, &connect, &bench, &tune, &doctor, &check}) add_config_flag(*command);
  return commands;
}

void check_together(Arguments& arguments) {
  SpeculationOptions& speculation = arguments.engine.speculation;
  if (speculation.drafters == DrafterChoice::Off &&
      (speculation.draft_tokens || speculation.tree_nodes || !speculation.ladder.empty())) {
    throw UsageError("--spec off drafts nothing, so it excludes --draft-tokens, --draft-tree and --draft-ladder");
  }
  // The tower is downloaded and loaded only where an image may come.
  const bool may_see = arguments.command == Command::Serve || arguments.command == Command::Doctor ||
                       arguments.command == Command::Pull || !arguments.run.images.empty();
  arguments.engine.images = arguments.engine.images && may_see;
  arguments.engine.ranks.program = "/proc/self/exe";
  if (arguments.command == Command::Serve) check_serve(arguments);
  if (arguments.command == Command::Bench) check_bench(arguments.bench, speculation);
}

}  // namespace outrider::cli

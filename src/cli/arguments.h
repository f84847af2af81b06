#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cli/bench/options.h"
#include "cli/console.h"
#include "engine/options.h"
#include "engine/request.h"
#include "server/server.h"

namespace outrider::cli {

// The command line is at fault, rather than the model or the machine.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class Command : std::uint8_t { Print, Run, Serve, Connect, Bench, Tune, Doctor, Check, Pull, List, Show, Remove };

enum class Client : std::uint8_t { Claude, Codex, OpenCode, Aider };
inline constexpr std::array<std::string_view, 4> kClientNames{"claude", "codex", "opencode", "aider"};

struct SamplingFlags {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> presence_penalty;
  std::optional<float> repetition_penalty;

  [[nodiscard]] Sampling over(Sampling defaults) const;
};

struct RunOptions {
  std::optional<std::string> prompt;
  std::string system;
  std::optional<int> max_tokens;
  std::optional<std::uint64_t> seed;
  bool raw = false;
  std::vector<std::string> images;  // paths
};

struct ChatOptions {
  std::optional<bool> think;
  std::optional<int> think_budget;
  std::string chat_template;    // its text; the model's own if empty
  std::string template_kwargs;  // a JSON object, or empty
};

struct ServeOptions {
  std::vector<std::string> models;
  std::vector<std::string> aliases;  // of the first models
  std::optional<int> max_tokens;
  std::optional<std::chrono::milliseconds> idle_unload;
};

struct ConnectOptions {
  Client tool = Client::Claude;
  std::string model;
  std::string url;
};

struct TuneOptions {
  int repeat = 7;
  bool dry_run = false;
};

struct Arguments {
  Command command = Command::Print;
  std::string text;  // to print: the help or the version
  std::string model;
  std::string against;  // the model that `check` compares it with, if any
  bool only_template = false;
  std::optional<LogLevel> log_level;
  EngineOptions engine;
  SamplingFlags sampling;
  ChatOptions chat;
  RunOptions run;
  ServeOptions serve;
  ConnectOptions connect;
  ServerOptions server;
  BenchOptions bench;
  TuneOptions tune;
};

// `words` begins with the program's name. Variables and a configuration file add to them. Throws UsageError.
Arguments parse_arguments(std::span<const char* const> words);

}  // namespace outrider::cli

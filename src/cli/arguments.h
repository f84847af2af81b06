#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "cli/bench/options.h"
#include "engine/options.h"
#include "engine/request.h"
#include "server/server.h"

namespace outrider::cli {

// The command line is at fault, rather than the model or the machine.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class Command : std::uint8_t { Print, Run, Serve, Bench, Tune, Doctor, Check, Pull, List };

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
  std::optional<bool> think;
  bool raw = false;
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
  EngineOptions engine;
  SamplingFlags sampling;
  RunOptions run;
  ServerOptions server;
  BenchOptions bench;
  TuneOptions tune;
};

// `words` begins with the program's name. Throws UsageError.
Arguments parse_arguments(std::span<const char* const> words);

}  // namespace outrider::cli

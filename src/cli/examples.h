// The ends of the commands' help.
#pragma once

namespace outrider::cli {

inline constexpr const char* kRunExamples = R"(Examples:
  outrider run Qwen/Qwen3.5-0.8B
  outrider run model.gguf -p "Why is the sky blue?" --temperature 0
  git diff | outrider run model.gguf -p "Write a commit message for this change."
The answer goes to stdout; reasoning and figures go to stderr.)";

inline constexpr const char* kServeExamples = R"(Examples:
  outrider serve Qwen/Qwen3.5-0.8B
  outrider serve model.gguf --host 0.0.0.0 --api-key-file keys.txt --ctx 64k --max-requests 8
  outrider serve large.gguf small.gguf --alias coder --alias quick --idle-unload 10m
  outrider serve --config /etc/outrider/outrider.toml)";

inline constexpr const char* kBenchExamples = R"(Examples:
  outrider bench model.gguf
  outrider bench model.gguf --workload mixed --concurrency 1,4,16 --arms off,auto,mtp:3,mtp:7
  outrider bench model.gguf --prompt-file task.txt --prefill 0 --decode-at 0 --json)";

inline constexpr const char* kTuneExamples = R"(Examples:
  outrider tune model.gguf
  outrider tune model.gguf --dry-run --repeat 21)";

inline constexpr const char* kDoctorExamples = R"(Examples:
  outrider doctor
  outrider doctor model.gguf --gpu-memory 10)";

inline constexpr const char* kCheckExamples = R"(Examples:
  outrider check unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M
  outrider check model-Q4_K_M.gguf --against model-Q8_0.gguf
The report goes to stdout. The exit status is 1 if a line says FAIL.)";

inline constexpr const char* kPullExamples = R"(Examples:
  outrider pull Qwen/Qwen3.5-0.8B
  outrider pull unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M
  outrider pull modelscope.cn/Qwen/Qwen3.5-0.8B)";

inline constexpr const char* kListExamples = R"(Examples:
  outrider list
Each line has a name to give as MODEL, the size and the path.)";

inline constexpr const char* kShowExamples = R"(Examples:
  outrider show unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M
  outrider show model.gguf --template > template.jinja
The model must be on this machine.)";

inline constexpr const char* kRemoveExamples = R"(Examples:
  outrider rm unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M
It deletes only from the download caches, which Hugging Face's tools share.)";

inline constexpr const char* kConnectExamples = R"(Examples:
  settings=$(outrider connect claude) && eval "$settings" && claude
  outrider connect opencode > opencode.json
  outrider connect codex coder --url http://192.168.1.20:8080
The settings go to stdout, and how to use them to stderr.)";

}  // namespace outrider::cli

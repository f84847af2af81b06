#include "cli/suggestion.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

namespace outrider::cli {
namespace {

struct Hint {
  std::string_view theirs;  // with a space between names
  std::string_view ours;    // the hint is given only where this exists; empty if there is no such word
  std::string_view advice;  // in place of "did you mean"
};

constexpr auto kCommandHints = std::to_array<Hint>({
    {"chat cli complete", "run"},
    {"server start", "serve"},
    {"download", "pull"},
    {"ls", "list"},
    {"remove delete", "rm"},
    {"info inspect", "show"},
    {"launch", "connect"},
    {"ps", "", "GET /v1/models of a running server says which models are loaded"},
    {"stop", "", "outrider serve --idle-unload TIME unloads models that are not in use"},
    {"create", "", "a GGUF file or a safetensors folder runs as it is"},
    {"-m --model -hf", "", "begin with a command and name the model without a flag: outrider serve MODEL"},
});

// Of llama.cpp, vLLM and SGLang.
constexpr auto kFlagHints = std::to_array<Hint>({
    {"-m --model --model-path", "MODEL", "name the model without one"},
    {"-hf -hfr --hf-repo -hff --hf-file -mu --model-url", "MODEL",
     "name the model without one, as OWNER/NAME:Q4_K_M or by its URL"},
    {"-hft --hf-token", "", "put the token in the variable HF_TOKEN"},
    {"--revision", "MODEL", "name the model as OWNER/NAME@REVISION"},
    {"--offline", "", "set the variable HF_HUB_OFFLINE=1"},
    {"--download-dir", "", "set the variable HF_HUB_CACHE"},
    {"--models-dir --models-preset", "--alias", "name the models one after the other, or in a file for --config"},
    {"--models-max", "--max-loaded"},
    {"--sleep-idle-seconds", "--idle-unload"},
    {"-a --served-model-name", "--alias"},
    {"-c --ctx-size --context --context-length --max-model-len", "--ctx"},
    {"--rope-scaling --rope-freq-scale --yarn-orig-ctx", "--rope-scale"},
    {"-t -tb --threads-batch", "--threads"},
    {"-np --parallel --max-num-seqs --max-running-requests", "--max-requests"},
    {"-ctk -ctv --cache-type-k --cache-type-v --kv-cache-dtype", "--kv-type",
     "use --kv-type, f16, q8_0 or q4_0, for keys and values together"},
    {"-cram --cache-ram --swap-space", "--prefix-host-mb"},
    {"--slot-save-path --prompt-cache", "--cache-dir"},
    {"-ngl --gpu-layers --n-gpu-layers", "--device",
     "leave it out: all layers go on the GPU, or none with --device cpu"},
    {"-dev", "--device"},
    {"-cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor --cpu-offload-gb", "--gpu-memory",
     "leave it out: experts that do not fit stay in host memory, and --gpu-memory limits what fits"},
    {"--moe-cache-mib", "--expert-cache-mb"},
    {"--gpu-memory-utilization --mem-fraction-static -fitt --fit-target", "--gpu-memory",
     "use --gpu-memory, which takes a size in GiB"},
    {"-sm --split-mode -ts --tensor-split -mg --main-gpu -pp --pipeline-parallel-size", "--devices",
     "use --devices, which splits by layers in proportion to free memory, or --tensor-parallel"},
    {"-tp --tp --tp-size --tensor-parallel-size", "--tensor-parallel"},
    {"-ep --ep --ep-size --enable-expert-parallel", "--expert-parallel"},
    {"--nnodes", "--nodes"},
    {"--rpc --dist-init-addr --master-addr", "--leader"},
    {"-md --model-draft --spec-draft-model -hfd --hf-repo-draft", "--draft"},
    {"--draft-max --draft-n --spec-draft-n-max --num-speculative-tokens", "--draft-tokens",
     "leave it out and the depth is planned every round, or fix it with --draft-tokens"},
    {"--spec-type --speculative-config --speculative-algorithm --draft-min --draft-p-min -ngld", "--spec",
     "leave it out and speculation is planned, or see --spec and --draft"},
    {"-mm", "--mmproj"},
    {"--predict --n-predict", "--max-tokens"},
    {"--temp", "--temperature"},
    {"--repeat-penalty", "--repetition-penalty"},
    {"-sys --system-prompt", "--system"},
    {"-f --file", "--prompt", "pipe the file in: outrider run MODEL < FILE"},
    {"-no-cnv --no-conversation", "--raw"},
    {"--chat-template-file", "--chat-template"},
    {"--default-chat-template-kwargs", "--chat-template-kwargs"},
    {"-rea --reasoning", "--think", "use --think or --no-think"},
    {"--reasoning-budget", "--think-budget", "use --think-budget, or --no-think for 0"},
    {"--reasoning-effort", "--chat-template-kwargs", R"(use --chat-template-kwargs '{"reasoning_effort": "low"}')"},
    {"--reasoning-preserve", "--chat-template-kwargs", R"(use --chat-template-kwargs '{"preserve_thinking": true}')"},
    {"-s --seed --frequency-penalty --grammar --grammar-file -j --json-schema --ignore-eos", "--alias",
     "that is a field of each request"},
    {"--cors-origins --allowed-origins", "--allow-origin"},
    {"--ssl-key-file --ssl-cert-file --ssl-keyfile --ssl-certfile", "", "for TLS, put a reverse proxy in front"},
    {"-v --verbose -lv --verbosity --log-verbosity --log-disable --uvicorn-log-level", "--log-level"},
    {"--log-file", "", "the log goes to stderr; add 2>>FILE"},
    {"-fa --flash-attn --jinja -cb --cont-batching -kvu --kv-unified --cache-prompt --no-context-shift --metrics "
     "--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice",
     "", "leave it out: that is always so"},
    {"--reasoning-format --reasoning-parser --tool-call-parser", "",
     "leave it out: reasoning and tool calls are always parsed"},
    {"-b --batch-size -ub --ubatch-size --max-num-batched-tokens -fit --fit -ctxcp --ctx-checkpoints --cache-reuse "
     "--swa-full --mlock --no-mmap -lm --load-mode --numa -nkvo --no-kv-offload --no-warmup --enforce-eager",
     "", "leave it out: the engine settles that by itself"},
    {"--dtype -q --quantization --trust-remote-code", "", "leave it out: the files' own weights run as they are"},
    {"--lora --lora-scaled --enable-lora --embedding --embeddings --rerank --reranking --context-shift -sp --special",
     "", "that is not supported"},
});

template <typename Has>
std::optional<std::string> find_hint(std::span<const Hint> hints, std::string_view typed, Has has) {
  for (const Hint& hint : hints) {
    if (fmt::format(" {} ", hint.theirs).find(fmt::format(" {} ", typed)) == std::string::npos) continue;
    if (!hint.ours.empty() && !has(hint.ours)) continue;
    return hint.advice.empty() ? fmt::format("did you mean {}?", hint.ours) : std::string(hint.advice);
  }
  return std::nullopt;
}

std::optional<std::string> did_you_mean(const std::optional<std::string>& word) {
  return word ? std::optional(fmt::format("did you mean {}?", *word)) : std::nullopt;
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      diagonal = std::exchange(row[i], std::min({row[i] + 1, row[i - 1] + 1, diagonal + (letter != to[i - 1])}));
    }
  }
  return row.back();
}

}  // namespace

std::optional<std::string> nearest_word(std::string_view typed, std::span<const std::string> known) {
  // --thread and --ctx-length are as near as a slip of the finger.
  const auto distance = [&](const std::string& word) {
    const bool shares_start = typed.size() > 3 && (word.starts_with(typed) || typed.starts_with(word));
    return shares_start ? 1 : edit_distance(typed, word);
  };
  const std::size_t most_slips = typed.size() > 2 ? 2 : 1;
  const auto nearest = std::ranges::min_element(known, {}, distance);
  if (nearest == known.end() || distance(*nearest) > most_slips) return std::nullopt;
  return *nearest;
}

std::optional<std::string> advise_on_flag(std::string_view typed, const CommandFlags& command) {
  std::string word(typed);
  std::ranges::replace(word, '_', '-');
  const auto has = [&](std::string_view name) { return command.find(name) != nullptr; };
  if (auto hint = find_hint(kFlagHints, word, has)) return hint;
  // An abbreviation such as -ctxcp is no misspelling of anything.
  if (!word.starts_with("--")) return did_you_mean(has("-" + word) ? std::optional("-" + word) : std::nullopt);
  std::vector<std::string> known{"--help"};
  for (const Flag& flag : command.flags) known.push_back(flag.name());
  return did_you_mean(has(word) ? word : nearest_word(word, known));
}

std::optional<std::string> advise_on_command(std::string_view typed, std::span<const std::string> known) {
  const auto hint = find_hint(kCommandHints, typed, [](std::string_view) { return true; });
  return hint ? hint : did_you_mean(nearest_word(typed, known));
}

}  // namespace outrider::cli

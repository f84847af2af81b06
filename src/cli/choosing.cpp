// These are estimates from reported sizes. The memory plan, which reads the file itself, has the last word.
#include "cli/choosing.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "ops/cuda/cards.h"

namespace outrider::cli {
namespace {

// All sizes in this file are in MiB.
struct File {
  std::string_view label;
  std::string_view id;
  int size;
  int cache;        // for kCacheTokens in FP16, with MTP
  int state;        // of one request
  int experts = 0;  // the part of `size` that is routed experts
  int table = 0;    // of n-grams, which stays in the file and is no part of `size`
};

constexpr int kCacheTokens = 32'768;
constexpr int kLongestContext = 262'144;
constexpr int kLeastContext = 16'384;
constexpr int kGpuOverhead = 2048;   // the driver, scratch memory and headroom
constexpr int kHostOverhead = 1024;  // the program and a small prefix cache

// The best first.
constexpr std::array<File, 2> kMixtures{{
    {"35B-A3B `UD-Q4_K_XL`", "unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_XL", 21'784, 704, 60, 19'100},
    {"35B-A3B `UD-IQ3_XXS`", "unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-IQ3_XXS", 13'420, 704, 60, 11'200},
}};
// Their sizes include the MTP companion, and their experts' share is derived from the shapes.
constexpr std::array<File, 2> kFlashNext{{
    {"Flash-Next `UD-Q4_K_XL`", "unsloth/Qwen3.8-Flash-Next-GGUF:UD-Q4_K_XL", 81'350, 858, 113, 75'800, 27'466},
    {"Flash-Next `UD-IQ3_XXS`", "unsloth/Qwen3.8-Flash-Next-GGUF:UD-IQ3_XXS", 53'400, 858, 113, 48'000, 27'466},
}};
constexpr std::array<File, 6> kDense{{
    {"27B `UD-Q4_K_M`", "unsloth/Qwen3.8-27B-GGUF:UD-Q4_K_M", 15'702, 2176, 144},
    {"27B `UD-IQ4_XS`", "unsloth/Qwen3.8-27B-GGUF:UD-IQ4_XS", 13'593, 2176, 144},
    {"27B `UD-IQ3_XXS`", "unsloth/Qwen3.8-27B-GGUF:UD-IQ3_XXS", 10'428, 2176, 144},
    {"9B `Q4_K_M`", "unsloth/Qwen3.5-9B-MTP-GGUF:Q4_K_M", 5630, 1152, 48},
    {"4B `Q4_K_M`", "unsloth/Qwen3.5-4B-MTP-GGUF:Q4_K_M", 2670, 1152, 48},
    {"2B `Q4_K_M`", "unsloth/Qwen3.5-2B-MTP-GGUF:Q4_K_M", 1240, 448, 18},
}};
constexpr int kLargestForACpu = 6000;  // a dense file, all of which is read for each token

struct Room {
  int gpu;
  int host;
};

struct Choice {
  const File* file;
  int context;
  int kept_percent = 100;  // of the routed experts, on the GPU
};

// Loading adds the drafters' copy of the LM head, and buffers.
int loaded(int size) { return size + size / 25; }

// The longest context with the whole model in one memory.
int whole_context(const File& file, Room room) {
  const int memory = room.gpu > 0 ? room.gpu - kGpuOverhead : room.host - kHostOverhead;
  const double tokens = 1.0 * (memory - loaded(file.size) - file.state) / file.cache * kCacheTokens;
  return tokens >= kLongestContext ? kLongestContext : static_cast<int>(tokens / 1000) * 1000;
}

std::optional<Choice> choose_dense(Room room) {
  for (const File& file : kDense) {
    const int context = whole_context(file, room);
    if (context >= kLeastContext && (room.gpu > 0 || file.size <= kLargestForACpu)) return Choice{&file, context};
  }
  return std::nullopt;
}

// The host holds the experts that the GPU does not keep beside the KV cache of a long conversation.
std::optional<Choice> choose_mixture(std::span<const File> files, Room room) {
  constexpr int kLongConversation = 4 * kCacheTokens;
  for (const File& file : files) {
    if (const int context = whole_context(file, room); context >= (room.gpu > 0 ? kLongConversation : kLeastContext)) {
      return Choice{&file, context};
    }
    const int spare = room.gpu - kGpuOverhead - (loaded(file.size) - file.experts) - file.state;
    const int kept = std::max(0, spare - file.cache * (kLongConversation / kCacheTokens));
    if (spare >= file.cache && file.experts - kept + kHostOverhead <= room.host) {
      return Choice{&file, kLongConversation, 100 * std::min(spare, file.experts - 1) / file.experts};
    }
  }
  return std::nullopt;
}

std::string gibibytes(int size) { return fmt::format("{:.1f} GiB", size / 1024.0); }

std::string with_commas(int tokens) { return fmt::format("{},{:03}", tokens / 1000, tokens % 1000); }

std::string line_for(const File& file, std::string_view why) {
  return fmt::format("{} ({}): {}", file.id, gibibytes(file.size + file.table), why);
}

std::string placement(const Choice& choice) {
  if (choice.kept_percent < 100) {
    return fmt::format("has up to about {}% of its experts on the GPU", choice.kept_percent);
  }
  return fmt::format("fits whole, with a context of up to about {} tokens", with_commas(choice.context));
}

}  // namespace

std::vector<std::string> recommend(const Machine& machine) {
  const Room room{static_cast<int>(machine.gpu >> 20), static_cast<int>(machine.host >> 20)};
  std::vector<std::string> lines;
  if (const std::optional<Choice> mixture = choose_mixture(kMixtures, room)) {
    lines.push_back(line_for(*mixture->file, "quick, and " + placement(*mixture)));
  }
  const std::optional<Choice> dense = choose_dense(room);
  if (dense) lines.push_back(line_for(*dense->file, "dense, and " + placement(*dense)));
  if (const std::optional<Choice> flash = choose_mixture(kFlashNext, room); flash && room.gpu > 0) {
    lines.push_back(line_for(*flash->file, "much larger, and " + placement(*flash) + "; keep its files on an SSD"));
  }
  const File& best = kDense.front();
  const int streamed = loaded(best.size) + best.state + best.cache - (room.gpu - kGpuOverhead);
  if (room.gpu > 0 && dense && dense->file != &best && streamed + kHostOverhead <= room.host) {
    lines.push_back(
        line_for(best, fmt::format("slow, since about {} crosses the bus in every step", gibibytes(streamed))));
  }
  if (lines.empty()) lines.emplace_back("nothing, since too little memory is free; try Qwen/Qwen3.5-0.8B");
  return lines;
}

std::string choice_table() {
  constexpr int kDesktop = 512 + (ops::kDisplayBytes >> 20);  // what it takes, and what is left for it
  constexpr int kSystem = 3072;
  std::string text =
      "| GPU memory | quickest, with 16 GB of RAM | with 32 GB or more | dense, and whole on the card | its longest "
      "`--ctx` |\n"
      "| --- | --- | --- | --- | --- |\n";
  for (const int card : {8, 12, 16, 24, 32}) {
    const auto room = [&](int ram) { return Room{1024 * card - kDesktop, 1024 * ram - kSystem}; };
    const auto label = [](const std::optional<Choice>& choice) {
      return choice ? choice->file->label : "the dense one";
    };
    const Choice dense = choose_dense(room(16)).value_or(Choice{&kDense.back(), 0});
    text += fmt::format("| {} GB | {} | {} | {} | {} |\n", card, label(choose_mixture(kMixtures, room(16))),
                        label(choose_mixture(kMixtures, room(32))), dense.file->label, with_commas(dense.context));
  }
  return text;
}

std::string file_table() {
  std::string text =
      "| file | MODEL | size | KV cache for 32,768 tokens | state of one request |\n| --- | --- | --- | --- | --- |\n";
  const auto add = [&](const File& file) {
    text += fmt::format("| {} | `{}` | {} | {} | {} MiB |\n", file.label, file.id, gibibytes(file.size + file.table),
                        gibibytes(file.cache), file.state);
  };
  std::ranges::for_each(kMixtures, add);
  std::ranges::for_each(kDense, add);
  std::ranges::for_each(kFlashNext, add);
  return text;
}

}  // namespace outrider::cli

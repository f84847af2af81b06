#include "cli/check/subject.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "engine/startup/memory_plan.h"

namespace outrider::cli {

Subject::Subject(const std::filesystem::path& path, EngineOptions asked)
    : checkpoint(path, asked.rope_scale), chat(checkpoint), options(std::move(asked)), text(chat.tokenizer()) {
  options.token_count = chat.tokenizer().size();
}

// The embedding and the LM head are left out: they are most of a small model, and stay wide in every quantisation.
// Packed integers count as one weight each, which errs on the lenient side.
bool Subject::must_be_capable() const {
  constexpr double kSmallest = 3e8;  // Qwen3.5-0.8B has 5e8
  constexpr double kLeastBits = 4;
  constexpr double kSurvivesAnyType = 6e9;
  double weights = 0;
  double bits = 0;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (std::ranges::count(tensor.shape, checkpoint.config().vocabulary) > 0) continue;
    weights += std::accumulate(tensor.shape.begin(), tensor.shape.end(), 1.0, std::multiplies());
    bits += 8 * static_cast<double>(tensor.bytes.size());
  }
  return weights >= kSurvivesAnyType || (weights >= kSmallest && bits >= kLeastBits * weights);
}

std::string weights_text(const Checkpoint& checkpoint) {
  std::map<std::string, int> counts;
  std::size_t bytes = 0;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    ++counts[tensor.type_name];
    bytes += tensor.bytes.size();
  }
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [type, count] : counts) parts.push_back(fmt::format("{} {}", count, type));
  return fmt::format("{}, {} in {} tensors: {}", checkpoint.gguf() != nullptr ? "GGUF" : "safetensors",
                     format_bytes(bytes), checkpoint.tensors().size(), fmt::join(parts, ", "));
}

}  // namespace outrider::cli

// Which of the files of a repository or a folder make one model. Paths are relative, with forward slashes.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace outrider::hub {

bool holds_safetensors(std::span<const std::string> files);

// Those of the files that a safetensors model needs, apart from the shards that its index names.
std::vector<std::string> choose_safetensors(std::span<const std::string> files);

// The path of each GGUF model, without the shard number and the extension. Image encoders and the like are left out.
std::vector<std::string> gguf_models(std::span<const std::string> files);

// All shards of the one GGUF model that the selector means, the first one first. Without a selector, that is the only
// model, or else the Q4_K_M one. Throws a line that begins with `place` and lists the choices.
std::vector<std::string> choose_gguf(std::span<const std::string> files, std::string_view selector,
                                     std::string_view place);

}  // namespace outrider::hub

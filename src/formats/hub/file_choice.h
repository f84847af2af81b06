// Which of the files of a repository or a folder make one model. Paths are relative, with forward slashes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace outrider::hub {

// What a name is wanted for. One repository may hold a model and its block drafts, under the same tags.
enum class Role : std::uint8_t { Target, Draft, Either };

struct ModelFiles {
  std::string entry;  // the first shard of a GGUF model; empty for a safetensors folder
  std::vector<std::string> weights;
  std::vector<std::string> settings;  // the small files, with config.json last

  // What to give the loader.
  [[nodiscard]] std::filesystem::path path_in(const std::filesystem::path& folder) const {
    return entry.empty() ? folder : folder / entry;
  }
};

// Those of the model that the selector means. `locate` gives a place where a file can be read. Throws a line that
// begins with `place` and says what is missing, or lists the choices.
ModelFiles choose_files(std::span<const std::string> files, std::string_view selector, Role role,
                        std::string_view place, const std::function<std::filesystem::path(const std::string&)>& locate);

// The same, of a folder on this machine and the folders directly in it.
ModelFiles choose_files(const std::filesystem::path& folder, std::string_view selector, Role role,
                        std::string_view place);
std::vector<std::string> files_in(const std::filesystem::path& folder);

bool holds_safetensors(std::span<const std::string> files);

// The path of each GGUF model or block draft, without the shard number and the extension.
std::vector<std::string> gguf_models(std::span<const std::string> files);

// All shards of the one GGUF model that the selector means, the first one first. Without a selector, that is the only
// model, or else the Q4_K_M one. A tag never picks a companion, but a whole name does. Throws as choose_files() does.
std::vector<std::string> choose_gguf(std::span<const std::string> files, std::string_view selector,
                                     std::string_view place, Role role = Role::Target);

}  // namespace outrider::hub

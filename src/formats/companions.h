// The files that are published beside a model's weights, told apart by name. The rules serve folders and hubs alike.
// Names are relative paths with forward slashes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace outrider {

enum class Companion : std::uint8_t { None, Mtp, BlockDraft, Other };

// What a GGUF file's name says that it is.
struct CompanionMark {
  Companion kind = Companion::None;
  // False for a mark inside the name, which whole models carry too, as Qwen3.5-4B-MTP-Q4_K_M.gguf does.
  bool is_certain = false;
};

CompanionMark companion_mark(std::string_view file);

// The GGUF files that may hold the MTP block of the GGUF file `model`, best first. They lie beside it or in a subfolder
// without models. If their names go with the model's, they may also lie one folder up, or in a folder MTP there.
std::vector<std::string> mtp_companions(std::span<const std::string> files, std::string_view model);
// The same, on disk. Links are not followed, since a cache's snapshot links to files that have no names.
std::vector<std::filesystem::path> mtp_companions(const std::filesystem::path& model);

// The mmproj files that may hold the vision tower of the GGUF file `model`, best first. They lie beside it, or one
// folder up if its own folder is named for a weight type.
std::vector<std::string> tower_companions(std::span<const std::string> files, std::string_view model);
std::vector<std::filesystem::path> tower_companions(const std::filesystem::path& model);

// Whether a file in a safetensors folder holds settings that are read, or marks weights that are refused.
bool is_side_file(std::string_view file);

// Whether it is a safetensors file of MTP weights, which an index may not name.
bool is_mtp_shard(std::string_view file);

// The names of a folder's entries, in order. An unreadable folder has none.
std::vector<std::string> file_names(const std::filesystem::path& folder);

}  // namespace outrider

#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>

namespace outrider {

// A folder's weights are in the shards that the second names, unless the first is there and is not one of them.
inline constexpr std::string_view kSingleShard = "model.safetensors";
inline constexpr std::string_view kShardIndex = "model.safetensors.index.json";

// The files that an index names, all inside its folder. Throws FileError.
std::set<std::string> shard_names(const std::filesystem::path& index_path);

}  // namespace outrider

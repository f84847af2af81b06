// The file in which `outrider tune` keeps what it measured, for each card and build. docs/model-tools.md has its
// format.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "ops/schedules.h"

namespace outrider {

// Its usual place, below the user's cache folder.
inline constexpr const char* kTuningFile = "outrider/tuning.json";

// Empty if there is no file, or nothing in it for this card and build. Throws FileError if it cannot be understood.
std::vector<ops::TunedCodec> read_tuning(const std::filesystem::path& file, const std::string& card);

// Replaces the entry of this card and build, and keeps the others. A failure leaves the file as it was.
void store_tuning(const std::filesystem::path& file, const std::string& card,
                  const std::vector<ops::TunedCodec>& codecs);

}  // namespace outrider

#include "engine/startup/tuning_file.h"

#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "formats/codecs.h"
#include "formats/json_file.h"
#include "formats/mapped_file.h"

namespace outrider {
namespace {

constexpr int kVersion = 1;

nlohmann::json read_all(const std::filesystem::path& file) {
  if (!std::filesystem::exists(file)) return {{"version", kVersion}};
  nlohmann::json all = read_json(file);
  if (all["version"] != kVersion) {
    throw FileError(file, fmt::format("this build reads only version {} of a tuning file", kVersion));
  }
  return all;
}

}  // namespace

std::vector<ops::TunedCodec> read_tuning(const std::filesystem::path& file, const std::string& card) {
  std::vector<ops::TunedCodec> codecs;
  try {
    nlohmann::json all = read_all(file);
    nlohmann::json& entry = all["cards"][card][OUTRIDER_BUILD];
    for (const WeightType type : kWeightTypes) {
      const nlohmann::json& stored = entry[std::string(type_name(type))];
      if (!stored.is_null()) codecs.push_back({type, {stored.at("gate_up_rows"), stored.at("down_rows")}});
    }
  } catch (const nlohmann::json::exception& error) {
    throw FileError(file, fmt::format("not a tuning file ({})", error.what()));
  }
  return codecs;
}

void store_tuning(const std::filesystem::path& file, const std::string& card,
                  const std::vector<ops::TunedCodec>& codecs) {
  nlohmann::json all = read_all(file);
  nlohmann::json& entry = all["cards"][card][OUTRIDER_BUILD] = nlohmann::json::object();
  for (const auto& [type, crossovers] : codecs) {
    entry[std::string(type_name(type))] = {{"gate_up_rows", crossovers.gate_up_rows},
                                           {"down_rows", crossovers.down_rows}};
  }
  std::filesystem::create_directories(std::filesystem::absolute(file).parent_path());
  const std::filesystem::path unfinished = file.native() + ".new";
  if (!(std::ofstream(unfinished) << all.dump(2) << '\n').flush()) throw FileError(unfinished, "cannot be written");
  std::filesystem::rename(unfinished, file);
}

}  // namespace outrider

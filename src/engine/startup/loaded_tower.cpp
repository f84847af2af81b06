#include "engine/startup/loaded_tower.h"

#include <fmt/core.h>

#include <stdexcept>

#include "engine/image_rows.h"
#include "engine/startup/memory_plan.h"
#include "vision/resize.h"

namespace outrider {
namespace {

// Of the spare memory. The rest is for the KV cache and further requests.
constexpr Share kResidentShare{1, 4};  // the most that a tower may hold on a GPU for good
constexpr Share kLargestShare{1, 2};

}  // namespace

LoadedTower::LoadedTower(const Checkpoint& checkpoint, const EngineOptions& options, std::vector<std::string>& notes)
    : reader_(options.image_max_tokens) {
  if (options.image_max_tokens < vision::kLowestTokenLimit || options.image_max_tokens > vision::kHighestTokenLimit) {
    throw std::invalid_argument(
        fmt::format("--image-max-tokens must be from {} to {}", vision::kLowestTokenLimit, vision::kHighestTokenLimit));
  }
  if (!options.images) {
    reader_ = vision::ImageReader("images are off, as asked at the start");
    return;
  }
  try {
    files_ = vision::TowerFiles::find(checkpoint, options.mmproj);
  } catch (const FileError& error) {
    if (!options.mmproj.empty()) throw;
    notes.push_back(fmt::format("images are off: {}", error.what()));
    // Clients are told this, so it names no path.
    reader_ = vision::ImageReader("the model's vision tower cannot be used, as a note at the start says");
    return;
  }
  if (files_) return;
  reader_ = vision::ImageReader(checkpoint.gguf() != nullptr && checkpoint.config().traits.may_have_tower
                                    ? "there is no mmproj file beside the model, and --mmproj names none"
                                    : "the model has no vision tower");
}

void LoadedTower::turn_off(const std::string& why, std::vector<std::string>& notes) {
  notes.push_back("images are off: " + why);
  reader_ = vision::ImageReader(why);
  files_.reset();
  plan_ = {};
}

void LoadedTower::fit(ops::Device& device, const ModelOptions& model, std::size_t spare, std::size_t host_spare,
                      std::vector<std::string>& notes) {
  if (!files_) return;
  options_ = ImageRows::tower_options(reader_.max_tokens(), model.max_prefill_rows);
  const auto [weights, rows, work] = vision::Tower::sizes(files_->config(), device, options_);
  if (device.traits().shares_host_memory) {
    plan_ = {.held = weights + rows, .while_running = work};
  } else if (!model.offload && !model.stream && weights + rows + work <= kResidentShare.of(spare)) {
    plan_ = {.held = weights + rows + work};
  } else {
    options_.sparing = true;
    plan_ = {.while_running = vision::Tower::sizes(files_->config(), device, options_).work, .on_host = weights + rows};
  }
  if (plan_.held + plan_.while_running > kLargestShare.of(spare)) {
    return turn_off(fmt::format("the vision tower needs {}, and {} can spare {}; a lower --image-max-tokens needs less",
                                format_bytes(plan_.held + plan_.while_running), device.name(),
                                format_bytes(kLargestShare.of(spare))),
                    notes);
  }
  if (plan_.on_host > kLargestShare.of(host_spare)) {
    return turn_off(fmt::format("the vision tower needs {} of host memory, and {} can be spared",
                                format_bytes(plan_.on_host), format_bytes(kLargestShare.of(host_spare))),
                    notes);
  }
  if (!files_->is_mmproj()) return;
  mmproj_ = files_->path();
  notes.push_back("the vision tower is from " + mmproj_.filename().string());
}

void LoadedTower::load(ops::Device& device) {
  if (!files_) return;
  tower_.emplace(*files_, device, options_);
  files_.reset();
  if (!device.traits().commits_memory) return;
  // The first launch of a kernel takes time and memory.
  tower_->begin(vision::Pixels({vision::kTokenSide, vision::kTokenSide}), 0);
  while (tower_->is_busy()) tower_->advance();
}

}  // namespace outrider

#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "engine/memory/plan.h"
#include "engine/options.h"
#include "model/model.h"
#include "vision/image.h"
#include "vision/tower.h"

namespace outrider {

// A model's vision tower, if it has one that fits in what the model leaves. It never keeps a model from starting,
// unless its file was asked for by name.
class LoadedTower {
 public:
  // Finds and checks the files. Adds a note if there is a tower that cannot be used.
  LoadedTower(const Checkpoint& checkpoint, const EngineOptions& options, std::vector<std::string>& notes);

  // Chooses where it lives. It is told the memory that the model and one short request leave.
  void fit(ops::Device& device, const ModelOptions& model, std::size_t spare, std::size_t host_spare,
           std::vector<std::string>& notes);
  // After fit(), and while the checkpoint lasts.
  void load(ops::Device& device);

  // Null if images are off.
  [[nodiscard]] vision::Tower* tower() { return tower_ ? &*tower_ : nullptr; }
  [[nodiscard]] const vision::ImageReader& reader() const { return reader_; }
  [[nodiscard]] const TowerPlan& plan() const { return plan_; }
  // Empty unless the tower is on, and is from a file of its own.
  [[nodiscard]] const std::filesystem::path& mmproj() const { return mmproj_; }

 private:
  void turn_off(const std::string& why, std::vector<std::string>& notes);

  vision::ImageReader reader_;
  std::optional<vision::TowerFiles> files_;
  std::filesystem::path mmproj_;
  vision::TowerOptions options_;
  TowerPlan plan_;
  std::optional<vision::Tower> tower_;
};

}  // namespace outrider

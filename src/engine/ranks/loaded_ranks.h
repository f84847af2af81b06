#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/options.h"
#include "engine/startup/loaded_model.h"

namespace outrider {

// A model on one device or on several ranks, which the engine cannot tell apart. With one, nothing stands between.
class LoadedRanks {
 public:
  // Starts this machine's other ranks and waits for those of other nodes. `notes` must outlive this.
  LoadedRanks(const std::filesystem::path& path, const EngineOptions& options, std::vector<std::string>& notes);
  LoadedRanks(const LoadedRanks&) = delete;
  LoadedRanks& operator=(const LoadedRanks&) = delete;
  ~LoadedRanks();

  // As LoadedModel::check(). Whether the shares of several ranks fit is known only when they have met.
  static void check(const std::filesystem::path& path, const EngineOptions& options);

  // The leader's own share.
  LoadedModel& own();
  LoadedTower& tower() { return own().tower(); }
  const EngineOptions& options() { return own().options(); }
  ops::Device& device();
  Model& model();
  const RequestStateLayout& layout();

  struct Room {
    std::size_t bytes = 0;
    int requests = 0;
  };
  // As LoadedModel::fill_shared_block(). Gives what every rank then has left.
  Room fill_shared_block();
  // The counts fit every rank, and the bytes are the leader's.
  MemoryPlan plan();
  // Says which rank was lost, and how. Any thread may call it.
  [[nodiscard]] std::optional<std::string> failure() const;

 private:
  struct Several;

  std::vector<std::string>& notes_;
  std::optional<LoadedModel> alone_;
  std::unique_ptr<Several> several_;
};

}  // namespace outrider

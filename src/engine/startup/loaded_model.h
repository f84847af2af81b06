#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/memory/hashes.h"
#include "engine/memory/request_memory.h"
#include "engine/startup/loaded_tower.h"
#include "engine/startup/memory_plan.h"
#include "model/model.h"
#include "ops/page_space.h"

namespace outrider {

class Peers;

// Adds a note if it has to fall back on the CPU.
std::unique_ptr<ops::Device> open_device(const EngineOptions& options, std::vector<std::string>& notes);

// A model on the device that the options choose, loaded only if it can fit. A GPU that is too small leaves routed
// experts, or a dense model's large matrices, in host memory.
class LoadedModel {
 public:
  // Adds a note for whatever is off.
  LoadedModel(const std::filesystem::path& path, const EngineOptions& options, std::vector<std::string>& notes);
  LoadedModel(const Checkpoint& checkpoint, const EngineOptions& options, std::vector<std::string>& notes)
      : LoadedModel(checkpoint, options, notes, true) {}
  // Loads one rank's share.
  LoadedModel(const Checkpoint& checkpoint, const EngineOptions& options, std::vector<std::string>& notes, Peers& peers)
      : LoadedModel(checkpoint, options, notes, true, &peers) {}

  struct Fit {
    bool whole = false;                // whether all the weights would be on the device
    std::size_t to_end_streaming = 0;  // the bytes of a streamed model's weights and one request
  };
  // Makes every refusal that the constructor would, and reads no weights.
  static Fit check(const std::filesystem::path& path, const EngineOptions& options);

  ops::Device& device() { return *device_; }
  Model& model() { return *model_; }
  LoadedTower& tower() { return *tower_; }
  [[nodiscard]] const RequestStateLayout& layout() const { return *layout_; }
  // With the defaults that suit where the experts are.
  [[nodiscard]] const EngineOptions& options() const { return options_; }
  // Of every file that was loaded, if the options name a cache folder.
  [[nodiscard]] const Digest& files_digest() const { return files_digest_; }
  // Reads the weights that give way into the memory that is left. The device's scratch must be settled.
  void fill_shared_block(std::vector<std::string>& notes);
  // Where the KV cache's pages belong after that, or null if they have memory of their own.
  [[nodiscard]] ops::PageSpace* page_space() const { return page_space_; }
  // The part of MemoryFacts::available that is in there.
  [[nodiscard]] std::size_t shared_page_bytes() const { return shared_page_bytes_; }
  // With the memory that is available now.
  [[nodiscard]] MemoryFacts facts() const;

 private:
  LoadedModel(const Checkpoint& checkpoint, const EngineOptions& options, std::vector<std::string>& notes, bool loads,
              Peers* peers = nullptr);

  // These leave the sizes in `facts_`.
  void measure(const Checkpoint& checkpoint, const ModelOptions& model_options);
  void fit_weights(const Checkpoint& checkpoint, ModelOptions& model_options, std::vector<std::string>& notes);
  [[nodiscard]] bool fit_prefill_rows(const Checkpoint& checkpoint, ModelOptions& model_options);
  void fit_tower(const ModelOptions& model_options, std::vector<std::string>& notes);
  void fit_requests(const Checkpoint& checkpoint, ModelOptions& model_options);
  void fit_draft_head(const Checkpoint& checkpoint, ModelOptions& model_options, std::vector<std::string>& notes);
  [[nodiscard]] std::size_t taken() const;
  [[nodiscard]] std::size_t available() const;

  EngineOptions options_;
  bool is_rank_;  // ranks number their pages alike, so those cannot follow each rank's experts
  std::unique_ptr<ops::Device> device_;
  std::size_t free_at_start_ = 0;
  std::size_t display_ = 0;  // left free for it
  MemoryFacts facts_;
  StreamPlan matrices_;  // if they are streamed
  ops::PageSpace* page_space_ = nullptr;
  std::size_t shared_page_bytes_ = 0;  // the most that pages take of it
  Digest files_digest_{};
  std::optional<RequestStateLayout> layout_;
  std::optional<Model> model_;
  std::optional<LoadedTower> tower_;
};

}  // namespace outrider

// A model on a device, serving many requests at once.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "engine/generator.h"
#include "engine/memory/plan.h"
#include "engine/options.h"

namespace outrider {

class Engine final : public Generator {
 public:
  // Loads a GGUF file or a safetensors folder and warms up. Throws one clear line if it cannot be served as asked.
  Engine(const std::filesystem::path& model, const EngineOptions& options);
  // Cancels the requests that are left; each gets its summary. Then it finishes writing to the cache folder.
  ~Engine() override;

  RequestId submit(Request request, Listener listener) override;
  void cancel(RequestId id) override;
  [[nodiscard]] int context_tokens() const override;
  [[nodiscard]] EngineStats stats() const override;
  [[nodiscard]] std::optional<std::string> failure() const override;
  [[nodiscard]] const vision::ImageReader* image_reader() const override;
  [[nodiscard]] bool sees() const override;

  // Takes effect from the next round, so that one loaded model can compare settings. An engine started with
  // DrafterChoice::Off or Lookup has no MTP weights loaded. Throws std::invalid_argument as the constructor does.
  void set_speculation(const SpeculationOptions& options);
  // Forgets every prefix that is cached in memory, before the next request is admitted.
  void clear_prefix_cache();

  [[nodiscard]] const std::string& device_name() const;
  [[nodiscard]] bool on_gpu() const;
  [[nodiscard]] const MemoryPlan& memory_plan() const;
  // "mtp" and "lookup", as far as they were in use at the start.
  [[nodiscard]] const std::vector<std::string>& drafters() const;
  // What is off or smaller than asked, and why: one line each, for the caller to show.
  [[nodiscard]] const std::vector<std::string>& notes() const;

 private:
  struct Worker;
  std::unique_ptr<Worker> worker_;
};

}  // namespace outrider

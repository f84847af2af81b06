// One rank, leading or following: its share of the model, its memory, and how it carries out what the engine asks of
// all.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/memory/copier.h"
#include "engine/ranks/rank_memory.h"
#include "engine/ranks/team.h"
#include "engine/startup/loaded_model.h"
#include "engine/startup/peers.h"
#include "ops/ranks/open.h"

namespace outrider::ranks {

// How a rank reaches the others' collectives.
struct Way {
  std::string address = "127.0.0.1";
  std::optional<ops::InProcess> threads;
};

// As Topic::KeepPaths carries an AcceptedPath.
struct SentPath {
  SequenceHandles memory;
  int start = 0;
  int length = 0;
  std::array<std::uint8_t, ops::kMaxTreeRows> rows{};
};

// What all ranks have room for.
struct Room {
  std::size_t bytes = 0;
  int requests = 0;
};

class Rank final : private Peers {
 public:
  // All ranks load at the same time. `options` are from for_rank(), and `notes` must outlive this.
  Rank(const std::filesystem::path& model, const EngineOptions& options, Team& team, Way way,
       std::vector<std::string>& notes);

  LoadedModel& loaded() { return *loaded_; }
  // Of the parts that the engine lays out, each as large as on the rank that has most of it.
  [[nodiscard]] const ModelSizes& common_sizes() const { return common_; }
  [[nodiscard]] bool any_offloads() const { return any_offloads_; }

  // Carries out one of the engine's messages. A rank for which this throws is out of step with the others.
  void obey(std::string_view message);
  // These are results of the latest Topic::Run, Allocate, FillSharedBlock and Plan. The second is empty on success.
  [[nodiscard]] ops::StepId last_step() const { return last_step_; }
  [[nodiscard]] const std::string& allocation_error() const { return allocation_error_; }
  [[nodiscard]] const Room& room() const { return room_; }
  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }
  // Any thread may call these.
  void free(Address address) { memory_.remove(address); }
  [[nodiscard]] bool has(const std::byte* address) const {
    return memory_.find(reinterpret_cast<Address>(address)) != nullptr;
  }

 private:
  std::size_t connect(ops::Device& device, EngineOptions& options) override;
  void divide(const Checkpoint& checkpoint, ops::Device& device, std::size_t available, ModelOptions& model,
              EngineOptions& options) override;
  std::size_t agree(const Checkpoint& checkpoint, ops::Device& device, ModelOptions& model) override;

  // These are in rank_start.cpp, like those above.
  void require_same(const std::string& own, std::string_view difference, bool show);
  void check_files(const Checkpoint& checkpoint, const EngineOptions& options);
  void open_collectives(ops::Device& device);
  [[nodiscard]] MemoryFacts facts() const;
  void fill_shared_block();
  void make_plan();
  void report(const MemoryPlan& own);

  void allocate(Reader& message);
  void upload(Address to, std::span<const std::byte> from);
  void copy(Address to, Address from, std::size_t bytes);
  void start_copies(Reader& message);
  void add_handles(Reader& message);
  void run(Reader& message);
  void keep_paths(Reader& message);

  // Keeps a failure from reaching collectives that are gone, even if the constructor throws.
  struct Abort {
    void operator()(Team* team) const { team->on_failure({}); }
  };

  Team& team_;
  Way way_;
  std::vector<std::string>& notes_;
  int neighbours_;  // the ranks on this machine
  int on_card_ = 1;
  std::unique_ptr<ops::Collectives> collectives_;
  std::unique_ptr<Team, Abort> aborts_;
  std::optional<LoadedModel> loaded_;
  std::string share_;  // in words
  ModelSizes common_;
  Gaps gaps_{};
  bool any_offloads_ = false;
  RankMemory memory_;
  std::optional<Copier> copier_;
  ops::Step step_;
  ops::StepId last_step_ = 0;
  std::string allocation_error_;
  Room room_;
  MemoryPlan plan_;
};

}  // namespace outrider::ranks

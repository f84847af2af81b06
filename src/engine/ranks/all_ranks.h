// Stands for all ranks, as one device. It sends what the engine asks to every follower, and then has the leader's own
// rank do the same. Its addresses are reserved but hold nothing, so a stray use faults at once.
// Memory that the leader's own device gave, such as the vision tower's, may be copied within itself and named in
// Row::embedding.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/memory/mirror.h"
#include "engine/ranks/rank.h"
#include "engine/ranks/team.h"
#include "model/step_runner.h"
#include "ops/device.h"

namespace outrider::ranks {

// Once a rank is lost, every call that needs the ranks throws ops::DeviceLost.
class AllRanks final : public ops::Device, public Mirror, public StepRunner {
 public:
  AllRanks(Team& team, Rank& own) : team_(team), own_(own), device_(own.loaded().device()) {}

  // Makes room for the image rows of one step.
  void expect_images(Model& model);
  // For the messages that wait for every rank's own work, however long it takes.
  void tell_and_wait(Topic topic) { tell(pack(topic), false); }
  // Waits until every rank has done all its work.
  void finish() { tell(pack(Topic::Finish)); }

  [[nodiscard]] std::string name() const override;
  [[nodiscard]] ops::DeviceTraits traits() const override { return device_.traits(); }
  [[nodiscard]] ops::MemoryInfo memory() const override { return device_.memory(); }
  ops::Offload* offload() override { return device_.offload(); }
  [[nodiscard]] int graphs() const override { return device_.graphs(); }

  ops::Buffer allocate_on_ranks(MemoryKind kind, std::size_t bytes, const std::vector<Elements>& runs) override;
  ops::Buffer allocate(std::size_t bytes) override { return allocate_on_ranks(MemoryKind::Device, bytes, {}); }
  ops::Buffer allocate_host(std::size_t bytes) override { return allocate_on_ranks(MemoryKind::Pinned, bytes, {}); }
  void upload(std::byte* to, std::span<const std::byte> from) override;
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override;
  void zero(std::byte* to, std::size_t bytes) override { tell(pack(Topic::Zero, to, bytes)); }
  std::function<void()> start_copies(Copier::Urgency urgency, Copier::Direction direction,
                                     std::span<const Copier::Copy> copies) override;

  ops::StepId run(Network network, const ops::Step& step, int shortlist, const ops::HandleTable& handles) override;
  void keep_paths(std::span<const AcceptedPath> paths, const ops::HandleTable& handles) override;
  std::span<const ops::Drawn> wait_for(ops::StepId step) override;
  std::span<const ops::Drawn> wait() override;

  // Only a rank's own Model uses these.
  void download(std::span<std::byte> /*to*/, const std::byte* /*from*/) override { refuse(); }
  [[nodiscard]] std::size_t matrix_bytes(const ops::Matrix& /*matrix*/) const override { refuse(); }
  void write_matrix(const ops::Matrix& /*to*/, int /*index*/, int /*first_row*/, const MatrixData& /*from*/) override {
    refuse();
  }
  [[nodiscard]] std::size_t operand_bytes(int /*rows*/, int /*width*/) const override { refuse(); }
  [[nodiscard]] std::size_t squares_bytes(int /*width*/) const override { refuse(); }
  [[nodiscard]] ops::DeltaBytes delta_bytes(const ops::DeltaShape& /*shape*/) const override { refuse(); }
  ops::StepId run(const ops::BoundStep& /*step*/, int /*program*/, const std::function<void()>& /*work*/) override {
    refuse();
  }
  void apply(const ops::Embed& /*op*/) override { refuse(); }
  void apply(const ops::MtpInput& /*op*/) override { refuse(); }
  void apply(const ops::Project& /*op*/) override { refuse(); }
  void apply(const ops::ProjectGated& /*op*/) override { refuse(); }
  void apply(const ops::ProjectResidual& /*op*/) override { refuse(); }
  void apply(const ops::Attention& /*op*/) override { refuse(); }
  void apply(const ops::DeltaRule& /*op*/) override { refuse(); }
  void apply(const ops::Experts& /*op*/) override { refuse(); }
  void apply(const ops::LmHead& /*op*/) override { refuse(); }
  void apply(const ops::Sample& /*op*/) override { refuse(); }
  void keep(const ops::KeepPaths& /*op*/) override { refuse(); }

 private:
  struct Reservation;
  struct Queued {
    ops::StepId own = 0;
    std::optional<std::vector<ops::Drawn>> drawn;  // of a step that ran in pieces
  };

  [[noreturn]] static void refuse();
  static void release(std::byte* start);

  void do_own(const std::function<void()>& work, bool timed = true);
  void tell(const std::string& message, bool timed = true);
  void share_handles(const ops::HandleTable& handles);
  ops::Step with_shared_images(ops::Step step, const ops::HandleTable& handles);
  [[nodiscard]] int piece_rows(int rows) const;
  std::vector<ops::Drawn> run_in_pieces(const ops::Step& step);

  Team& team_;
  Rank& own_;
  ops::Device& device_;  // the leader's own
  std::size_t shared_arrays_ = 1;
  std::uint64_t copy_jobs_ = 0;
  std::array<Queued, ops::kMaxQueuedSteps> queue_;
  ops::StepId steps_ = 0;
  ops::Buffer image_rows_{nullptr, nullptr};
  ops::Handle image_row_;
};

}  // namespace outrider::ranks

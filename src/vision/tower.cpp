#include "vision/tower.h"

#include <algorithm>
#include <span>
#include <stdexcept>
#include <utility>

#include "ops/transfers.h"
#include "vision/resize.h"

namespace outrider::vision {
namespace {

using ops::LinearOutput;

static_assert(kTokenSide == ops::kPatchSide * ops::kCellSide);

// A piece's attention grows with its patches times the image's. These keep it under a prefill chunk's time.
int piece_patches(const ops::Device& device, const TowerOptions& options) {
  if (!device.traits().batches_cheaply) return 128;
  return options.sparing || options.max_tokens > 4096 ? 2048 : 8192;
}

ops::Buffer pinned_or(ops::Device& device, std::size_t bytes, const auto& otherwise) {
  try {
    return device.allocate_host(bytes);
  } catch (const ops::CannotPin&) {
    return otherwise();
  }
}

ops::PatchHeads heads_of(const TowerConfig& config, std::byte* data = nullptr) {
  return {data, config.heads, config.width / config.heads};
}

}  // namespace

// The passes, for one range of patches.
class Tower::Piece {
 public:
  Piece(const Tower& tower, const std::byte* weights, const ops::PatchRange& range)
      : tower_(tower),
        vision_(*tower.device_.vision()),
        stage_(tower.stages_[tower.job_->stage]),
        weights_(weights),
        range_(range),
        heads_(heads_of(tower.config_, place(&Work::heads))),
        narrow_(place(&Work::narrow)),
        wide_(place(&Work::wide)),
        residual_(place(&Work::residual) + sizeof(float) * range.first * tower.config_.width) {}

  void embed() {
    vision_.apply(ops::CutPatches{.range = range_,
                                  .pixels = reinterpret_cast<const std::uint8_t*>(place(&Work::pixels)),
                                  .table = floats(stage_[Part::Table].weights),
                                  .side = tower_.config_.table_side,
                                  .width = tower_.config_.width,
                                  .out = wide_,
                                  .residual = reinterpret_cast<float*>(residual_)});
    linear(Part::Patches, wide_, range_.count, LinearOutput::AddedFloats, residual_);
  }

  void project() {
    normalise(Part::Norm1);
    linear(Part::Qkv, narrow_, range_.count, LinearOutput::Plain, wide_);
    vision_.apply(ops::StoreHeads{range_, wide_, heads_});
  }

  void attend() {
    vision_.apply(ops::AttendPatches{range_, heads_, narrow_});
    linear(Part::Out, narrow_, range_.count, LinearOutput::AddedFloats, residual_);
    normalise(Part::Norm2);
    linear(Part::Up, narrow_, range_.count, LinearOutput::GeluTanh, wide_);
    linear(Part::Down, wide_, range_.count, LinearOutput::AddedFloats, residual_);
  }

  // A cell's patches are neighbours, so they already form one row.
  void merge() {
    const int cells = range_.count / ops::kCellPatches;
    const int ring = tower_.options_.ring_rows;
    normalise(Part::MergerNorm);
    linear(Part::MergerUp, narrow_, cells, LinearOutput::GeluErf, wide_);
    for (int done = 0; done < cells;) {
      const int row = (tower_.job_->first_row + range_.first / ops::kCellPatches + done) % ring;
      const int count = std::min(cells - done, ring - row);
      linear(Part::MergerDown, wide_ + vision_.activation_bytes() * done * stage_[Part::MergerUp].shape.rows, count,
             LinearOutput::Floats, tower_.rows() + row * tower_.row_bytes());
      done += count;
    }
  }

 private:
  [[nodiscard]] std::byte* place(std::size_t Work::* part) const { return &tower_.work_[tower_.job_->work.*part]; }
  [[nodiscard]] const float* floats(std::size_t at) const { return reinterpret_cast<const float*>(weights_ + at); }

  void normalise(Part part) {
    vision_.apply(ops::LayerNorm{.in = reinterpret_cast<const float*>(residual_),
                                 .count = range_.count,
                                 .width = tower_.config_.width,
                                 .weights = floats(stage_[part].weights),
                                 .bias = floats(stage_[part].bias),
                                 .epsilon = tower_.config_.epsilon,
                                 .out = narrow_});
  }

  void linear(Part part, ops::Activations in, int count, LinearOutput output, std::byte* out) {
    const auto& [shape, weights, bias] = stage_[part];
    vision_.apply(ops::Linear{in, count, weights_ + weights, floats(bias), shape.rows, shape.columns, output, out});
  }

  const Tower& tower_;
  ops::Vision& vision_;
  const Stage& stage_;
  const std::byte* weights_;
  ops::PatchRange range_;
  ops::PatchHeads heads_;
  ops::Activations narrow_;
  ops::Activations wide_;
  std::byte* residual_;
};

Tower::Work Tower::lay_out_work(const TowerConfig& config, ops::Device& device, const TowerOptions& options,
                                int patches) {
  constexpr std::size_t kAlignment = 256;
  const ops::Vision& vision = *device.vision();
  const std::vector<Stage> stages = lay_out_stages(config);
  Work work{.piece = std::min(patches, piece_patches(device, options))};
  const auto take = [&](std::size_t bytes) {
    return std::exchange(work.bytes, work.bytes + (bytes + kAlignment - 1) / kAlignment * kAlignment);
  };
  const int widest = std::max({ops::kPatchValues, 3 * config.width, stages[1][Part::Up].shape.rows});
  work.pixels = take(std::size_t{3} * ops::kPatchSide * ops::kPatchSide * patches);
  work.residual = take(sizeof(float) * patches * config.width);
  work.heads = take(vision.heads_bytes(heads_of(config), patches));
  work.narrow = take(vision.activation_bytes() * work.piece * config.width);
  work.wide = take(vision.activation_bytes() * work.piece * widest);
  if (options.sparing) work.stage = take(std::ranges::max(stages, {}, &Stage::bytes).bytes);
  return work;
}

TowerSizes Tower::sizes(const TowerConfig& config, ops::Device& device, const TowerOptions& options) {
  const Stage last = lay_out_stages(config).back();
  return {.weights = last.start + last.bytes,
          .rows = sizeof(float) * config.output * (options.ring_rows + options.spare_rows),
          .work = lay_out_work(config, device, options, options.max_tokens * ops::kCellPatches).bytes};
}

Tower::Tower(const TowerFiles& files, ops::Device& device, const TowerOptions& options)
    : device_(device), config_(files.config()), options_(options), stages_(lay_out_stages(config_)) {
  const TowerSizes needed = sizes(config_, device, options);
  if (options.sparing) {
    // Kernels read the rows where they are, while the weights are only copied.
    rows_ = pinned_or(device, needed.rows, [&] { return device.allocate(needed.rows); });
    weights_ =
        pinned_or(device, needed.weights, [&] { return ops::Transfers::of(device)->allocate_staging(needed.weights); });
  } else {
    weights_ = device.allocate(needed.weights);
    rows_ = device.allocate(needed.rows);
  }
  if (keeps_work()) work_ = device.allocate(needed.work);
  write_stages(files, stages_, device, weights_.get(), options.sparing);
}

void Tower::begin(const Pixels& pixels, int first) {
  stop();
  const ops::PatchGrid grid{pixels.size.height / ops::kPatchSide, pixels.size.width / ops::kPatchSide};
  if (grid.count() > options_.max_tokens * ops::kCellPatches) {
    throw std::invalid_argument("the image has more tokens than the vision tower was set up for");
  }
  const Work work = lay_out_work(config_, device_, options_, grid.count());
  if (!keeps_work()) work_ = device_.allocate(work.bytes);
  device_.upload(&work_[work.pixels], std::as_bytes(std::span(pixels.rgb)));
  job_ = {.grid = grid, .work = work, .first_row = first};
}

void Tower::advance() {
  Job& job = *job_;
  const Stage& stage = stages_[job.stage];
  std::byte* weights = &weights_[stage.start];
  if (options_.sparing) {
    if (job.next_patch == 0 && job.pass != Pass::Attend) device_.copy(&work_[job.work.stage], weights, stage.bytes);
    weights = &work_[job.work.stage];
  }
  const int count = std::min(job.work.piece, job.grid.count() - job.next_patch);
  Piece piece(*this, weights, {job.grid, job.next_patch, count});
  if (job.pass == Pass::Embed) piece.embed();
  if (job.pass == Pass::Project) piece.project();
  if (job.pass == Pass::Attend) piece.attend();
  if (job.pass == Pass::Merge) piece.merge();
  device_.wait();

  job.next_patch = (job.next_patch + count) % job.grid.count();
  if (job.next_patch > 0) return;
  if (job.pass == Pass::Merge) return stop();
  if (job.pass == Pass::Project) {
    job.pass = Pass::Attend;
  } else {
    job.pass = ++job.stage <= config_.blocks ? Pass::Project : Pass::Merge;
  }
}

void Tower::stop() {
  job_.reset();
  if (!keeps_work()) work_.reset();
}

}  // namespace outrider::vision

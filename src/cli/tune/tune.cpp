#include "cli/tune/tune.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "cli/bandwidth.h"
#include "cli/console.h"
#include "cli/downloads.h"
#include "cli/table.h"
#include "cli/tune/expert_bench.h"
#include "engine/startup/loaded_model.h"
#include "engine/startup/tuning_file.h"
#include "formats/codecs.h"
#include "model/checkpoint/tensor_table.h"

namespace outrider::cli {
namespace {

std::string timing_table(std::span<const ExpertTiming> timings, double ceiling) {
  constexpr std::array kNames{"concentrated", "skewed", "independent"};
  std::vector<Row> rows{{"rows", "routing", "us", "GB/s", "of ceiling", "control", "other gate/up", "other down"}};
  for (const ExpertTiming& timing : timings) {
    const auto change = [&](double seconds) { return fmt::format("{:+.1f}%", 100 * (seconds / timing.usual - 1)); };
    const double bandwidth = timing.bytes / timing.usual;
    rows.push_back({std::to_string(timing.rows), kNames.at(static_cast<int>(timing.routing)),
                    fmt::format("{:.1f}", 1e6 * timing.usual), fmt::format("{:.0f}", bandwidth / 1e9),
                    percent(bandwidth / ceiling), change(timing.control), change(timing.other_gate_up),
                    change(timing.other_down)});
  }
  return table(rows, "><>>>>>>");
}

ops::Crossovers& entry_of(std::vector<ops::TunedCodec>& codecs, WeightType type) {
  const auto found = std::ranges::find(codecs, type, &ops::TunedCodec::type);
  return (found != codecs.end() ? *found : codecs.emplace_back(ops::TunedCodec{.type = type})).crossovers;
}

}  // namespace

void tune(const Arguments& arguments) {
  const auto open = [](const std::filesystem::path& path) {
    Checkpoint opened(path);
    if (opened.config().experts == 0) throw std::runtime_error("this model has no routed experts, so nothing to tune");
    return opened;
  };
  const Checkpoint checkpoint = open(fetch_model(arguments.model, {.check = open, .tower = false}).path);
  std::vector<std::string> notes;
  std::unique_ptr<ops::Device> device = open_device(arguments.engine, notes);
  std::ranges::for_each(notes, note);
  const std::string& file = arguments.engine.tuning_file;
  std::vector<ops::TunedCodec> codecs = read_tuning(file, device->name());
  const double ceiling = copy_bandwidth(*device);
  print(stdout, fmt::format("{}: a copy moves {:.0f} GB/s\n", device->name(), ceiling / 1e9));

  TensorTable tensors(checkpoint);
  std::set<WeightType> gates;
  std::set<WeightType> downs;
  for (int layer = 0; layer < std::ssize(checkpoint.config().layers); ++layer) {
    const WeightType gate = tensors.matrices(Tensor::ExpertGate, layer).pieces.front().type;
    const WeightType down = tensors.matrices(Tensor::ExpertDown, layer).pieces.front().type;
    const bool new_gate = gates.insert(gate).second;
    const bool new_down = downs.insert(down).second;
    if (!new_gate && !new_down) continue;
    device = open_device(arguments.engine, notes);  // drops the programs of the layer before
    const std::vector<ExpertTiming> timings = time_experts(*device, checkpoint, layer, arguments.tune.repeat);
    print(stdout,
          fmt::format("\ngate and up {}, down {}{}", type_name(gate), type_name(down), timing_table(timings, ceiling)));
    if (!device->traits().has_crossovers) continue;
    const ops::Crossovers best = choose_crossovers(timings);
    print(stdout, fmt::format("half occupancy up to {} rows for gate and up, {} for down\n", best.gate_up_rows,
                              best.down_rows));
    if (new_gate) entry_of(codecs, gate).gate_up_rows = best.gate_up_rows;
    if (new_down) entry_of(codecs, down).down_rows = best.down_rows;
  }
  if (!device->traits().has_crossovers) return note("nothing is stored: a CPU has one schedule");
  if (arguments.tune.dry_run) return;
  store_tuning(file, device->name(), codecs);
  note("stored in " + file);
}

}  // namespace outrider::cli

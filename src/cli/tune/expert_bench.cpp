// A pass runs the operator many times in one CUDA graph, as a model does. A row's input names its experts, and each
// copy's router shifts them along, so that a weight has left L2 before it is read again.
#include "cli/tune/expert_bench.h"

#include <algorithm>
#include <random>
#include <set>
#include <stdexcept>

#include "cli/bench/statistics.h"
#include "engine/stopwatch.h"
#include "model/checkpoint/tensor_table.h"
#include "model/loader.h"

namespace outrider::cli {
namespace {

constexpr int kCopies = 32;
constexpr float kChosen = 30'000;  // so far above what the experts add that they cannot change the routing

std::vector<std::set<int>> make_routes(Routing routing, int experts, int active) {
  std::vector<double> weights(experts, 1);
  for (int i = 0; i < experts; ++i) {
    if (routing == Routing::Skewed) weights[i] = 1.0 / (i + 1);
    if (routing == Routing::Concentrated && i >= active) weights[i] = 0;
  }
  std::discrete_distribution<int> choose(weights.begin(), weights.end());
  std::mt19937 random;
  std::vector<std::set<int>> routes(kMostTimedRows);
  for (std::set<int>& route : routes) {
    while (std::ssize(route) < active) route.insert(choose(random));
  }
  return routes;
}

class ExpertBench {
 public:
  ExpertBench(ops::Device& device, const Checkpoint& checkpoint, int layer)
      : device_(device), config_(checkpoint.config()), table_(checkpoint), layer_(layer) {
    const int width = config_.width;
    if (config_.experts > width) throw std::runtime_error("a model with more experts than its width cannot be timed");
    const std::vector<float> ones(width, 1);
    std::byte* norm = allocate(width * sizeof(float));
    device.upload(norm, std::as_bytes(std::span(ones)));
    residual_ = {.values = reinterpret_cast<float*>(allocate(sizeof(float) * kMostTimedRows * width)),
                 .normed = {.data = allocate(device.operand_bytes(kMostTimedRows, width)),
                            .width = width,
                            .squares = reinterpret_cast<float*>(allocate(device.squares_bytes(width))),
                            .epsilon = config_.epsilon},
                 .norm = reinterpret_cast<float*>(norm)};
    const ops::FeedForward routed{load(Tensor::ExpertGate), load(Tensor::ExpertUp), load(Tensor::ExpertDown)};
    for (int copy = 0; copy < kCopies; ++copy) {
      std::vector<std::set<int>> columns(config_.experts);
      for (int i = 0; i < config_.experts; ++i) columns[(i + copy * config_.active_experts) % config_.experts] = {i};
      copies_.push_back({.in_norm = residual_.norm,
                         .router = marks(columns, 1),
                         .active = config_.active_experts,
                         .routed = routed,
                         .shared_gate = load(Tensor::SharedWeight),
                         .shared = {load(Tensor::SharedGate), load(Tensor::SharedUp), load(Tensor::SharedDown)},
                         .residual = residual_});
    }
  }

  void time_routing(Routing routing, int repeat, std::vector<ExpertTiming>& timings) {
    const std::vector<std::set<int>> routes = make_routes(routing, config_.experts, config_.active_experts);
    const ops::Embed inputs{.table = marks(routes, kChosen), .residual = residual_};
    ops::BoundStep step;
    std::set<int> read;
    for (int rows = 1; rows <= kMostTimedRows; rows *= 2) {
      for (int row = static_cast<int>(step.rows.size()); row < rows; ++row) {
        if (row % ops::kMaxTreeRows == 0) step.sequences.push_back({.first_row = row});
        step.rows.push_back({.token = row, .parent = step.sequences.back().row_count++ - 1});
        read.insert(routes[row].begin(), routes[row].end());
      }
      constexpr ops::Crossovers kUsual;
      const auto other = [&](int crossover) { return rows <= crossover ? 0 : rows; };
      const std::array<ops::Crossovers, 4> arms{{kUsual,
                                                 kUsual,
                                                 {other(kUsual.gate_up_rows), kUsual.down_rows},
                                                 {kUsual.gate_up_rows, other(kUsual.down_rows)}}};
      std::array<std::vector<double>, arms.size()> seconds;
      // The first pass captures the CUDA graphs.
      for (int pass = 0; pass <= repeat; ++pass) {
        for (std::size_t place = 0; place < arms.size(); ++place) {
          const std::size_t arm = arm_in_turn(place, pass, arms.size());
          const double taken = run(step, inputs, arms[arm], programs_ + static_cast<int>(arm));
          if (pass > 0) seconds[arm].push_back(taken);
        }
      }
      programs_ += arms.size();
      const auto median = [&](int arm) { return spread_of(seconds[arm]).median; };
      timings.push_back({rows, routing, bytes_read(read.size()), median(0), median(1), median(2), median(3)});
    }
  }

 private:
  std::byte* allocate(std::size_t bytes) { return buffers_.emplace_back(device_.allocate(bytes)).get(); }

  ops::Matrix write(const StoredMatrices& stored) {
    const MatrixData& first = stored.pieces.front();
    ops::Matrix matrix{.type = first.type, .rows = stored.rows, .columns = first.columns, .count = stored.count};
    matrix.data = allocate(device_.matrix_bytes(matrix));
    write_matrices(device_, matrix, stored);
    return matrix;
  }

  ops::Matrix load(Tensor tensor) { return write(table_.matrices(tensor, layer_)); }

  // Each row has `value` in its columns, and zeros elsewhere.
  ops::Matrix marks(const std::vector<std::set<int>>& columns, float value) {
    const int rows = static_cast<int>(columns.size());
    std::vector<float> values(columns.size() * config_.width);
    for (int row = 0; row < rows; ++row) {
      for (const int column : columns[row]) values[row * config_.width + column] = value;
    }
    return write({.rows = rows, .pieces = {{WeightType::F32, rows, config_.width, std::as_bytes(std::span(values))}}});
  }

  [[nodiscard]] double bytes_read(std::size_t experts) const {
    const auto bytes = [&](const ops::FeedForward& weights) {
      return device_.matrix_bytes(weights.gate) + device_.matrix_bytes(weights.up) + device_.matrix_bytes(weights.down);
    };
    const ops::Experts& op = copies_.front();
    return static_cast<double>(device_.matrix_bytes(op.router) + bytes(op.shared)) +
           static_cast<double>(bytes(op.routed) * experts) / config_.experts;
  }

  double run(const ops::BoundStep& step, const ops::Embed& inputs, ops::Crossovers crossovers, int program) {
    const Stopwatch watch;
    device_.run(step, program, [&] {
      device_.apply(inputs);
      for (ops::Experts op : copies_) {
        op.crossovers = crossovers;
        device_.apply(op);
      }
    });
    device_.wait();
    return watch.seconds() / kCopies;
  }

  ops::Device& device_;
  const ModelConfig& config_;
  TensorTable table_;
  int layer_;
  std::vector<ops::Buffer> buffers_;
  ops::Residual residual_;
  std::vector<ops::Experts> copies_;
  int programs_ = 0;
};

}  // namespace

std::vector<ExpertTiming> time_experts(ops::Device& device, const Checkpoint& checkpoint, int layer, int repeat) {
  ExpertBench bench(device, checkpoint, layer);
  std::vector<ExpertTiming> timings;
  for (const Routing routing : kRoutings) bench.time_routing(routing, repeat, timings);
  std::ranges::stable_sort(timings, {}, &ExpertTiming::rows);
  return timings;
}

}  // namespace outrider::cli

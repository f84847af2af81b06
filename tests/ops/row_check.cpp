#include "ops/row_check.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

namespace outrider::ops {
namespace {

class RowChecker {
 public:
  RowChecker(Workbench& bench, const RowCase& checked) : bench_(bench), case_(checked), findings_(checked.name) {}

  void check(BoundStep step, int program, const std::string& where) {
    const Source& source = case_.source;
    std::vector<int> tokens;
    for (BoundRow& row : step.rows) {
      tokens.push_back(row.token);
      if (source.hidden != nullptr) row.hidden_in = source.hidden + row.token * source.operand.width / 2;
    }
    bench_.device.run(step, program, [&] {
      if (source.make) source.make();
      case_.operators();
    });
    for (const RowOutput& output : case_.outputs) {
      const bool own = step.kind == StepKind::Prefill && output.expected_in_prefill.rows > 0;
      const Grid expected = (own ? output.expected_in_prefill : output.expected).pick(tokens);
      const Grid actual = bench_.read(output.values, expected.rows, expected.columns);
      const std::string problem = difference(actual, expected, output.tolerance);
      findings_.add(where + ", " + output.name, problem);
      if (!problem.empty()) return;
      findings_.add(where + ", bits of " + output.name, bit_difference(actual, first_bits(step, output, actual)));
    }
  }

 private:
  Grid first_bits(const BoundStep& step, const RowOutput& output, const Grid& actual) {
    Grid first;
    for (int row = 0; row < actual.rows; ++row) {
      const int key = step.kind == StepKind::Tree ? step.rows[row].token : kTokens + step.sequences[0].start + row;
      first.append(seen_.try_emplace({&output, key}, actual.slice(row, 1)).first->second);
    }
    return first;
  }

  Workbench& bench_;
  const RowCase& case_;
  Findings findings_;
  std::map<std::pair<const RowOutput*, int>, Grid> seen_;
};

}  // namespace

Source embedded(Workbench& bench, const Grid& table, const Grid& norm, float epsilon) {
  const Embed op{.table = bench.matrix(encoded_weights(WeightType::F16, table)),
                 .residual = bench.residual(kMostRows, norm, epsilon)};
  return {.operand = op.residual.normed,
          .values = normalised(table, norm, epsilon),
          .make = [&bench, op] { bench.device.apply(op); },
          .residual = op.residual};
}

Source embedded(Workbench& bench, int width) {
  Grid table;
  for (int token = 0; token < kTokens; ++token) table.append(bench.random.grid(1, width, token % 2 == 0 ? 0.05 : 4));
  return embedded(bench, rounded_to_f16(table), bench.random.norm_weights(width));
}

Source joined(Workbench& bench, const Grid& norm) {
  const Grid table = rounded_to_f16(bench.random.grid(kTokens, norm.columns));
  const Grid hidden = bench.random.grid(kTokens, norm.columns);
  const float* weights = bench.upload(norm);
  const MtpInput op{.table = bench.matrix(encoded_weights(WeightType::F16, table)),
                    .token_norm = weights,
                    .hidden_norm = weights,
                    .epsilon = kEpsilon,
                    .out = bench.operand(kMostRows, 2 * norm.columns)};
  return {.operand = op.out,
          .values = side_by_side(normalised(table, norm, kEpsilon), normalised(hidden, norm, kEpsilon)),
          .make = [&bench, op] { bench.device.apply(op); },
          .hidden = bench.upload(hidden)};
}

Source joined(Workbench& bench, int width) { return joined(bench, bench.random.norm_weights(width / 2)); }

BoundStep tree_step(Random& random, int rows) {
  BoundStep step;
  for (int left = rows; left > 0; left -= kMaxTreeRows)
    add_sequence(step, {}, random.tree(std::min(left, kMaxTreeRows)));
  const std::vector<int> order = random.shuffled(std::max(rows, kTokens));
  for (int row = 0; row < rows; ++row) step.rows[row].token = order[row] % kTokens;
  return step;
}

BoundStep prefill_step(int start, int rows) {
  BoundStep step{.kind = StepKind::Prefill};
  add_sequence(step, {.start = start}, chain(rows));
  for (int row = 0; row < rows; ++row) step.rows[row].token = static_cast<int>(mix_bits(start + row) % kTokens);
  return step;
}

void check_rows(Workbench& bench, const RowCase& checked) {
  using Part = std::pair<int, int>;
  const bool all = bench.on_gpu() || checked.products_per_row < 30'000;
  RowChecker checker(bench, checked);
  for (const int rows : all ? std::vector{40, 1, 2, 3, 8, 13, 16, 17, 130, 256} : std::vector{37, 1, 3}) {
    checker.check(tree_step(bench.random, rows), Device::kUnrecorded, fmt::format("tree {}", rows));
  }
  if (bench.on_gpu()) {
    const int most = bench.device.traits().max_tree_rows;
    checker.check(tree_step(bench.random, most), Device::kUnrecorded, fmt::format("tree {}", most));
  }
  const int program = bench.new_program();
  for (const int rows : all ? std::vector{3, 4, 1, 16, 9, 50, 33, 3} : std::vector{2}) {
    checker.check(tree_step(bench.random, rows), program, fmt::format("graph {}", rows));
  }
  const std::vector<Part> parts = {{0, kMostRows}, {0, 1}, {64, 63}, {128, 200}, {384, 300}};
  for (const auto& [start, rows] : all ? parts : std::vector<Part>{{0, 5}}) {
    checker.check(prefill_step(start, rows), Device::kUnrecorded, fmt::format("prefill {}", rows));
  }
}

}  // namespace outrider::ops

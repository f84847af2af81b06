// The mixture of experts on the CPU. Each choice of an expert by a row has a place, which is a row of the scratch
// matrices. Places are sorted by expert, so that an expert is read once for all its rows.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "ops/cpu/operators.h"
#include "ops/cpu/products.h"
#include "ops/cpu/shards.h"

namespace outrider::ops::cpu {
namespace {

constexpr int kRowsAtOnce = 512;  // bounds the scratch memory of a long prefill

struct Choice {
  int expert = 0;
  float share = 0;
  int place = 0;
};

void choose(std::span<const float> logits, std::span<Choice> choices) {
  std::size_t chosen = 0;
  for (int expert = 0; expert < std::ssize(logits); ++expert) {
    if (chosen == choices.size() && !(logits[expert] > logits[choices.back().expert])) continue;
    chosen = std::min(chosen + 1, choices.size());
    std::size_t k = chosen - 1;
    for (; k > 0 && logits[expert] > logits[choices[k - 1].expert]; --k) choices[k] = choices[k - 1];
    choices[k].expert = expert;
  }
  float total = 0;
  for (Choice& choice : choices) {
    choice.share = std::exp(logits[choice.expert] - logits[choices[0].expert]);
    total += choice.share;
  }
  for (Choice& choice : choices) choice.share /= total;
}

struct Routing {
  std::vector<Choice> choices;    // [rows, active], in top-k order
  std::vector<int> first_places;  // of each expert, and the end
  std::vector<int> sources;       // the row at each place
};

Routing route(Context& context, const Experts& op, Rows logits, int rows) {
  const std::size_t places = static_cast<std::size_t>(rows) * op.active;
  Routing routing{std::vector<Choice>(places), std::vector<int>(logits.width + 1), std::vector<int>(places)};
  context.for_each(rows, 8 * logits.width, [&](int row) {
    choose(std::span(logits[row], logits.width),
           std::span(RowsOf<Choice>{routing.choices.data(), op.active}[row], op.active));
  });
  for (Choice& choice : routing.choices) choice.place = routing.first_places[choice.expert]++;
  std::exclusive_scan(routing.first_places.begin(), routing.first_places.end(), routing.first_places.begin(), 0);
  for (int i = 0; i < std::ssize(routing.choices); ++i) {
    Choice& choice = routing.choices[i];
    choice.place += routing.first_places[choice.expert];
    routing.sources[choice.place] = i / op.active;
  }
  return routing;
}

struct Results {
  Rows logits;
  Rows shared_gate;
  Rows shared_hidden;
  Rows shared;
  Rows routed_hidden;  // by place
  Rows routed;
};

Results lay_out(const Experts& op, std::size_t rows, Scratch<float>& scratch) {
  const int width = op.routed.down.rows;
  const std::size_t places = rows * op.active;
  float* next = scratch.take(places * (op.routed.down.columns + width) +
                             rows * (op.shared.gate.rows + width + op.router.rows + 1));
  const auto take = [&](std::size_t count, int columns) {
    const Rows taken{next, columns};
    next = taken[count];
    return taken;
  };
  Results results;
  results.routed_hidden = take(places, op.routed.down.columns);
  results.routed = take(places, width);
  results.shared_hidden = take(rows, op.shared.gate.rows);
  results.shared = take(rows, width);
  results.logits = take(rows, op.router.rows);
  results.shared_gate = take(rows, 1);
  return results;
}

// Places are sorted by expert, so each rank's results lie together.
void gather_results(const Experts& op, const Routing& routing, Rows results) {
  std::vector<int> starts;
  for (int expert = 0; expert <= op.router.rows; expert += op.routed.gate.count) {
    starts.push_back(routing.first_places[expert]);
  }
  gather_rows(*op.ranks, results, starts);
}

void run_rows(Context& context, const Experts& op, ExpertScratch& scratch, int first_row, int rows) {
  const Results results = lay_out(op, rows, scratch.values);
  Collectives* cut_among = cuts_experts(op) ? op.ranks : nullptr;
  const float* x = rows_of(op.input())[first_row];

  Inputs in = prepare_inputs(context, x, rows, std::array{op.router, op.shared_gate, op.shared.gate, op.shared.up},
                             InputBits::Sixteen, scratch.shared_blocks);
  std::vector<Product> products{
      {.matrix = &op.shared.gate, .up = &op.shared.up, .in = in, .rows = rows, .out = results.shared_hidden},
      {.matrix = &op.router, .in = in, .rows = rows, .out = results.logits},
      {.matrix = &op.shared_gate, .in = in, .rows = rows, .out = results.shared_gate}};
  multiply(context, products);
  const Routing routing = route(context, op, results.logits, rows);

  // Adds the GEMM that `describe` gives for each chosen expert and its first place.
  const auto add_chosen = [&](const auto& describe) {
    for (int own = 0; own < op.routed.gate.count; ++own) {
      const int expert = first_expert(op) + own;
      const int place = routing.first_places[expert];
      if (place == routing.first_places[expert + 1]) continue;
      Product& product = products.emplace_back(describe(place));
      product.index = own;
      product.rows = routing.first_places[expert + 1] - place;
    }
  };

  in = prepare_inputs(context, results.shared_hidden.data, rows, {&op.shared.down, 1}, InputBits::Sixteen,
                      scratch.shared_blocks);
  products = {{.matrix = &op.shared.down, .in = in, .rows = rows, .out = results.shared}};
  in = prepare_inputs(context, x, rows, std::array{op.routed.gate, op.routed.up}, InputBits::Eight,
                      scratch.routed_blocks);
  add_chosen([&](int place) {
    return Product{
        .matrix = &op.routed.gate,
        .up = &op.routed.up,
        .in = in,
        .sources = &routing.sources[place],
        .out = {results.routed_hidden[place] + first_output(op.routed.gate, cut_among), results.routed_hidden.width},
        .partial_sums = kExpertSplits};
  });
  multiply(context, products);
  if (cut_among != nullptr) {
    gather_columns(context, *cut_among, results.routed_hidden, rows * op.active, results.routed_hidden.width);
  }

  std::vector<int> places(routing.sources.size());
  std::iota(places.begin(), places.end(), 0);
  in = prepare_inputs(context, results.routed_hidden.data, rows * op.active, {&op.routed.down, 1}, InputBits::Eight,
                      scratch.routed_blocks);
  products.clear();
  add_chosen([&](int place) {
    return Product{.matrix = &op.routed.down,
                   .in = in,
                   .sources = &places[place],
                   .out = {results.routed[place], results.routed.width}};
  });
  multiply(context, products);
  if (places_experts(op)) gather_results(op, routing, results.routed);

  const int width = results.routed.width;
  const int whole_width = op.router.columns;
  const Rows sums{Rows{op.out != nullptr ? op.out : op.residual.values, whole_width}[first_row], whole_width};
  context.for_each(rows, op.active * width, [&](int row) {
    float* sum = sums[row] + first_output(op.routed.down, cut_among);
    if (op.out != nullptr) std::fill_n(sum, width, 0.0F);
    for (int k = 0; k < op.active; ++k) {
      const Choice& choice = routing.choices[row * op.active + k];
      context.kernels.add_scaled(results.routed[choice.place], choice.share, width, sum);
    }
    context.kernels.add_scaled(results.shared[row], 1 / (1 + std::exp(-*results.shared_gate[row])), width, sum);
    if (op.out == nullptr && cut_among == nullptr) context.refresh_norm(op.residual, first_row + row);
  });
  if (cut_among == nullptr) return;
  gather_columns(context, *cut_among, sums, rows, whole_width);
  if (op.out == nullptr)
    context.for_each(rows, whole_width, [&](int row) { context.refresh_norm(op.residual, first_row + row); });
}

}  // namespace

void run_experts(Context& context, const Experts& op, ExpertScratch& scratch) {
  for (int first = 0; first < context.rows(); first += kRowsAtOnce) {
    run_rows(context, op, scratch, first, std::min(kRowsAtOnce, context.rows() - first));
  }
}

}  // namespace outrider::ops::cpu

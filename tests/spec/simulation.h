// A made-up machine and drafter, whose costs and true chances are known.
#pragma once

#include <functional>
#include <vector>

#include "spec/planner/planner.h"

namespace outrider::simulation {

struct BlockDrafter {
  double seconds = 0.15;
  double seconds_per_request = 0.02;
  int depth = 15;
  std::function<double(int request, int round)> acceptance;  // without it, there is no block drafter
  double after_runner_up = 1;  // the share of their chance that its positions keep after a runner-up
};

// A further drafter, of which best_goodput() knows nothing. It costs as much as the world's own one of its kind.
struct Rival {
  spec::DrafterKind kind;
  std::function<double(int round)> acceptance;
};

struct World {
  std::function<double(int rows, int round)> verify_seconds;
  double draft_seconds = 0.05;
  double draft_seconds_per_request = 0.002;
  std::function<int(int round)> requests = [](int) { return 1; };
  std::vector<double> acceptance{0.8};  // the mean of each request, in turn
  double overconfidence = 0;            // added to the log-odds that the drafter reports
  double noise = 0.02;                  // of a measured time
  double interruptions = 0;             // the share of steps that take three times as long
  double runner_up = 0;                 // the share that each takes of the chance left by better candidates
  bool autoregressive = true;
  BlockDrafter block;
  std::vector<Rival> rivals;
  spec::DraftShape shape;
  int seed = 1;
};

spec::Planner make_planner(const World& world);

// Goodputs are true expected tokens a second, from round `first` to before round `end`.
// The planner starts at round 0 knowing nothing.
double planned_goodput(const World& world, int first, int end, spec::Planner& planner);
double planned_goodput(const World& world, int first, int end);
double fixed_goodput(const World& world, int first, int end, int depth);
// Of a policy that knows the true costs and chances: the best rows of each round, and the best of a grid of rules for
// when to stop drafting and for whether the even or the odd requests use the block drafter.
double best_goodput(const World& world, int first, int end);

}  // namespace outrider::simulation

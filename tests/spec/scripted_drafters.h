#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "spec/planner/planner.h"

namespace outrider::spec {

// Drafters whose behaviour a test gives as functions of the drafter's and the request's index.
class ScriptedDrafters final : public DraftRunner {
 public:
  std::vector<RoundRequest> requests;
  std::function<std::optional<int>(int drafter, int request)> backlog_of = [](int, int) { return 0; };
  std::function<void(int drafter, int request, Chain& chain)> extend;
  std::function<Measured(int drafter, int requests)> measure = [](int, int) { return Measured{}; };
  std::vector<std::pair<int, int>> started;  // the drafter and the number of requests of each step in the last round

  void plan(Planner& planner, const DraftShape& shape = {}, double hideable_seconds = 0) {
    started.clear();
    planner.draft(requests, *this, shape, hideable_seconds);
    planner.choose();
  }

 private:
  [[nodiscard]] std::optional<int> backlog(int drafter, int request) const override {
    return backlog_of(drafter, request);
  }
  void start(int drafter, std::span<const int> chosen) override {
    started.emplace_back(drafter, static_cast<int>(chosen.size()));
    chosen_[drafter].assign(chosen.begin(), chosen.end());
  }
  Measured finish(int drafter) override {
    for (const int i : chosen_[drafter]) extend(drafter, i, requests[i].state->proposals[drafter].chain);
    return measure(drafter, static_cast<int>(chosen_[drafter].size()));
  }

  std::map<int, std::vector<int>> chosen_;  // by drafter
};

}  // namespace outrider::spec

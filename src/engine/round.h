#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "engine/masks.h"
#include "engine/sequence.h"
#include "engine/speculator.h"

namespace outrider {

// One round for all decoding requests: draft, plan, verify, accept, commit. Plain decoding is a tree of one row.
class Round {
 public:
  Round(Model& model, ops::Device& device, Speculator& speculator, Masks& masks, EngineStats& stats)
      : model_(model), device_(device), speculator_(speculator), masks_(masks), stats_(stats) {}

  // Each sequence has pages up to its reach. `meanwhile` is called once the step is under way.
  // Drafts are cut short where the round would take longer than `most_seconds`.
  void run(std::span<Sequence* const> sequences, std::optional<double> most_seconds,
           const std::function<void()>& meanwhile);

 private:
  // A request in the step. Its first row is the text's last token, and the drafts follow in their order.
  struct Member {
    Sequence* sequence = nullptr;
    spec::Tree tree;
    std::array<ops::Handle, ops::kMaxTreeRows> masks{};
    int walked = 0;  // drafts that the constraint has been shown and still holds
    std::array<TokenId, spec::kMaxDepth> walk{};

    void walk_back_to(int depth);
  };

  bool admits(Member& member, const spec::Tree::Draft& draft);
  void choose_drafts(Member& member);
  void add(Sequence& sequence);
  void commit(Member& member, const ops::StepSequence& part, std::span<const ops::Drawn> drawn);

  Model& model_;
  ops::Device& device_;
  Speculator& speculator_;
  Masks& masks_;
  EngineStats& stats_;
  StepBuilder builder_;
  std::vector<AcceptedPath> branched_;
  std::vector<Member> members_;
  double draft_seconds_ = 0;  // of the last round
};

}  // namespace outrider

#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "model/model.h"
#include "model/step_builder.h"
#include "spec/planner/chain.h"

namespace outrider::spec {

// What a drafter may know of a request. The handles may change between rounds.
struct Text {
  std::vector<TokenId> tokens;  // during decoding, the target has run all but the last
  ops::Draw draw;               // its sampling settings
  SequenceHandles memory;

  [[nodiscard]] int size() const { return static_cast<int>(tokens.size()); }
  // Gives the draw of the token that follows the text and these drafts.
  [[nodiscard]] ops::Draw draw_after(std::span<const TokenId> drafts) const {
    ops::Draw next = draw;
    next.position = size() + static_cast<int>(drafts.size());
    for (const TokenId token : drafts) next.recent[next.recent_count++] = token;
    return next;
  }
  // A drafter's draw has the same noise, and asks for what push_drawn() needs.
  [[nodiscard]] ops::Draw draft_draw_after(std::span<const TokenId> drafts) const {
    ops::Draw next = draw_after(drafts);
    next.top_logprobs = -1;
    next.runners_up = true;
    return next;
  }
};

inline void push_drawn(Chain& chain, const ops::Drawn& drawn) {
  RunnersUp others;
  for (int i = 0; i < kRunnersUp; ++i) others[i] = {drawn.runners_up[i].token, drawn.runners_up[i].confidence};
  chain.push(drawn.token, drawn.confidence, others);
}

// A source of draft tokens. It need not be exact or deterministic, since the target verifies whatever it proposes.
class Drafter {
 public:
  struct Traits {
    std::string_view name;    // in replies and metrics
    std::string_view option;  // the value of --spec that picks it alone
    DrafterKind kind;
  };
  // A drafter derives from this whatever it keeps for one request.
  struct State {
    virtual ~State() = default;
  };
  // One request's part in a call. The chain starts each round empty.
  struct Job {
    const Text* text;
    State* state;
    Chain* chain;
    int limit;          // the longest chain that is wanted
    int shortlist = 0;  // the part of the vocabulary that the text needs; see Shortlists
  };

  virtual ~Drafter() = default;

  [[nodiscard]] virtual Traits traits() const = 0;
  // Extends each chain, by one position if it is autoregressive and else by all that it can. Gives the rows it ran.
  virtual int extend(std::span<const Job> jobs) = 0;
  // This precedes each extend(). It may put the step on the device, so that planning can run beside it.
  virtual void launch(std::span<const Job> /*jobs*/) {}

  // These surround each prefill step of the target. The first may ask for its rows' hidden states.
  // `texts` are those of the step's sequences.
  virtual void before_prefill(std::span<ops::Row> /*rows*/) {}
  virtual void after_prefill(const ops::Step& /*step*/, std::span<const Text* const> /*texts*/) {}
  // This comes before a request's first round, when prefill has given it one token.
  virtual std::unique_ptr<State> open(const Text& /*text*/) { return std::make_unique<State>(); }
  // Gives the rows that the round's first step would run for this request only to catch up with its text.
  [[nodiscard]] virtual int backlog(const Text& /*text*/, const State& /*state*/) const { return 0; }
  // This comes before each verification, with all the drafter's requests, whether or not they drafted.
  virtual void keep_up(std::span<const Job> /*jobs*/) {}
  // Whether the drafter's LM head leaves the token out for this job, so that it could not have been drafted.
  [[nodiscard]] virtual bool leaves_out(const Job& /*job*/, TokenId /*token*/) const { return false; }
};

// A step has one LM head, so it takes the longest shortlist that any of its requests needs.
inline int shortlist_for(std::span<const Drafter::Job> jobs) {
  return std::ranges::max(jobs, {}, &Drafter::Job::shortlist).shortlist;
}

// To add a drafter, define such a function in a new file of this folder, and name it in the list below. It gives null
// if the model lacks what the drafter needs. Neither pointer is null, unless the drafter ignores both.
using DrafterLoader = std::unique_ptr<Drafter>(Model* model, ops::Device* device);
#define OUTRIDER_DRAFTERS load_mtp_drafter, load_lookup_drafter, load_block_drafter
DrafterLoader OUTRIDER_DRAFTERS;

inline std::vector<std::unique_ptr<Drafter>> load_drafters(Model& model, ops::Device& device) {
  std::vector<std::unique_ptr<Drafter>> drafters;
  for (DrafterLoader* load : {OUTRIDER_DRAFTERS}) {
    if (auto drafter = load(&model, &device)) drafters.push_back(std::move(drafter));
  }
  return drafters;
}

}  // namespace outrider::spec

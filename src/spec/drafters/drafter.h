#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "model/step_builder.h"
#include "spec/planner/chain.h"

namespace outrider::spec {

// What a drafter may know of a request. The handles may change between rounds.
struct Text {
  std::vector<TokenId> tokens;  // once decoding, the model has consumed all but the last
  ops::Draw draw;               // how its tokens are chosen
  SequenceHandles memory;

  [[nodiscard]] int size() const { return static_cast<int>(tokens.size()); }
  // For the token that follows the text and these drafts.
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

class Drafter {
 public:
  // What it keeps of one request.
  struct State {
    virtual ~State() = default;
  };
  struct Job {
    const Text* text;
    State* state;
    Chain* chain;
    int limit;          // of the chain's size
    int shortlist = 0;  // the part of the vocabulary that the text needs; see Shortlists
  };

  Drafter() = default;
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;
  virtual ~Drafter() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;

  // These surround each prefill step of the target. The first may ask for its rows' hidden states.
  virtual void before_prefill(std::span<ops::Row> /*rows*/) {}
  virtual void after_prefill(const Text& /*text*/, int /*start*/, int /*rows*/) {}
  // When the prompt has been read and has given the first token.
  virtual std::unique_ptr<State> open(const Text& text) = 0;
  // Lengthens each chain, which starts a round empty, and returns the rows that it ran for that. A stepwise drafter
  // adds one position a call. The others are called at most once a round, and add what they have, up to the limit.
  virtual int extend(std::span<const Job> jobs) = 0;
  // The rows that the round's first extend() would run for this request only to catch up.
  [[nodiscard]] virtual int rows_behind(const Text& /*text*/, const State& /*state*/) const { return 0; }
  // Before each verification, with all requests that it serves, drafting or not.
  virtual void keep_up(std::span<const Job> /*jobs*/) {}
  // Whether the drafter's LM head leaves the token out for this job, so that it could not have been drafted.
  [[nodiscard]] virtual bool leaves_out(const Job& /*job*/, TokenId /*token*/) const { return false; }
};

// A step has one LM head, so it takes the longest shortlist that any of its requests needs.
inline int shortlist_for(std::span<const Drafter::Job> jobs) {
  return std::ranges::max(jobs, {}, &Drafter::Job::shortlist).shortlist;
}

}  // namespace outrider::spec

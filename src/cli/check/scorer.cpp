#include "cli/check/scorer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <iterator>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "engine/startup/warm_up.h"

namespace outrider::cli {
namespace {

EngineOptions for_scoring(EngineOptions options, bool with_mtp) {
  options.context_tokens = Scorer::kMaxTokens;
  options.cache_tokens = Scorer::kMaxTokens;
  options.max_requests = ops::kUsualStepRows / ops::kMaxTreeRows;  // a step then has room for the most draws
  options.speculation = {.drafters = with_mtp ? DrafterChoice::Mtp : DrafterChoice::Off};
  options.draft.clear();
  options.prefix_device_bytes = options.prefix_host_bytes = 0;
  return options;
}

Logprobs log_softmax(std::vector<float> logits) {
  const float best = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - best);
  if (!std::isfinite(sum)) throw std::runtime_error("the logits are not finite");
  const auto shift = static_cast<float>(std::log(sum));
  for (float& logit : logits) logit = logit - best - shift;
  return logits;
}

}  // namespace

Scorer::Scorer(const Checkpoint& checkpoint, const EngineOptions& options, bool with_mtp)
    : loaded_(checkpoint, for_scoring(options, with_mtp), notes_) {
  Model& model = loaded_.model();
  settle_scratch(model, loaded_.device(), loaded_.layout());
  loaded_.fill_shared_block(notes_);
  std::array<std::int32_t, kMaxTokens / ops::kPageTokens> pages{};
  std::iota(pages.begin(), pages.end(), 0);
  memory_ = {.cache = allocate(pages.size() * model.page_bytes()),
             .pages = allocate(sizeof pages),
             .state = allocate(model.state_bytes()),
             .pending = allocate(model.pending_bytes())};
  loaded_.device().upload(model.handles().address(memory_.pages), std::as_bytes(std::span(pages)));
}

ops::Handle Scorer::allocate(std::size_t bytes, std::size_t count) {
  return loaded_.model().handles().add(buffers_.emplace_back(loaded_.device().allocate(bytes * count)).get(), bytes);
}

void Scorer::clear_state() {
  Model& model = loaded_.model();
  if (model.state_bytes() > 0) loaded_.device().zero(model.handles().address(memory_.state), model.state_bytes());
}

std::vector<double> Scorer::losses(std::span<const TokenId> tokens, const Reading& reading) {
  Model& model = loaded_.model();
  clear_state();
  const bool decodes = reading.kind == ops::StepKind::Tree;
  const int prefill_rows = std::min(model.options().max_draws, model.options().max_prefill_rows);
  const std::size_t step_rows = decodes ? ops::kMaxTreeRows / 2 : prefill_rows / ops::kPageTokens * ops::kPageTokens;
  std::vector<std::uint8_t> replay(decodes ? step_rows : 0);
  std::iota(replay.begin(), replay.end(), 0);

  std::vector<double> found(tokens.size());
  StepBuilder builder;
  for (std::size_t start = 0; start + 1 < tokens.size(); start += step_rows) {
    const std::size_t end = std::min(start + step_rows, tokens.size() - 1);
    builder.start(reading.kind);
    builder.add_sequence(memory_, static_cast<int>(start), std::span(replay).first(start > 0 ? replay.size() : 0));
    builder.follow(tokens);
    for (std::size_t index = start; index < end; ++index) {
      builder.add_row(tokens[index]).rope_offsets.fill(index >= reading.gap_start ? reading.gap : 0);
      builder.add_draw({.position = static_cast<int>(index) + 1});
    }
    model.run(builder.step());
    loaded_.device().wait();
    for (std::size_t index = start; index < end; ++index) {
      Logprobs prediction = log_softmax(model.logits(static_cast<int>(index - start)));
      found[index + 1] = -prediction.at(tokens[index + 1]);
      if (reading.visit) reading.visit(index, std::move(prediction));
    }
  }
  return found;
}

std::vector<Logprobs> Scorer::predictions(std::span<const TokenId> tokens) {
  std::vector<Logprobs> found;
  losses(tokens, {.visit = [&](std::size_t, Logprobs&& prediction) { found.push_back(std::move(prediction)); }});
  return found;
}

std::vector<double> Scorer::accepted_drafts(std::span<const TokenId> tokens) {
  constexpr int kHiddenRows = 2 * ops::kPageTokens;
  Model& model = loaded_.model();
  clear_state();
  const ops::Handle hidden = allocate(model.hidden_bytes(), kHiddenRows);
  StepBuilder builder;
  // MTP cannot draw in a step that starts at position 0.
  const auto greedy_tokens = [&](int start, int rows, bool is_mtp) {
    builder.start(is_mtp && start > 0 ? ops::StepKind::Tree : ops::StepKind::Prefill);
    builder.add_sequence(memory_, start);
    builder.follow(tokens);
    for (int at = start; at < std::min(start + rows, static_cast<int>(tokens.size())); ++at) {
      ops::Row& row = builder.add_row(tokens[at]);
      if (!is_mtp) row.hidden_out = hidden.at(at % kHiddenRows);
      if (is_mtp && at > 0) row.hidden_in = hidden.at((at - 1) % kHiddenRows);
      if (start > 0) builder.add_draw({.position = at + 1});
    }
    is_mtp ? model.run_mtp(builder.step(), model.shortlists().count() - 1) : model.run(builder.step());
    std::vector<TokenId> drawn;
    for (const ops::Drawn& one : loaded_.device().wait()) drawn.push_back(one.token);
    return drawn;
  };
  std::vector<double> accepted;
  for (int start = 0; start < std::ssize(tokens); start += ops::kPageTokens) {
    const std::vector<TokenId> own = greedy_tokens(start, ops::kPageTokens, false);
    if (start == 0) greedy_tokens(start, ops::kPageTokens, true);
    for (int done = 0; done < std::ssize(own); done += ops::kMaxTreeRows) {
      std::ranges::transform(greedy_tokens(start + done, ops::kMaxTreeRows, true), std::span(own).subspan(done),
                             std::back_inserter(accepted), std::equal_to());
    }
  }
  return accepted;
}

}  // namespace outrider::cli

#include "model/sequence.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "gpu.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "ops/cpu/open.h"

namespace outrider {
namespace {

constexpr std::array<std::int32_t, 12> kPages = {2, 0, 3, 1, 11, 10, 9, 8, 7, 6, 5, 4};
constexpr std::size_t kMaxTokens = kPages.size() * ops::kPageTokens;

}  // namespace

void DeviceTest::open_device(const std::string& name) {
  device_ = name == "cpu" ? ops::open_cpu({.threads = 2}) : open_gpu_or_skip();
}

Sequence::Sequence(Model& model, ops::Device& device)
    : model_(model),
      device_(device),
      memory_{.cache = allocate(kPages.size() * model.page_bytes()),
              .pages = allocate(sizeof kPages),
              .state = allocate(model.state_bytes()),
              .pending = allocate(model.pending_bytes())},
      hidden_(allocate(model.hidden_bytes(), kMaxTokens)),
      mtp_hidden_(allocate(model.hidden_bytes(), kMaxTokens)) {
  device.upload(model.handles().address(memory_.pages), std::as_bytes(std::span(kPages)));
}

ops::Handle Sequence::allocate(std::size_t bytes, std::size_t count) {
  return model_.handles().add(buffers_.emplace_back(device_.allocate(bytes * count)).get(), bytes);
}

ops::Step Sequence::chain(ops::StepKind kind, std::span<const TokenId> tokens, int start) {
  std::vector<std::uint8_t> replay(replay_count_);
  std::iota(replay.begin(), replay.end(), 0);
  StepBuilder builder;
  builder.start(kind);
  builder.add_sequence(memory_, start, replay);
  if (start <= std::ssize(kept_)) builder.follow(kept_);  // MTP's drafts go further
  for (int i = 0; i < std::ssize(tokens); ++i) {
    builder.add_row(tokens[i]).hidden_out = hidden_.at(start + i);
    builder.add_draw({.position = start + i + 1});
  }
  return builder.step();
}

void Sequence::wait() {
  drawn_.clear();
  for (const ops::Drawn& drawn : device_.wait()) drawn_.push_back(drawn.token);
}

Rows Sequence::run(const ops::Step& step) {
  model_.run(step);
  wait();
  Rows logits(step.draws.size());
  for (int draw = 0; draw < std::ssize(logits); ++draw) {
    logits[draw] = model_.logits(draw);
    const double best = std::ranges::max(logits[draw]);
    double total = 0;
    for (const double logit : logits[draw]) total += std::exp(logit - best);
    confidence_error_ = std::max(confidence_error_, std::abs(std::log(device_.wait()[draw].confidence * total)));
  }
  return logits;
}

Rows Sequence::prompt(std::span<const TokenId> tokens) {
  const ops::Step step = chain(ops::StepKind::Prefill, tokens, static_cast<int>(kept_.size()));
  kept_.insert(kept_.end(), tokens.begin(), tokens.end());
  return run(step);
}

Rows Sequence::decode(std::span<const TokenId> tokens) {
  const ops::Step step = chain(ops::StepKind::Tree, tokens, static_cast<int>(kept_.size()));
  kept_.insert(kept_.end(), tokens.begin(), tokens.end());
  replay_count_ = static_cast<int>(tokens.size());
  return run(step);
}

Rows Sequence::tree(std::span<const TokenId> tokens, std::span<const int> parents) {
  ops::Step step = chain(ops::StepKind::Tree, tokens, static_cast<int>(kept_.size()));
  for (std::size_t i = 0; i < parents.size(); ++i) step.rows[i].parent = parents[i];
  return run(step);
}

ops::Step Sequence::mtp_chain(ops::StepKind kind, int begin, int end) {
  ops::Step step = chain(kind, std::span(kept_).subspan(begin, end - begin), begin);
  step.sequences.front().replay_count = 0;
  for (int position = begin; position < end; ++position) {
    step.rows[position - begin].hidden_in = position == 0 ? ops::Handle{} : hidden_.at(position - 1);
    step.rows[position - begin].hidden_out = mtp_hidden_.at(position);
  }
  return step;
}

void Sequence::fill_mtp(ops::StepKind kind, int begin, int end) {
  ops::Step step = mtp_chain(kind, begin, end);
  step.draws.clear();
  model_.run_mtp(step, shortlist_);
  wait();
}

Rows Sequence::draft(ops::StepKind kind, int begin, int end) {
  model_.run_mtp(mtp_chain(kind, begin, end), shortlist_);
  wait();
  Rows states(end - begin, std::vector<float>(model_.config().residual_width()));
  for (int position = begin; position < end; ++position) {
    device_.download(std::as_writable_bytes(std::span(states[position - begin])),
                     model_.handles().address(mtp_hidden_.at(position)));
  }
  return states;
}

TokenId Sequence::draft_on(TokenId token, int position) {
  ops::Step step = chain(ops::StepKind::Tree, {&token, 1}, position);
  step.sequences.front().replay_count = 0;
  step.rows.front() = {
      .token = token, .hidden_in = mtp_hidden_.at(position - 1), .hidden_out = mtp_hidden_.at(position)};
  model_.run_mtp(step, shortlist_);
  wait();
  return drawn_.front();
}

void Sequence::keep(std::span<const TokenId> tokens, std::span<const int> rows) {
  const std::vector<std::uint8_t> path(rows.begin(), rows.end());
  model_.keep_paths(std::array{AcceptedPath{memory_, static_cast<int>(kept_.size()), path}});
  for (const int row : rows) kept_.push_back(tokens[row]);
}

std::vector<ops::Drawn> Sequence::block(TokenId anchor) {
  const DraftConfig& config = *model_.block_draft();
  Tokens tokens(config.block_rows, config.mask_token);
  tokens.front() = anchor;
  ops::Step step = chain(ops::StepKind::Tree, tokens, static_cast<int>(kept_.size()));
  step.draws.erase(step.draws.begin(), step.draws.begin() + config.first_draw_row());
  model_.run_block(step, shortlist_);
  const std::span<const ops::Drawn> drawn = device_.wait();
  return {drawn.begin(), drawn.end()};
}

double relative_error(std::span<const float> actual, std::span<const float> expected) {
  EXPECT_EQ(actual.size(), expected.size());
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::isnan(error) ? HUGE_VAL : std::sqrt(error / size);
}

}  // namespace outrider

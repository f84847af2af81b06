#include "model/sequence.h"

#include <cmath>
#include <numeric>

#include "model/checkpoint/draft_config.h"
#include "ops/cpu/open.h"
#include "ops/cuda/open.h"
#include "ops/keep_paths.h"

namespace outrider {
namespace {

constexpr std::array<std::int32_t, 12> kPages = {2, 0, 3, 1, 11, 10, 9, 8, 7, 6, 5, 4};
constexpr std::size_t kMaxTokens = kPages.size() * ops::kPageTokens;

}  // namespace

void DeviceTest::open_device(const std::string& name) {
  if (name == "cpu") {
    device_ = ops::open_cpu({.threads = 2});
    return;
  }
  try {
    device_ = ops::open_cuda();
  } catch (const std::runtime_error& error) {
    GTEST_SKIP() << error.what();
  }
}

Sequence::Sequence(Model& model, ops::Device& device)
    : model_(model),
      device_(device),
      cache_(device.allocate(kPages.size() * model.page_bytes())),
      pages_(device.allocate(sizeof kPages)),
      state_(device.allocate(std::max<std::size_t>(1, model.state_bytes()))),
      pending_(device.allocate(std::max<std::size_t>(1, model.pending_bytes()))),
      hidden_(device.allocate(kMaxTokens * model.hidden_bytes())),
      mtp_hidden_(device.allocate(kMaxTokens * model.hidden_bytes())) {
  device.upload(pages_.get(), std::as_bytes(std::span(kPages)));
}

float* Sequence::row_of(const ops::Buffer& states, int position) const {
  return reinterpret_cast<float*>(states.get() + (position * model_.hidden_bytes()));
}

ops::Step Sequence::chain(ops::StepKind kind, std::span<const TokenId> tokens, int start) {
  const auto count = static_cast<int>(tokens.size());
  ops::Step step{.kind = kind, .cache = cache_.get()};
  ops::StepSequence& sequence = step.sequences.emplace_back();
  sequence = {.row_count = count,
              .start = start,
              .pages = reinterpret_cast<const std::int32_t*>(pages_.get()),
              .state = state_.get(),
              .pending = pending_.get(),
              .replay_count = replay_count_};
  std::iota(sequence.replay.begin(), sequence.replay.end(), 0);
  for (int i = 0; i < count; ++i) {
    step.rows.push_back({.token = tokens[i], .parent = i - 1, .hidden_out = row_of(hidden_, start + i)});
    step.draws.push_back({.row = i, .position = start + i + 1});
  }
  return step;
}

void Sequence::wait() {
  drawn_.clear();
  for (const ops::Drawn& drawn : device_.wait()) drawn_.push_back(drawn.token);
}

Rows Sequence::run(const ops::Step& step) {
  model_.run(step);
  wait();
  Rows logits(step.draws.size());
  for (int draw = 0; draw < std::ssize(logits); ++draw) logits[draw] = model_.logits(draw);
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
    step.rows[position - begin].hidden_in = position == 0 ? nullptr : row_of(hidden_, position - 1);
    step.rows[position - begin].hidden_out = row_of(mtp_hidden_, position);
  }
  return step;
}

void Sequence::fill_mtp(ops::StepKind kind, int begin, int end) {
  ops::Step step = mtp_chain(kind, begin, end);
  step.draws.clear();
  model_.run_mtp(step);
  wait();
}

Rows Sequence::draft(ops::StepKind kind, int begin, int end) {
  model_.run_mtp(mtp_chain(kind, begin, end));
  wait();
  Rows states(end - begin, std::vector<float>(model_.config().width));
  for (int position = begin; position < end; ++position) {
    device_.download(std::as_writable_bytes(std::span(states[position - begin])),
                     reinterpret_cast<const std::byte*>(row_of(mtp_hidden_, position)));
  }
  return states;
}

TokenId Sequence::draft_on(TokenId token, int position) {
  ops::Step step = chain(ops::StepKind::Tree, {&token, 1}, position);
  step.sequences.front().replay_count = 0;
  step.rows.front() = {
      .token = token, .hidden_in = row_of(mtp_hidden_, position - 1), .hidden_out = row_of(mtp_hidden_, position)};
  model_.run_mtp(step);
  wait();
  return drawn_.front();
}

void Sequence::keep(std::span<const TokenId> tokens, std::span<const int> rows) {
  ops::KeepPaths op = model_.path_keeper();
  op.cache = cache_.get();
  op.path_count = 1;
  op.paths[0] = {.pages = reinterpret_cast<const std::int32_t*>(pages_.get()),
                 .start = static_cast<int>(kept_.size()),
                 .length = static_cast<int>(rows.size())};
  std::ranges::copy(rows, op.paths[0].rows.begin());
  device_.keep(op);
  for (const int row : rows) kept_.push_back(tokens[row]);
}

std::vector<ops::Drawn> Sequence::block(TokenId anchor) {
  const DraftConfig& config = *model_.block_draft();
  Tokens tokens(config.block_rows, config.mask_token);
  tokens.front() = anchor;
  ops::Step step = chain(ops::StepKind::Tree, tokens, static_cast<int>(kept_.size()));
  step.draws.erase(step.draws.begin(), step.draws.begin() + config.first_draw_row());
  model_.run_block(step);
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

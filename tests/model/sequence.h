#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "model/model.h"

namespace outrider {

using Tokens = std::vector<TokenId>;
using Rows = std::vector<std::vector<float>>;

// Small enough for the tests' buffers to be small.
inline constexpr ModelOptions kTestOptions = {.max_prefill_rows = 256, .max_tree_rows = 16, .max_draws = 256};

// Opens "cpu" or "cuda", and skips the test if there is none.
class DeviceTest : public testing::Test {
 protected:
  void open_device(const std::string& name);

  std::unique_ptr<ops::Device> device_;
};

// One sequence of at most 768 tokens, with memory of its own, for driving a model by hand.
class Sequence {
 public:
  Sequence(Model& model, ops::Device& device);

  // These run the next tokens as a chain, keep them, and give each one's logits.
  Rows prompt(std::span<const TokenId> tokens);
  Rows decode(std::span<const TokenId> tokens);
  // Keeps nothing, and must be the last step.
  Rows tree(std::span<const TokenId> tokens, std::span<const int> parents);

  // Both pass kept positions through the MTP layer. The second gives the layer's states.
  void fill_mtp(ops::StepKind kind, int begin, int end);
  Rows draft(ops::StepKind kind, int begin, int end);

  // Drafts on from the MTP layer's own state at the position before, and gives the next draft.
  TokenId draft_on(TokenId token, int position);

  // Keeps these rows of the last tree(), in a model without DeltaNet layers.
  void keep(std::span<const TokenId> tokens, std::span<const int> rows);
  // A whole block from the block drafter, after the kept tokens and `anchor`.
  std::vector<ops::Drawn> block(TokenId anchor);

  // The drafters draw from this shortlist from now on.
  void use_shortlist(int shortlist) { shortlist_ = shortlist; }

  // The largest error so far of a draw's confidence, as the logarithm of its ratio to the softmax of its logits.
  [[nodiscard]] double confidence_error() const { return confidence_error_; }
  // The greedy tokens of the last step.
  [[nodiscard]] const Tokens& drawn() const { return drawn_; }

 private:
  ops::Step chain(ops::StepKind kind, std::span<const TokenId> tokens, int start);
  ops::Step mtp_chain(ops::StepKind kind, int begin, int end);
  Rows run(const ops::Step& step);
  void wait();
  ops::Handle allocate(std::size_t bytes, std::size_t count = 1);

  Model& model_;
  ops::Device& device_;
  std::vector<ops::Buffer> buffers_;
  SequenceHandles memory_;
  ops::Handle hidden_;
  ops::Handle mtp_hidden_;
  Tokens kept_;
  Tokens drawn_;
  int replay_count_ = 0;
  int shortlist_ = 0;
  double confidence_error_ = 0;
};

// The root mean square of the difference, over that of `expected`.
double relative_error(std::span<const float> actual, std::span<const float> expected);

}  // namespace outrider

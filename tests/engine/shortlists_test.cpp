// Drafting from a vocabulary that is large enough to be cut into shortlists.
#include <gmock/gmock.h>

#include <numeric>

#include "engine/harness.h"
#include "model/test_models.h"

namespace outrider::harness {
namespace {

using Languages = OnDevice;
OUTRIDER_ON_EACH_DEVICE(Languages);

constexpr TokenId kCommon = 1000;
constexpr TokenId kForeign = 33'000;  // beyond the first shortlist

std::vector<TokenId> counting(TokenId first, int count) {
  std::vector<TokenId> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// Biases and penalties make the model, and a drafter that can reach the tokens, write exactly this reply.
Request dictated(const std::vector<TokenId>& reply) {
  Request request = greedy(counting(10, 20), static_cast<int>(reply.size()));
  request.sampling.presence_penalty = request.sampling.frequency_penalty = 100;
  for (std::size_t i = 0; i < reply.size(); ++i) {
    request.sampling.logit_bias.emplace_back(reply[i], 1000 - 10 * static_cast<float>(i));
  }
  return request;
}

TEST_P(Languages, AreDraftedAloneAndTogetherAndMissesAreReported) {
  const TemporaryFolder folder;
  const TestModel model{.width = 256, .vocabulary = 34'000, .mtp = true};
  EngineOptions chosen = options();
  chosen.token_count = model.vocabulary;
  chosen.speculation = {DrafterChoice::Mtp, 3};
  Engine engine(as_folder(model).write(folder.path()), chosen);

  const std::vector<std::vector<TokenId>> texts{counting(kCommon, 17), counting(kForeign, 17),
                                                counting(kCommon, 10) + counting(kForeign, 9)};
  std::vector<Request> requests;
  std::vector<Reply> alone;
  for (const std::vector<TokenId>& text : texts) {
    requests.push_back(dictated(text));
    alone.push_back(generate(engine, requests.back()));
    ASSERT_EQ(alone.back().ids(), text);
  }
  for (const int i : {0, 1}) {
    EXPECT_EQ(alone[i].summary.speculation.total.accepted, 12);
    EXPECT_EQ(alone[i].summary.speculation.undraftable, 0);
  }
  // The change of language costs one round's later drafts, and the rounds after it are whole again.
  const SpeculationReport& changing = alone[2].summary.speculation;
  EXPECT_EQ(changing.undraftable, 1);
  EXPECT_EQ(changing.total.drafted - changing.total.accepted, 2);

  const std::vector<Reply> together = generate_together(engine, {requests[0], requests[1]});
  for (const int i : {0, 1}) {
    EXPECT_EQ(together[i].bits(), alone[i].bits());
    EXPECT_EQ(together[i].summary.speculation.total.accepted, 12);
  }
}

}  // namespace
}  // namespace outrider::harness

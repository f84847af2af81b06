#include "engine/startup/self_check.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <stdexcept>
#include <vector>

namespace outrider {
namespace {

constexpr int kMostChains = 4;

bool have_same_bits(const ops::Drawn& a, const ops::Drawn& b) {
  return a.top_tokens == b.top_tokens &&
         std::ranges::equal(std::as_bytes(std::span(a.top_logprobs)), std::as_bytes(std::span(b.top_logprobs)));
}

// Copies of one chain of tokens at the start of a text. No row is ever accepted, so they can share a state of zeros.
class Chains {
 public:
  Chains(Model& model, ops::Device& device) : model_(model), device_(device) {
    std::array<std::int32_t, kMostChains> pages{};
    std::iota(pages.begin(), pages.end(), 0);
    memory_ = {add(kMostChains * model.page_bytes()), add(sizeof pages, sizeof pages[0]), add(model.state_bytes()),
               add(model.pending_bytes())};
    device.upload(buffers_[1].get(), std::as_bytes(std::span(pages)));
  }

  std::span<const ops::Drawn> run(int rows) {
    StepBuilder builder;
    for (int row = 0; row < rows; ++row) {
      if (row % ops::kMaxTreeRows == 0) {
        SequenceHandles own = memory_;
        own.pages = own.pages.at(row / ops::kMaxTreeRows);
        builder.add_sequence(own, 0);
      }
      builder.add_row(static_cast<TokenId>(ops::mix_bits(1 + row % ops::kMaxTreeRows) % model_.options().token_count));
      builder.add_draw({.top_logprobs = ops::kMaxTopLogprobs});
    }
    model_.run(builder.step());
    return device_.wait();
  }

 private:
  ops::Handle add(std::size_t bytes, std::size_t element_bytes = 0) {
    return model_.handles().add(buffers_.emplace_back(device_.allocate(bytes)).get(), element_bytes);
  }

  Model& model_;
  ops::Device& device_;
  std::vector<ops::Buffer> buffers_;
  SequenceHandles memory_;
};

}  // namespace

void check_same_bits(Model& model, ops::Device& device) {
  const int most =
      std::min({kMostChains * ops::kMaxTreeRows, model.options().max_tree_rows, model.options().max_draws});
  Chains chains(model, device);
  std::vector<ops::Drawn> known;  // each row's result in the smallest step that has it
  for (int rows = 1; rows <= most; rows *= 2) {
    const std::span draws = chains.run(rows);
    // A file with a broken weight fails its requests with a message of its own.
    if (!std::ranges::all_of(draws, &ops::Drawn::finite)) return;
    for (int row = 0; row < rows; ++row) {
      if (row == std::ssize(known) && row < ops::kMaxTreeRows) known.push_back(draws[row]);
      if (have_same_bits(draws[row], known[row % ops::kMaxTreeRows])) continue;
      throw std::runtime_error(fmt::format(
          "the {} failed the self-check: a step of {} rows gives other bits than a smaller one, so drafts and other "
          "requests would change the text. It runs with --spec off --max-requests 1; please report the card",
          device.name(), rows));
    }
  }
}

}  // namespace outrider

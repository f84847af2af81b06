#include "model/rank_script.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <exception>
#include <mutex>
#include <numeric>
#include <span>
#include <stdexcept>
#include <thread>

#include "model/checkpoint/draft_checkpoint.h"
#include "ops/offload.h"
#include "ops/ranks/open.h"

namespace outrider {
namespace {

constexpr int kSequences = 4;
constexpr int kTokens = 3 * ops::kPageTokens;
constexpr int kImageRows = 3;

class Script {
 public:
  Script(Model& model, ops::Device& device)
      : model_(model),
        device_(device),
        memory_(model, device, kSequences, kTokens),
        image_(memory_.allocate(model.config().width * sizeof(float), kImageRows)),
        hidden_(memory_.allocate(model.hidden_bytes(), std::size_t{kSequences + 1} * kTokens)) {
    std::vector<float> image(static_cast<std::size_t>(kImageRows) * model.config().width);
    for (float& value : image) value = static_cast<float>(random() % 256) / 128 - 1;
    device.upload(model.handles().address(image_), std::as_bytes(std::span(image)));
  }

  Transcript run() {
    prefill("a chunk without draws", {{0, 64}}, false);
    prefill("four prompts with an image", {{0, 21}, {1, 9}, {2, 5}, {3, 1}}, true);
    decode("one row", {0}, {-1}, {0});
    decode("one row of another sequence", {1}, {-1}, {0});
    decode("a chain of three", {0}, {-1, 0, 1}, {0, 1});
    decode("two trees", {0, 2}, {-1, 0, 1, 0, 3, 3}, {0, 3, 5});
    decode("a crowd", {0, 1, 2, 3}, {-1, 0, 1, 2, 0, 4, 5, 6, 7, 4, 9, 10, 11}, {0, 4, 9});
    decode("one row after a replay", {0}, {-1}, {0});
    if (model_.has_mtp()) draft_by_mtp();
    if (model_.block_draft() != nullptr) draft_blocks();
    device_.wait();
    return transcript_;
  }

 private:
  std::uint64_t random() { return ops::mix_bits(++draws_); }
  TokenId any_token() { return static_cast<TokenId>(random() % model_.options().token_count); }
  [[nodiscard]] int length(int sequence) const { return static_cast<int>(texts_[sequence].size()); }
  [[nodiscard]] ops::Handle hidden(int sequence, int position) const {
    return hidden_.at(sequence * kTokens + position);
  }

  void add_sequence(int sequence, int start, std::span<const std::uint8_t> replay = {}) {
    builder_.add_sequence(memory_[sequence], start, replay);
    builder_.follow(texts_[sequence]);
  }

  void add_draw(int position) {
    builder_.add_draw({.position = position, .seed = 7, .temperature = 0.8F, .top_p = 0.9F, .top_logprobs = 2});
  }

  // A drafter's columns may lie in another order, which only its logits by token are free of.
  void note(const std::string& name, bool is_target) {
    const std::span<const ops::Drawn> waited = device_.wait();
    if (model_.options().shard.rank != 0) return;
    const std::vector drawn(waited.begin(), waited.end());
    std::vector<std::uint32_t>& words = transcript_.emplace_back(name).words;
    for (int draw = 0; draw < std::ssize(builder_.step().draws); ++draw) {
      for (const float logit : model_.logits(draw)) {
        if (is_target ? !std::isfinite(logit) : std::isnan(logit)) throw std::runtime_error(name + " gave no number");
        words.push_back(std::bit_cast<std::uint32_t>(logit));
      }
      if (!is_target) continue;
      words.push_back(drawn.at(draw).token);
      for (const float logprob : {drawn[draw].logprob, drawn[draw].top_logprobs[1]}) {
        words.push_back(std::bit_cast<std::uint32_t>(logprob));
      }
    }
  }

  void prefill(const std::string& name, const std::vector<std::pair<int, int>>& chunks, bool draws) {
    builder_.start(ops::StepKind::Prefill);
    for (const auto& [sequence, rows] : chunks) {
      add_sequence(sequence, length(sequence));
      for (int i = 0; i < rows; ++i) {
        ops::Row& row = builder_.add_row(any_token());
        row.hidden_out = hidden(sequence, length(sequence));
        if (sequence == 1 && i >= 2 && i < 2 + kImageRows) row.embedding = image_.at(i - 2);
        texts_[sequence].push_back(row.token);
      }
      if (draws) add_draw(length(sequence));
    }
    model_.run(builder_.step());
    note(name, true);
  }

  // Each sequence verifies a tree with these parents, and keeps one path of it.
  void decode(const std::string& name, const std::vector<int>& sequences, const std::vector<int>& parents,
              const std::vector<std::uint8_t>& path) {
    std::vector<AcceptedPath> accepted;
    builder_.start(ops::StepKind::Tree);
    for (const int sequence : sequences) {
      const int start = length(sequence);
      add_sequence(sequence, start, replays_[sequence]);
      for (int i = 0; i < std::ssize(parents); ++i) {
        ops::Row& row = builder_.add_row(any_token());
        row.parent = parents[i];
        if (std::ranges::count(path, i) > 0) {
          row.hidden_out = hidden(sequence, length(sequence));
          texts_[sequence].push_back(row.token);
        }
        if (parents.size() <= 6 || i % 4 == 0) add_draw(start + i + 1);
      }
      replays_[sequence] = path;
      accepted.push_back({memory_[sequence], start, path});
    }
    model_.run(builder_.step());
    note(name, true);
    model_.keep_paths(accepted);
  }

  void mtp(const std::string& name, ops::StepKind kind, int begin, int end, int shortlist) {
    builder_.start(kind);
    add_sequence(0, begin);
    for (int position = begin; position < end; ++position) {
      ops::Row& row = builder_.add_row(texts_[0][position]);
      if (position > 0) row.hidden_in = hidden(0, position - 1);
      row.hidden_out = hidden(kSequences, position);
      if (kind == ops::StepKind::Tree) builder_.add_draw({.position = position + 1});
    }
    model_.run_mtp(builder_.step(), shortlist);
    note(name, false);
  }

  void draft_by_mtp() {
    const int end = length(0);
    mtp("MTP's cache", ops::StepKind::Prefill, 0, end - 5, 0);
    mtp("four rows of MTP", ops::StepKind::Tree, end - 5, end - 1, 0);
    for (int shortlist = 0; shortlist < model_.shortlists().count(); ++shortlist) {
      mtp(fmt::format("one row of MTP with shortlist {}", shortlist), ops::StepKind::Tree, end - 1, end, shortlist);
    }
  }

  void draft_blocks() {
    const DraftConfig& config = *model_.block_draft();
    builder_.start(ops::StepKind::Tree);
    for (const int sequence : {0, 1}) {
      add_sequence(sequence, length(sequence));
      for (int row = 0; row < config.block_rows; ++row) {
        builder_.add_row(row == 0 ? any_token() : config.mask_token);
        if (row >= config.first_draw_row()) builder_.add_draw({.position = length(sequence) + row + 1});
      }
    }
    model_.run_block(builder_.step());
    note("two blocks", false);
  }

  Model& model_;
  ops::Device& device_;
  Sequences memory_;
  ops::Handle image_;
  ops::Handle hidden_;  // of each sequence by position, and then MTP's
  std::uint64_t draws_ = 0;
  std::array<std::vector<TokenId>, kSequences> texts_;
  std::array<std::vector<std::uint8_t>, kSequences> replays_;
  StepBuilder builder_;
  Transcript transcript_;
};

}  // namespace

Sequences::Sequences(Model& model, ops::Device& device, int count, int tokens) : model_(model), device_(device) {
  std::vector<std::int32_t> pages((tokens + ops::kPageTokens - 1) / ops::kPageTokens);
  const ops::Handle cache = allocate(count * pages.size() * model.page_bytes());
  for (int index = 0; index < count; ++index) {
    std::iota(pages.rbegin(), pages.rend(), index * static_cast<int>(pages.size()));
    memory_.push_back({.cache = cache,
                       .pages = allocate(std::span(pages).size_bytes()),
                       .state = allocate(model.state_bytes()),
                       .pending = allocate(model.pending_bytes())});
    device.upload(model.handles().address(memory_.back().pages), std::as_bytes(std::span(pages)));
  }
}

ops::Handle Sequences::allocate(std::size_t bytes, std::size_t count) {
  return model_.handles().add(buffers_.emplace_back(device_.allocate(bytes * count)).get(), bytes);
}

Transcript run_script(const Checkpoint& checkpoint, const ModelOptions& options, const OpenDevice& open_device,
                      Split split, int ranks) {
  const ops::InProcess group(ranks);
  const std::vector<std::size_t> equal_memory(ranks, std::size_t{1} << 40);
  std::vector<std::unique_ptr<ops::Device>> devices(ranks);
  std::ranges::generate(devices, open_device);
  Transcript transcript;
  std::once_flag failed;
  std::exception_ptr failure;
  const auto run_rank = [&](int rank) {
    ops::Device& device = *devices[rank];
    const std::unique_ptr<ops::Collectives> collectives = group.open(rank, device);
    try {
      ModelOptions own = options;
      own.shard = plan_shard(checkpoint, device, options, split, rank, equal_memory);
      if (ranks > 1) own.shard.collectives = collectives.get();
      Model model(checkpoint, device, own);
      Transcript drawn = Script(model, device).run();
      if (rank == 0) transcript = std::move(drawn);
    } catch (...) {
      std::call_once(failed, [&] { failure = std::current_exception(); });
      collectives->abort();
    }
  };
  {
    std::vector<std::jthread> threads;
    for (int rank = 1; rank < ranks; ++rank) threads.emplace_back(run_rank, rank);
    run_rank(0);
  }
  if (failure) std::rethrow_exception(failure);
  return transcript;
}

std::string differences(const Transcript& actual, const Transcript& expected) {
  if (actual.size() != expected.size()) return "the steps are not the same";
  std::string all;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const std::vector<std::uint32_t>& words = expected[i].words;
    if (actual[i].words == words) continue;
    const auto [own, other] = std::ranges::mismatch(actual[i].words, words);
    const auto value = [](const auto& list, auto at) { return at != list.end() ? std::bit_cast<float>(*at) : NAN; };
    all += fmt::format("{}: number {} of {} is {}, not {}\n", expected[i].name, other - words.begin(), words.size(),
                       value(actual[i].words, own), value(words, other));
  }
  return all;
}

}  // namespace outrider

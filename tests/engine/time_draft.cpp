// time_draft MODEL DRAFT...: the time that each draft takes on the GPU for blocks of 8, from the host's side, and the
// time of the model's own step with that draft loaded. A DRAFT of "none" gives the latter without one, and
// the time of an MTP step with each shortlist.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "engine/stopwatch.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "ops/cuda/open.h"
#include "spec/drafters/drafter.h"

namespace outrider {
namespace {

constexpr int kRequests = 16;
constexpr int kPages = 66;  // of each

double median_milliseconds(const std::function<void()>& run) {
  std::vector<double> seconds(41);
  for (double& time : seconds) {
    const Stopwatch watch;
    run();
    time = watch.seconds();
  }
  std::ranges::sort(seconds);
  return 1e3 * seconds[seconds.size() / 2];
}

void time_blocks(Model& model, ops::Device& device, std::vector<spec::Text> texts, int context) {
  const std::unique_ptr<spec::Drafter> drafter = spec::load_block_drafter(&model, &device);
  std::vector<spec::Chain> chains(texts.size());
  std::vector<std::unique_ptr<spec::Drafter::State>> states;
  std::vector<spec::Drafter::Job> jobs;
  for (std::size_t i = 0; i < texts.size(); ++i) {
    texts[i].tokens.assign(context, static_cast<TokenId>(1000 + i));
    states.push_back(drafter->open(texts[i]));
    jobs.push_back({&texts[i], states[i].get(), &chains[i], 8 - model.block_draft()->first_draw_row()});
  }
  const auto draft = [&] {
    for (spec::Chain& chain : chains) chain.size = 0;
    drafter->extend(jobs);
  };
  const double greedy = median_milliseconds(draft);
  for (spec::Text& text : texts) text.draw = {.temperature = 0.7F, .top_k = 20, .top_p = 0.95F};
  fmt::print("  {:2} requests after {:4} tokens: {:.3f} ms greedy, {:.3f} ms sampled\n", texts.size(), context, greedy,
             median_milliseconds(draft));
}

void time_mtp(Model& model, ops::Device& device, std::span<const spec::Text> texts) {
  StepBuilder builder;
  for (const spec::Text& text : texts) {
    builder.add_sequence(text.memory, 512);
    builder.add_row(1000 + builder.row_count());
    builder.add_draw({.runners_up = true});
  }
  for (int shortlist = 0; shortlist < model.shortlists().count(); ++shortlist) {
    fmt::print("  {:2} requests, {:6} tokens in the shortlist: an MTP step takes {:.3f} ms\n", texts.size(),
               model.shortlists().size(shortlist), median_milliseconds([&] {
                 model.run_mtp(builder.step(), shortlist);
                 device.wait();
               }));
  }
}

void time_draft(const Checkpoint& checkpoint, const std::string& path) {
  std::optional<DraftCheckpoint> draft;
  if (path != "none") draft.emplace(path, checkpoint.config());
  const auto device = ops::open_cuda();
  Model model(checkpoint, *device, {.max_prefill_rows = 256, .mtp = !draft, .draft = draft ? &*draft : nullptr});
  std::vector<std::int32_t> pages(std::size_t{kRequests} * kPages);
  std::iota(pages.begin(), pages.end(), 0);
  const ops::Buffer cache = device->allocate(pages.size() * model.page_bytes());
  const ops::Buffer table = device->allocate(pages.size() * sizeof(std::int32_t));
  const ops::Buffer state = device->allocate(model.state_bytes() + model.pending_bytes());
  device->upload(table.get(), std::as_bytes(std::span(pages)));
  std::vector<spec::Text> texts(kRequests);
  ops::HandleTable& handles = model.handles();
  const SequenceHandles memory{handles.add(cache.get()), handles.add(table.get(), kPages * sizeof(std::int32_t)),
                               handles.add(state.get()), handles.add(state.get() + model.state_bytes())};
  for (int i = 0; i < kRequests; ++i) texts[i].memory = {memory.cache, memory.pages.at(i)};

  StepBuilder builder;
  builder.add_sequence(memory, 512);
  builder.add_row(1000);
  builder.add_draw();
  fmt::print("{}: the model's step of one row takes {:.3f} ms\n", path, median_milliseconds([&] {
               model.run(builder.step());
               device->wait();
             }));
  if (model.has_mtp()) {
    for (const int requests : {1, kRequests}) time_mtp(model, *device, std::span(texts).first(requests));
  }
  if (!draft) return;
  for (const int requests : {1, 4, 8, kRequests}) {
    for (const int context : {512, 4096})
      time_blocks(model, *device, {texts.begin(), texts.begin() + requests}, context);
  }
}

}  // namespace
}  // namespace outrider

int main(int count, char** arguments) try {
  if (count < 3) throw std::invalid_argument("usage: time_draft MODEL DRAFT...");
  const outrider::Checkpoint checkpoint(arguments[1]);
  for (const char* path : std::span(arguments, count).subspan(2)) outrider::time_draft(checkpoint, path);
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}

#include "engine/scheduler.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace outrider {
namespace {

// While prompts wait, every round is one that a fuller batch would soon share. So between two prefill steps, streams
// get one round, or this share of the step's time if that is more.
constexpr double kDecodingShare = 0.05;
// A round may overrun the gap by so much, or each short one would leave less room for the next.
constexpr double kGapSlack = 1.05;
constexpr int kOldestPromptEvery = 8;      // prefill steps, so that short prompts cannot starve a long one
constexpr double kLongestGathering = 0.2;  // seconds from one prefill step to the next

}  // namespace

Scheduler::Scheduler(Model& model, ops::Device& device, const MemoryPlan& plan, Residency& residency,
                     Speculator& speculator, Masks& masks, EngineStats& stats, Publisher publish, vision::Tower* tower)
    : asynchronous_(device.traits().asynchronous),
      device_(device),
      max_requests_(plan.max_requests),
      residency_(residency),
      stats_(stats),
      publish_(std::move(publish)),
      prefill_(model, device, residency, speculator, masks, stats, tower),
      round_(model, device, speculator, masks, stats) {}

void Scheduler::add(std::unique_ptr<Sequence> sequence) { waiting_.push_back(std::move(sequence)); }

void Scheduler::cancel(RequestId id) {
  cancel_if([id](const Sequence& sequence) { return sequence.id() == id; });
}

void Scheduler::cancel_all() {
  cancel_if([](const Sequence&) { return true; });
  deliver();
}

void Scheduler::cancel_if(const std::function<bool(const Sequence&)>& chosen) {
  const auto cancel_in = [&](auto& sequences) {
    for (const auto& sequence : sequences) {
      if (sequence->ended() || !chosen(*sequence)) continue;
      sequence->end(FinishReason::Cancelled);
      try {
        prefill_.abandon(*sequence);
      } catch (const std::exception& error) {
        spdlog::warn("a prompt was not cached: {}", error.what());
      }
    }
  };
  cancel_in(waiting_);
  cancel_in(running_);
  retire();
}

void Scheduler::poll_copies() {
  if (residency_.poll()) full_ = false;
}

// A request that waits for copies keeps its place and its pages, and those behind it may start first.
void Scheduler::admit() {
  int promised = static_cast<int>(running_.size());
  // A page to spare for each running request keeps the newcomer from being paused at once.
  int spare_pages = promised;
  for (auto& sequence : waiting_) {
    if (failure_ || (!sequence->memory.resident() && (full_ || promised >= max_requests_))) continue;
    Admission admission = Admission::Done;
    try {
      admission = residency_.admit(sequence->memory, sequence->reusable_prefix(), sequence->reach(), spare_pages);
      if (admission == Admission::Done) sequence->start(device_);
    } catch (const std::exception& error) {
      residency_.release(sequence->memory);
      admission = running_.empty() ? Admission::Done : Admission::Full;
      if (running_.empty()) sequence->fail(error.what());
      if (!running_.empty()) spdlog::warn("request {} waits for another to end: {}", sequence->id(), error.what());
    }
    full_ = full_ || admission == Admission::Full;
    ++promised;
    spare_pages += sequence->memory.resident() ? 1 : pages_for(sequence->reach());
    if (admission == Admission::Done) running_.push_back(std::move(sequence));
  }
  std::erase(waiting_, nullptr);
}

// The shortest remainder goes first, which gives the least wait on average.
void Scheduler::order_prompts() {
  prompts_.clear();
  for (const auto& sequence : running_) {
    if (!sequence->ended() && sequence->prefill_left() > 0) prompts_.push_back(sequence.get());
  }
  const bool oldest_first = !prompts_.empty() && prefill_steps_ == kOldestPromptEvery - 1;
  std::ranges::stable_sort(std::span(prompts_).subspan(oldest_first ? 1 : 0), {}, &Sequence::prefill_left);
}

// Every prefill step stalls all decoding requests for its fixed cost, however few rows it has. So in a crowd, prompts
// that would not fill one wait for more, until they have lost as much time as the step will cost the others.
bool Scheduler::prefill_is_due(int decoding) const {
  const double since = since_prefill_.seconds();
  const auto begun = [](const Sequence* prompt) { return prompt->prefilled() > prompt->memory.cached_tokens(); };
  if (prefill_.overflows(prompts_, round_seconds_) || std::ranges::any_of(prompts_, begun))
    return since >= kDecodingShare * prefill_seconds_;
  if (!device_.traits().batches_cheaply) return true;
  return since >= kLongestGathering || since * std::ssize(prompts_) >= prefill_.fixed_seconds() * decoding;
}

// Says whether a step ran.
bool Scheduler::prefill() {
  order_prompts();
  const auto decoding = static_cast<int>(std::ranges::count_if(running_, &Sequence::decoding));
  if (prompts_.empty() || (decoding > 0 && !prefill_is_due(decoding))) return false;
  deliver();
  std::erase_if(prompts_, std::mem_fn(&Sequence::ended));
  const Stopwatch watch;
  prefill_.run(prompts_, decoding > 0 ? std::optional(round_seconds_) : std::nullopt);
  prefill_seconds_ = watch.seconds();
  since_prefill_.lap();
  prefill_steps_ = (prefill_steps_ + 1) % kOldestPromptEvery;
  return true;
}

// Pauses the youngest requests until the others have their pages. The oldest always fits, so it always ends.
void Scheduler::make_room() {
  for (std::size_t i = 0; i < running_.size(); ++i) {
    while (i < running_.size() && running_[i]->decoding() &&
           !residency_.grow(running_[i]->memory, running_[i]->reach())) {
      Sequence& youngest = *running_.back();
      try {
        residency_.pause(youngest.memory);
        ++stats_.pauses;
        spdlog::debug("request {} is paused: the cache is full", youngest.id());
      } catch (const std::exception& error) {
        residency_.release(youngest.memory);
        youngest.fail(std::string("the cache is full, and the request could not move to host memory: ") + error.what());
      }
      waiting_.push_front(std::move(running_.back()));
      running_.pop_back();
      full_ = true;
    }
  }
}

// Weights come back only for decoding, since an idle engine's next request would often take their room again.
void Scheduler::lend_pages() {
  if (!residency_.wants_to_lend() || std::ranges::none_of(running_, &Sequence::decoding)) return;
  std::vector<RequestMemory*> requests;
  requests.reserve(running_.size() + waiting_.size());
  for (const auto& sequence : running_) requests.push_back(&sequence->memory);
  for (const auto& sequence : waiting_) {
    if (sequence->memory.resident()) requests.push_back(&sequence->memory);
  }
  residency_.lend_pages(requests);
}

void Scheduler::decode(bool stalled) {
  try {
    make_room();
    lend_pages();
    decoding_.clear();
    for (const auto& sequence : running_) {
      if (sequence->decoding()) decoding_.push_back(sequence.get());
    }
    if (decoding_.empty()) return;
    // An asynchronous device works while the last round's tokens are handed on.
    const Stopwatch watch;
    // After a step that could not keep within the gap, a short round would only lose tokens.
    const double left = prefill_.gap_seconds() * kGapSlack - prefill_seconds_;
    round_.run(decoding_, stalled && left > 0 ? std::optional(left) : std::nullopt, [this] {
      if (asynchronous_) deliver();
    });
    round_seconds_ = std::midpoint(round_seconds_, watch.seconds());
  } catch (const std::exception& error) {
    spdlog::error("a round failed: {}", error.what());
    for (const auto& sequence : running_) {
      if (sequence->decoding()) sequence->fail(error.what());
    }
  }
}

// A request may fail for reasons of its own. A device that cannot even wait is lost for good, as after a kernel's
// fault.
void Scheduler::check_device() {
  try {
    if (failure_ || std::ranges::none_of(running_, &Sequence::failed)) return;
    for (const auto& sequence : running_) {
      if (sequence->poisoned()) residency_.scrub(sequence->memory, sequence->prompt());
    }
    device_.wait();
  } catch (const std::exception& error) {
    failure_ = fmt::format("{} has failed: {}", device_.name(), error.what());
  }
}

void Scheduler::retire() {
  check_device();
  const auto retire_from = [&](auto& sequences) {
    for (auto& sequence : sequences) {
      if (failure_) sequence->fail(*failure_);
      if (!sequence->ended()) continue;
      residency_.release(sequence->memory);
      sequence->summarise(sequence->speculation.report());
      ended_.push_back(std::move(sequence));
      full_ = false;
    }
    std::erase(sequences, nullptr);
  };
  retire_from(running_);
  retire_from(waiting_);
}

void Scheduler::deliver() {
  stats_.running = static_cast<int>(running_.size());
  stats_.cache_tokens_used = residency_.tokens_in_use();
  publish_(stats_, static_cast<int>(ended_.size()));
  for (const auto& sequence : running_) sequence->deliver();
  for (const auto& sequence : waiting_) sequence->deliver();
  for (const auto& sequence : ended_) sequence->deliver();
  ended_.clear();
}

void Scheduler::advance() {
  poll_copies();
  admit();
  const bool stalled = prefill();
  retire();
  if (!asynchronous_) deliver();
  decode(stalled);
  retire();
  poll_copies();
  if (!asynchronous_ || stalled || running_.empty()) deliver();
}

}  // namespace outrider

#include "server/generation.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <span>
#include <utility>

namespace outrider {

ApiError current_api_error() {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const QueueFull& error) {
    return {429, error.what(), "queue_full"};
  } catch (const std::invalid_argument& error) {
    return {400, error.what()};
  } catch (const std::exception& error) {
    spdlog::error("a request failed: {}", error.what());
    return {500, error.what()};
  }
}

Generation::Generation(const Dialect& dialect, Job job, Caller caller, Generator& generator, Metrics& metrics)
    : dialect_(dialect), job_(std::move(job)), caller_(std::move(caller)), generator_(generator), metrics_(metrics) {
  const Request& first = job_.prepared.request;
  shared_ = {.sampling = first.sampling,
             .top_logprobs = first.top_logprobs,
             .score_prompt = first.score_prompt,
             .speculation = first.speculation,
             .cache_scope = first.cache_scope};
  for (int prompt = 1; prompt < job_.prompts; ++prompt) ready_.push_back(prompt * job_.choices_per_prompt);
  // It holds a copy of the prompt and its images.
  if (job_.prompts * job_.choices_per_prompt == 1) job_.prepare_again = nullptr;
}

void Generation::start() {
  Exchange& exchange = *caller_.exchange;
  if (!exchange.is_open()) return spdlog::info("{}: the client has gone", caller_.label);
  const auto prompt_tokens = static_cast<int>(job_.prepared.request.prompt.size());
  exchange.watch(weak_from_this());
  Choice first{.prepared = std::move(job_.prepared), .writer = std::move(job_.writer)};
  try {
    submit(0, first);
  } catch (const PromptTooLong&) {
    const ApiError error = dialect_.overflow(prompt_tokens, generator_.context_tokens());
    if (!job_.stream || !dialect_.overflow_in_stream) return caller_.send_error(error);
    spdlog::warn("{}: refused with status {}: {}", caller_.label, error.status, error.what());
    exchange.stream(first.writer->begin());
    return exchange.end_stream(first.writer->fail(error));
  } catch (const std::exception&) {
    return caller_.send_error(current_api_error());
  }
  try {
    submit_ready();
  } catch (const std::exception&) {
    fail(current_api_error());
  }
}

// The choice keeps its writer if the generator refuses it.
void Generation::submit(int index, Choice& choice) {
  choice.id = generator_.submit(std::move(choice.prepared.request), [self = shared_from_this(), index](Update update) {
    self->caller_.exchange->post([self, index, update = std::move(update)] { self->on_update(index, update); });
  });
  const Choice& running = running_.emplace(index, std::move(choice)).first->second;
  for (const std::string& note : running.prepared.notes) spdlog::info("request {}: {}", running.id, note);
  if (job_.stream) caller_.exchange->stream(running.writer->begin());
}

void Generation::submit_ready() {
  for (; !over_ && !ready_.empty() && unfinished() < kMaxChoicesAtOnce; ready_.pop_front()) {
    const int index = ready_.front();
    Choice choice{.prepared = job_.prepare_again(index / job_.choices_per_prompt)};
    Request& request = choice.prepared.request;
    request.sampling = shared_.sampling;
    request.sampling.seed = seed_of(index);
    request.top_logprobs = shared_.top_logprobs;
    request.score_prompt = shared_.score_prompt;
    request.speculation = shared_.speculation;
    request.cache_scope = shared_.cache_scope;
    choice.writer = job_.make_writer(index, request);
    try {
      submit(index, choice);
    } catch (const QueueFull&) {
      // The end of one of this request's own choices will make room.
      if (unfinished() == 0) throw;
      return;
    }
  }
}

int Generation::unfinished() const {
  return static_cast<int>(std::ranges::count_if(running_, [](const auto& entry) { return !entry.second.outcome; }));
}

std::uint64_t Generation::seed_of(int index) const { return shared_.sampling.seed + (index % job_.choices_per_prompt); }

void Generation::on_hang_up() { abandon("cancelled"); }

void Generation::on_silence() {
  if (!running_.empty()) caller_.exchange->stream(running_.begin()->second.writer->heartbeat());
}

void Generation::on_shutdown() { fail({503, "the server is shutting down"}); }

void Generation::on_update(int index, const Update& update) {
  if (!update.tokens.empty() && !std::exchange(has_tokens_, true)) {
    metrics_.observe_first_token(seconds_since_arrival());
  }
  Choice& choice = running_.at(index);
  // A prompt's other choices wait until its first has been through prefill, and then find it in the prefix cache.
  const bool prefilled = !update.tokens.empty() || update.summary;
  const bool just_prefilled = prefilled && !std::exchange(choice.prefilled, true);
  if (just_prefilled && index % job_.choices_per_prompt == 0) {
    for (int other = index + job_.choices_per_prompt - 1; other > index; --other) ready_.push_front(other);
  }
  try {
    if (choice.outcome == nullptr) relay(index, choice, update);
    if (just_prefilled || update.summary) submit_ready();
  } catch (const std::exception&) {
    fail(current_api_error());
  }
  if (!update.summary) return;
  record(choice, *update.summary);
  running_.erase(index);
}

void Generation::relay(int index, Choice& choice, const Update& update) {
  choice.writer->score(update.prompt_scores);
  std::string events;
  if (!choice.stopped()) {
    ReplyParser& parser = choice.prepared.parser;
    const int before = parser.tokens_read();
    std::vector<ReplyEvent> parsed = parser.push(update.tokens);
    if (shared_.score_prompt) choice.writer->score(std::span(update.tokens).first(parser.tokens_read() - before));
    events = write(choice, std::move(parsed));
    if (choice.stopped()) generator_.cancel(choice.id);
  }
  if (update.summary) events += finish(index, choice, *update.summary);
  over_ = ready_.empty() && update.summary && unfinished() == 0;
  if (!over_) return caller_.exchange->stream(events);
  if (job_.stream) return caller_.exchange->end_stream(events);
  caller_.exchange->send({.body = std::move(events)});
}

std::string Generation::write(const Choice& choice, std::vector<ReplyEvent> events) const {
  if (job_.hides_reasoning)
    std::erase_if(events, [](const ReplyEvent& event) { return event.kind == ReplyEvent::Kind::Reasoning; });
  return choice.writer->add(events);
}

std::string Generation::finish(int index, Choice& choice, const Summary& summary) {
  ReplyParser& parser = choice.prepared.parser;
  if (!choice.stopped() && summary.reason == FinishReason::Failed) throw std::runtime_error(summary.error);
  if (!choice.stopped() && summary.reason == FinishReason::Cancelled) throw ApiError(503, "the engine has stopped");
  std::string events = write(choice, parser.finish(summary.reason));
  if (job_.keeps_stop_string && parser.end() == ReplyEnd::StopString) {
    events += write(choice, {{.text = parser.stop_string()}});
  }
  events += choice.writer->finish({.end = parser.end(),
                                   .stop_string = parser.stop_string(),
                                   .output_tokens = parser.tokens_read(),
                                   .reasoning_tokens = parser.reasoning_tokens(),
                                   .seed = seed_of(index),
                                   .summary = summary,
                                   .warnings = choice.prepared.notes});
  choice.outcome = openai_finish_reason(parser.end());
  return events;
}

void Generation::abandon(const char* outcome) {
  over_ = true;
  for (auto& [index, choice] : running_) {
    if (choice.outcome != nullptr) continue;
    choice.outcome = outcome;
    generator_.cancel(choice.id);
  }
}

void Generation::fail(const ApiError& error) {
  if (over_) return;
  abandon("failed");
  if (!job_.stream) return caller_.send_error(error);
  spdlog::warn("{}: the stream failed with status {}: {}", caller_.label, error.status, error.what());
  caller_.exchange->end_stream(running_.begin()->second.writer->fail(error));
}

void Generation::record(const Choice& choice, const Summary& summary) const {
  metrics_.observe_end(dialect_.name, choice.outcome, summary, seconds_since_arrival());
  const SpeculationReport& speculation = summary.speculation;
  const double rate = summary.decode_seconds > 0 ? (summary.generated_tokens - 1) / summary.decode_seconds : 0;
  spdlog::info(
      "{}: request {}, {}; prompt of {} tokens ({} cached) in {:.2f} s; {} tokens at {:.0f}/s; {} of {} drafts "
      "accepted{}{}",
      caller_.label, choice.id, choice.outcome, summary.prompt_tokens, summary.cached_tokens, summary.prompt_seconds,
      summary.generated_tokens, rate, speculation.total.accepted, speculation.total.drafted,
      speculation.reason.empty() ? "" : ": ", speculation.reason);
}

double Generation::seconds_since_arrival() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - caller_.arrival).count();
}

}  // namespace outrider

#include "server/generation.h"

#include <spdlog/spdlog.h>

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
    : dialect_(dialect),
      job_(std::move(job)),
      caller_(std::move(caller)),
      generator_(generator),
      metrics_(metrics),
      seed_(job_.prepared.request.sampling.seed) {}

void Generation::start() {
  Exchange& exchange = *caller_.exchange;
  if (!exchange.is_open()) return;
  const auto prompt_tokens = static_cast<int>(job_.prepared.request.prompt.size());
  try {
    submit();
  } catch (const PromptTooLong&) {
    const ApiError error = dialect_.overflow(prompt_tokens, generator_.context_tokens());
    if (!job_.stream || !dialect_.overflow_in_stream) return caller_.send_error(error);
    exchange.stream(job_.writer->begin());
    return exchange.end_stream(job_.writer->fail(error));
  } catch (const std::exception&) {
    return caller_.send_error(current_api_error());
  }
  for (const std::string& note : job_.prepared.notes) spdlog::info("request {}: {}", id_, note);
  exchange.watch(weak_from_this());
  if (job_.stream) exchange.stream(job_.writer->begin());
}

void Generation::submit() {
  id_ = generator_.submit(std::move(job_.prepared.request), [self = shared_from_this()](Update update) {
    self->caller_.exchange->post([self, update = std::move(update)] { self->on_update(update); });
  });
}

void Generation::on_hang_up() {
  outcome_ = "cancelled";
  generator_.cancel(id_);
}

void Generation::on_silence() { caller_.exchange->stream(job_.writer->heartbeat()); }

void Generation::on_shutdown() { fail({503, "the server is shutting down"}); }

void Generation::on_update(const Update& update) {
  if (!update.tokens.empty() && !std::exchange(has_tokens_, true)) {
    metrics_.observe_first_token(seconds_since_arrival());
  }
  try {
    if (outcome_ == nullptr) relay(update);
  } catch (const std::exception&) {
    fail(current_api_error());
  }
  if (update.summary) record(*update.summary);
}

void Generation::relay(const Update& update) {
  ReplyParser& parser = job_.prepared.parser;
  job_.writer->score(update.prompt_scores);
  std::string events;
  if (!parser.stopped()) {
    events = write(parser.push(update.tokens));
    if (parser.stopped()) generator_.cancel(id_);
  }
  if (update.summary) return finish(*update.summary, std::move(events));
  caller_.exchange->stream(events);
}

std::string Generation::write(std::vector<ReplyEvent> events) const {
  if (job_.hides_reasoning)
    std::erase_if(events, [](const ReplyEvent& event) { return event.kind == ReplyEvent::Kind::Reasoning; });
  return job_.writer->add(events);
}

void Generation::finish(const Summary& summary, std::string events) {
  ReplyParser& parser = job_.prepared.parser;
  if (!parser.stopped() && summary.reason == FinishReason::Failed) throw std::runtime_error(summary.error);
  if (!parser.stopped() && summary.reason == FinishReason::Cancelled) throw ApiError(503, "the engine has stopped");
  events += write(parser.finish(summary.reason));
  if (job_.keeps_stop_string && parser.end() == ReplyEnd::StopString) events += write({{.text = parser.stop_string()}});
  events += job_.writer->finish({.end = parser.end(),
                                 .stop_string = parser.stop_string(),
                                 .output_tokens = parser.tokens_read(),
                                 .reasoning_tokens = parser.reasoning_tokens(),
                                 .seed = seed_,
                                 .summary = summary,
                                 .warnings = job_.prepared.notes});
  outcome_ = openai_finish_reason(parser.end());
  if (job_.stream) return caller_.exchange->end_stream(events);
  caller_.exchange->send({.body = std::move(events)});
}

void Generation::fail(const ApiError& error) {
  outcome_ = "failed";
  generator_.cancel(id_);
  if (job_.stream) return caller_.exchange->end_stream(job_.writer->fail(error));
  caller_.send_error(error);
}

void Generation::record(const Summary& summary) const {
  metrics_.observe_end(dialect_.name, outcome_, summary, seconds_since_arrival());
  const SpeculationReport& speculation = summary.speculation;
  const double rate = summary.decode_seconds > 0 ? (summary.generated_tokens - 1) / summary.decode_seconds : 0;
  spdlog::info(
      "request {}: {}, {}; prompt of {} tokens ({} cached) in {:.2f} s; {} tokens at {:.0f}/s; {} of {} drafts "
      "accepted{}{}",
      id_, dialect_.name, outcome_, summary.prompt_tokens, summary.cached_tokens, summary.prompt_seconds,
      summary.generated_tokens, rate, speculation.total.accepted, speculation.total.drafted,
      speculation.reason.empty() ? "" : ": ", speculation.reason);
}

double Generation::seconds_since_arrival() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - caller_.arrival).count();
}

}  // namespace outrider

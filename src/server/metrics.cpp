#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include "server/model_pool.h"

namespace outrider {
namespace {

using prometheus::Registry;

prometheus::Family<prometheus::Counter>& counters(Registry& registry, const std::string& name, const char* help) {
  return prometheus::BuildCounter().Name("outrider_" + name + "_total").Help(help).Register(registry);
}

prometheus::Histogram& histogram(Registry& registry, const std::string& name, const char* help) {
  const prometheus::Histogram::BucketBoundaries seconds{0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2,
                                                        0.5,    1,     2,     5,     10,   30,   60,   120, 300};
  return prometheus::BuildHistogram()
      .Name("outrider_" + name + "_seconds")
      .Help(help)
      .Register(registry)
      .Add({}, seconds);
}

void describe_engine(const EngineStats& engine, const prometheus::Labels& model, Registry& registry) {
  const auto with = [&](const std::string& name, const std::string& value) {
    prometheus::Labels labels = model;
    labels.emplace(name, value);
    return labels;
  };
  const auto gauge = [&](const std::string& name, const char* help, double value) {
    prometheus::BuildGauge().Name("outrider_" + name).Help(help).Register(registry).Add(model).Set(value);
  };
  const auto total = [&](const std::string& name, const char* help, double value) {
    counters(registry, name, help).Add(model).Increment(value);
  };
  gauge("requests_running", "Requests being read or decoded", engine.running);
  gauge("requests_waiting", "Requests in the queue", engine.waiting);
  gauge("cache_tokens_used", "Attention cache in use, in tokens", engine.cache_tokens_used);
  gauge("cache_tokens", "Size of the attention cache, in tokens", engine.cache_tokens);
  gauge("cache_usage_ratio", "Share of the attention cache that requests hold, from 0 to 1",
        engine.cache_tokens > 0 ? static_cast<double>(engine.cache_tokens_used) / engine.cache_tokens : 0);
  gauge("experts_kept", "Offloaded experts that the GPU has now", engine.experts_kept);
  total("prompt_tokens", "Tokens of prompts", engine.prompt_tokens);
  total("cached_tokens", "Tokens of prompts taken from the prefix cache", engine.cached_tokens);
  total("generated_tokens", "Tokens generated", engine.generated_tokens);
  total("rounds", "Decoding rounds", engine.rounds);
  total("draft_seconds", "Time spent drafting", engine.draft_seconds);
  total("verify_seconds", "Time spent verifying", engine.verify_seconds);
  total("pauses", "Requests moved to host memory because the cache was full", engine.pauses);
  total("images_decoded", "Image files decoded", engine.images_decoded);
  total("images_encoded", "Images that the vision tower encoded", engine.images_encoded);
  total("expert_hits", "Experts of host memory that decoding found on the GPU", engine.expert_hits);
  total("expert_misses", "Experts of host memory that decoding did not find there", engine.expert_misses);
  total("experts_on_cpu", "Of those, the ones that the CPU computed", engine.experts_on_cpu);

  auto& drafted = counters(registry, "drafted_tokens", "Drafts that the model verified");
  auto& accepted = counters(registry, "accepted_tokens", "Drafts that the model accepted");
  for (const auto& [drafter, counts] : engine.by_drafter) {
    drafted.Add(with("drafter", drafter)).Increment(counts.drafted);
    accepted.Add(with("drafter", drafter)).Increment(counts.accepted);
  }
  auto& choices = counters(registry, "planner_choices", "How often a request verified this many drafts in a round");
  for (std::size_t drafts = 0; drafts < engine.rounds_by_depth.size(); ++drafts) {
    choices.Add(with("drafts", std::to_string(drafts))).Increment(engine.rounds_by_depth[drafts]);
  }
  auto& rated =
      counters(registry, "rated_drafts", "Drafts whose fate is known, by the decile of their predicted chance");
  auto& expected = counters(registry, "rated_drafts_expected", "The sum of their chances");
  auto& right = counters(registry, "rated_drafts_right", "Those that were right");
  for (std::size_t i = 0; i < engine.calibration.size(); ++i) {
    const prometheus::Labels labels = with("decile", std::to_string(i));
    rated.Add(labels).Increment(engine.calibration[i].drafts);
    expected.Add(labels).Increment(engine.calibration[i].predicted);
    right.Add(labels).Increment(engine.calibration[i].accepted);
  }
}

}  // namespace

struct Metrics::Series {
  Registry registry;
  prometheus::Family<prometheus::Counter>& requests = counters(registry, "requests", "Generations, by how they ended");
  prometheus::Family<prometheus::Counter>& errors = counters(registry, "http_errors", "Error responses, by status");
  prometheus::Histogram& queue = histogram(registry, "queue", "Time in the queue");
  prometheus::Histogram& first_token = histogram(registry, "time_to_first_token", "From arrival to the first token");
  prometheus::Histogram& per_token = histogram(registry, "time_per_token", "A request's mean time between tokens");
  prometheus::Histogram& whole = histogram(registry, "request_duration", "From arrival to the last token");
};

Metrics::Metrics() : series_(std::make_unique<Series>()) {}
Metrics::~Metrics() = default;

void Metrics::count_error(int status) { series_->errors.Add({{"status", std::to_string(status)}}).Increment(); }

void Metrics::observe_first_token(double seconds) { series_->first_token.Observe(seconds); }

void Metrics::observe_end(const std::string& api, const std::string& outcome, const Summary& summary, double seconds) {
  series_->requests.Add({{"api", api}, {"outcome", outcome}}).Increment();
  series_->queue.Observe(summary.queue_seconds);
  series_->whole.Observe(seconds);
  if (summary.generated_tokens > 1) series_->per_token.Observe(summary.decode_seconds / (summary.generated_tokens - 1));
}

std::string Metrics::report(const std::vector<ModelStatus>& models) const {
  // The engine keeps its own totals, so they are copied into series that last for one report.
  Registry snapshot;
  auto& loaded =
      prometheus::BuildGauge().Name("outrider_model_loaded").Help("Whether a model is loaded").Register(snapshot);
  auto& loads = counters(snapshot, "model_loads", "How often a model was loaded");
  for (const ModelStatus& model : models) {
    const prometheus::Labels name{{"model", model.name}};
    loaded.Add(name).Set(model.engine ? 1 : 0);
    loads.Add(name).Increment(model.loads);
    if (model.engine) describe_engine(*model.engine, models.size() > 1 ? name : prometheus::Labels(), snapshot);
  }
  const prometheus::TextSerializer serializer;
  return serializer.Serialize(snapshot.Collect()) + serializer.Serialize(series_->registry.Collect());
}

}  // namespace outrider

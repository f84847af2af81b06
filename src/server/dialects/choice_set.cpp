#include "server/dialects/choice_set.h"

#include <algorithm>
#include <utility>

namespace outrider {
namespace {

void add(DraftCounts& sum, const DraftCounts& counts) {
  sum.drafted += counts.drafted;
  sum.accepted += counts.accepted;
}

void add(SpeculationReport& sum, const SpeculationReport& report) {
  sum.rounds += report.rounds;
  sum.undraftable += report.undraftable;
  add(sum.total, report.total);
  sum.by_position.resize(std::max(sum.by_position.size(), report.by_position.size()));
  for (std::size_t i = 0; i < report.by_position.size(); ++i) add(sum.by_position[i], report.by_position[i]);
  for (const auto& entry : report.by_drafter) {
    const auto known = std::ranges::find(sum.by_drafter, entry.first, &std::pair<std::string, DraftCounts>::first);
    known == sum.by_drafter.end() ? sum.by_drafter.push_back(entry) : add(known->second, entry.second);
  }
  if (sum.reason.empty()) sum.reason = report.reason;
}

Json usage(const Outcome& outcome) {
  return {{"prompt_tokens", outcome.summary.prompt_tokens},
          {"completion_tokens", outcome.output_tokens},
          {"total_tokens", outcome.summary.prompt_tokens + outcome.output_tokens},
          {"prompt_tokens_details", {{"cached_tokens", outcome.summary.cached_tokens}}},
          {"completion_tokens_details", {{"reasoning_tokens", outcome.reasoning_tokens}}}};
}

}  // namespace

ChoiceSet::ChoiceSet(const Field& body, const Job& job, std::string model, std::string id, std::string object)
    : stream_(job.stream),
      usage_apart_(body["stream_options"]["include_usage"].flag_or(false) && stream_),
      choices_per_prompt_(job.choices_per_prompt),
      choices_(job.prompts * job.choices_per_prompt),
      model_(std::move(model)),
      id_(std::move(id)),
      object_(std::move(object)) {}

Json ChoiceSet::envelope(Json choices) const {
  return {{"id", id_}, {"object", object_}, {"created", created_}, {"model", model_}, {"choices", std::move(choices)}};
}

// As at OpenAI, a prompt counts once however many choices it has.
void ChoiceSet::count(int index, const Outcome& outcome) {
  Summary& sum = total_.summary;
  if (index % choices_per_prompt_ == 0) {
    total_.seed = outcome.seed;
    sum.prompt_tokens += outcome.summary.prompt_tokens;
    sum.cached_tokens += outcome.summary.cached_tokens;
    sum.prompt_seconds += outcome.summary.prompt_seconds;
    sum.queue_seconds += outcome.summary.queue_seconds;
  }
  ++total_.choices;
  total_.output_tokens += outcome.output_tokens;
  total_.reasoning_tokens += outcome.reasoning_tokens;
  sum.generated_tokens += outcome.summary.generated_tokens;
  sum.decode_seconds += outcome.summary.decode_seconds;
  add(sum.speculation, outcome.summary.speculation);
  for (const std::string& warning : outcome.warnings) {
    if (std::ranges::count(total_.warnings, warning) == 0) total_.warnings.push_back(warning);
  }
}

std::string ChoiceSet::finish(Json choice, const Outcome& outcome) {
  const int index = choice["index"];
  count(index, outcome);
  choice["finish_reason"] = openai_finish_reason(outcome.end);
  if (choices_ > 1) choice["seed"] = outcome.seed;
  finished_[stream_ ? 0 : index] = std::move(choice);
  if (total_.choices < choices_) return stream_ ? data_event(envelope(finished_)) : "";

  Json reply = envelope(std::move(finished_));
  add_diagnostics(reply, total_);
  Json apart = envelope(Json::array());
  (usage_apart_ ? apart : reply)["usage"] = usage(total_);
  if (!stream_) return dump(reply);
  return data_event(reply) + (usage_apart_ ? data_event(apart) : "") + "data: [DONE]\n\n";
}

}  // namespace outrider

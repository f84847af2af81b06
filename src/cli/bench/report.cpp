#include "cli/bench/report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "cli/table.h"

namespace outrider::cli {
namespace {

using Json = nlohmann::ordered_json;

std::string prefill_table(const std::vector<PrefillRow>& prefill) {
  std::vector<Row> rows{{"prefill", "arm", "tok/s", "spread"}};
  for (const auto& [tokens, arm, speed] : prefill) {
    rows.push_back({std::to_string(tokens), arm, fmt::format("{:.1f}", speed.median), percent(speed.relative())});
  }
  return table(rows, "><>>");
}

Row decode_row(const DecodeCase& measured, const ArmResult& arm) {
  const auto& [drafted, accepted] = arm.drafts;
  return {measured.workload,
          std::to_string(measured.context),
          std::to_string(measured.requests),
          arm.name,
          arm.pace ? fmt::format("{:.1f}", arm.pace->tokens_per_second) : "",
          arm.pace ? percent(arm.tokens_per_second.relative()) : "",
          arm.pace ? fmt::format("{:.2f}", arm.pace->tokens_per_round) : "",
          arm.pace ? fmt::format("{:.2f}", 1000 * arm.pace->seconds_per_round) : "",
          drafted > 0 ? percent(static_cast<double>(accepted) / drafted) : "",
          arm.gain
              ? fmt::format("{:.2f} = {:.2f} x {:.2f}", arm.gain->total, arm.gain->from_tokens, arm.gain->from_time)
              : "",
          fmt::format("{}", fmt::join(flags_of(arm), "; "))};
}

std::string decode_table(const std::vector<DecodeCase>& decode) {
  std::vector<Row> rows{{"decode", "context", "requests", "arm", "tok/s", "spread", "tok/round", "ms/round", "accepted",
                         "gain = tokens x time", "flags"}};
  bool same_text = true;
  for (const DecodeCase& measured : decode) {
    for (const ArmResult& arm : measured.arms) {
      rows.push_back(decode_row(measured, arm));
      same_text = same_text && arm.same_text;
    }
  }
  return table(rows, "<>><>>>>><<") + (same_text ? "\nThe text was identical in every arm and run.\n" : "");
}

Json to_json(const Spread& spread) { return {{"median", spread.median}, {"min", spread.least}, {"max", spread.most}}; }

Json to_json(const DecodeCase& measured, const ArmResult& arm) {
  return {
      {"workload", measured.workload},
      {"context", measured.context},
      {"requests", measured.requests},
      {"arm", arm.name},
      {"tokens_per_second", arm.pace ? to_json(arm.tokens_per_second) : Json()},
      {"tokens_per_round", arm.pace ? Json(arm.pace->tokens_per_round) : Json()},
      {"ms_per_round", arm.pace ? Json(1000 * arm.pace->seconds_per_round) : Json()},
      {"drafted", arm.drafts.drafted},
      {"accepted", arm.drafts.accepted},
      {"gain", arm.gain
                   ? Json{{"total", arm.gain->total}, {"tokens", arm.gain->from_tokens}, {"time", arm.gain->from_time}}
                   : Json()},
      {"same_text", arm.same_text},
      {"flags", flags_of(arm)},
  };
}

}  // namespace

std::vector<std::string> flags_of(const ArmResult& arm) {
  std::vector<std::string> flags;
  if (!arm.same_text) flags.emplace_back("text differs");
  if (arm.nothing_accepted) flags.emplace_back("nothing accepted");
  if (arm.loops) flags.emplace_back("text loops");
  if (!arm.pace) flags.emplace_back("too short to time");
  return flags;
}

std::string as_tables(const BenchReport& report) {
  return fmt::format("{} on {}, median of {}\n{}{}", report.model, report.device, report.repeat,
                     report.prefill.empty() ? "" : prefill_table(report.prefill),
                     report.decode.empty() ? "" : decode_table(report.decode));
}

std::string as_json(const BenchReport& report) {
  Json json{{"model", report.model},
            {"device", report.device},
            {"repeat", report.repeat},
            {"prefill", Json::array()},
            {"decode", Json::array()}};
  for (const auto& [tokens, arm, speed] : report.prefill) {
    json["prefill"].push_back({{"tokens", tokens}, {"arm", arm}, {"tokens_per_second", to_json(speed)}});
  }
  for (const DecodeCase& measured : report.decode) {
    for (const ArmResult& arm : measured.arms) json["decode"].push_back(to_json(measured, arm));
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace outrider::cli

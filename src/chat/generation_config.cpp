#include "chat/generation_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "chat/jinja/strings.h"
#include "formats/json_file.h"
#include "model/checkpoint/checkpoint.h"

namespace outrider {
namespace {

using Json = nlohmann::json;

// Settings that are not implemented, each with the value that does nothing.
constexpr const char* kUnsupported = R"({
  "constraints": [], "dola_layers": null, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1,
  "epsilon_cutoff": 0, "eta_cutoff": 0, "exponential_decay_length_penalty": null, "force_words_ids": [],
  "forced_bos_token_id": null, "forced_eos_token_id": null, "guidance_scale": 1, "max_time": null, "mirostat": 0,
  "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0, "skip_special_tokens": true, "token_healing": false,
  "top_h": null, "typical_p": 1, "watermarking_config": null, "xtc_probability": 0})";

// A GGUF's keys, under the names that generation_config.json has for them.
Json gguf_settings(const Gguf& file) {
  const std::string prefix = "general.sampling.";
  Json settings = Json::object();
  for (const std::string key :
       {"temp", "top_k", "top_p", "min_p", "penalty_repeat", "penalty_last_n", "xtc_probability", "mirostat"}) {
    const std::string name = key == "temp" ? "temperature" : key == "penalty_repeat" ? "repetition_penalty" : key;
    if (const std::optional<double> value = file.number(prefix + key)) settings[name] = *value;
  }
  if (const auto sequence = file.string(prefix + "sequence"); sequence && !sequence->empty()) {
    settings["sequence"] = jinja::split(*sequence, ";");
  }
  return settings;
}

class ConfigReader {
 public:
  ConfigReader(std::filesystem::path path, Json settings, int vocabulary)
      : path_(std::move(path)), settings_(std::move(settings)), vocabulary_(vocabulary) {}

  GenerationConfig read(Sampling& sampling) {
    read_sampling(sampling);
    read_bias(sampling);
    const auto cap = [&](const char* key) { return count(key).value_or(0) > 0 ? count(key) : std::nullopt; };
    config_.max_tokens = cap("max_new_tokens");
    config_.max_length = cap("max_length");
    config_.min_length = count("min_length").value_or(0);
    config_.stop = list<std::string>("stop_strings");
    TokenRules& rules = config_.token_rules;
    rules.min_tokens = count("min_new_tokens");
    rules.no_repeat_ngram = count("no_repeat_ngram_size");
    rules.banned_first = list<TokenId>("begin_suppress_tokens");
    rules.banned = list<std::vector<TokenId>>("bad_words_ids");
    for (const TokenId token : list<TokenId>("suppress_tokens")) rules.banned.push_back({token});
    const Json neutral = Json::parse(kUnsupported);
    for (const auto& [key, value] : neutral.items()) {
      if (!settings_[key].is_null() && settings_[key] != value) leave_out(key);
    }
    return std::move(config_);
  }

 private:
  template <typename T>
  std::optional<T> get(const char* key) {
    try {
      return settings_[key].is_null() ? std::nullopt : std::optional(settings_[key].get<T>());
    } catch (const Json::exception&) {
      throw FileError(path_, fmt::format("key {} holds the wrong kind of value", key));
    }
  }

  template <typename T>
  std::vector<T> list(const char* key) {
    if (settings_[key].is_string()) settings_[key] = Json::array({settings_[key]});
    return get<std::vector<T>>(key).value_or(std::vector<T>());
  }

  // Some write -1 for no limit, which becomes 0.
  std::optional<int> count(const char* key) {
    const std::optional<double> value = get<double>(key);
    if (!value) return std::nullopt;
    return *value > 0 ? static_cast<int>(std::min<double>(*value, kNoCap)) : 0;
  }

  void leave_out(std::string_view key) {
    config_.notes.push_back(fmt::format("the model's own setting {} is not supported, and is not applied", key));
  }

  void read_sampling(Sampling& sampling) {
    for (const auto& [key, value] : {std::pair{"temperature", &sampling.temperature},
                                     {"top_p", &sampling.top_p},
                                     {"min_p", &sampling.min_p},
                                     {"presence_penalty", &sampling.presence_penalty},
                                     {"frequency_penalty", &sampling.frequency_penalty},
                                     {"repetition_penalty", &sampling.repetition_penalty}}) {
      *value = get<float>(key).value_or(*value);
    }
    sampling.top_k = count("top_k").value_or(sampling.top_k);
    if (!get<bool>("do_sample").value_or(true)) sampling.temperature = 0;
    const std::vector<std::string> sequence = list<std::string>("sequence");
    if (!sequence.empty() && !keep_samplers(sequence, sampling)) leave_out("general.sampling.sequence");
    const double window = get<double>("penalty_last_n").value_or(-1);
    if (window == 0) turn_off_penalties(sampling);
    if (window > 0 && has_penalties(sampling)) leave_out("general.sampling.penalty_last_n");
  }

  void read_bias(Sampling& sampling) {
    bool whole = !settings_["sequence_bias"].is_object();
    if (whole) {
      for (const auto& [tokens, bias] : list<std::pair<std::vector<TokenId>, float>>("sequence_bias")) {
        const bool single = tokens.size() == 1 && tokens[0] >= 0 && tokens[0] < vocabulary_;
        if (single) sampling.logit_bias.emplace_back(tokens[0], bias);
        whole = whole && single;
      }
    }
    if (!whole) leave_out("sequence_bias, other than of single tokens,");
  }

  std::filesystem::path path_;
  Json settings_;
  int vocabulary_;
  GenerationConfig config_;
};

// llama.cpp's letter for a sampler of the engine's, or 0.
char sampler_letter(std::string name) {
  std::erase_if(name, [](char c) { return c == '_' || c == '-'; });
  if (name == "e" || name == "penalties") return 'e';
  if (name == "k" || name == "topk") return 'k';
  if (name == "p" || name == "topp" || name == "nucleus") return 'p';
  if (name == "m" || name == "minp") return 'm';
  return name == "t" || name == "temp" || name == "temperature" ? 't' : 0;
}

}  // namespace

GenerationConfig read_generation_config(const Checkpoint& checkpoint, Sampling& sampling) {
  const int vocabulary = checkpoint.config().vocabulary;
  if (const Gguf* file = checkpoint.gguf()) {
    return ConfigReader(checkpoint.path(), gguf_settings(*file), vocabulary).read(sampling);
  }
  const std::filesystem::path path = checkpoint.path() / "generation_config.json";
  if (!std::filesystem::exists(path)) return {};
  return ConfigReader(path, read_json(path), vocabulary).read(sampling);
}

bool keep_samplers(std::span<const std::string> names, Sampling& sampling) {
  std::string letters;
  for (const std::string& name : names) {
    if (const char letter = sampler_letter(name)) letters += letter;
  }
  const auto has = [&](char letter) { return letters.find(letter) != std::string::npos; };
  const auto follows = [&](std::string order) {
    std::erase_if(order, [&](char letter) { return !has(letter); });
    return order == letters;
  };
  if (!follows("ekpmt") && !follows("etkpm")) return false;
  if (!has('e')) turn_off_penalties(sampling);
  if (!has('k')) sampling.top_k = 0;
  if (!has('p')) sampling.top_p = 1;
  if (!has('m')) sampling.min_p = 0;
  if (!has('t')) sampling.temperature = 1;
  return true;
}

bool has_penalties(const Sampling& sampling) {
  return sampling.presence_penalty != 0 || sampling.frequency_penalty != 0 || sampling.repetition_penalty != 1;
}

void turn_off_penalties(Sampling& sampling) {
  sampling.presence_penalty = sampling.frequency_penalty = 0;
  sampling.repetition_penalty = 1;
}

}  // namespace outrider

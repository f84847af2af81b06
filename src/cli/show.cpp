#include "cli/show.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <stdexcept>
#include <string>

#include "chat/chat_format.h"
#include "cli/check/subject.h"
#include "cli/console.h"
#include "cli/downloads.h"
#include "engine/startup/memory_plan.h"
#include "formats/codecs.h"
#include "formats/hub/remove.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/tensor_table.h"

namespace outrider::cli {
namespace {

namespace fs = std::filesystem;

fs::path find_here(const std::string& model) {
  if (fs::exists(model) || fs::is_directory(model.substr(0, model.rfind(':')))) return fetch_model(model).path;
  if (model.ends_with(".gguf") && model.find(':') == std::string::npos)
    throw std::runtime_error(model + ": no such file");
  const hub::CachedModel found = hub::find_downloaded(model);
  if (found.path.empty()) throw std::runtime_error(found.name + " is only partly downloaded; pull it again to resume");
  return found.path;
}

std::string line(std::string_view subject, std::string_view finding) {
  return fmt::format("{:<16}{}\n", subject, one_line(finding));
}

std::string describe_model(const Checkpoint& checkpoint, const ChatFormat& chat) {
  const ModelConfig& config = checkpoint.config();
  const Sampling& sampling = chat.settings().sampling;
  const auto attention_layers = std::ranges::count(config.layers, Mixer::Attention);
  std::string text =
      line("architecture", fmt::format("{}, width {}, {} layers of attention and {} of DeltaNet", config.architecture,
                                       config.width, attention_layers, std::ssize(config.layers) - attention_layers));
  text +=
      line("experts", config.experts == 0 ? "none" : fmt::format("{} of {}", config.active_experts, config.experts));
  if (config.streams.count > 0) {
    const IndexerConfig& indexer = config.indexer;
    text += line("residual", fmt::format("{} streams, mixed at rank {}", config.streams.count, config.streams.rank));
    text += line("attention", fmt::format("sparse: {} tokens in blocks of {}, chosen by {} heads of {}", indexer.budget,
                                          indexer.block, indexer.heads, indexer.head_size));
  }
  if (config.ngram.layer >= 0) {
    const RowTable table = TensorTable(checkpoint).ngram_table(config.ngram.layer);
    text += line("n-gram table", fmt::format("{} rows of {} in {}, {}; it stays in its files", table.rows(),
                                             table.columns(), type_name(table.type()), format_bytes(table.bytes())));
  }
  text += line("weights", weights_text(checkpoint));
  text += line("context", fmt::format("{} tokens", config.context));
  text += line("vocabulary", fmt::format("{} tokens", chat.tokenizer().size()));
  text += line("MTP", config.has_mtp ? "yes" : "no: " + checkpoint.why_no_mtp());
  text += line("chat template", chat.settings().chat_template.empty() ? "none" : "yes; --template prints it");
  text += line("sampling", fmt::format("temperature {:g}, top-k {}, top-p {:g}, min-p {:g}", sampling.temperature,
                                       sampling.top_k, sampling.top_p, sampling.min_p));
  for (const std::string& remark : checkpoint.notes()) text += line("note", remark);
  return text;
}

}  // namespace

void show(const Arguments& arguments) {
  const fs::path path = find_here(arguments.model);
  const Checkpoint checkpoint(path);
  if (!arguments.only_template) {
    return print(stdout, line("path", path.native()) + describe_model(checkpoint, ChatFormat(checkpoint)));
  }
  // Without ChatFormat, since the usual reason to ask is a template that needs mending.
  const std::string text = read_chat_settings(checkpoint, read_tokenizer(checkpoint)).chat_template;
  if (text.empty()) throw std::runtime_error("this model has no chat template");
  print(stdout, text.ends_with('\n') ? text : text + "\n");
}

}  // namespace outrider::cli

#include "formats/companions.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <tuple>
#include <utility>

namespace outrider {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::pair<std::string_view, Companion>, 6> kMarks{{{"mmproj", Companion::Other},
                                                                        {"dflash", Companion::BlockDraft},
                                                                        {"dspark", Companion::BlockDraft},
                                                                        {"eagle3", Companion::Other},
                                                                        {"mtp", Companion::Mtp},
                                                                        {"imatrix", Companion::Other}}};

std::string lower(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(), [](unsigned char c) { return std::tolower(c); });
  return result;
}

std::string_view name_of(std::string_view file) { return file.substr(file.rfind('/') + 1); }
// With its last slash.
std::string_view folder_of(std::string_view file) { return file.substr(0, file.rfind('/') + 1); }
std::string_view parent_of(std::string_view folder) { return folder_of(folder.substr(0, folder.size() - 1)); }

bool is_gguf(std::string_view file) { return file.ends_with(".gguf") && !name_of(file).starts_with('.'); }

bool is_mmproj(std::string_view file) { return lower(name_of(file)).find("mmproj") != std::string::npos; }

// In lower case, without the extension.
std::vector<std::string> words_of(std::string_view name) {
  if (name.ends_with(".gguf")) name.remove_suffix(5);
  std::vector<std::string> words(1);
  for (const char c : lower(name)) {
    if (std::string_view("-_. /").find(c) == std::string_view::npos) {
      words.back() += c;
    } else {
      words.emplace_back();
    }
  }
  std::erase(words, "");
  return words;
}

// A draft's version follows its mark, as in DFlash2.
bool is_mark(std::string_view word, std::string_view mark) {
  return word.starts_with(mark) && word.find_first_not_of("0123456789", mark.size()) == std::string_view::npos;
}

// The bits of a weight type that starts with this word, such as q4, iq2 or bf16; 0 for any other word.
int bits_of(const std::string& word) {
  constexpr std::array<std::string_view, 9> kFamilies{"q", "iq", "tq", "f", "bf", "fp", "nvfp", "mxfp", "pq"};
  const std::size_t digit = word.find_first_of("123456789");
  if (digit == std::string::npos || std::ranges::count(kFamilies, word.substr(0, digit)) == 0) return 0;
  return word.size() - digit > 2 ? 0 : static_cast<int>(std::strtol(&word[digit], nullptr, 10));
}

// A file's name, as the model that it belongs to and the type that follows.
struct Name {
  std::vector<std::string> model;
  std::vector<std::string> type;
  int bits = 0;
  bool is_shared = false;  // an MTP file without its own embedding and LM head, which are never read

  explicit Name(std::string_view file) {
    for (std::string& word : words_of(name_of(file))) {
      if (word == "shared" && companion_mark(file).kind == Companion::Mtp) {
        is_shared = true;
        continue;
      }
      if (word == "mtp" || word == "ud" || word == "mmproj" || (word == "model" && is_mmproj(file))) continue;
      if (bits == 0) bits = bits_of(word);
      (bits == 0 ? model : type).push_back(std::move(word));
    }
  }

  // How many words the two models' names start with, less those of this one that follow.
  [[nodiscard]] int likeness(const Name& other) const {
    const auto shared = std::ranges::mismatch(model, other.model).in1 - model.begin();
    return static_cast<int>(2 * shared - std::ssize(model));
  }
  [[nodiscard]] bool goes_with(const Name& other) const { return likeness(other) == std::ssize(model); }
};

void add_gguf_files(const fs::path& root, const fs::path& folder, bool with_subfolders,
                    std::vector<std::string>& files) {
  std::error_code unreadable;
  for (fs::directory_iterator entry(root / folder, unreadable), end; entry != end; entry.increment(unreadable)) {
    const fs::path name = entry->path().filename();
    std::error_code broken;
    if (is_gguf(name.native()) && entry->is_regular_file(broken)) {
      files.push_back(folder / name);
    } else if ((with_subfolders || (folder.empty() && lower(name.native()) == "mtp")) && entry->is_directory(broken)) {
      add_gguf_files(root, folder / name, false, files);
    }
  }
}

using Ranked = std::vector<std::tuple<int, bool, bool, int, std::string>>;

std::vector<std::string> in_order(Ranked& ranked) {
  std::ranges::sort(ranked);
  std::vector<std::string> found(ranked.size());
  std::ranges::transform(ranked, found.begin(), [](const auto& entry) { return std::get<std::string>(entry); });
  return found;
}

std::vector<fs::path> find_on_disk(const fs::path& model,
                                   std::vector<std::string> (*find)(std::span<const std::string>, std::string_view)) {
  const fs::path whole = fs::absolute(model).lexically_normal();
  const fs::path home = whole.parent_path().filename();
  const fs::path root = whole.parent_path().parent_path();
  std::vector<std::string> files;
  add_gguf_files(root, home, true, files);
  if (!home.empty()) add_gguf_files(root, "", false, files);
  std::ranges::sort(files);
  files.erase(std::ranges::unique(files).begin(), files.end());
  std::vector<fs::path> found;
  for (const std::string& file : find(files, (home / whole.filename()).native())) found.push_back(root / file);
  return found;
}

}  // namespace

CompanionMark companion_mark(std::string_view file) {
  const std::vector<std::string> words = words_of(name_of(file));
  if (words.empty()) return {};
  if (is_mmproj(file) || words.front().starts_with("imatrix")) {
    return {.kind = Companion::Other, .is_certain = true};
  }
  for (const auto& [mark, kind] : kMarks) {
    if (is_mark(words.front(), mark)) return {.kind = kind, .is_certain = true};
  }
  const std::string folder = lower(name_of(folder_of(file).substr(0, folder_of(file).size() - 1)));
  for (const auto& [mark, kind] : kMarks) {
    const auto marks = [mark](const std::string& word) { return is_mark(word, mark); };
    if (marks(folder) || std::ranges::any_of(words, marks)) return {.kind = kind};
  }
  return {};
}

std::vector<std::string> mtp_companions(std::span<const std::string> files, std::string_view model) {
  std::vector<std::string_view> models;
  for (const std::string& file : files) {
    if (is_gguf(file) && companion_mark(file).kind == Companion::None) models.emplace_back(file);
  }
  const Name wanted(model);
  const std::string_view home = folder_of(model);
  // Ordered by how well the name fits, and then by how near the type is.
  Ranked ranked;
  for (const std::string& file : files) {
    const CompanionMark mark = companion_mark(file);
    if (!is_gguf(file) || file == model || mark.kind != Companion::Mtp) continue;
    const Name name(file);
    const std::string_view folder = folder_of(file);
    const auto is_there = [&](std::string_view other) { return folder_of(other) == folder; };
    const bool is_below = parent_of(folder) == home && std::ranges::none_of(models, is_there);
    const bool is_above = folder == parent_of(home) || lower(folder) == lower(parent_of(home)) + "mtp/";
    if (folder != home && !is_below && !(is_above && name.goes_with(wanted))) continue;
    const int likeness = name.likeness(wanted);
    if (std::ranges::any_of(models, [&](std::string_view other) { return name.likeness(Name(other)) > likeness; })) {
      continue;
    }
    ranked.emplace_back(-likeness, !mark.is_certain, name.type != wanted.type,
                        (2 * std::abs(name.bits - wanted.bits)) + (name.is_shared ? 0 : 1), file);
  }
  return in_order(ranked);
}

std::vector<fs::path> mtp_companions(const fs::path& model) { return find_on_disk(model, mtp_companions); }

std::vector<std::string> tower_companions(std::span<const std::string> files, std::string_view model) {
  const Name wanted(model);
  const std::string_view home = folder_of(model);
  const bool looks_up = Name(home.substr(0, home.size() - 1)).bits > 0;
  // Ordered by how well the name fits. Towers are published in 16 bits, so those files are the smallest exact ones.
  Ranked ranked;
  for (const std::string& file : files) {
    const std::string_view folder = folder_of(file);
    if (!is_gguf(file) || !is_mmproj(file) || (folder != home && !(looks_up && folder == parent_of(home)))) continue;
    const Name name(file);
    const int likeness = name.likeness(wanted);
    const auto fits_better = [&](const std::string& other) {
      return is_gguf(other) && companion_mark(other).kind == Companion::None && name.likeness(Name(other)) > likeness;
    };
    if (std::ranges::any_of(files, fits_better)) continue;
    ranked.emplace_back(-likeness, folder != home, name.bits != 16, -name.bits, file);
  }
  return in_order(ranked);
}

std::vector<fs::path> tower_companions(const fs::path& model) { return find_on_disk(model, tower_companions); }

bool is_side_file(std::string_view file) {
  constexpr std::array<std::string_view, 11> kSettings{
      "config.json",          "generation_config.json", "tokenizer_config.json",    "chat_template.jinja",
      "chat_template.json",   "tokenizer.json",         "quantization_config.json", "quantize_config.json",
      "hf_quant_config.json", "quant_config.json",      "adapter_config.json"};
  if (std::ranges::count(kSettings, file) > 0) return true;
  const std::string name = lower(file);
  const auto has = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  return !has("/") && name.ends_with(".json") && (has("hadamard") || has("rotation") || has("quarot"));
}

bool is_mtp_shard(std::string_view file) {
  return file.ends_with(".safetensors") && folder_of(file).empty() && std::ranges::count(words_of(file), "mtp") > 0;
}

std::vector<std::string> file_names(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code unreadable;
  for (fs::directory_iterator entry(folder, unreadable), end; entry != end; entry.increment(unreadable)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace outrider

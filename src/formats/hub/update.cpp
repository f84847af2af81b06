#include "formats/hub/update.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <vector>

#include "formats/companions.h"
#include "formats/gguf.h"
#include "formats/hub/stand_ins.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

// Up to this size, a file's header is not worth requests of its own.
constexpr std::uint64_t kSmallFileBytes = std::uint64_t{4} << 20;

// A file that does not open is left for the loader to refuse.
bool holds_mtp(const fs::path& model) {
  try {
    return std::ranges::any_of(Gguf(model).tensors(), [](const auto& tensor) {
      return tensor.first.starts_with("mtp.") || tensor.first.find(".nextn.") != std::string::npos;
    });
  } catch (const FileError&) {
    return false;
  }
}

}  // namespace

Update::Update(Client& client, Downloader& downloader, const HubName& name, const FetchOptions& options,
               const Reporter& reporter)
    : client_(client),
      downloader_(downloader),
      repo_(name.repo),
      options_(options),
      reporter_(reporter),
      model_(choose_files(client.paths(), name.selector, options.role, name.repo,
                          [&](const std::string& path) { return downloader.fetch(path); })),
      companion_(choose_companion()) {}

std::optional<std::string> Update::choose_companion() {
  if (model_.entry.empty() || options_.role == Role::Draft || companion_mark(model_.entry).is_certain) return {};
  std::uint64_t model_bytes = 0;
  for (const std::string& path : model_.weights) model_bytes += client_.file(path).size;
  std::vector<std::string> choices = mtp_companions(client_.paths(), model_.entry);
  // A name with MTP inside it may be a second whole model.
  std::erase_if(choices, [&](const std::string& path) {
    return !companion_mark(path).is_certain && client_.file(path).size > model_bytes / 2;
  });
  if (choices.empty()) return {};
  const auto cached =
      std::ranges::find_if(choices, [&](const auto& path) { return downloader_.find(path).has_value(); });
  return cached != choices.end() ? *cached : choices.front();
}

void Update::check_stand_ins() {
  std::map<std::string, fs::path> at_hand;
  for (const std::string& path : model_.settings) at_hand[path] = downloader_.fetch(path);
  for (const std::string& path : model_.weights) {
    if (client_.file(path).size <= kSmallFileBytes || downloader_.find(path)) at_hand[path] = downloader_.fetch(path);
  }
  std::optional<StandIns> stand_ins;
  try {
    stand_ins.emplace(repo_);
    for (const auto& [path, place] : at_hand) stand_ins->add_link(path, place);
    for (const std::string& path : model_.weights) {
      if (!at_hand.contains(path)) stand_ins->add_header(client_, client_.file(path));
    }
    for (const std::string& path : client_.paths()) {
      if (model_.entry.empty() && path.find('/') == std::string::npos) stand_ins->add_name(path);
    }
  } catch (const fs::filesystem_error& error) {
    reporter_.note(fmt::format("{} cannot be checked before its download: {}", repo_, error.what()));
    return;
  }
  // Whoever only downloads has not said what the files should be, and files with no header do not say either.
  const auto has_header = [&](const std::string& path) { return stand_ins->has_header(path); };
  if (options_.role == Role::Either && !std::ranges::all_of(model_.weights, has_header)) return;
  if (companion_ && !holds_mtp(stand_ins->folder() / model_.entry)) {
    with_companion([&] { stand_ins->add_header(client_, client_.file(*companion_)); });
  }
  stand_ins->run(options_.check, model_.entry);
}

void Update::with_companion(const std::function<void()>& step) {
  try {
    step();
  } catch (const std::runtime_error& error) {
    if (replaces_copy_) throw;
    reporter_.note(fmt::format("going on without the MTP weights in {}: {}", *companion_, error.what()));
    companion_.reset();
  }
}

void Update::place_tower() {
  if (!options_.tower || model_.entry.empty() || options_.role == Role::Draft) return;
  const std::vector<std::string> choices = tower_companions(client_.paths(), model_.entry);
  if (choices.empty() || companion_mark(model_.entry).is_certain) return;
  const auto cached =
      std::ranges::find_if(choices, [&](const auto& path) { return downloader_.find(path).has_value(); });
  const std::string& tower = cached != choices.end() ? *cached : choices.front();
  try {
    downloader_.place(tower);
  } catch (const std::runtime_error& error) {
    if (replaces_copy_) throw;
    reporter_.note(fmt::format("going on without the vision tower in {}: {}", tower, error.what()));
  }
}

ModelFiles Update::run(bool replaces_copy) {
  replaces_copy_ = replaces_copy;
  std::vector<std::string> missing;
  std::ranges::copy_if(model_.weights, std::back_inserter(missing),
                       [&](const std::string& path) { return !downloader_.find(path); });
  if (!missing.empty()) {
    downloader_.check_room(missing);
    if (options_.check) check_stand_ins();
  }
  // A snapshot gets an index or a configuration only after the weights that they promise.
  for (const std::string& path : model_.weights) downloader_.place(path);
  for (const std::string& path : model_.settings) downloader_.place(path);
  if (companion_ && !holds_mtp(downloader_.snapshot() / model_.entry)) {
    with_companion([&] { downloader_.place(*companion_); });
  }
  place_tower();
  return model_;
}

}  // namespace outrider::hub

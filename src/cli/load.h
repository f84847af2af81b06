#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "chat/chat_format.h"
#include "cli/arguments.h"
#include "engine/engine.h"
#include "formats/hub/resolve.h"

namespace outrider::cli {

struct RunningModel {
  std::string name;
  ChatFormat chat;
  std::unique_ptr<Engine> engine;
};

// Fetches the model, and the draft, whose path it puts in the options. Whatever would keep the engine from starting
// with these options is refused before the weights of either are downloaded. `rehash` is hub::FetchOptions's.
hub::LocalModel fetch_loadable(const std::string& model, EngineOptions& options, bool rehash = false,
                               const ChatOptions& chat = {});

// Throws whatever would keep the model from loading, and reads no weights.
void check_loadable(const std::filesystem::path& model, EngineOptions options, const ChatOptions& chat);

// Fetches a model or a draft, and prints its path. It may be meant for another machine, so only its files are checked.
void pull(const std::string& model, bool with_tower);

// Says what was loaded where, and what is off.
RunningModel load_model(const hub::LocalModel& local, EngineOptions options, const ChatOptions& chat_options);

}  // namespace outrider::cli

#pragma once

#include <memory>
#include <string>

#include "chat/chat_format.h"
#include "engine/engine.h"

namespace outrider::cli {

struct RunningModel {
  std::string name;
  ChatFormat chat;
  std::unique_ptr<Engine> engine;
};

// Fetches and loads, and says what was loaded where, and what is off.
RunningModel load_model(const std::string& model, EngineOptions options);

}  // namespace outrider::cli

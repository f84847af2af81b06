#pragma once

#include <string>

#include "chat/chat_format.h"
#include "cli/check/texts.h"
#include "engine/options.h"
#include "model/checkpoint/checkpoint.h"

namespace outrider::cli {

// A model's format, its size, and the tensors of each type.
std::string weights_text(const Checkpoint& checkpoint);

// The model that `outrider check` examines.
struct Subject {
  Subject(const std::filesystem::path& path, EngineOptions asked);

  // Whether it is so large, and so finely quantised, that it cannot be weak unless something is wrong. Only then is it
  // judged by what it knows.
  [[nodiscard]] bool must_be_capable() const;

  Checkpoint checkpoint;
  ChatFormat chat;
  EngineOptions options;
  CheckText text;
};

}  // namespace outrider::cli

#pragma once

#include <string>

#include "chat/chat_format.h"
#include "cli/check/texts.h"
#include "engine/options.h"
#include "model/checkpoint/checkpoint.h"

namespace outrider::cli {

// The model that `outrider check` examines.
struct Subject {
  Subject(const std::filesystem::path& path, EngineOptions asked);

  // Whether it is so large, and so finely quantised, that it cannot be weak unless something is wrong. Only then is it
  // judged by what it knows.
  [[nodiscard]] bool must_be_capable() const;
  // Its format, its size, and the tensors of each type.
  [[nodiscard]] std::string weights_text() const;

  Checkpoint checkpoint;
  ChatFormat chat;
  EngineOptions options;
  CheckText text;
};

}  // namespace outrider::cli

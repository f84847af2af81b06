#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "formats/hub/settings.h"

namespace outrider::hub {

struct HubName {
  Site site = Site::HuggingFace;
  std::string repo;  // owner/name
  std::string revision = "main";
  std::string selector;  // a GGUF file's quantisation tag, name or folder; may be empty

  // As a user would type it.
  [[nodiscard]] std::string text() const;
  bool operator==(const HubName&) const = default;
};

// Reads owner/name[@revision][:selector], an hf:// address, or the address of a repository or of a file in it, on
// huggingface.co, hf.co, Hugging Face's `endpoint` or ModelScope. Gives nothing for any other text.
std::optional<HubName> parse_hub_name(std::string_view text, std::string_view endpoint);

// Whether the path stays inside the folder that it is joined to.
bool is_contained_path(std::string_view path);

}  // namespace outrider::hub

// Jinja as transformers sets it up for chat templates: trim_blocks, lstrip_blocks, loop controls, its own tojson and
// raise_exception. A template can reach nothing but its variables.
//
// Limits: 1 MiB of source; blocks 64 deep and brackets about 50; values of 256 MiB, 128 deep; and work in proportion to
// the size of the variables. Whatever is not supported, or past a limit, is an Error that names it.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "chat/jinja/value.h"

namespace outrider::jinja {

class Template {
 public:
  explicit Template(std::string_view source);

  [[nodiscard]] Text render(Variables variables) const;

 private:
  std::shared_ptr<const std::vector<Statement>> body_;
};

}  // namespace outrider::jinja

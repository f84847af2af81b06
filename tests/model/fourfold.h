#pragma once

#include "model/test_models.h"

namespace outrider {

// A model that four ranks can share in every way, with room for the pocket model's tokenizer.
inline TestModel fourfold_model() {
  return {.width = 128,
          .vocabulary = 4096,
          .key_heads = 4,
          .value_heads = 4,
          .experts = 8,
          .expert_width = 128,
          .mtp = true};
}

}  // namespace outrider

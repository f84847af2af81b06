#pragma once

#include "model/checkpoint/config.h"
#include "model/checkpoint/templates.h"

namespace outrider {

inline constexpr Traits kQwenTraits{.gated_attention = true,
                                    .qk_norms = true,
                                    .norms_less_one = true,
                                    .may_have_mtp = true,
                                    .may_have_tower = true,
                                    .head_size = 256,
                                    .rotary_share = 0.25,
                                    .top_k = 20,
                                    .top_p = 0.95F,
                                    .chat_template = kQwen35Template};

}  // namespace outrider

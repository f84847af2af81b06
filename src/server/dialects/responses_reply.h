#pragma once

#include <memory>

#include "server/dialects/dialect.h"
#include "server/dialects/tool_list.h"

namespace outrider {

std::unique_ptr<ReplyWriter> make_response_writer(const Field& body, const ServedModel& model, ClientTools tools,
                                                  bool with_logprobs);

}  // namespace outrider

// The fields that hold an answer to a form: JSON, a regex, one of a list, or a grammar.
#pragma once

#include <string>

#include "chat/conversation.h"
#include "server/request_json.h"

namespace outrider {

struct AskedFormat {
  ResponseFormat format;
  std::string description;  // in words, for the model
};

// From OpenAI's response_format, or its like. If the field is absent, `asked` stays as it is.
void read_typed_format(const Field& field, bool strict_by_default, AskedFormat& asked);
// Reads them in every API's spelling. Two that disagree are refused.
AskedFormat read_format(const Field& body);

}  // namespace outrider

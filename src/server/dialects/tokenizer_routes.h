// The routes that tell of a model's tokenizer, template and settings. Where llama.cpp and vLLM give one path different
// shapes, a request may have either, and the reply has the keys of both.
#pragma once

#include <cstddef>
#include <string>

#include "server/request_json.h"
#include "server/server.h"

namespace outrider {

inline constexpr std::size_t kMaxTokenizeBytes = std::size_t{4} << 20U;  // of text, going in or coming out

std::string tokenize(const Field& body, const ServedModel& model);
std::string detokenize(const Field& body, const ServedModel& model);
std::string apply_template(const Field& body, const ServedModel& model);
// llama.cpp's /props.
std::string describe_properties(const Field& body, const ServedModel& model);
// vLLM's /tokenizer_info.
std::string describe_tokenizer(const Field& body, const ServedModel& model);

}  // namespace outrider

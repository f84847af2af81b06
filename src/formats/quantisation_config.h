// What a folder's config.json says about its quantised weights. Each tensor shows its own format by its names, types
// and shapes, so this reads only what they cannot show, and refuses what would change the meaning of tensors that look
// right.
#pragma once

#include <cstdint>

namespace outrider {

class JsonObject;

// How `qzeros` tensors in GPTQ's layout hold their zero points. The format's first version stores each one less 1.
enum class ZeroPoints : std::uint8_t { Unstated, Plain, LessOne };

// Throws FileError, naming the method or setting that is not supported.
ZeroPoints read_quantisation(const JsonObject& config);

}  // namespace outrider

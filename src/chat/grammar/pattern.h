// Automata for the keywords `pattern` and `format`, and for a regex that holds a whole answer.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "chat/grammar/dfa.h"

namespace outrider::grammar {

// The strings in which every validator finds the pattern or, without `found`, those in which none does. A large pattern
// is read only as the standard says. Throws PatternError, also if it would take over a quarter of the budget.
Dfa compile_pattern(std::string_view pattern, bool found, Budget& budget);

// The texts that Python's re.fullmatch() accepts, except that \d gives only ASCII digits. Throws as above.
Dfa compile_whole_pattern(std::string_view pattern, Budget& budget);

// A pattern for valid strings of a format. There is none for a format that is a mere remark, such as "password".
std::optional<std::string> format_pattern(std::string_view format);

}  // namespace outrider::grammar

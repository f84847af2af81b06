// Results go to stdout and everything else to stderr.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

namespace outrider::cli {

enum class LogLevel : std::uint8_t { Trace, Debug, Info, Warning, Error };

bool is_terminal(std::FILE* stream);

// Writes at once, and throws if it cannot. A terminal gets no control characters but newline and tab, so that a
// model's text cannot steer it.
void print(std::FILE* stream, std::string_view text);

// With a space for each control character.
std::string one_line(std::string_view text);

// One line on stderr, whatever the text holds. In a server it is a line of the log.
void note(std::string_view line);
// The same, but never dated nor left out: the reason why the program ends.
void last_words(std::string_view line);

// Sends the log to stderr.
void start_log();
void set_log_level(LogLevel level);

// From now on the log and notes go through a LogQueue, so that a reader of stderr who stalls or leaves stops nothing.
void queue_log();

}  // namespace outrider::cli

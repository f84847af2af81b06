#include "cli/check/texts.h"

namespace outrider::cli {

// Both were written for this file, so that no model has them by heart. Changing either changes every figure.

const std::string_view kProse =
    R"(The library in our town is small, and it has only one rule that matters: a book that is taken out must come back. For many years the rule was kept with a box of cards. Each card had the name of a book at the top, and below it the names of all the people who had read it. When you borrowed a book, you could see who had been there before you.

Last winter the cards were replaced by a computer. The new system is faster, and it never loses a record. It sends a message when a book is late, and it can tell in a second which books have not been opened for ten years. Nobody would like to go back to the box. But some of the older readers say that something is missing, and it took the librarian a while to understand what they meant.

They had been using the cards to choose what to read next. If a name that they trusted appeared on a card, they took the book home. So the librarian put a sheet of paper inside the cover of every book, and wrote a note on the door to explain that anyone who wanted to could sign it. Most people do.
)";

const std::string_view kCode = R"(import os


def read_lines(path):
    """Return the lines of a text file, without the empty ones."""
    if not os.path.exists(path):
        raise ValueError(f"no such file: {path}")
    with open(path, encoding="utf-8") as f:
        return [line.strip() for line in f if line.strip()]


class WordCounter:
    """Count how often each word appears in a list of lines."""

    def __init__(self, min_length=1):
        self.min_length = min_length
        self.counts = {}

    def add(self, line):
        for word in line.lower().split():
            if len(word) >= self.min_length:
                self.counts[word] = self.counts.get(word, 0) + 1

    def most_common(self, n=None):
        items = sorted(self.counts.items(), key=lambda item: item[1], reverse=True)
        if n is None:
            return items
        return items[:n]


def main(paths):
    counter = WordCounter(min_length=3)
    for path in paths:
        for line in read_lines(path):
            counter.add(line)
    for word, count in counter.most_common(10):
        print(f"{word}: {count}")
)";

CheckText::CheckText(const Tokenizer& tokenizer) {
  const auto append = [&](std::string_view text) {
    for (const TokenId token : tokenizer.encode_plain(text)) tokens.push_back(token);
    return tokens.size();
  };
  code_start = append(kProse);
  repeat_start = append(kCode);
  append(kProse);
}

}  // namespace outrider::cli

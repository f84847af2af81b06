// Which published file suits a machine. `doctor` and the table in docs/choosing.md both come from here.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace outrider::cli {

// The bytes that a model may take.
struct Machine {
  std::size_t gpu = 0;  // 0 without a GPU
  std::size_t host = 0;
};

// Gives a line for each file that suits, beginning with the quickest, or one that says that none does.
std::vector<std::string> recommend(const Machine& machine);

// In Markdown: the choice for each usual size of card, and the files with their sizes.
std::string choice_table();
std::string file_table();

}  // namespace outrider::cli

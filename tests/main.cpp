// The entry point of every C++ test program. It takes GoogleTest's flags and --require-gpu.
#include <gmock/gmock.h>

#include <iostream>
#include <span>
#include <string_view>

#include "gpu.h"

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  for (const std::string_view argument : std::span(argv, argc).subspan(1)) {
    if (argument == "--require-gpu") {
      outrider::gpu_is_required = true;
    } else if (argument != "--help") {
      // A misspelt switch must not let tests skip.
      std::cerr << "unknown argument " << argument << "; the flags are GoogleTest's (see --help) and --require-gpu\n";
      return 2;
    }
  }
  return RUN_ALL_TESTS();
}

// The entry point of every C++ test program. It takes GoogleTest's flags, --require-gpu and --as-card NAME.
#include <gmock/gmock.h>

#include <algorithm>
#include <iostream>
#include <string_view>

#include "cards.h"
#include "gpu.h"

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  for (int i = 1; i < argc; ++i) {
    const std::string_view argument = argv[i];
    if (argument == "--require-gpu") {
      outrider::gpu_is_required = true;
    } else if (argument == "--as-card" && i + 1 < argc) {
      const auto* card = std::ranges::find(outrider::kCards, argv[++i], &outrider::NamedCard::name);
      if (card == outrider::kCards.end()) {
        std::cerr << "unknown card " << argv[i] << "; tests/cards.h lists them\n";
        return 2;
      }
      outrider::ops::stand_in = card->stand_in;
    } else if (argument != "--help") {
      // A misspelt switch must not let tests skip.
      std::cerr << "unknown argument " << argument
                << "; the flags are GoogleTest's (see --help), --require-gpu and --as-card NAME\n";
      return 2;
    }
  }
  return RUN_ALL_TESTS();
}

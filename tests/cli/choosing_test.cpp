#include "cli/choosing.h"

#include <gmock/gmock.h>

#include <fstream>
#include <sstream>

namespace outrider::cli {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

std::vector<std::string> advice(std::size_t gpu_gibibytes, std::size_t host_gibibytes) {
  return recommend({gpu_gibibytes << 30, host_gibibytes << 30});
}

TEST(Choosing, TheManualHasTheProgramsTables) {
  std::ostringstream page;
  page << std::ifstream("docs/choosing.md").rdbuf();
  for (const std::string& table : {choice_table(), file_table()}) {
    EXPECT_TRUE(page.str().find("\n\n" + table + "\n") != std::string::npos) << "docs/choosing.md should have\n"
                                                                             << table;
  }
}

TEST(Choosing, PutsWhatFitsBeforeWhatStreams) {
  EXPECT_THAT(advice(11, 28),
              ElementsAre(AllOf(HasSubstr("35B-A3B-MTP-GGUF:UD-Q4_K_XL"), HasSubstr("% of its experts")),
                          AllOf(HasSubstr("9B"), HasSubstr("fits whole")), AllOf(HasSubstr("27B"), HasSubstr("slow"))));
  EXPECT_THAT(advice(47, 0), ElementsAre(HasSubstr("262,144"), AllOf(HasSubstr("UD-Q4_K_M"), HasSubstr("262,144"))));
}

TEST(Choosing, OffersFlashNextWhereMemoryHoldsAllButItsTable) {
  const auto flash = [](const std::string& type, const char* placement) {
    return Contains(AllOf(HasSubstr("Flash-Next-GGUF:" + type), HasSubstr(placement)));
  };
  EXPECT_THAT(advice(110, 0), flash("UD-Q4_K_XL", "fits whole"));
  EXPECT_THAT(advice(79, 0), flash("UD-IQ3_XXS", "fits whole"));
  EXPECT_THAT(advice(23, 90), flash("UD-Q4_K_XL", "% of its experts"));
  EXPECT_THAT(advice(11, 60), flash("UD-IQ3_XXS", "% of its experts"));
  EXPECT_THAT(advice(23, 28), Each(Not(HasSubstr("Flash-Next"))));
  EXPECT_THAT(advice(7, 120), Each(Not(HasSubstr("Flash-Next"))));
}

TEST(Choosing, AsksTheHostOnlyForWhatTheGpuLacks) {
  EXPECT_THAT(advice(23, 8).front(), HasSubstr("UD-Q4_K_XL"));
  EXPECT_THAT(advice(7, 13).front(), HasSubstr("35B-A3B-MTP-GGUF:UD-IQ3_XXS"));
  EXPECT_THAT(advice(7, 4), ElementsAre(HasSubstr("4B")));
}

TEST(Choosing, SparesACpuTheLargeDenseFiles) {
  EXPECT_THAT(advice(0, 60), ElementsAre(HasSubstr("UD-Q4_K_XL"), HasSubstr("9B")));
  EXPECT_THAT(advice(0, 5), ElementsAre(HasSubstr("4B")));
  EXPECT_THAT(advice(0, 1), ElementsAre(HasSubstr("nothing")));
}

}  // namespace
}  // namespace outrider::cli

#include <gmock/gmock.h>

#include <fstream>
#include <sstream>
#include <stdexcept>

#include "cli/tune/crossovers.h"
#include "engine/startup/tuning_file.h"
#include "formats/test_files.h"

namespace outrider::cli {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// The other schedules lose everywhere.
std::vector<ExpertTiming> losing_timings() {
  std::vector<ExpertTiming> timings;
  for (int rows = 1; rows <= 32; rows *= 2) {
    for (const Routing routing : kRoutings) timings.push_back({rows, routing, 0, 100, 101, 110, 110});
  }
  return timings;
}

void set(std::vector<ExpertTiming>& timings, int rows, double ExpertTiming::* arm, std::array<double, 3> seconds) {
  for (ExpertTiming& timing : timings) {
    if (timing.rows == rows) timing.*arm = seconds.at(static_cast<int>(timing.routing));
  }
}

TEST(Crossovers, MoveEitherWayWhileTheOtherScheduleWins) {
  std::vector<ExpertTiming> timings = losing_timings();
  EXPECT_EQ(choose_crossovers(timings), ops::Crossovers{});
  for (const int rows : {8, 16}) set(timings, rows, &ExpertTiming::other_gate_up, {90, 100, 101});
  for (const int rows : {8, 4, 1}) set(timings, rows, &ExpertTiming::other_down, {90, 90, 90});
  EXPECT_EQ(choose_crossovers(timings), (ops::Crossovers{16, 2}));
  set(timings, 2, &ExpertTiming::other_down, {90, 90, 90});
  EXPECT_EQ(choose_crossovers(timings).down_rows, 0);
}

TEST(Crossovers, StayIfOneRoutingLosesOrTheGainIsNoise) {
  std::vector<ExpertTiming> timings = losing_timings();
  set(timings, 8, &ExpertTiming::other_gate_up, {50, 50, 102});
  set(timings, 16, &ExpertTiming::other_down, {95, 95, 95});
  set(timings, 16, &ExpertTiming::control, {108, 108, 108});
  EXPECT_EQ(choose_crossovers(timings), ops::Crossovers{});
}

std::string text_of(const std::filesystem::path& file) {
  return (std::ostringstream() << std::ifstream(file).rdbuf()).str();
}

TEST(TuningFile, KeepsEachCardAndBuildApart) {
  const TemporaryFolder folder;
  const std::filesystem::path file = folder.path() / "tuning.json";
  EXPECT_TRUE(read_tuning(file, "one").empty());
  std::ofstream(file)
      << R"({"version": 1, "cards": {"one": {"0.0.1": {"Q4_K": {"gate_up_rows": 1, "down_rows": 1}}}}})";
  EXPECT_TRUE(read_tuning(file, "one").empty());

  const std::vector<ops::TunedCodec> first{{WeightType::Q4_K, {8, 2}}, {WeightType::Q6_K, {0, 16}}};
  const std::vector<ops::TunedCodec> second{{WeightType::BF16, {2, 4}}};
  store_tuning(file, "one", first);
  store_tuning(file, "two", second);
  EXPECT_EQ(read_tuning(file, "one"), first);
  EXPECT_EQ(read_tuning(file, "two"), second);
  EXPECT_THAT(text_of(file), HasSubstr("0.0.1"));
}

TEST(TuningFile, OneThatIsNotUnderstoodIsNamedAndLeftAlone) {
  const TemporaryFolder folder;
  const std::filesystem::path file = folder.path() / "tuning.json";
  for (const char* text : {R"({"version": 2})", R"({"version": 1, "cards": [3]})", R"({"version": 1, "ca)"}) {
    std::ofstream(file) << text;
    EXPECT_THAT([&] { read_tuning(file, "one"); }, ThrowsMessage<std::runtime_error>(HasSubstr("tuning.json")));
    EXPECT_ANY_THROW(store_tuning(file, "one", {}));
    EXPECT_EQ(text_of(file), text);
  }
}

}  // namespace
}  // namespace outrider::cli

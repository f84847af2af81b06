#include "formats/mapped_file.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "formats/test_files.h"

namespace outrider {
namespace {

constexpr std::size_t kFileBytes = 1 << 18;

class MappedFileDeathTest : public testing::Test {
 protected:
  // Maps the file beside another, changes it, and reads all of it on another thread. The status is 0 if it is whole.
  [[noreturn]] void read_after(const std::function<void()>& change) {
    exit_when_a_file_is_cut_short("program: ");
    bool whole = false;
    {
      const MappedFile before(other_);
      const MappedFile file(path_);
      const MappedFile after(other_);
      change();
      std::thread([&] { whole = std::ranges::count(file.text(), 'x') == kFileBytes; }).join();
    }
    std::_Exit(whole ? 0 : 2);
  }

  TemporaryFolder folder_;
  std::filesystem::path path_ = folder_.write("model", std::string(kFileBytes, 'x'));
  std::filesystem::path other_ = folder_.write("other", "y");
};

TEST_F(MappedFileDeathTest, ATruncatedFileIsAnErrorThatNamesIt) {
  for (const std::size_t left : {std::size_t{0}, kFileBytes / 2, kFileBytes - 1}) {
    write_file(path_, std::string(kFileBytes, 'x'));
    EXPECT_EXIT(read_after([&] { std::filesystem::resize_file(path_, left); }), testing::ExitedWithCode(1),
                "^program: .*/model: the file was cut short");
  }
}

TEST_F(MappedFileDeathTest, AFileThatIsReplacedByAnotherStaysWhole) {
  EXPECT_EXIT(read_after([&] { std::filesystem::rename(folder_.write("new", "z"), path_); }),
              testing::ExitedWithCode(0), "");
}

TEST_F(MappedFileDeathTest, OtherBusErrorsStayFatal) {
  EXPECT_EXIT(read_after([] { std::raise(SIGBUS); }), testing::KilledBySignal(SIGBUS), "");
}

}  // namespace
}  // namespace outrider

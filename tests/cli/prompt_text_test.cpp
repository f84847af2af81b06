#include "cli/prompt_text.h"

#include <gmock/gmock.h>

#include <memory>
#include <stdexcept>

namespace outrider::cli {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

std::string read(std::string bytes) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(fmemopen(bytes.data(), bytes.size(), "r"), std::fclose);
  return read_prompt(stream.get(), "the file");
}

TEST(PromptText, IsTheSameHoweverItWasSaved) {
  for (const char* saved : {"  né\n\ntwo", "  né\n\ntwo\n", "  né\r\n\r\ntwo\r\n\r\n", "\xEF\xBB\xBF  né\n\ntwo"}) {
    EXPECT_EQ(read(saved), "  né\n\ntwo");
  }
}

TEST(PromptText, NamesAnotherEncoding) {
  for (const std::string& saved : {std::string("n\xE9 "), std::string("h\0i\0", 4)}) {
    EXPECT_THAT([&] { read(saved); }, ThrowsMessage<std::runtime_error>(HasSubstr("the file is not UTF-8")));
  }
}

TEST(PromptText, HasALimit) {
  EXPECT_THAT([] { read(std::string((32 << 20) + 1, 'a')); }, ThrowsMessage<std::runtime_error>(HasSubstr("32 MiB")));
}

TEST(PromptText, NamesAFileThatCannotBeRead) {
  EXPECT_THAT([] { read_prompt_file("absent.txt"); },
              ThrowsMessage<std::runtime_error>(HasSubstr("absent.txt: No such")));
  EXPECT_THAT([] { read_prompt_file("tests"); }, ThrowsMessage<std::runtime_error>(HasSubstr("Is a directory")));
}

}  // namespace
}  // namespace outrider::cli

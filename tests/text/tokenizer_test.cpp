#include "text/tokenizer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <ctime>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "formats/gguf.h"
#include "text/utf8.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using testing::HasSubstr;
using testing::ThrowsMessage;

const fs::path kSmall = "tests/text/data/small";
const std::string kBad = "\xEF\xBF\xBD";

Tokenizer pocket() { return Tokenizer(read_vocabulary(Gguf("tests/data/pocket/pocket-Q4_K_M.gguf"))); }
json small_file() { return json::parse(std::ifstream(kSmall / "tokenizer.json")); }

void expect_oracle(const Tokenizer& tokenizer, const char* name) {
  const json cases = json::parse(std::ifstream("tests/text/data/cases.json"));
  ASSERT_GT(cases.size(), 70);
  for (const json& c : cases) {
    EXPECT_EQ(tokenizer.encode(c["text"].get<std::string>()), c[name].get<std::vector<TokenId>>()) << c["text"];
  }
}

TEST(Tokenizer, MatchesTokenizersFromGguf) { expect_oracle(pocket(), "pocket"); }
TEST(Tokenizer, MatchesTokenizersFromAFolder) { expect_oracle(Tokenizer(read_vocabulary(kSmall)), "small"); }

TEST(Tokenizer, MatchesTokenizersFromPocketsFolder) {
  expect_oracle(Tokenizer(read_vocabulary(fs::path("tests/data/pocket/folder"))), "pocket");
}

TEST(Tokenizer, MatchesTokenizersOnSmolLm2) {
  const char* home = std::getenv("HOME");
  const fs::path snapshots = fs::path(home != nullptr ? home : "") /
                             ".cache/huggingface/hub/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots";
  if (!fs::exists(snapshots)) GTEST_SKIP() << "SmolLM2-135M-Instruct has not been downloaded";
  expect_oracle(Tokenizer(read_vocabulary(fs::directory_iterator(snapshots)->path())), "smollm2");
}

TEST(Tokenizer, PlainTextGivesNoAddedToken) {
  const Tokenizer tokenizer = pocket();
  const std::string text = "a<|im_end|></think> \xF0\x9F\x99\x82";
  const std::vector<TokenId> tokens = tokenizer.encode_plain(text);
  for (const TokenId token : tokens) EXPECT_EQ(tokenizer.kind(token), TokenKind::Ordinary);
  EXPECT_EQ(tokenizer.decode(tokens), text);
  EXPECT_EQ(tokenizer.decode(tokenizer.encode(text)), text);
  EXPECT_EQ(tokenizer.kind(*tokenizer.find_added("<|im_end|>")), TokenKind::Control);
}

TEST(Tokenizer, PaddingAndForeignIdsAreEmpty) {
  const Tokenizer tokenizer = pocket();
  for (const TokenId token : {-1, 4090, 1 << 30}) {
    EXPECT_EQ(tokenizer.token_bytes(token), "");
    EXPECT_EQ(tokenizer.kind(token), TokenKind::Unused);
  }
}

TEST(Tokenizer, ReadsBadBytesAsReplacements) {
  EXPECT_EQ(pocket().encode("a\xFF b"), pocket().encode("a" + kBad + " b"));
}

TEST(Tokenizer, TakesNearlyLinearTimeOnAnyRun) {
  const Tokenizer tokenizer = pocket();
  for (const std::string unit : {"a", " ", " \n", "\t ", "7", "<|im_", "\xCC\x81\xCC\xA3", "\xE4\xB8\x96", "ab cd "}) {
    const auto seconds = [&](std::size_t bytes) {
      std::string text;
      while (text.size() < bytes) text += unit;
      const std::clock_t start = std::clock();
      EXPECT_FALSE(tokenizer.encode(text + "x").empty());
      return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
    };
    EXPECT_LT(seconds(300'000), (40 * seconds(30'000)) + 0.02) << unit;
  }
}

class TokenizerFolder : public testing::Test {
 protected:
  void SetUp() override { fs::create_directories(folder_); }
  void TearDown() override { fs::remove_all(folder_); }

  void write(const char* name, const std::string& text) const { std::ofstream(folder_ / name) << text; }
  [[nodiscard]] Tokenizer load() const { return Tokenizer(read_vocabulary(folder_)); }

 private:
  fs::path folder_ = fs::path(testing::TempDir()) / ("tokenizer-" + std::to_string(getpid()));
};

TEST_F(TokenizerFolder, TakesAByteOrderMarkAndMergesAsStrings) {
  json file = small_file();
  for (json& merge : file["model"]["merges"]) merge = merge[0].get<std::string>() + " " + merge[1].get<std::string>();
  write("tokenizer.json", "\xEF\xBB\xBF" + file.dump() + "\r\n");
  expect_oracle(load(), "small");
}

TEST_F(TokenizerFolder, TakesAddedTokensFromTheConfig) {
  write("tokenizer.json", small_file().dump());
  write("tokenizer_config.json", R"({"added_tokens_decoder": {"600": {"content": "<|audio|>", "special": true}}})");
  EXPECT_EQ(load().encode("<|audio|>"), std::vector<TokenId>{600});
}

TEST_F(TokenizerFolder, NamesWhatIsWrong) {
  const auto refuses = [&](const char* pointer, const json& value, const char* words) {
    json file = small_file();
    file[json::json_pointer(pointer)] = value;
    write("tokenizer.json", file.dump());
    EXPECT_THAT([&] { return load(); }, ThrowsMessage<std::runtime_error>(HasSubstr(words)));
  };
  refuses("/model/type", "Unigram", "other than byte-level BPE");
  refuses("/pre_tokenizer", {{"type", "Metaspace"}}, "Metaspace");
  refuses("/normalizer", {{"type", "NFKC"}}, "other than NFC");
  refuses("/model/vocab/a", 4'000'000'000, "token id 4000000000");
  refuses("/model/vocab", 3, "tokenizer.json");
  refuses("/model/merges/2", "no such", "merge 2");
  refuses("/added_tokens/0/lstrip", true, "lstrip");
}

TEST(Utf8Decoder, HoldsACharacterUntilItIsWhole) {
  Utf8Decoder decoder;
  EXPECT_EQ(decoder.push("a\xF0\x9F"), "a");
  EXPECT_EQ(decoder.push("\x99"), "");
  EXPECT_EQ(decoder.push("\x82\xE4"), "\xF0\x9F\x99\x82");
  EXPECT_EQ(decoder.finish(), kBad);
}

TEST(Utf8Decoder, ReplacesAsPythonDoes) {
  EXPECT_EQ(to_valid_utf8("\xC0\x80"), kBad + kBad);
  EXPECT_EQ(to_valid_utf8("\xED\xA0\x80"), kBad + kBad + kBad);
  EXPECT_EQ(to_valid_utf8("\xF4\x90"), kBad + kBad);
  EXPECT_EQ(to_valid_utf8("\xF0\x9F\x99x"), kBad + "x");
}

TEST(Utf8Decoder, GivesValidTextHoweverBytesAreCut) {
  constexpr std::string_view kBytes = "a\x80\x90\x9F\xA0\xBF\xC2\xE0\xE4\xED\xF0\xF4\xFF";
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    Utf8Decoder decoder;
    std::string bytes;
    std::string text;
    for (int i = 0; i < 12; ++i) {
      bytes += kBytes[random() % kBytes.size()];
      text += decoder.push(bytes.substr(i));
      ASSERT_NO_THROW(json(text).dump());
    }
    ASSERT_EQ(text + decoder.finish(), to_valid_utf8(bytes));
  }
}

}  // namespace
}  // namespace outrider

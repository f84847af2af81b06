#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "formats/gguf.h"
#include "formats/json_object.h"
#include "formats/safetensors.h"
#include "formats/test_files.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::string_view kLfsPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n";

fs::path shard(const fs::path& folder, int number) { return folder / fmt::format("split-{:05}-of-00003.gguf", number); }
FileTensor one_value() { return encoded_tensor(WeightType::F32, {1}, std::array{1.0F}); }

void expect_fixture_tensors(const StoredTensors& tensors, const std::string& third_type) {
  ASSERT_EQ(tensors.size(), 3);
  EXPECT_THAT(tensors.at("first").shape, ElementsAre(2, 3));
  EXPECT_THAT(decoded(tensors.at("first")), ElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_THAT(decoded(tensors.at("second")), ElementsAre(0, 1, 2, 3, 4));
  EXPECT_FALSE(tensors.at("third").type);
  EXPECT_EQ(tensors.at("third").type_name, third_type);
}

class GgufReader : public testing::Test {
 protected:
  static std::string error_at(const fs::path& path) {
    return file_error([&] { const Gguf file(path); });
  }
  std::string error_in(std::string_view bytes) { return error_at(folder_.write("model.gguf", bytes)); }

  TemporaryFolder folder_;
};

TEST_F(GgufReader, ReadsWhatTheGgufPackageWroteFromAnyShard) {
  for (int number = 1; number <= 3; ++number) {
    const Gguf file(shard("tests/data/formats", number));
    EXPECT_EQ(file.path(), shard("tests/data/formats", 1));
    expect_fixture_tensors(file.tensors(), "Q8_K");
    for (const int bits : {8, 16, 32, 64}) {
      EXPECT_EQ(file.integer(fmt::format("i{}", bits)), -bits);
      EXPECT_EQ(file.integer(fmt::format("u{}", bits)), (1ULL << std::min(bits, 63)) - 1);
    }
    EXPECT_EQ(file.number("f32"), 0.5);
    EXPECT_EQ(file.number("f64"), 0.1);
    EXPECT_EQ(file.number("i8"), -8);
    EXPECT_EQ(file.flag("flag"), true);
    EXPECT_EQ(file.string("text"), "h\u00e9llo");
    EXPECT_THAT(file.integers("integers"), ElementsAre(3, -4));
    EXPECT_THAT(file.strings("strings"), ElementsAre("a", "bc"));
    EXPECT_FALSE(file.integer("absent"));
    EXPECT_THAT(file_error([&] { static_cast<void>(file.integer("text")); }), HasSubstr("key text is not an integer"));
  }
}

TEST_F(GgufReader, NamesAMissingRenamedOrForeignShard) {
  fs::copy(shard("tests/data/formats", 1), folder_.path());
  fs::copy(shard("tests/data/formats", 3), folder_.path());
  EXPECT_THAT(error_at(shard(folder_.path(), 3)), HasSubstr("00002-of-00003.gguf: this shard of the model is missing"));
  write_file(shard(folder_.path(), 2), gguf_bytes({}, {}));
  EXPECT_THAT(error_at(shard(folder_.path(), 1)), HasSubstr("2 tensors instead of 3"));
  fs::rename(shard(folder_.path(), 1), folder_.path() / "model.gguf");
  EXPECT_THAT(error_at(folder_.path() / "model.gguf"), HasSubstr("must end in -00001-of-00003.gguf"));
}

TEST_F(GgufReader, SaysWhatAFileIsInstead) {
  EXPECT_THAT(error_at(folder_.path() / "absent.gguf"), HasSubstr("absent.gguf: No such file"));
  EXPECT_THAT(error_at(folder_.path()), HasSubstr("not a regular file"));
  EXPECT_THAT(error_in(""), HasSubstr("empty"));
  EXPECT_THAT(error_in(kLfsPointer), HasSubstr("Git LFS pointer"));
  EXPECT_THAT(error_in("<!doctype html><html>"), HasSubstr("web page"));
  EXPECT_THAT(error_in("PK\3\4"), HasSubstr("not a GGUF file"));
  EXPECT_THAT(error_in({"GGUF\1\0\0\0", 8}), HasSubstr("version 1"));
  EXPECT_THAT(error_in({"GGUF\0\0\0\3", 8}), HasSubstr("big-endian"));
}

TEST_F(GgufReader, RefusesImpossibleHeaders) {
  EXPECT_THAT(error_in(gguf_bytes({}, {}).replace(8, 8, 8, '\x7f')), HasSubstr("the limits are"));
  EXPECT_THAT(error_in(gguf_bytes({{"general.alignment", 0}}, {})), HasSubstr("power of two"));
  EXPECT_THAT(error_in(gguf_bytes({{"split.count", 2}, {"split.no", 2}}, {})), HasSubstr("shard index 2 of 2"));
  EXPECT_THAT(error_in(gguf_bytes({}, {{"t", {"Q4_K", {100}}}})), HasSubstr("impossible shape"));
  EXPECT_THAT(error_in(gguf_bytes({}, {{"t", {"F32", {1LL << 32, 1LL << 32}}}})), HasSubstr("impossible shape"));
  EXPECT_THAT(error_in(gguf_bytes({}, {{"a\nb", {"F32", {8}}}})), HasSubstr("truncated: tensor a?b ends"));
}

class SafetensorsReader : public testing::Test {
 protected:
  std::string error() {
    return file_error([&] { const Safetensors file(folder_.path()); });
  }
  std::string error_in(std::string_view bytes) {
    folder_.write("model.safetensors", bytes);
    return error();
  }
  void write_index(std::string_view second) {
    folder_.write("model.safetensors.index.json",
                  fmt::format(R"({{"weight_map": {{"a": "1.safetensors", "b": "{}"}}}})", second));
  }

  TemporaryFolder folder_;
};

TEST_F(SafetensorsReader, ReadsWhatTheSafetensorsPackageWrote) {
  expect_fixture_tensors(Safetensors("tests/data/formats").tensors(), "I64");
}

TEST_F(SafetensorsReader, FollowsTheIndex) {
  EXPECT_THAT(error(), HasSubstr("neither model.safetensors nor"));
  folder_.write("1.safetensors", safetensors_bytes({{"a", one_value()}}));
  write_index("2.safetensors");
  EXPECT_THAT(error(), HasSubstr("2.safetensors: this shard of the model is missing"));
  folder_.write("2.safetensors", safetensors_bytes({{"a", one_value()}}));
  EXPECT_THAT(error(), HasSubstr("tensor a is also in another shard"));
  folder_.write("2.safetensors", safetensors_bytes({{"b", one_value()}}));
  EXPECT_EQ(Safetensors(folder_.path()).tensors().size(), 2);
  write_index("../2.safetensors");
  EXPECT_THAT(error(), HasSubstr("not inside the model's folder"));
}

TEST_F(SafetensorsReader, RefusesImpossibleHeaders) {
  EXPECT_THAT(error_in(kLfsPointer), HasSubstr("Git LFS pointer"));
  EXPECT_THAT(error_in("<!doctype html><html>"), HasSubstr("not a safetensors file"));
  EXPECT_THAT(error_in(safetensors_bytes("{]", "")), HasSubstr("malformed JSON"));
  EXPECT_THAT(error_in(safetensors_bytes(R"({"t": 1})", "")), HasSubstr("tensor t has no valid"));
  EXPECT_THAT(error_in(safetensors_bytes({{"t", {"F32", {-1}, "1234"}}})), HasSubstr("tensor t has no valid"));
  EXPECT_THAT(error_in(safetensors_bytes({{"t", {"F32", {2}, "1234"}}})), HasSubstr("does not match its size"));
  const std::string nested = "{\"t\":" + std::string(100'000, '[') + std::string(100'000, ']') + "}";
  EXPECT_THAT(error_in(safetensors_bytes(nested, "")), HasSubstr("nested more than 64 deep"));
}

TEST(JsonSettings, ReadsFilesAsEditorsSaveThem) {
  TemporaryFolder folder;
  const JsonObject file(folder.write("a.json", "\xef\xbb\xbf{\r\n\"n\": 2, \"o\": {\"s\": \"x\"}, \"z\": null}\r\n"));
  EXPECT_EQ(file.integer("n"), 2);
  EXPECT_THAT(file.integers("n"), ElementsAre(2));
  EXPECT_EQ(file.objects("o").at(0).string("s"), "x");
  EXPECT_FALSE(file.has("z"));
  EXPECT_THAT(file_error([&] { static_cast<void>(file.string("n")); }), HasSubstr("a.json: key n is not a string"));
  const auto error_in = [&](std::string_view text) {
    return file_error([&] { const JsonObject other(folder.write("b.json", text)); });
  };
  EXPECT_THAT(error_in({"\xff\xfe{\0}\0", 6}), HasSubstr("UTF-16"));
  EXPECT_THAT(error_in("{\n\"n\": 2,\n}"), HasSubstr("malformed JSON: parse error at line 3"));
  EXPECT_THAT(error_in("[]"), HasSubstr("not an object"));
}

}  // namespace
}  // namespace outrider

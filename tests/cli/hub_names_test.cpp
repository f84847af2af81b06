#include <gmock/gmock.h>

#include <stdexcept>

#include "formats/companions.h"
#include "formats/hub/file_choice.h"
#include "formats/hub/hub_name.h"
#include "formats/hub/resolve.h"
#include "formats/test_files.h"

namespace outrider::hub {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::optional<HubName> parse(std::string_view text) { return parse_hub_name(text, "https://mirror.example"); }

TEST(HubName, ReadsIdsAndAddresses) {
  const std::vector<std::pair<const char*, HubName>> cases{
      {"Qwen/Qwen3.5-0.8B", {.repo = "Qwen/Qwen3.5-0.8B"}},
      {"a/b/", {.repo = "a/b"}},
      {"a/b:Q4_K_M", {.repo = "a/b", .selector = "Q4_K_M"}},
      {"a/b@refs/pr/1:sub/m.gguf", {.repo = "a/b", .revision = "refs/pr/1", .selector = "sub/m.gguf"}},
      {"hf://a/b@v2", {.repo = "a/b", .revision = "v2"}},
      {"hf://models/a/b", {.repo = "a/b"}},
      {"hf://a/b/Q8_0/", {.repo = "a/b", .selector = "Q8_0"}},
      {"hf://a/b:Q8_0", {.repo = "a/b", .selector = "Q8_0"}},
      {"hf://a/b/config.json", {.repo = "a/b"}},
      {"hf://a/b/d/m@1.gguf", {.repo = "a/b", .selector = "d/m@1.gguf"}},
      {"hf://a/b/blob/v2/m.gguf", {.repo = "a/b", .revision = "v2", .selector = "m.gguf"}},
      {"hf://a/b@x%2Fy/m.gguf", {.repo = "a/b", .revision = "x/y", .selector = "m.gguf"}},
      {"hf://models/a/b@refs/pr/10/m.gguf", {.repo = "a/b", .revision = "refs/pr/10", .selector = "m.gguf"}},
      {"https://huggingface.co/a/b/tree/refs/pr/1", {.repo = "a/b", .revision = "refs/pr/1"}},
      {"hf.co/a/b:q8_0", {.repo = "a/b", .selector = "q8_0"}},
      {"https://huggingface.co/a/b?library=x#usage", {.repo = "a/b"}},
      {"https://mirror.example/a/b/tree/v2/Q8_0", {.repo = "a/b", .revision = "v2", .selector = "Q8_0"}},
      {"https://huggingface.co/a/b/resolve/main/m%201.gguf?download=true", {.repo = "a/b", .selector = "m 1.gguf"}},
      {"https://huggingface.co/a/b/blob/refs%2Fpr%2F1/config.json", {.repo = "a/b", .revision = "refs/pr/1"}},
      {"modelscope.cn/a/b:Q8_0", {Site::ModelScopeCn, "a/b", "master", "Q8_0"}},
      {"https://www.modelscope.cn/models/a/b/files", {Site::ModelScopeCn, "a/b", "master"}},
      {"https://modelscope.cn/models/a/b/resolve/v1/m.gguf", {Site::ModelScopeCn, "a/b", "v1", "m.gguf"}},
      {"https://modelscope.ai/models/a/b/file/view/master/d%2Fm.gguf?status=2",
       {Site::ModelScopeAi, "a/b", "master", "d/m.gguf"}},
  };
  for (const auto& [text, expected] : cases) {
    EXPECT_EQ(parse(text), expected) << text;
    EXPECT_EQ(parse(expected.text()), expected) << text;
  }
}

TEST(HubName, RefusesWhatIsNoId) {
  for (const char* text : {"",
                           "model",
                           "./a",
                           "../a",
                           "/a/b",
                           "~/a",
                           "a/b/c",
                           "a/..",
                           "a b/c",
                           "a--b/c",
                           "a/b@../../x",
                           "https://other.example/a/b",
                           "https://huggingface.co/a",
                           "hf.co/datasets/a/b",
                           "modelscope.cn/datasets/a/b",
                           "modelscope.cn/a",
                           "hf://a",
                           "hf://datasets/a/b",
                           "hf://a/b@",
                           "hf://a/b@%2E%2E"}) {
    EXPECT_FALSE(parse(text)) << text;
  }
}

TEST(LocalModel, IsNamedAfterItsFileFolderOrRepository) {
  TemporaryFolder folder;
  const auto name = [&](const std::string& files, const std::string& typed) {
    std::filesystem::create_directories(folder.path() / files);
    for (const char* file : {"/config.json", "/model.safetensors", "/Big-Q8_0.gguf"}) folder.write(files + file, "x");
    return resolve_model(folder.path() / files / typed, {}).name;
  };
  EXPECT_EQ(name("Small", "Big-Q8_0.gguf"), "Big-Q8_0");
  EXPECT_EQ(name("Small", ""), "Small");
  EXPECT_EQ(name("Small", "model.safetensors"), "Small");
  EXPECT_EQ(name("models--Owner--Small-1/snapshots/0a1b", ""), "Owner/Small-1");
}

const std::vector<std::string> kGgufRepo{"README.md",
                                         "M-BF16.gguf",
                                         "M-F16.gguf",
                                         "M-Q4_K_M.gguf",
                                         "M-Q6_K.gguf",
                                         "M-Q6_K_L.gguf",
                                         "Q8_0/M-Q8_0-00002-of-00002.gguf",
                                         "Q8_0/M-Q8_0-00001-of-00002.gguf",
                                         "M-Q5_K_M-00001-of-00002.gguf",
                                         "mmproj-F16.gguf"};

TEST(FileChoice, ATagMeansOneFile) {
  EXPECT_THAT(choose_gguf(kGgufRepo, "", "a/b"), ElementsAre("M-Q4_K_M.gguf"));
  EXPECT_THAT(choose_gguf(kGgufRepo, "f16", "a/b"), ElementsAre("M-F16.gguf"));
  EXPECT_THAT(choose_gguf(kGgufRepo, "Q6_K", "a/b"), ElementsAre("M-Q6_K.gguf"));
  EXPECT_THAT(choose_gguf(kGgufRepo, "M-BF16.gguf", "a/b"), ElementsAre("M-BF16.gguf"));
}

TEST(FileChoice, AnyShardMeansAllInOrder) {
  for (const char* selector : {"Q8_0", "Q8_0/M-Q8_0-00002-of-00002.gguf"}) {
    EXPECT_THAT(choose_gguf(kGgufRepo, selector, "a/b"),
                ElementsAre("Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"));
  }
}

TEST(FileChoice, SaysWhatThereIsInstead) {
  const auto fails_with = [](const std::vector<std::string>& files, const char* selector, const char* message) {
    EXPECT_THAT([&] { choose_gguf(files, selector, "a/b"); }, ThrowsMessage<std::runtime_error>(HasSubstr(message)));
  };
  fails_with(kGgufRepo, "Q2_K", "a/b has no Q2_K file; it has M-BF16, M-F16");
  fails_with(kGgufRepo, "Q5_K_M", "lacks the shard M-Q5_K_M-00002-of-00002.gguf");
  fails_with({"x-Q8_0.gguf", "y-Q8_0.gguf"}, "Q8_0", "several models");
  fails_with({"x.gguf", "y.gguf"}, "", "x, y");
  fails_with({"mmproj-F16.gguf"}, "", "has no GGUF file");
}

TEST(FileChoice, ATagNeverPicksACompanion) {
  for (const char* companion : {"mtp-M-Q8_0.gguf", "MTP/mtp-M-Q8_0.gguf", "MTP/M-Q8_0.gguf", "M-mtp-Q8_0.gguf",
                                "dflash-M-Q8_0.gguf", "M-DFlash2-Q8_0.gguf", "dspark-M-Q8_0.gguf", "eagle3-M-Q8_0.gguf",
                                "M.mmproj-Q8_0.gguf", "imatrix_M-Q8_0.gguf"}) {
    const std::vector<std::string> both{companion, "M-Q8_0.gguf"};
    const std::vector<std::string> other_type{companion, "M-Q6_K.gguf"};
    EXPECT_THAT(choose_gguf(both, "Q8_0", "a/b"), ElementsAre("M-Q8_0.gguf")) << companion;
    EXPECT_THAT(choose_gguf(other_type, "", "a/b"), ElementsAre("M-Q6_K.gguf")) << companion;
    EXPECT_THROW(choose_gguf(other_type, "Q8_0", "a/b"), std::runtime_error) << companion;
  }
}

TEST(FileChoice, AMarkInsideItsNameDoesNotHideAModel) {
  const std::vector<std::string> marked{"M-MTP-Q4_K_M.gguf", "M-imatrix-Q8_0.gguf", "mmproj-Q8_0.gguf"};
  EXPECT_THAT(choose_gguf(marked, "", "a/b"), ElementsAre("M-MTP-Q4_K_M.gguf"));
  EXPECT_THAT(choose_gguf(marked, "Q8_0", "a/b"), ElementsAre("M-imatrix-Q8_0.gguf"));
  const std::vector<std::string> both{"M-MTP-Q8_0.gguf", "M-Q8_0.gguf", "mtp-M-Q8_0.gguf"};
  EXPECT_THAT(choose_gguf(both, "MTP-Q8_0", "a/b"), ElementsAre("M-MTP-Q8_0.gguf"));
}

TEST(FileChoice, ADraftIsChosenAmongDrafts) {
  const std::vector<std::string> both{"M-Q8_0.gguf", "dflash-M-Q8_0.gguf", "mtp-M-Q8_0.gguf"};
  const std::vector<std::string> alone{"dspark-M-Q8_0.gguf"};
  EXPECT_THAT(choose_gguf(both, "Q8_0", "a/b", Role::Draft), ElementsAre("dflash-M-Q8_0.gguf"));
  EXPECT_THAT(choose_gguf(both, "Q8_0", "a/b", Role::Either), ElementsAre("M-Q8_0.gguf"));
  EXPECT_THAT(choose_gguf(alone, "", "a/b", Role::Either), ElementsAre("dspark-M-Q8_0.gguf"));
  EXPECT_THROW(choose_gguf(alone, "", "a/b"), std::runtime_error);
}

TEST(MtpCompanions, AreFoundInAnyTypeAndTheNearestComesFirst) {
  const std::vector<std::string> files{"M-UD-Q4_K_XL.gguf",   "Q8_0/M-Q8_0-00001-of-00002.gguf",
                                       "mtp-M-BF16.gguf",     "MTP/mtp-M-Q4_0.gguf",
                                       "MTP/mtp-M-Q8_0.gguf", "dflash-M-Q4_0.gguf"};
  EXPECT_THAT(mtp_companions(files, files[0]), ElementsAre(files[3], files[4], files[2]));
  EXPECT_THAT(mtp_companions(files, files[1]), ElementsAre(files[4], files[3], files[2]));
}

TEST(MtpCompanions, AnotherModelsIsLeftAlone) {
  const std::vector<std::string> files{"Qwen3.5-27B-Q8_0.gguf", "Qwen3.8-27B-Q8_0.gguf", "mtp-Qwen3.8-27B-Q4_0.gguf",
                                       "other/Qwen3.5-27B-Q6_K.gguf", "other/mtp-Qwen3.5-27B-Q6_K.gguf"};
  EXPECT_THAT(mtp_companions(files, files[0]), testing::IsEmpty());
  EXPECT_THAT(mtp_companions(files, files[1]), ElementsAre(files[2]));
}

TEST(MtpCompanions, TheRuleIsTheSameOnDisk) {
  TemporaryFolder folder;
  for (const char* name : {"Q8_0", "MTP"}) std::filesystem::create_directories(folder.path() / name);
  for (const char* file : {"M-Q4_0.gguf", "Q8_0/M-Q8_0.gguf", "MTP/mtp-M-BF16.gguf"}) folder.write(file, "x");
  for (const char* model : {"M-Q4_0.gguf", "Q8_0/M-Q8_0.gguf"}) {
    EXPECT_THAT(mtp_companions(folder.path() / model), ElementsAre(folder.path() / "MTP/mtp-M-BF16.gguf"));
  }
}

}  // namespace
}  // namespace outrider::hub

#include <gmock/gmock.h>
#include <outrider/outrider.h>

#include <array>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "formats/safetensors.h"
#include "model/test_towers.h"

namespace outrider {
namespace {

using End = ChatResult::End;
using testing::HasSubstr;
using testing::ThrowsMessage;

Llm load() {
  return Llm("tests/data/pocket/pocket-Q4_K_M.gguf", {.threads = 1, .context_tokens = 1024, .max_requests = 2});
}

ChatRequest question() {
  return {.messages = {{.content = "Rename x to item in this code:\n\n```python\ndef f(x):\n    return x + 1\n```"}},
          .max_tokens = 200,
          .temperature = 0};
}

struct Text {
  std::string reasoning;
  std::string answer;
  ChatResult result;
};

Text read_all(ChatStream stream) {
  Text text;
  while (const auto piece = stream.next()) (piece->is_reasoning ? text.reasoning : text.answer) += piece->text;
  EXPECT_FALSE(stream.next());
  text.result = stream.result();
  return text;
}

// The pocket model's folder with a tower, and the tokens of images in place of three that this test does not need.
std::filesystem::path write_seeing_model(const std::filesystem::path& folder) {
  write_pocket_folder(folder);
  const auto replace = [&](const char* file, const std::string& old, const std::string& with) {
    std::string text(MappedFile(folder / file).text());
    write_file(folder / file, text.replace(text.find(old), old.size(), with));
  };
  replace("tokenizer.json", "<tool_response>", "<|vision_start|>");
  replace("tokenizer.json", "</tool_response>", "<|vision_end|>");
  replace("tokenizer.json", "<tool_call>", "<|image_pad|>");
  FolderModel seeing = with_tower({}, test_tower("tiny"));
  replace("config.json", "{", R"({"vision_config": )" + seeing.outer_settings["vision_config"] + ",");
  for (const Safetensors own(folder); const auto& [name, tensor] : own.tensors()) {
    seeing.tensors[name] = {
        tensor.type_name, tensor.shape, {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()}};
  }
  write_file(folder / "model.safetensors", safetensors_bytes(seeing.tensors));
  return folder;
}

TEST(Api, ShowsImagesAndNamesOneThatItCannot) {
  const TemporaryFolder folder;
  const Llm llm(write_seeing_model(folder.path() / "pocket"), {.threads = 1, .context_tokens = 1024});
  ChatRequest request = question();
  request.max_tokens = 1;
  const int text_tokens = read_all(llm.submit(request)).result.prompt_tokens;
  const std::string file(MappedFile("tests/data/images/wide.png").text());
  request.messages[0].images = {file};
  EXPECT_EQ(read_all(llm.submit(request)).result.prompt_tokens, text_tokens + 12 * 6 + 2);
  EXPECT_THAT([&] { std::ignore = load().submit(request); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("there is no mmproj file")));
  request.messages[0].images.push_back(file.substr(0, 300));
  EXPECT_THAT([&] { std::ignore = llm.submit(request); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("messages[0].images[1] is a damaged PNG")));
}

TEST(Api, StreamsReasoningAndAnswerAndObeysTheRequest) {
  const Llm llm = load();
  EXPECT_EQ(llm.context_tokens(), 1024);
  const Text whole = read_all(llm.submit(question()));
  EXPECT_EQ(whole.result.end, End::Stop);
  EXPECT_FALSE(whole.reasoning.empty());
  ASSERT_THAT(whole.answer, HasSubstr("return"));

  ChatRequest request = question();
  request.stop = {"return"};
  const Text stopped = read_all(llm.submit(request));
  EXPECT_EQ(stopped.answer, whole.answer.substr(0, whole.answer.find("return")));
  EXPECT_EQ(stopped.result.end, End::Stop);

  request = question();
  request.max_tokens = 3;
  request.think = false;
  const Text cut = read_all(llm.submit(request));
  EXPECT_THAT(std::tuple(cut.reasoning, cut.result.end, cut.result.reply_tokens), std::tuple("", End::Length, 3));

  request.max_tokens = 50;
  request.json_schema = R"({"enum": ["yes"]})";
  EXPECT_EQ(read_all(llm.submit(request)).answer, "\"yes\"");
}

TEST(Api, TheSeedOfAReplyRepeatsItFromManyThreads) {
  const Llm llm = load();
  ChatRequest request = question();
  request.temperature = 3;
  request.max_tokens = 12;
  const Text first = read_all(llm.submit(request));
  request.seed = first.result.seed;
  std::array<Text, 3> again;
  {
    std::vector<std::jthread> threads;
    threads.reserve(again.size());
    for (Text& text : again) threads.emplace_back([&] { text = read_all(llm.submit(request)); });
  }
  for (const Text& text : again) EXPECT_EQ(text.reasoning + text.answer, first.reasoning + first.answer);
}

TEST(Api, AStreamOutlivesItsModelAndIsCancelledFromAnotherThread) {
  ChatRequest endless = question();
  endless.max_tokens.reset();
  endless.think = false;
  endless.json_schema = R"({"type": "string", "minLength": 100000})";
  ChatStream stream = load().submit(endless);
  ASSERT_TRUE(stream.next());
  EXPECT_THROW(std::ignore = stream.result(), std::logic_error);
  const std::jthread canceller([&] { stream.cancel(); });
  while (stream.next()) {
  }
  EXPECT_EQ(stream.result().end, End::Cancelled);
}

TEST(Api, MistakesAreNamedAndLeaveTheModelUsable) {
  EXPECT_THAT([] { Llm("absent.gguf"); }, ThrowsMessage<std::runtime_error>(HasSubstr("no such file")));
  const Llm llm = load();
  const auto refuses = [&](const ChatRequest& request, const char* words) {
    EXPECT_THAT([&] { std::ignore = llm.submit(request); }, ThrowsMessage<std::invalid_argument>(HasSubstr(words)));
  };
  const std::vector<ChatMessage> hello{{.content = "Hello"}};
  refuses({}, "messages");
  refuses({.messages = hello, .max_tokens = -1}, "max_tokens");
  refuses({.messages = hello, .temperature = -1}, "temperature");
  refuses({.messages = hello, .top_k = -5}, "top_k");
  refuses({.messages = hello, .json_schema = "{"}, "schema");
  refuses({.messages = {{.content = std::string(5000, '7')}}}, "1024");
  std::ignore = llm.submit(question());
  EXPECT_EQ(read_all(llm.submit(question())).result.end, End::Stop);
}

}  // namespace
}  // namespace outrider

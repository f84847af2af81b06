#include <gmock/gmock.h>
#include <outrider/outrider.h>

#include <array>
#include <stdexcept>
#include <thread>
#include <tuple>
#include <vector>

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

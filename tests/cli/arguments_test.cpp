#include "cli/arguments.h"

#include <gmock/gmock.h>

#include <vector>

namespace outrider::cli {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

Arguments parse(std::vector<const char*> words) {
  words.insert(words.begin(), "outrider");
  return parse_arguments(words);
}

std::string complaint(const std::vector<const char*>& words) {
  try {
    parse(words);
  } catch (const UsageError& error) {
    return error.what();
  }
  return "accepted";
}

TEST(Arguments, ServesOnLoopbackWithPlannedSpeculationByDefault) {
  const Arguments got = parse({"serve", "m.gguf"});
  EXPECT_EQ(got.command, Command::Serve);
  EXPECT_EQ(got.model, "m.gguf");
  EXPECT_EQ(got.server.host, "127.0.0.1");
  EXPECT_EQ(got.server.port, 8080);
  EXPECT_EQ(got.engine.speculation.drafters, DrafterChoice::Auto);
  EXPECT_FALSE(got.engine.speculation.draft_tokens);
}

TEST(Arguments, EveryKeyIsKept) {
  const Arguments got = parse({"serve", "--api-key", "a,b", "m", "--api-key=c", "--max-in-flight-mb", "3"});
  EXPECT_THAT(got.server.api_keys, ElementsAre("a,b", "c"));
  EXPECT_EQ(got.server.max_in_flight_bytes, 3U << 20);
}

TEST(Arguments, FlagsReachTheEngineAndTheServer) {
  const Arguments got = parse({"serve",
                               "--allow-host",
                               "a",
                               "m",
                               "--allow-host=b",
                               "--port",
                               "0",
                               "--ctx",
                               "4096",
                               "--device",
                               "cpu",
                               "--threads",
                               "3",
                               "--spec",
                               "mtp",
                               "--draft-ladder",
                               "1:7, 4:3,32:0",
                               "--max-body-mb",
                               "2",
                               "--prefix-host-mb",
                               "0",
                               "--max-requests",
                               "8"});
  EXPECT_EQ(got.model, "m");
  EXPECT_THAT(got.server.allowed_hosts, ElementsAre("a", "b"));
  EXPECT_EQ(got.server.port, 0);
  EXPECT_EQ(got.server.max_body_bytes, 2U << 20);
  EXPECT_EQ(got.engine.context_tokens, 4096);
  EXPECT_EQ(got.engine.device, DeviceChoice::Cpu);
  EXPECT_EQ(got.engine.threads, 3);
  EXPECT_EQ(got.engine.max_requests, 8);
  EXPECT_EQ(got.engine.prefix_host_bytes, 0U);
  EXPECT_EQ(got.engine.speculation.drafters, DrafterChoice::Mtp);
  EXPECT_THAT(got.engine.speculation.ladder, ElementsAre(FieldsAre(1, 7), FieldsAre(4, 3), FieldsAre(32, 0)));
}

TEST(Arguments, DoctorNeedsNoModelAndMemoryIsInGibibytes) {
  const Arguments got = parse({"doctor", "--gpu-memory", "7.5"});
  EXPECT_EQ(got.command, Command::Doctor);
  EXPECT_EQ(got.engine.gpu_memory_bytes, std::size_t{7680} << 20);
  EXPECT_THROW(parse({"doctor", "--gpu-memory", "10GB"}), UsageError);
}

TEST(Arguments, SamplingFlagsOverrideOnlyWhatTheyName) {
  const Arguments got = parse({"run", "m", "--temperature", "0", "--presence-penalty", "-1.5"});
  const Sampling sampling = got.sampling.over({.temperature = 0.7F, .top_k = 20});
  EXPECT_EQ(sampling.temperature, 0);
  EXPECT_EQ(sampling.presence_penalty, -1.5F);
  EXPECT_EQ(sampling.top_k, 20);
}

TEST(Arguments, APromptIsTakenAsTyped) {
  for (const char* prompt : {"[a, b]", "- one\n- two", "--help", "\"quoted\"", "a=b", "run", "{}", "%%"}) {
    EXPECT_EQ(parse({"run", "m", "-p", prompt}).run.prompt, prompt);
  }
}

TEST(Arguments, BenchArmsCarryTheirSettings) {
  const Arguments got =
      parse({"bench", "m", "--arms", "off,mtp:3,lookup:ladder,auto:tree7", "--draft-ladder", "2:5", "--prefill", "0"});
  const std::vector<Arm>& arms = got.bench.arms;
  ASSERT_EQ(arms.size(), 4);
  EXPECT_EQ(arms[0].speculation.drafters, DrafterChoice::Off);
  EXPECT_EQ(arms[1].speculation.draft_tokens, 3);
  EXPECT_TRUE(arms[1].speculation.ladder.empty());
  EXPECT_EQ(arms[2].speculation.drafters, DrafterChoice::Lookup);
  EXPECT_THAT(arms[2].speculation.ladder, ElementsAre(FieldsAre(2, 5)));
  EXPECT_EQ(arms[3].speculation.tree_nodes, 7);
  EXPECT_FALSE(arms[3].speculation.draft_tokens);
  EXPECT_TRUE(got.bench.prefill.empty());
  EXPECT_THAT(got.bench.workloads, ElementsAre("code", "prose", "json", "edit"));
  EXPECT_TRUE(parse({"bench", "m", "--prompt-file", "a.txt"}).bench.workloads.empty());
}

TEST(Arguments, HelpHasExamplesAndTheVersionANumber) {
  EXPECT_THAT(parse({"--help"}).text, HasSubstr("Examples:"));
  EXPECT_THAT(parse({"serve", "--help"}).text, HasSubstr("--draft-ladder"));
  EXPECT_EQ(parse({"help", "serve"}).text, parse({"serve", "--help"}).text);
  EXPECT_EQ(parse({"run", "-h"}).command, Command::Print);
  EXPECT_THAT(parse({"--version"}).text, testing::MatchesRegex("outrider [0-9]+\\.[0-9]+\\.[0-9]+\n"));
}

TEST(Arguments, EachMistakeIsNamed) {
  const std::vector<std::pair<std::vector<const char*>, const char*>> cases{
      {{}, "a command is needed"},
      {{"serv", "m"}, "unknown command serv; did you mean serve?"},
      {{"serve"}, "MODEL is required"},
      {{"serve", "m", "--prot", "80"}, "unknown flag --prot; did you mean --port?"},
      {{"run", "--temp=1", "m"}, "did you mean --temperature?"},
      {{"run", "m", "--ctx-size", "99"}, "did you mean --ctx?"},
      {{"run", "m", "--frobnicate"}, "see outrider run --help"},
      {{"run", "m", "hello"}, "unexpected word \"hello\"; a prompt goes after -p"},
      {{"run", "m", "serve"}, "unexpected word \"serve\""},
      {{"run", "m", "--ctx"}, "--ctx"},
      {{"run", "m", "--ctx", "8k"}, "--ctx: expected a whole number"},
      {{"run", "m", "--seed", "-1"}, "--seed: expected a whole number"},
      {{"run", "m", "--temperature", "nan"}, "--temperature: expected a number"},
      {{"run", "m", "--draft-tokens", "16"}, "from 1 to 15, not \"16\""},
      {{"run", "m", "--device", "gpu"}, "expected auto, cpu or cuda, not \"gpu\""},
      {{"run", "m", "--spec", "off", "--draft-tokens", "3"}, "--spec off"},
      {{"run", "m", "--draft-tokens", "3", "--draft-ladder", "1:1"}, "excludes"},
      {{"serve", "m", "--port", "65536"}, "from 0 to 65535"},
      {{"serve", "m", "--api-key", ""}, "--api-key: the value is empty"},
      {{"serve", "m", "--host", ""}, "--host: the value is empty"},
      {{"run", "m", "--think=false"}, "think"},
      {{"--device", "cpu", "run", "m"}, "--device goes after the command run"},
      {{"run", "-m", "m"}, "name the model without one"},
      {{"serve", "m", "--max-model-len", "99"}, "did you mean --ctx?"},
      {{"pull", "m", "-c", "99"}, "see outrider pull --help"},
      {{"chat", "m"}, "did you mean run?"},
      {{"rm", "m"}, "unknown command rm; see outrider --help"},
      {{"serve", "m", "--draft-ladder", "4:3,1:7"}, "must rise"},
      {{"serve", "m", "--draft-ladder", "4"}, "REQUESTS:DRAFTS"},
      {{"bench", "m", "--arms", "off:3"}, "off takes no depth"},
      {{"bench", "m", "--arms", "mtp:ladder"}, "need each other"},
      {{"bench", "m", "--concurrency", "1,,2"}, "--concurrency: expected"},
      {{"bench", "m", "--workload", "poems"}, "edit or mixed"},
  };
  for (const auto& [words, expected] : cases) EXPECT_THAT(complaint(words), HasSubstr(expected));
}

}  // namespace
}  // namespace outrider::cli

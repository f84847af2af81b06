#include "cli/arguments.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <list>
#include <vector>

#include "cli/flags.h"
#include "cli/settings.h"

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
  EXPECT_THAT(got.serve.models, ElementsAre("m.gguf"));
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
  EXPECT_THAT(got.serve.models, ElementsAre("m"));
  EXPECT_THAT(got.server.allowed_hosts, ElementsAre("a", "b"));
  EXPECT_EQ(got.server.port, 0);
  EXPECT_EQ(got.server.max_body_bytes, 2U << 20);
  EXPECT_EQ(got.engine.context_tokens, 4096);
  EXPECT_EQ(got.engine.device, DeviceChoice::Cpu);
  EXPECT_EQ(got.engine.gpu_index, std::nullopt);
  EXPECT_EQ(parse({"doctor", "--device", "cuda:2"}).engine.gpu_index, 2);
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
}

TEST(Arguments, SizesAndTimesTakeUnits) {
  const Arguments got = parse({"serve", "m", "--ctx", "32k", "--cache-tokens", "1M", "-n", "1.5K", "--gpu-memory",
                               "512MiB", "--prefix-host-mb", "2g", "--idle-unload", "1.5m"});
  EXPECT_EQ(got.engine.context_tokens, 32768);
  EXPECT_EQ(got.engine.cache_tokens, 1048576);
  EXPECT_EQ(got.server.defaults.max_tokens, 1536);
  EXPECT_EQ(got.engine.gpu_memory_bytes, std::size_t{512} << 20);
  EXPECT_EQ(got.engine.prefix_host_bytes, std::size_t{2} << 30);
  EXPECT_EQ(got.server.idle_unload, std::chrono::seconds(90));
  for (const char* size : {"k", "32kk", "1.0001k", "17m", "-1k", "nan", "inf", "1e3", " 8", ""}) {
    EXPECT_THAT(complaint({"run", "m", "--ctx", size}), HasSubstr("--ctx: expected a whole number")) << size;
  }
}

TEST(Arguments, OnlySeveralModelsUnloadByDefault) {
  const Arguments several = parse({"serve", "a", "b", "--alias", "x", "c"});
  EXPECT_THAT(several.serve.models, ElementsAre("a", "b", "c"));
  EXPECT_EQ(several.server.idle_unload, std::chrono::minutes(5));
  EXPECT_EQ(parse({"serve", "a"}).server.idle_unload.count(), 0);
  EXPECT_EQ(parse({"serve", "a", "b", "--idle-unload", "0"}).server.idle_unload.count(), 0);
}

class SettingsTest : public testing::Test {
 protected:
  void TearDown() override {
    for (const char* name : variables_) unsetenv(name);
    for (const std::string& path : files_) std::filesystem::remove(path);
  }

  void set(const char* name, const char* value) { setenv(variables_.emplace_back(name), value, 1); }

  const char* file(const std::string& text) {
    const std::string& path =
        files_.emplace_back(fmt::format("{}settings-{}-{}", testing::TempDir(), getpid(), files_.size()));
    std::ofstream(path) << text;
    return path.c_str();
  }

 private:
  std::vector<const char*> variables_;
  std::list<std::string> files_;
};

TEST_F(SettingsTest, TheCommandLineOverridesVariablesAndTheyTheFile) {
  set("OUTRIDER_CONFIG", file("model = 'm'\nport = 1\nctx = '1k'\nthreads = 1\nthink = true\nallow-host = ['f']"));
  set("OUTRIDER_PORT", "2");
  set("OUTRIDER_CTX", "2k");
  set("OUTRIDER_THREADS", "");
  set("OUTRIDER_ALLOW_HOST", "a, b");
  const Arguments got = parse({"serve", "--port", "3", "--no-think"});
  EXPECT_THAT(got.serve.models, ElementsAre("m"));
  EXPECT_EQ(got.server.port, 3);
  EXPECT_EQ(got.engine.context_tokens, 2048);
  EXPECT_EQ(got.engine.threads, 1);
  EXPECT_EQ(got.server.defaults.think, false);
  EXPECT_THAT(got.server.allowed_hosts, ElementsAre("a", "b"));
}

TEST_F(SettingsTest, AFileIsReadAsUsersSaveIt) {
  const char* config = file(
      "\xEF\xBB\xBFmodel = [\r\n  \"my model.gguf\",  # the usual one\r\n  'b',\r\n]\r\n\r\n# It's a comment\r\n"
      "max_requests=2\r\napi-key = \"a#b, c\"\r\nchat-template-kwargs = '{\"a\": [1, 2], \"b\": \"#\"}'\r\n"
      "think = false\r\nctx = 100\r\ndraft-ladder = 1:7,4:3\r\n"
      "[run]  # only for it\r\nctx = 200\r\nsystem = \"Be brief.\"");
  const Arguments served = parse({"serve", "--config", config});
  EXPECT_THAT(served.serve.models, ElementsAre("my model.gguf", "b"));
  EXPECT_EQ(served.engine.max_requests, 2);
  EXPECT_THAT(served.server.api_keys, ElementsAre("a#b, c"));
  EXPECT_EQ(served.server.defaults.template_kwargs, R"({"a": [1, 2], "b": "#"})");
  EXPECT_EQ(served.server.defaults.think, false);
  EXPECT_EQ(served.engine.context_tokens, 100);
  EXPECT_EQ(served.engine.speculation.ladder.size(), 2);
  const Arguments run = parse({"run", "--config", config});
  EXPECT_EQ(run.model, "my model.gguf");
  EXPECT_EQ(run.engine.context_tokens, 200);
  EXPECT_EQ(run.run.system, "Be brief.");
}

TEST_F(SettingsTest, AMistakeInAFileIsNamed) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {"prot = 80", "prot is no setting; did you mean --port?"},
      {"n-gpu-layers = 99", "all layers go on the GPU"},
      {"[server]\nport = 80", "[server] is not the name of a command"},
      {"[run]\nport = 80", "port is no setting"},
      {"port = eighty", "port: expected a whole number"},
      {"think = maybe", "think: expected true, false"},
      {"host = a b", "host: expected one value"},
      {"port = 1\nalias = \"a", "a quote in line 2 is not closed"},
      {"alias = ['a'\nport = 1", "brackets"},
      {"api-key = ''", "api-key: the value is empty"},
      {"api-key = []", "api-key: the value is empty"},
      {"draft-tokens = 1\ndraft-ladder = '1:1'", "excludes"},
      {"\xFF\xFEp", "is not UTF-8"},
  };
  for (const auto& [text, expected] : cases) {
    const char* config = file(text);
    EXPECT_THAT(complaint({"serve", "m", "--config", config}), testing::AllOf(HasSubstr(config), HasSubstr(expected)));
  }
  EXPECT_THAT(complaint({"serve", "m", "--config", "absent.toml"}), HasSubstr("absent.toml: No such file"));
}

TEST_F(SettingsTest, EveryFlagHasAVariableThatItsErrorNames) {
  Arguments unused;
  for (const CommandFlags& command : describe_commands(unused)) {
    if (command.find(kConfigFlag) == nullptr) continue;
    for (const Flag& flag : command.flags) {
      if (!flag.names.starts_with('-')) continue;
      std::string variable = "OUTRIDER_" + flag.name().substr(2);
      for (char& letter : variable) letter = letter == '-' ? '_' : static_cast<char>(std::toupper(letter));
      setenv(variable.c_str(), "1", 1);
      const Settings found = read_variables(command);
      unsetenv(variable.c_str());
      EXPECT_THAT(found, ElementsAre(FieldsAre(&flag, testing::_, variable, true)));
    }
  }
  set("OUTRIDER_PORT", "tcp://somewhere");
  EXPECT_THAT(complaint({"serve", "m"}), HasSubstr("OUTRIDER_PORT: expected a whole number"));
  EXPECT_EQ(complaint({"run", "m"}), "accepted");
}

TEST_F(SettingsTest, NothingIsRemovedForAVariable) {
  set("OUTRIDER_MODEL", "owner/name");
  EXPECT_EQ(parse({"run"}).model, "owner/name");
  EXPECT_THAT(complaint({"rm"}), HasSubstr("MODEL is required"));
}

TEST_F(SettingsTest, KeysComeFromAFileAndNoneIsAnError) {
  const char* keys = file("\xEF\xBB\xBFone\r\n\r\n# for the laptop\r\n  two,2 \r\n");
  EXPECT_THAT(parse({"serve", "m", "--api-key-file", keys}).server.api_keys, ElementsAre("one", "two,2"));
  EXPECT_THAT(complaint({"serve", "m", "--api-key-file", file("# none\n \n")}), HasSubstr("holds no key"));
  EXPECT_THAT(complaint({"serve", "m", "--api-key-file", file("")}), HasSubstr("is empty"));
  EXPECT_THAT(complaint({"serve", "m", "--api-key-file", "absent"}), HasSubstr("No such file"));
  set("OUTRIDER_API_KEY", "");
  EXPECT_EQ(complaint({"serve", "m"}), "OUTRIDER_API_KEY: the value is empty");
}

TEST(Arguments, ThePackagedConfigurationIsValid) {
  EXPECT_EQ(parse({"serve", "--config", "packaging/outrider.toml"}).server.host, "127.0.0.1");
}

TEST(Arguments, OtherEnginesFlagsGetTheRightHint) {
  const std::vector<std::pair<std::vector<const char*>, const char*>> cases{
      {{"serve", "m", "-ctk", "q8_0"}, "unknown flag -ctk; use --kv-type"},
      {{"serve", "m", "--kv_cache_dtype=fp8"}, "use --kv-type"},
      {{"serve", "-hf", "owner/name"}, "unknown flag -hf; name the model without one"},
      {{"-hf", "owner/name"}, "unknown flag -hf; begin with a command"},
      {{"serve", "m", "-hx"}, "unknown flag -hx"},
      {{"serve", "m", "-np", "4"}, "unknown flag -np; did you mean --max-requests?"},
      {{"run", "m", "-ngl", "99"}, "all layers go on the GPU"},
      {{"run", "m", "-sm", "row"}, "use --devices"},
      {{"run", "m", "-seed", "1"}, "did you mean --seed?"},
      {{"serve", "m", "--jinja"}, "that is always so"},
      {{"serve", "m", "--served-model-name", "x"}, "did you mean --alias?"},
      {{"serve", "m", "--gpu-memory-utilization", "0.9"}, "a size in GiB"},
      {{"serve", "m", "-cmsx"}, "see outrider serve --help"},
  };
  for (const auto& [words, expected] : cases) EXPECT_THAT(complaint(words), HasSubstr(expected));
  EXPECT_EQ(parse({"run", "m", "-n8", "-p", "-hf"}).run.max_tokens, 8);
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
      {{"run", "m", "--gpu-memory", "10%"}, "--gpu-memory: expected a number"},
      {{"serve", "m", "--alias", "a", "--alias", "b"}, "more aliases than models"},
      {{"serve", "m", "--chat-template-kwargs", "[1]"}, "expected a JSON object"},
      {{"connect", "cursor"}, "expected claude, codex, opencode or aider"},
      {{"connect"}, "TOOL is required"},
      {{"run", "m", "--seed", "-1"}, "--seed: expected a whole number"},
      {{"run", "m", "--temperature", "nan"}, "--temperature: expected a number"},
      {{"run", "m", "--draft-tokens", "16"}, "from 1 to 15, not \"16\""},
      {{"run", "m", "--device", "cuda:"}, "from 0 to"},
      {{"run", "m", "--device", "cuda:-1"}, "from 0 to"},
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
      {{"push", "m"}, "unknown command push; did you mean pull?"},
      {{"quantize", "m"}, "unknown command quantize; see outrider --help"},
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

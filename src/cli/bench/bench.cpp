#include "cli/bench/bench.h"

#include <fmt/format.h>

#include <algorithm>
#include <random>

#include "cli/bench/measure.h"
#include "cli/bench/report.h"
#include "cli/bench/workloads.h"
#include "cli/console.h"
#include "cli/load.h"
#include "cli/prompt_text.h"

namespace outrider::cli {
namespace {

constexpr int kWorkloadPrompts = 64;  // that differ; more requests than this repeat them

struct Workload {
  std::string name;
  std::vector<std::string> prompts;  // requests take them in turn
};

std::vector<Workload> read_workloads(const BenchOptions& options) {
  std::vector<Workload> workloads;
  if (!options.prompt_files.empty()) {
    Workload& own = workloads.emplace_back(Workload{.name = "own"});
    for (const std::string& file : options.prompt_files) own.prompts.push_back(read_prompt_file(file));
  }
  for (const std::string& name : options.workloads) {
    Workload& built_in = workloads.emplace_back(Workload{.name = name});
    for (int index = 0; index < kWorkloadPrompts; ++index) built_in.prompts.push_back(workload_prompt(name, index));
  }
  return workloads;
}

class Benchmark {
 public:
  Benchmark(const RunningModel& model, const Arguments& arguments)
      : engine_(*model.engine),
        chat_(model.chat),
        options_(arguments.bench),
        sampling_(arguments.sampling.over({.temperature = 0})),
        report_{.model = model.name, .device = engine_.device_name(), .repeat = options_.repeat} {
    // An arm that this model cannot run fails now, and not minutes later.
    for (const Arm& arm : options_.arms) engine_.set_speculation(arm.speculation);
  }

  void prefill(int tokens) {
    if (!begin(fmt::format("prefill of {} tokens", tokens), tokens + 1, 1)) return;
    const std::vector<Spread> speeds = measure_prefill(engine_, filler(tokens), options_);
    for (std::size_t arm = 0; arm < speeds.size(); ++arm) {
      report_.prefill.push_back({.tokens = tokens, .arm = options_.arms[arm].name, .tokens_per_second = speeds[arm]});
    }
  }

  void decode(const Workload& workload, int context, int count) {
    const std::vector<TokenId> before = filler(context);
    std::vector<Request> requests;
    std::size_t longest = 0;
    for (int index = 0; index < count; ++index) {
      Request& request = requests.emplace_back(request_for(workload.prompts[index % workload.prompts.size()]));
      request.prompt.insert(request.prompt.begin(), before.begin(), before.end());
      for (int& point : request.branch_points) point += context;
      request.sampling.seed = index;
      longest = std::max(longest, request.prompt.size());
    }
    const std::string title = fmt::format("{}, {} at once{}", workload.name, count,
                                          context > 0 ? fmt::format(", after {} tokens", context) : "");
    if (!begin(title, static_cast<int>(longest) + options_.max_tokens, count)) return;
    report_.decode.push_back({.workload = workload.name,
                              .context = context,
                              .requests = count,
                              .arms = measure_decode(engine_, requests, options_)});
  }

  [[nodiscard]] const BenchReport& report() const { return report_; }

 private:
  // Says what comes next, or why it is left out.
  [[nodiscard]] bool begin(const std::string& title, int tokens, int requests) const {
    const MemoryPlan& plan = engine_.memory_plan();
    if (tokens > plan.context_tokens) {
      note(fmt::format("skipping {}: it needs a context of {} tokens, and there is {}", title, tokens,
                       plan.context_tokens));
      return false;
    }
    if (requests > plan.max_requests || tokens > plan.cache_tokens / requests) {
      note(fmt::format("skipping {}: memory holds {} requests and {} tokens", title, plan.max_requests,
                       plan.cache_tokens));
      return false;
    }
    note("measuring " + title);
    return true;
  }

  [[nodiscard]] Request request_for(const std::string& prompt) const {
    Request request =
        chat_.settings().chat_template.empty()
            ? chat_.prepare_completion(chat_.tokenizer().encode(prompt), {}).request
            : chat_.prepare({.messages = {{.role = Role::User, .content = prompt}}, .thinking = {.enabled = false}})
                  .request;
    request.sampling = sampling_;
    request.max_tokens = options_.max_tokens;
    return request;
  }

  // Tokens of ordinary text in a fixed random order, which gives the lookup drafter nothing to copy.
  [[nodiscard]] std::vector<TokenId> filler(int count) const {
    std::string text;
    for (int index = 0; index < kWorkloadPrompts / 2; ++index) text += workload_prompt("mixed", index);
    const std::vector<TokenId> pool = chat_.tokenizer().encode_plain(text);
    std::vector<TokenId> tokens(count);
    std::ranges::generate(tokens, [&, random = std::mt19937()]() mutable { return pool[random() % pool.size()]; });
    return tokens;
  }

  Engine& engine_;
  const ChatFormat& chat_;
  const BenchOptions& options_;
  Sampling sampling_;
  BenchReport report_;
};

}  // namespace

void bench(const Arguments& arguments) {
  const BenchOptions& options = arguments.bench;
  const std::vector<Workload> workloads = read_workloads(options);
  EngineOptions engine = arguments.engine;
  engine.max_requests = std::ranges::max(options.concurrency);
  const hub::LocalModel local = fetch_loadable(arguments.model, engine);
  const RunningModel model = load_model(local, engine, {});

  Benchmark benchmark(model, arguments);
  for (const int tokens : options.prefill) benchmark.prefill(tokens);
  for (const Workload& workload : workloads) {
    for (const int requests : options.concurrency) benchmark.decode(workload, 0, requests);
    for (const int context : options.decode_at) benchmark.decode(workload, context, 1);
  }

  const BenchReport& report = benchmark.report();
  if (report.prefill.empty() && report.decode.empty()) throw std::runtime_error("every case was skipped");
  print(stdout, options.json ? as_json(report) : as_tables(report));
  for (const DecodeCase& measured : report.decode) {
    if (!std::ranges::all_of(measured.arms, &ArmResult::same_text)) {
      throw std::runtime_error("the text differed between runs, which is a fault in Outrider");
    }
  }
}

}  // namespace outrider::cli

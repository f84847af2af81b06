#include "cli/serve.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "cli/console.h"
#include "cli/load.h"
#include "server/server.h"

namespace outrider::cli {
namespace {

OwnedModel load_served(const hub::LocalModel& local, const EngineOptions& options, const Arguments& arguments) {
  const auto model = std::make_shared<RunningModel>(load_model(local, options, arguments.chat));
  return {.served = {.generator = model->engine.get(),
                     .chat = &model->chat,
                     .sampling = arguments.sampling.over(model->chat.settings().sampling),
                     .max_requests = model->engine->memory_plan().max_requests},
          .owner = model};
}

// Downloads and checks the model now, so that no request waits for a download or finds a fault that could be known.
ModelSource fetch_source(std::size_t index, const Arguments& arguments) {
  EngineOptions options = arguments.engine;
  // A draft or a tower is made for one model.
  if (index > 0) options.draft = options.mmproj = "";
  hub::LocalModel local = fetch_loadable(arguments.serve.models[index], options, false, arguments.chat);
  if (index > 0) check_loadable(local.path, options, arguments.chat);
  std::vector<std::string> names{local.name};
  if (index < arguments.serve.aliases.size()) names.insert(names.begin(), arguments.serve.aliases[index]);
  local.name = names.front();
  return {.names = names, .load = [local, options, &arguments] { return load_served(local, options, arguments); }};
}

// An aliased model answers to its own name as well, unless another has that too.
void keep_distinct_names(std::vector<ModelSource>& sources) {
  std::vector<std::string> all;
  for (const ModelSource& source : sources) all.insert(all.end(), source.names.begin(), source.names.end());
  std::vector<std::string> first_names;
  for (ModelSource& source : sources) {
    if (std::ranges::count(all, source.names.back()) > 1) source.names.resize(1);
    if (std::ranges::count(first_names, source.names.front()) > 0) {
      throw UsageError(fmt::format("two models are named {}; tell them apart with --alias", source.names.front()));
    }
    first_names.push_back(source.names.front());
  }
}

}  // namespace

void serve(const Arguments& arguments) {
  queue_log();
  // At this level the engine tells where a prompt parted from the cache, how far a long one is, and what was paused.
  set_log_level(arguments.log_level.value_or(LogLevel::Debug));
  // The port is taken first, so that a taken one shows before a long download.
  Server server(arguments.server);
  const std::string url = server.url();
  if (arguments.server.api_keys.empty() && !url.starts_with("http://127.") && !url.starts_with("http://[::1]")) {
    spdlog::warn("there is no API key, so whoever can reach this port may use the server; see --api-key-file");
  }
  std::vector<ModelSource> sources;
  sources.reserve(arguments.serve.models.size());
  for (std::size_t i = 0; i < arguments.serve.models.size(); ++i) sources.push_back(fetch_source(i, arguments));
  keep_distinct_names(sources);
  server.serve(std::move(sources), [&] { note("listening on " + url); });
}

}  // namespace outrider::cli

#include "cli/serve.h"

#include <spdlog/spdlog.h>

#include "cli/console.h"
#include "cli/load.h"
#include "server/server.h"

namespace outrider::cli {

void serve(const Arguments& arguments) {
  queue_log();
  // A server's log also tells where a prompt parted from the cache, and when a request was paused.
  spdlog::set_level(spdlog::level::debug);
  // The port is taken first, so that a taken one shows before a long download.
  Server server(arguments.server);
  const auto model = std::make_shared<RunningModel>(load_model(arguments.model, arguments.engine));
  const ServedModel served{.generator = model->engine.get(),
                           .chat = &model->chat,
                           .sampling = arguments.sampling.over(model->chat.settings().sampling),
                           .max_requests = model->engine->memory_plan().max_requests};
  server.serve({{.names = {model->name}, .load = [&] { return OwnedModel{served, model}; }}},
               [&] { note("listening on " + server.url()); });
}

}  // namespace outrider::cli

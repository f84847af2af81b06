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
  const RunningModel model = load_model(arguments.model, arguments.engine);
  server.serve({.name = model.name,
                .generator = model.engine.get(),
                .chat = &model.chat,
                .sampling = arguments.sampling.over(model.chat.settings().sampling)},
               [&] { note("listening on " + server.url()); });
}

}  // namespace outrider::cli

#include "cli/follow.h"

#include <cstdlib>
#include <string>

#include "cli/console.h"
#include "cli/load.h"
#include "engine/ranks/follower.h"

namespace outrider::cli {

// The rank's own thread may be in an exchange that will never end, so these run no destructors.
void follow_leader(const Arguments& arguments) {
  if (arguments.log_level) set_log_level(*arguments.log_level);
  EngineOptions options = arguments.engine;
  options.images = false;
  const std::string& model = arguments.command == Command::Serve ? arguments.serve.models.front() : arguments.model;
  const hub::LocalModel local = fetch_loadable(model, options);
  ranks::follow_leader(local.path, options, [](const std::string& why) {
    last_words("outrider: " + why);
    std::_Exit(1);
  });
}

// The parent hears of every failure, and says it once for all its ranks.
void follow_parent() {
  ranks::follow_parent([](const std::string& /*why*/) { std::_Exit(1); });
}

}  // namespace outrider::cli

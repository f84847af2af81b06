#include <cstddef>
#include <exception>
#include <new>
#include <string>

#include "cli/arguments.h"
#include "cli/bench/bench.h"
#include "cli/check/check.h"
#include "cli/connect.h"
#include "cli/console.h"
#include "cli/doctor.h"
#include "cli/downloads.h"
#include "cli/follow.h"
#include "cli/load.h"
#include "cli/run.h"
#include "cli/serve.h"
#include "cli/show.h"
#include "cli/tune/tune.h"
#include "engine/ranks/follower.h"
#include "formats/mapped_file.h"

namespace outrider::cli {
namespace {

void carry_out(const Arguments& arguments) {
  if (arguments.engine.ranks.node_rank > 0) return follow_leader(arguments);
  switch (arguments.command) {
    case Command::Print:
      print(stdout, arguments.text);
      break;
    case Command::Run:
      run(arguments);
      break;
    case Command::Serve:
      serve(arguments);
      break;
    case Command::Connect:
      connect(arguments);
      break;
    case Command::Bench:
      bench(arguments);
      break;
    case Command::Tune:
      tune(arguments);
      break;
    case Command::Doctor:
      doctor(arguments);
      break;
    case Command::Check:
      check(arguments);
      break;
    case Command::List:
      list_models();
      break;
    case Command::Pull:
      pull(arguments.model, arguments.engine.images);
      break;
    case Command::Show:
      show(arguments);
      break;
    case Command::Remove:
      remove_model(arguments.model);
      break;
  }
}

int fail(const std::string& reason, int status) {
  last_words("outrider: " + reason);
  return status;
}

}  // namespace
}  // namespace outrider::cli

int main(int argc, char** argv) {
  namespace cli = outrider::cli;
  try {
    cli::start_log();
    outrider::exit_when_a_file_is_cut_short("outrider: ");
    const bool follows = argc == 2 && std::string(argv[1]) == outrider::ranks::kFollowCommand;
    follows ? cli::follow_parent() : cli::carry_out(cli::parse_arguments({argv, static_cast<std::size_t>(argc)}));
    return 0;
  } catch (const cli::UsageError& error) {
    return cli::fail(error.what(), 2);
  } catch (const std::bad_alloc&) {
    return cli::fail("out of memory", 1);
  } catch (const std::exception& error) {
    return cli::fail(error.what(), 1);
  }
}

// The processes of ranks that follow a leader.
#pragma once

#include "cli/arguments.h"

namespace outrider::cli {

// For a command with --node-rank above 0. It returns when the leader ends.
void follow_leader(const Arguments& arguments);
// For a process that another Outrider has started for one of its devices.
void follow_parent();

}  // namespace outrider::cli

// How the ranks of other machines join the leader. Each end proves that it knows the secret, which is never sent.
#pragma once

#include <string>

#include "engine/options.h"
#include "engine/ranks/socket.h"
#include "engine/ranks/team.h"

namespace outrider::ranks {

// Waits for every rank of the other nodes, and adds them. A caller without the secret is logged and dropped. One that
// has it but does not suit ends the start, on both sides. Gives the address at which they reached this machine.
std::string admit_nodes(const RankOptions& options, Team& team);

// Connects one of this node's ranks. It keeps trying while the leader is not up yet.
Socket join_leader(const RankOptions& options, int rank);

}  // namespace outrider::ranks

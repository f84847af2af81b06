#pragma once

#include <vector>

#include "model/arena.h"
#include "model/checkpoint/tensor_table.h"
#include "model/draft/shortlist.h"
#include "model/forward.h"

namespace outrider {

// Gives the LM head that drafters use for each shortlist. The heads are the first rows of one copy of the target's,
// which is in Q4_K where that is much smaller: a worse head can only lose drafts. Nothing is written after loading, so
// a change of shortlist between steps is free.
//
// The copy has all rows if `whole_copy` allows that and Q4_K is used. Otherwise it has those of the first shortlist,
// and the target's own head serves for the others. In a tensor split the ranks take the copy's rows in turns.
std::vector<Head> load_draft_heads(const Head& target, const StoredMatrices& stored, const Shortlists& shortlists,
                                   bool whole_copy, const Shard& shard, Arena& arena);

}  // namespace outrider

// The checks that ask the engine for replies.
#pragma once

#include "cli/check/findings.h"
#include "cli/check/subject.h"
#include "engine/engine.h"

namespace outrider::cli {

void examine_known_answers(const Subject& subject, Engine& engine, Findings& findings);
void examine_tool_call(const Subject& subject, Engine& engine, Findings& findings);
// Each drafter's acceptance, and that none changes a token or a log-probability.
void examine_drafts(const Subject& subject, Engine& engine, Findings& findings);

}  // namespace outrider::cli

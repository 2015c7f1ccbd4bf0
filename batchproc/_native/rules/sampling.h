#pragma once

#include "rules/edits.h"
#include "rules/rule.h"

/* Whether the span or log record is kept. If a span is, its trace state is edited to give the threshold. */
bool sample_record(Rule *rule, WireReader record, Edits *edits);

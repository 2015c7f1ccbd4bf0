/* Whether a rule's conditions hold. */
#pragma once

#include "rules/rule.h"

enum { PAIR_KEY = 1, PAIR_VALUE = 2, ENTRY_RESOURCE = 1, RESOURCE_ATTRIBUTES = 1 };
enum { VALUE_TEXT = 1, VALUE_BOOL, VALUE_INT, VALUE_DOUBLE };

/* In a glob, * is any text and ? is any one character. With `any_case` it must be in lower case. */
bool glob_matches(WireReader glob, WireReader text, bool any_case);

/* Whether the message's attributes, which are field `number`, have the key. If so, *value is its AnyValue. */
bool find_attribute(WireReader message, uint32_t number, WireReader key, WireReader *value);

/* The same, in the resource of a message such as ResourceSpans. */
bool find_in_resource(WireReader entry, WireReader key, WireReader *value);

/* Of the conditions on this kind of message. */
bool conditions_hold(Rule *rule, const uint8_t *row, WireReader message);

/* Whether a rule's conditions hold. */
#pragma once

#include "rules/rule.h"

enum { PAIR_KEY = 1, PAIR_VALUE = 2, ENTRY_RESOURCE = 1, RESOURCE_ATTRIBUTES = 1 };
enum { VALUE_TEXT = 1, VALUE_BOOL, VALUE_INT, VALUE_DOUBLE, VALUE_BYTES = 7 };

/* In a glob, * is any text and ? is any one character. With `any_case` it must be in lower case. */
bool glob_matches(WireReader glob, WireReader text, bool any_case);

/* Whether the message's attributes, which are field `number`, have the key: with the `wanted` value, unless NULL. */
bool has_attribute(WireReader message, uint32_t number, WireReader key, PyObject *wanted);

/* The same, in the resource of a message such as ResourceSpans. */
bool resource_has(WireReader entry, WireReader key, PyObject *wanted);

/* Of the conditions on this kind of message. */
bool conditions_hold(Rule *rule, const uint8_t *row, WireReader message);

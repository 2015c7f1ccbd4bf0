#include "rules/conditions.h"

enum { SCOPE = 1, SCOPE_NAME = 1, LOG_SEVERITY = 2, LOG_SEVERITY_TEXT = 3 };

/* The field that holds the name of a span, a log record's event or a metric. */
static const uint8_t NAME_FIELDS[] = {[SIGNAL_TRACES] = 5, [SIGNAL_LOGS] = 12, [SIGNAL_METRICS] = 1};

static inline uint8_t folded(uint8_t byte, bool any_case)
{
    return any_case && (uint8_t)(byte - 'A') < 26 ? byte | 0x20 : byte;
}

static const uint8_t *after_character(const uint8_t *at, const uint8_t *end)
{
    do
        at++;
    while (at < end && (*at & 0xC0) == 0x80);
    return at;
}

/* Only the last star is ever retried, so the time is at most the product of the two lengths. */
bool glob_matches(WireReader glob, WireReader text, bool any_case)
{
    const uint8_t *after_star = NULL, *retry_from = NULL;
    while (text.at < text.end) {
        if (glob.at < glob.end && *glob.at == '*') {
            if ((after_star = ++glob.at) == glob.end)
                return true;
        }
        else if (glob.at < glob.end && (*glob.at == '?' || *glob.at == folded(*text.at, any_case))) {
            text.at = *glob.at++ == '?' ? after_character(text.at, text.end) : text.at + 1;
            continue;
        }
        else if (!after_star)
            return false;
        else {
            glob.at = after_star;
            text.at = after_character(retry_from, text.end);
        }
        if (*glob.at != '*' && *glob.at != '?')
            while (text.at < text.end && folded(*text.at, any_case) != *glob.at)
                text.at++;
        retry_from = text.at;
    }
    while (glob.at < glob.end && *glob.at == '*')
        glob.at++;
    return glob.at == glob.end;
}

static bool text_matches(PyObject *wanted, WireReader text, bool any_case)
{
    return PyBytes_Check(wanted) && glob_matches(contents_of(wanted), text, any_case);
}

static WireReader literal(const char *text)
{
    return (WireReader){(const uint8_t *)text, (const uint8_t *)text + strlen(text)};
}

/* A glob is tried on its decimal digits. */
static bool integer_matches(PyObject *wanted, int64_t number)
{
    char digits[24];
    if (PyBytes_Check(wanted)) {
        snprintf(digits, sizeof digits, "%lld", (long long)number);
        return text_matches(wanted, literal(digits), false);
    }
    if (PyLong_CheckExact(wanted))
        return (int64_t)PyLong_AsUnsignedLongLongMask(wanted) == number;
    return PyFloat_CheckExact(wanted) && PyFloat_AS_DOUBLE(wanted) == (double)number;
}

static bool double_matches(PyObject *wanted, const uint8_t *little_endian)
{
    uint64_t bits = 0;
    double number;
    for (int i = 0; i < 8; i++)
        bits |= (uint64_t)little_endian[i] << 8 * i;
    memcpy(&number, &bits, sizeof number);
    if (PyLong_CheckExact(wanted))
        return (double)(int64_t)PyLong_AsUnsignedLongLongMask(wanted) == number;
    return PyFloat_CheckExact(wanted) && PyFloat_AS_DOUBLE(wanted) == number;
}

/* A parser merges repeated values, and keeps the last of their fields. */
static bool value_matches(PyObject *wanted, WireReader pair)
{
    bool matches = false;
    for (WireField value, field; next_numbered(&pair, PAIR_VALUE, &value);)
        while (value.body.at < value.body.end && !read_field(&value.body, &field))
            if (field.number == VALUE_TEXT && field.type == READ_DELIMITED)
                matches = text_matches(wanted, field.body, false);
            else if (field.number == VALUE_BOOL && field.type == READ_VARINT)
                matches = wanted == (field.value ? Py_True : Py_False);
            else if (field.number == VALUE_INT && field.type == READ_VARINT)
                matches = integer_matches(wanted, (int64_t)field.value);
            else if (field.number == VALUE_DOUBLE && field.type == READ_FIXED64)
                matches = double_matches(wanted, field.body.at);
            else if (field.number <= VALUE_BYTES)
                matches = false;
    return matches;
}

bool has_attribute(WireReader message, uint32_t number, WireReader key, PyObject *wanted)
{
    for (WireField pair; next_numbered(&message, number, &pair);)
        if (same_text(last_body(pair.body, PAIR_KEY), key) && (!wanted || value_matches(wanted, pair.body)))
            return true;
    return false;
}

bool resource_has(WireReader entry, WireReader key, PyObject *wanted)
{
    for (WireField resource; next_numbered(&entry, ENTRY_RESOURCE, &resource);)
        if (has_attribute(resource.body, RESOURCE_ATTRIBUTES, key, wanted))
            return true;
    return false;
}

static WireReader scope_name(WireReader entry)
{
    WireReader name = {entry.end, entry.end};
    for (WireField scope, field; next_numbered(&entry, SCOPE, &scope);)
        while (next_numbered(&scope.body, SCOPE_NAME, &field))
            name = field.body;
    return name;
}

/* A glob is tried on the record's own text, and on the name of its number's range. */
static bool severity_matches(PyObject *wanted, WireReader record)
{
    static const char *const names[] = {"trace", "debug", "info", "warn", "error", "fatal"};
    uint64_t number = 0;
    WireReader rest = record;
    for (WireField field; rest.at < rest.end && !read_field(&rest, &field);)
        if (field.number == LOG_SEVERITY && field.type == READ_VARINT)
            number = (uint32_t)field.value;
    if (!PyBytes_Check(wanted))
        return integer_matches(wanted, (int64_t)number);
    return text_matches(wanted, last_body(record, LOG_SEVERITY_TEXT), true)
           || (number - 1 < 4 * Py_ARRAY_LENGTH(names) && text_matches(wanted, literal(names[(number - 1) / 4]), true));
}

static bool holds(Rule *rule, Condition *condition, const uint8_t *row, WireReader message)
{
    switch (condition->subject) {
    case ON_RESOURCE:
        return resource_has(message, condition->key, condition->wanted);
    case ON_SCOPE:
        return text_matches(condition->wanted, scope_name(message), false);
    case ON_NAME:
        return text_matches(condition->wanted, last_body(message, NAME_FIELDS[rule->signal]), false);
    case ON_SEVERITY:
        return severity_matches(condition->wanted, message);
    default:
        return has_attribute(message, row[AT_ATTRIBUTES], condition->key, condition->wanted);
    }
}

bool conditions_hold(Rule *rule, const uint8_t *row, WireReader message)
{
    for (Condition *one = rule->conditions; one < rule->conditions + rule->condition_count; one++)
        if (one->kind == row[AT_KIND] && !holds(rule, one, row, message))
            return false;
    return true;
}

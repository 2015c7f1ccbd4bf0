/* OpenTelemetry's consistent probability sampling. A trace has 56 bits of randomness: the `rv` in its trace state's
 * `ot` member, or else the end of its id. It is kept if that reaches the threshold, which is recorded there as `th`. */
#include "rules/sampling.h"

enum { SPAN_TRACE_ID = 1, SPAN_TRACE_STATE = 3, LOG_TRACE_ID = 9, ID_BYTES = 16, RANDOM_BYTES = 7, DIGITS = 14 };

#define LITERAL(text) ((WireReader){(const uint8_t *)(text), (const uint8_t *)(text) + sizeof(text) - 1})

/* Takes the list's next item, without the spaces around it. It may be empty. */
static WireReader next_item(WireReader *list, uint8_t separator)
{
    const uint8_t *end = memchr(list->at, separator, length_of(*list));
    WireReader item = {list->at, end ? end : list->end};
    list->at = end ? end + 1 : list->end;
    while (item.at < item.end && (*item.at == ' ' || *item.at == '\t'))
        item.at++;
    while (item.at < item.end && (item.end[-1] == ' ' || item.end[-1] == '\t'))
        item.end--;
    return item;
}

static bool starts_with(WireReader item, WireReader prefix)
{
    return length_of(item) >= length_of(prefix) && memcmp(item.at, prefix.at, length_of(prefix)) == 0;
}

/* What follows the prefix in the first item that has it. Empty if none does. */
static WireReader value_in(WireReader list, uint8_t separator, WireReader prefix)
{
    while (list.at < list.end) {
        WireReader item = next_item(&list, separator);
        if (starts_with(item, prefix))
            return (WireReader){item.at + length_of(prefix), item.end};
    }
    return list;
}

/* The leading hexadecimal digits of 56 bits. */
static bool read_bits(WireReader digits, uint64_t *bits)
{
    static const char hex[] = "0123456789abcdef";
    uint64_t value = 0;
    if (digits.at == digits.end || length_of(digits) > DIGITS)
        return false;
    for (size_t i = 0; i < DIGITS; i++) {
        const char *digit = i < length_of(digits) ? memchr(hex, digits.at[i], 16) : hex;
        if (!digit)
            return false;
        value = value << 4 | (uint64_t)(digit - hex);
    }
    *bits = value;
    return true;
}

/* Inserts the items that lack the prefix, each with the separator, which is a string of one byte, after or before. */
static void insert_others(Edits *edits, const uint8_t *at, WireReader list, WireReader separator, WireReader prefix,
                          bool after)
{
    while (list.at < list.end) {
        WireReader item = next_item(&list, *separator.at);
        if (item.at < item.end && !starts_with(item, prefix)) {
            edits_replace(edits, at, at, after ? item : separator);
            edits_replace(edits, at, at, after ? separator : item);
        }
    }
}

/* A member that has changed goes first, as W3C requires. */
static void write_threshold(Rule *rule, WireReader span, WireReader state, WireReader ours, Edits *edits)
{
    const uint8_t *end = span.end;
    for (WireField old; state.at < state.end && next_numbered(&span, SPAN_TRACE_STATE, &old);)
        edits_delete(edits, old.start, old.body.end);
    edits_insert_tag(edits, end, SPAN_TRACE_STATE);
    Mark mark = edits_open(edits);
    edits_replace(edits, end, end, LITERAL("ot="));
    insert_others(edits, end, ours, LITERAL(";"), LITERAL("th:"), true);
    edits_replace(edits, end, end, rule->text);
    insert_others(edits, end, state, LITERAL(","), LITERAL("ot="), false);
    edits_close_new(edits, mark, end);
}

bool sample_record(Rule *rule, WireReader record, Edits *edits)
{
    bool is_span = rule->signal == SIGNAL_TRACES;
    WireReader id = {record.end, record.end}, state = id, rest = record;
    for (WireField field; next_delimited(&rest, &field);)
        if (field.number == (is_span ? SPAN_TRACE_ID : LOG_TRACE_ID))
            id = field.body;
        else if (is_span && field.number == SPAN_TRACE_STATE)
            state = field.body;
    static const uint8_t invalid[ID_BYTES];
    if (length_of(id) != ID_BYTES || memcmp(id.at, invalid, ID_BYTES) == 0)
        return true;
    WireReader ours = value_in(state, ',', LITERAL("ot=")), given = value_in(ours, ';', LITERAL("rv:"));
    uint64_t randomness = 0, earlier = 0;
    if (length_of(given) != DIGITS || !read_bits(given, &randomness))
        for (const uint8_t *at = id.end - RANDOM_BYTES; at < id.end; at++)
            randomness = randomness << 8 | *at;
    if (randomness < rule->number)
        return false;
    read_bits(value_in(ours, ';', LITERAL("th:")), &earlier);
    if (is_span && earlier < rule->number)
        write_threshold(rule, record, state, ours, edits);
    return true;
}

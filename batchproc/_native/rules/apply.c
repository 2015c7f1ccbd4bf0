/* Applies a rule to a serialized request or record, in one walk. A mask takes two: the first gathers the texts, so that
 * one call of the pattern's engine serves them all. The messages have been validated, or were encoded by us. */
#include "rules/apply.h"
#include "os/interrupts.h"
#include "rules/conditions.h"
#include "rules/sampling.h"

enum { FAILED = -1, GONE, KEPT, UNSURE };
enum { MAX_DEPTH = 128 };

typedef struct {
    Rule *rule;
    bool open;
    Edits edits;
    size_t dropped, scopes; /* records, and scopes for which the conditions held */
    /* For a mask. Offsets are into all the texts, joined by line feeds. */
    Buffer *texts, *ends; /* NULL in the second walk */
    size_t offset;
    const uint8_t *matches, *matches_end; /* the native uint64 at which each starts and ends, in order */
} Walk;

static int gather_text(Walk *walk, WireReader text)
{
    uint64_t end = walk->texts->size + length_of(text);
    uint8_t *at = buffer_reserve(walk->texts, length_of(text) + 1);
    if (!at || !append(walk->ends, &end, sizeof end))
        return FAILED;
    memcpy(at, text.at, length_of(text));
    at[length_of(text)] = '\n';
    walk->texts->size = (size_t)end + 1;
    return KEPT;
}

static inline bool within_character(const uint8_t *at, WireReader text, int role)
{
    return role != BYTES && at > text.at && at < text.end && (*at & 0xC0) == 0x80;
}

/* A match grows to whole characters, since a pattern can name single bytes. */
static void mask_text(Walk *walk, WireReader text, int role)
{
    const uint8_t *done = text.at;
    for (uint64_t match[2]; walk->matches + sizeof match <= walk->matches_end; walk->matches += sizeof match) {
        memcpy(match, walk->matches, sizeof match);
        if (match[0] < walk->offset || match[1] < match[0] || match[1] > walk->offset + length_of(text))
            break;
        const uint8_t *from = text.at + (match[0] - walk->offset), *to = text.at + (match[1] - walk->offset);
        while (within_character(from, text, role))
            from--;
        while (within_character(to, text, role))
            to++;
        if (to > done) {
            edits_replace(&walk->edits, Py_MAX(from, done), to, walk->rule->text);
            done = to;
        }
    }
    walk->offset += length_of(text) + 1;
}

static int edit_text(Walk *walk, const WireField *field, int role)
{
    Rule *rule = walk->rule;
    bool masks = rule->action == MASK && field->value;
    if (masks && walk->texts)
        return gather_text(walk, field->body);
    if (!masks && !(rule->action == TRUNCATE && role != MASKED_TEXT && field->value > rule->number))
        return KEPT;
    Mark mark = edits_open(&walk->edits);
    if (masks)
        mask_text(walk, field->body, role);
    else {
        const uint8_t *end = field->body.at + rule->number;
        while (within_character(end, field->body, role))
            end--;
        edits_delete(&walk->edits, end, field->body.end);
    }
    edits_close(&walk->edits, mark, field);
    return KEPT;
}

static inline bool names_key(Rule *rule, WireReader key)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rule->keys); i++)
        if (glob_matches(contents_of(PyTuple_GET_ITEM(rule->keys, i)), key, true))
            return true;
    return false;
}

static bool is_removed(Rule *rule, WireReader pair)
{
    for (WireField key; next_numbered(&pair, PAIR_KEY, &key);)
        if (names_key(rule, key.body))
            return true;
    return false;
}

/* Most attributes are short, with one text or number. This reads such a KeyValue, whose `text` may then be empty. */
static inline bool read_short_pair(WireReader pair, WireReader *key, WireReader *text)
{
    size_t size = length_of(pair);
    if (size < 6 || size > 128 || pair.at[0] != DELIMITED(PAIR_KEY) || pair.at[1] > size - 6)
        return false;
    *key = (WireReader){pair.at + 2, pair.at + 2 + pair.at[1]};
    const uint8_t *value = key->end + 2;
    size_t rest = (size_t)(pair.end - value);
    if (key->end[0] != DELIMITED(PAIR_VALUE) || key->end[1] != rest)
        return false;
    *text = (WireReader){value + 2, pair.end};
    if (value[0] == DELIMITED(VALUE_TEXT))
        return value[1] == rest - 2;
    WireReader scalar = {value, pair.end};
    WireField field;
    text->at = pair.end;
    return !read_field(&scalar, &field) && field.type != READ_DELIMITED && scalar.at == pair.end;
}

/* KEPT if the message is plainly one that the rule will not change, which saves walking it. Otherwise UNSURE. */
static inline int pass_over(Walk *walk, Kind kind, WireReader message)
{
    Rule *rule = walk->rule;
    WireReader key, text;
    if (rule->action == TRUNCATE)
        return (kind < RESOURCES || kind == RECORD) && length_of(message) <= rule->number ? KEPT : UNSURE;
    if (kind != KEY_VALUE || !read_short_pair(message, &key, &text))
        return UNSURE;
    if (rule->action == REMOVE)
        return names_key(rule, key) ? UNSURE : KEPT;
    return text.at == text.end ? KEPT : walk->texts ? gather_text(walk, text) : UNSURE;
}

/* `pairs` has each key, and then its KeyValue with a length before it. */
static void delete_overwritten(Walk *walk, PyObject *pairs, WireReader message, uint32_t number)
{
    for (WireField old; walk->rule->overwrites && next_numbered(&message, number, &old);)
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pairs); i += 2)
            if (same_text(last_body(old.body, PAIR_KEY), contents_of(PyTuple_GET_ITEM(pairs, i)))) {
                edits_delete(&walk->edits, old.start, old.body.end);
                break;
            }
}

/* Inserts the pairs that the message lacks as its field `number`. A `number` of 0 means the message's resource. */
static void insert_pairs(Walk *walk, PyObject *pairs, WireReader message, uint32_t number, const uint8_t *at)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pairs); i += 2) {
        WireReader key = contents_of(PyTuple_GET_ITEM(pairs, i));
        if (walk->rule->overwrites
            || !(number ? has_attribute(message, number, key, NULL) : resource_has(message, key, NULL))) {
            edits_insert_tag(&walk->edits, at, number ? number : RESOURCE_ATTRIBUTES);
            edits_replace(&walk->edits, at, at, contents_of(PyTuple_GET_ITEM(pairs, i + 1)));
        }
    }
}

static int edit_fields(Walk *walk, const uint8_t *row, WireReader message, int depth);

/* Sets the attributes in the first resource of a message such as ResourceSpans, which need not have one. */
static void set_in_resource(Walk *walk, WireReader entry, const WireField *resource, bool first)
{
    Edits *edits = &walk->edits;
    if (!resource)
        edits_insert_tag(edits, entry.end, ENTRY_RESOURCE);
    Mark mark = edits_open(edits);
    if (resource)
        delete_overwritten(walk, walk->rule->resource_pairs, resource->body, RESOURCE_ATTRIBUTES);
    if (first)
        insert_pairs(walk, walk->rule->resource_pairs, entry, 0, resource ? resource->body.end : entry.end);
    resource ? edits_close(edits, mark, resource) : edits_close_new(edits, mark, entry.end);
}

static int edit_record(Walk *walk, const uint8_t *row, WireReader record, int depth)
{
    Rule *rule = walk->rule;
    if (rule->action == SET) {
        delete_overwritten(walk, rule->record_pairs, record, row[AT_ATTRIBUTES]);
        insert_pairs(walk, rule->record_pairs, record, row[AT_ATTRIBUTES], record.end);
        return KEPT;
    }
    if (rule->action != DROP && rule->action != SAMPLE)
        return edit_fields(walk, row, record, depth);
    if (rule->action == SAMPLE && sample_record(rule, record, &walk->edits))
        return KEPT;
    walk->dropped++;
    return GONE;
}

static inline bool hides(Rule *rule)
{
    return rule->action == REMOVE || rule->action == MASK || rule->action == TRUNCATE;
}

static inline int edit_message(Walk *walk, const uint8_t *row, WireReader message, int depth)
{
    Rule *rule = walk->rule;
    Kind kind = row[AT_KIND];
    if (kind == KEY_VALUE && rule->action == REMOVE && is_removed(rule, message))
        return GONE;
    if (kind >= RESOURCES && !(walk->open && hides(rule)) && !conditions_hold(rule, row, message))
        return KEPT;
    walk->scopes += kind == SCOPES;
    return kind == RECORD ? edit_record(walk, row, message, depth) : edit_fields(walk, row, message, depth);
}

/* GONE if the message held records, and has lost them all. */
static int edit_fields(Walk *walk, const uint8_t *row, WireReader message, int depth)
{
    if (depth == MAX_DEPTH) {
        PyErr_SetString(PyExc_ValueError, "messages are nested too deep");
        return FAILED;
    }
    Rule *rule = walk->rule;
    Kind kind = row[AT_KIND];
    bool own = hides(rule) && (kind < RESOURCES || (int)kind >= rule->innermost);
    bool sets = kind == RESOURCES && PyTuple_GET_SIZE(rule->resource_pairs), was_set = false;
    size_t members[] = {[GONE] = 0, [KEPT] = 0};
    WireReader rest = message;
    for (WireField field; next_delimited(&rest, &field);) {
        int role = field.number < ROW_FIELDS ? row[field.number] : field.number == RETIRED_FIELD ? row[0] : UNTOUCHED;
        if (role < MESSAGE) {
            if (own && role && edit_text(walk, &field, role) == FAILED)
                return FAILED;
            continue;
        }
        const uint8_t *inner = rule->rows + (role - MESSAGE) * ROW_BYTES;
        bool is_member = inner[AT_KIND] >= RESOURCES;
        if (sets && field.number == ENTRY_RESOURCE) {
            set_in_resource(walk, message, &field, !was_set);
            was_set = true;
        }
        if (!own && !is_member)
            continue;
        int result = pass_over(walk, inner[AT_KIND], field.body);
        if (result == UNSURE) {
            Mark mark = edits_open(&walk->edits);
            result = edit_message(walk, inner, field.body, depth + 1);
            result == GONE ? edits_close_deleted(&walk->edits, mark, &field) : edits_close(&walk->edits, mark, &field);
        }
        if (result == FAILED)
            return FAILED;
        members[result] += is_member;
    }
    if (sets && !was_set)
        set_in_resource(walk, message, NULL, true);
    return depth && members[GONE] && !members[KEPT] ? GONE : KEPT;
}

/* `find` has no faults that come and go, so an exception that it does not repeat is the application's. */
static PyObject *call_find(Walk *walk)
{
    PyObject *args = Py_BuildValue("y#y#", walk->texts->data, (Py_ssize_t)walk->texts->size, walk->ends->data,
                                   (Py_ssize_t)walk->ends->size);
    PyObject *matches = args ? PyObject_Call(walk->rule->find, args, NULL) : NULL;
    if (args && !matches && !PyErr_ExceptionMatches(PyExc_MemoryError)) {
        PyObject *error = take_exception();
        if ((matches = PyObject_Call(walk->rule->find, args, NULL)))
            raise_later(Py_NewRef(error));
        Py_DECREF(error);
    }
    Py_XDECREF(args);
    return matches;
}

/* Walks the message to gather its texts, and asks the rule's `find` where they match. NULL with an exception set. */
static PyObject *find_matches(Walk *walk, const uint8_t *row, WireReader message)
{
    Buffer texts, ends;
    buffer_init(walk->texts = &texts, PY_SSIZE_T_MAX / 4);
    buffer_init(walk->ends = &ends, PY_SSIZE_T_MAX / 4);
    PyObject *matches = NULL;
    if (edit_message(walk, row, message, 0) != FAILED)
        matches = texts.size ? call_find(walk) : PyBytes_FromStringAndSize(NULL, 0);
    if (matches && PyBytes_Size(matches) < 0)
        Py_CLEAR(matches);
    buffer_free(&texts);
    buffer_free(&ends);
    walk->texts = walk->ends = NULL;
    return matches;
}

/* Leaves the changes in `walk->edits`, which the caller must free. */
static int walk_message(Walk *walk, Rule *rule, Py_ssize_t row_number, WireReader message, size_t limit, bool open)
{
    const uint8_t *row = rule->rows + row_number * ROW_BYTES;
    walk->rule = rule;
    walk->open = open;
    walk->dropped = walk->scopes = walk->offset = 0;
    edits_init(&walk->edits, limit);
    if (rule->action != MASK)
        return edit_message(walk, row, message, 0);
    PyObject *matches = find_matches(walk, row, message);
    if (!matches)
        return FAILED;
    walk->matches = contents_of(matches).at;
    walk->matches_end = contents_of(matches).end;
    int result = PyBytes_GET_SIZE(matches) ? edit_message(walk, row, message, 0) : KEPT;
    Py_DECREF(matches);
    return result;
}

static bool has_changes(Edits *edits)
{
    return edits->count || edits->failed;
}

static int replace_contents(Buffer *record, Edits *edits)
{
    Buffer edited;
    buffer_init(&edited, record->limit);
    int status = edits_apply(edits, (WireReader){record->data, record->data + record->size}, &edited);
    record->size = 0;
    if (status == 0 && !append(record, edited.data, edited.size))
        status = -1;
    record->full |= edited.full;
    buffer_free(&edited);
    return status;
}

int rules_apply(PyObject *rules, Buffer *record, bool open)
{
    int result = KEPT;
    for (Py_ssize_t i = 0; result == KEPT && i < PyTuple_GET_SIZE(rules); i++) {
        Rule *rule = (Rule *)PyTuple_GET_ITEM(rules, i);
        if (!Py_IS_TYPE(rule, &RuleType)) {
            PyErr_SetString(PyExc_TypeError, "expected a Rule");
            return FAILED;
        }
        bool too_short = rule->action == TRUNCATE && record->size <= rule->number;
        if (too_short || (rule->action == SET && !PyTuple_GET_SIZE(rule->record_pairs)))
            continue;
        Walk walk;
        WireReader message = {record->data, record->data + record->size};
        result = walk_message(&walk, rule, rule->record_row, message, record->limit, open);
        if (result == KEPT && has_changes(&walk.edits) && replace_contents(record, &walk.edits) < 0)
            result = FAILED;
        edits_free(&walk.edits);
        if (result == GONE && !open) {
            Py_BEGIN_CRITICAL_SECTION(rule);
            rule->dropped++;
            Py_END_CRITICAL_SECTION();
        }
    }
    return result;
}

static PyObject *apply_rule(PyObject *Py_UNUSED(module), PyObject *args)
{
    Rule *rule;
    PyObject *request, *edited = NULL;
    Py_ssize_t limit = INT32_MAX;
    if (!PyArg_ParseTuple(args, "O!S|n", &RuleType, &rule, &request, &limit))
        return NULL;
    Walk walk;
    Buffer out;
    buffer_init(&out, (size_t)Py_MAX(0, Py_MIN(limit, INT32_MAX)));
    if (walk_message(&walk, rule, 0, contents_of(request), out.limit, false) == FAILED)
        ;
    else if (!has_changes(&walk.edits))
        edited = Py_NewRef(request);
    else if (edits_apply(&walk.edits, contents_of(request), &out) == 0)
        edited = buffer_finish(&out);
    edits_free(&walk.edits);
    buffer_free(&out);
    return edited ? Py_BuildValue("NnN", edited, (Py_ssize_t)walk.dropped, PyBool_FromLong(walk.scopes > 0)) : NULL;
}

PyMethodDef rules_functions[] = {{"apply_rule", apply_rule, METH_VARARGS, NULL}, {0}};

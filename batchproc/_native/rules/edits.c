#include "rules/edits.h"

void edits_free(Edits *edits)
{
    if (edits->items != edits->first)
        PyMem_Free(edits->items);
}

/* If it cannot grow, the list starts again. Its contents are then nonsense, but every mark stays within it. */
void edits_grow(Edits *edits)
{
    bool allowed = !edits->failed && 2 * edits->capacity * sizeof(Edit) <= 4 * edits->limit + (64 << 10);
    Edit *items = !allowed ? NULL : PyMem_New(Edit, 2 * edits->capacity);
    if (!items) {
        edits->failed = true;
        edits->count = 0;
        return;
    }
    memcpy(items, edits->items, edits->count * sizeof *items);
    edits_free(edits);
    edits->items = items;
    edits->capacity *= 2;
}

static void put_number(Edits *edits, Mark mark, const uint8_t *from, const uint8_t *to, uint64_t number)
{
    Edit *edit = &edits->items[mark.index];
    *edit = (Edit){.from = from, .to = to};
    edit->size = (size_t)(put_varint(edit->own, number) - edit->own);
    edits->growth += (Py_ssize_t)edit->size - (to - from);
}

void edits_replace(Edits *edits, const uint8_t *from, const uint8_t *to, WireReader text)
{
    size_t index = edits_open(edits).index;
    edits->items[index] = (Edit){.from = from, .to = to, .bytes = text.at, .size = (size_t)(text.end - text.at)};
    edits->growth += (text.end - text.at) - (to - from);
}

void edits_delete(Edits *edits, const uint8_t *from, const uint8_t *to)
{
    edits_replace(edits, from, to, (WireReader){from, from});
}

void edits_insert_tag(Edits *edits, const uint8_t *at, uint32_t number)
{
    put_number(edits, edits_open(edits), at, at, (uint64_t)number << 3 | READ_DELIMITED);
}

void edits_resize(Edits *edits, Mark mark, const WireField *field)
{
    const uint8_t *length = field->start;
    while (*length++ & 0x80) /* the tag */
        ;
    put_number(edits, mark, length, field->body.at, field->value + (uint64_t)(edits->growth - mark.growth));
}

void edits_close_new(Edits *edits, Mark mark, const uint8_t *at)
{
    put_number(edits, mark, at, at, (uint64_t)(edits->growth - mark.growth));
}

void edits_close_deleted(Edits *edits, Mark mark, const WireField *field)
{
    edits->count = mark.index;
    edits->growth = mark.growth;
    edits_delete(edits, field->start, field->body.end);
}

int edits_apply(Edits *edits, WireReader message, Buffer *out)
{
    size_t size = (size_t)(message.end - message.at + edits->growth);
    if (edits->failed || size > edits->limit)
        return buffer_overflow(out);
    uint8_t *at = buffer_reserve(out, size);
    if (!at)
        return -1;
    for (Edit *edit = edits->items; edit < edits->items + edits->count; message.at = edit++->to) {
        memcpy(at, message.at, (size_t)(edit->from - message.at));
        at += edit->from - message.at;
        memcpy(at, edit->bytes ? edit->bytes : edit->own, edit->size);
        at += edit->size;
    }
    memcpy(at, message.at, (size_t)(message.end - message.at));
    return buffer_commit(out, at + (message.end - message.at));
}

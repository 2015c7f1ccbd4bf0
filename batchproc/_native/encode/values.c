#include "encode/values.h"
#include "os/interrupts.h"

/* Protobuf's parsers accept 100 levels of message. The deepest attribute, an event's, has its value at the
 * seventh, and an exemplar's lies deeper still. An array adds two levels and a map three. */
enum { FREE_LEVELS = 100 - 7, EXEMPLAR_LEVELS = 2, ARRAY_LEVELS = 2, MAP_LEVELS = 3 };

/* The fields of AnyValue, and of KeyValue. ArrayValue and KeyValueList each repeat field 1. */
enum { EMPTY, STRING, BOOL, INT, DOUBLE, ARRAY, MAP, BYTES };
enum { KEY = 1, VALUE };

/* A container that is being written, and those around it. */
typedef struct Nest {
    Codec *codec;
    Buffer *out;
    PyObject *container; /* NULL at the top */
    const struct Nest *outer;
    int levels;
} Nest;

static int write_value(const Nest *nest, uint8_t tag, PyObject *value);

static int write_placeholder(Buffer *out, const char *text)
{
    return write_bytes(out, DELIMITED(STRING), text, strlen(text));
}

static int write_text_of(Buffer *out, uint8_t tag, PyObject *object)
{
    PyObject *text = text_of(object);
    int result = text ? write_text(out, tag, text) : -1;
    Py_XDECREF(text);
    return result;
}

/* Most attributes are a pair of strs. Knowing their lengths beforehand saves moving a long one. */
static inline int write_text_item(Buffer *out, uint8_t tag, PyObject *key, PyObject *value)
{
    if (ready_text(key) < 0 || ready_text(value) < 0)
        return -1;
    /* Measuring a short text that is not ASCII takes nearly as long as converting it, so convert it first. */
    uint8_t brief[4 * 64];
    bool is_brief = !PyUnicode_IS_ASCII(value) && PyUnicode_GET_LENGTH(value) <= 64;
    size_t key_size = text_size(key);
    size_t size = is_brief ? (size_t)(put_wide_text(brief, value) - brief) : text_size(value);
    bool is_short = key_size + size + 6 < 0x80; /* then every length takes one byte */
    size_t any_size = is_short ? size + 2 : field_size(size);
    size_t item_size = is_short ? key_size + size + 6 : field_size(key_size) + field_size(any_size);
    uint8_t *at = buffer_reserve(out, 11 + item_size);
    if (!at)
        return -1;
    at = put_header(put_header(at, tag, item_size), DELIMITED(KEY), key_size);
    at = put_text(at, key, key_size);
    at = put_header(put_header(at, DELIMITED(VALUE), any_size), DELIMITED(STRING), size);
    return buffer_commit(out, is_brief ? (uint8_t *)memcpy(at, brief, size) + size : put_text(at, value, size));
}

static inline int write_item(const Nest *nest, uint8_t tag, PyObject *key, PyObject *value)
{
    Buffer *out = nest->out;
    if (PyUnicode_CheckExact(key) && PyUnicode_CheckExact(value))
        return write_text_item(out, tag, key, value);
    Py_ssize_t start = open_field(out, tag);
    if (start < 0)
        return -1;
    /* The stock encoder calls str() on nested keys only, which shows in a subclass such as an enum. */
    int result = PyUnicode_CheckExact(key) ? write_text(out, DELIMITED(KEY), key)
                 : nest->container         ? write_text_of(out, DELIMITED(KEY), key)
                                           : take_text(out, DELIMITED(KEY), Py_NewRef(key));
    if (result < 0 || write_value(nest, DELIMITED(VALUE), value) < 0)
        return -1;
    return close_field(out, start);
}

/* Takes references to up to `room` keys and values at one instant. Returns how many the dict has. */
static Py_ssize_t copy_items(PyObject *dict, PyObject **items, Py_ssize_t room)
{
    Py_ssize_t count, position = 0;
    Py_BEGIN_CRITICAL_SECTION(dict);
    count = 2 * PyDict_GET_SIZE(dict);
    for (Py_ssize_t i = 0; count <= room && i < count; i += 2) {
        PyDict_Next(dict, &position, &items[i], &items[i + 1]);
        Py_INCREF(items[i]);
        Py_INCREF(items[i + 1]);
    }
    Py_END_CRITICAL_SECTION();
    return count;
}

/* Writes from a copy, because a value's __str__ or another thread may change the dict meanwhile.
 * The copy is made in `few` if that has room. Nested dicts get none, which keeps deep recursion cheap. */
static int write_dict(const Nest *nest, uint8_t tag, PyObject *dict, PyObject **few, Py_ssize_t room)
{
    PyObject **items = few;
    Py_ssize_t count;
    while ((count = copy_items(dict, items, room)) > room) {
        if (items != few)
            PyMem_Free(items);
        room = count + count / 4;
        if (!(items = PyMem_Malloc((size_t)room * sizeof *items))) {
            PyErr_NoMemory();
            return -1;
        }
    }
    int result = 0;
    for (Py_ssize_t i = 0; i < count; i += 2) {
        if (result == 0)
            result = write_item(nest, tag, items[i], items[i + 1]);
        Py_DECREF(items[i]);
        Py_DECREF(items[i + 1]);
    }
    if (items != few)
        PyMem_Free(items);
    return result;
}

static int write_pair(const Nest *nest, uint8_t tag, PyObject *pair)
{
    PyObject *key = PySequence_GetItem(pair, 0), *value = key ? PySequence_GetItem(pair, 1) : NULL;
    int result = value ? write_item(nest, tag, key, value) : -1;
    Py_XDECREF(key);
    Py_XDECREF(value);
    return result;
}

/* Writes as it iterates, so that an endless iterable stops at the buffer's limit. Consumes the reference. */
static int take_each(const Nest *nest, uint8_t tag, PyObject *iterable,
                     int (*write)(const Nest *, uint8_t, PyObject *))
{
    PyObject *iterator = iterable ? PyObject_GetIter(iterable) : NULL, *item;
    int result = iterator ? 0 : -1;
    while (result == 0 && (item = PyIter_Next(iterator))) {
        result = write(nest, tag, item);
        Py_DECREF(item);
    }
    if (PyErr_Occurred())
        result = -1;
    Py_XDECREF(iterator);
    Py_XDECREF(iterable);
    return result;
}

static int write_items(const Nest *nest, uint8_t tag, PyObject *mapping)
{
    if (PyDict_CheckExact(mapping))
        return write_dict(nest, tag, mapping, NULL, 0);
    /* These are sure to end, so they too can be copied first. */
    bool finite = PyODict_CheckExact(mapping) || Py_TYPE(mapping)->tp_iter == PyDict_Type.tp_iter;
    PyObject *items = finite ? PyMapping_Items(mapping)
                             : PyObject_CallMethodNoArgs(mapping, nest->codec->names[0][NAME_items]);
    return take_each(nest, tag, items, write_pair);
}

static int write_elements(const Nest *nest, PyObject *sequence)
{
    if (PyList_Check(sequence) && Py_TYPE(sequence)->tp_iter == PyList_Type.tp_iter)
        return take_each(nest, DELIMITED(1), copy_list(sequence), write_value);
    if (!PyTuple_CheckExact(sequence))
        return take_each(nest, DELIMITED(1), Py_NewRef(sequence), write_value);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(sequence); i++)
        if (write_value(nest, DELIMITED(1), PyTuple_GET_ITEM(sequence, i)) < 0)
            return -1;
    return 0;
}

/* After iterating a container has raised, keeps what was read and adds a note in place of the rest.
 * Only a lack of room can stop the writing in the middle of an item. */
static int write_cut_short(const Nest *nest, int field)
{
    if (nest->out->full || PyErr_ExceptionMatches(PyExc_MemoryError) || !clear_ordinary_exception())
        return -1;
    PyObject *note = PyUnicode_FromFormat("<unreadable %s>", Py_TYPE(nest->container)->tp_name);
    int result = !note          ? -1
                 : field == MAP ? write_item(nest, DELIMITED(1), note, Py_None)
                                : write_value(nest, DELIMITED(1), note);
    Py_XDECREF(note);
    return result;
}

static int write_container(const Nest *outer, int field, PyObject *container)
{
    Buffer *out = outer->out;
    Nest nest = {outer->codec, out, container, outer, outer->levels + (field == MAP ? MAP_LEVELS : ARRAY_LEVELS)};
    for (; outer; outer = outer->outer)
        if (outer->container == container)
            return write_placeholder(out, "<cycle>");
    if (nest.levels > FREE_LEVELS)
        return write_placeholder(out, "<too deep>");
    Py_ssize_t start = open_field(out, DELIMITED(field));
    if (start < 0)
        return -1;
    /* A __str__ that logs can stack one encoding on another, so these frames count as recursion. */
    int result = Py_EnterRecursiveCall("") ? -1 : 0;
    if (result == 0) {
        result = field == MAP ? write_items(&nest, DELIMITED(1), container) : write_elements(&nest, container);
        Py_LeaveRecursiveCall();
    }
    if (result < 0 && write_cut_short(&nest, field) < 0)
        return -1;
    return close_field(out, start);
}

/* Which field of AnyValue suits an object that is not of a built-in type. A proxy, such as Django's
 * SimpleLazyObject, passes isinstance for the type that it wraps. */
static int classify(Codec *codec, PyObject *value)
{
    const struct {
        PyObject *type;
        int field;
    } choices[] = {
        {(PyObject *)&PyUnicode_Type, STRING},
        {(PyObject *)&PyBool_Type, BOOL},
        {(PyObject *)&PyLong_Type, INT},
        {(PyObject *)&PyFloat_Type, DOUBLE},
        {(PyObject *)&PyBytes_Type, BYTES},
        {(PyObject *)Py_TYPE(Py_None), EMPTY},
        {codec->user_string_type, STRING}, /* a sequence of itself, without end */
        {codec->sequence_type, ARRAY},
        {codec->mapping_type, MAP},
    };
    for (size_t i = 0; i < Py_ARRAY_LENGTH(choices); i++) {
        int found = PyObject_IsInstance(value, choices[i].type);
        if (found > 0)
            return choices[i].field;
        if (found < 0 && !clear_ordinary_exception())
            return -1;
    }
    return STRING;
}

/* The built-in value behind a proxy for a scalar, or else the object's text. */
static PyObject *unwrap(PyObject *value, int field)
{
    if (field == STRING || field == EMPTY)
        return field == STRING ? text_of(value) : Py_NewRef(Py_None);
    /* Some proxies forward a special method only when it is looked up by name. */
    PyObject *plain = field == BYTES ? PyObject_Bytes(value)
                      : field == BOOL ? PyObject_CallOneArg((PyObject *)&PyBool_Type, value)
                                      : PyObject_CallMethod(value, field == INT ? "__int__" : "__float__", NULL);
    if (plain && (PyLong_Check(plain) || PyFloat_Check(plain) || PyBytes_Check(plain)))
        return plain;
    Py_XDECREF(plain);
    return PyErr_Occurred() && !clear_ordinary_exception() ? NULL : text_of(value);
}

static int write_other(const Nest *nest, PyObject *value);

/* Writes the one field that an AnyValue holds. */
static inline int write_choice(const Nest *nest, PyObject *value)
{
    Buffer *out = nest->out;
    if (PyUnicode_Check(value))
        return write_text(out, DELIMITED(STRING), value);
    if (PyBool_Check(value))
        return write_varint(out, VARINT(BOOL), value == Py_True);
    if (PyLong_Check(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return overflow ? write_text_of(out, DELIMITED(STRING), value)
                        : write_varint(out, VARINT(INT), (uint64_t)number);
    }
    if (PyTuple_Check(value) || PyList_Check(value))
        return write_container(nest, ARRAY, value);
    if (PyDict_Check(value))
        return write_container(nest, MAP, value);
    if (PyBytes_Check(value))
        return write_bytes(out, DELIMITED(BYTES), PyBytes_AS_STRING(value), (size_t)PyBytes_GET_SIZE(value));
    if (value == Py_None)
        return 0;
    if (PyFloat_Check(value))
        return write_fixed(out, FIXED64(DOUBLE), double_bits(PyFloat_AS_DOUBLE(value)), 8);
    return write_other(nest, value);
}

/* As write_choice, for an object that is not of a built-in type. */
static int write_other(const Nest *nest, PyObject *value)
{
    int field = classify(nest->codec, value);
    if (field == ARRAY || field == MAP)
        return write_container(nest, field, value);
    PyObject *plain = field < 0 ? NULL : unwrap(value, field);
    int result = plain ? write_choice(nest, plain) : -1;
    Py_XDECREF(plain);
    return result;
}

static int write_value(const Nest *nest, uint8_t tag, PyObject *value)
{
    Py_ssize_t start = open_field(nest->out, tag);
    if (start < 0 || write_choice(nest, value) < 0)
        return -1;
    return close_field(nest->out, start);
}

int take_value(Codec *codec, Buffer *out, uint8_t tag, PyObject *value)
{
    int result = value ? write_value(&(Nest){.codec = codec, .out = out}, tag, value) : -1;
    Py_XDECREF(value);
    return result;
}

int take_attributes(Codec *codec, Buffer *out, uint8_t tag, PyObject *attributes)
{
    PyObject *mapping = attributes ? read_contents(codec, attributes, SHAPE_BoundedAttributes) : NULL;
    Py_XDECREF(attributes);
    if (!mapping)
        return -1;
    Nest top = {.codec = codec, .out = out, .levels = codec->signal == SIGNAL_METRICS ? EXEMPLAR_LEVELS : 0};
    PyObject *few[64];
    int result;
    if (PyDict_CheckExact(mapping))
        result = write_dict(&top, tag, mapping, few, Py_ARRAY_LENGTH(few));
    else if ((result = PyObject_IsTrue(mapping)) > 0)
        result = write_items(&top, tag, mapping);
    Py_DECREF(mapping);
    return result;
}

int write_plain_attributes(Codec *codec, Buffer *out, uint8_t tag, const Attributes *attributes)
{
    Nest top = {.codec = codec, .out = out};
    for (int i = 0; i < 2 * attributes->count; i += 2)
        if (write_item(&top, tag, attributes->items[i], attributes->items[i + 1]) < 0)
            return -1;
    return 0;
}

int write_counted_attributes(FieldReader owner, FieldReader holder, Buffer *out, int number)
{
    PyObject *attributes = read_field(holder, NAME_attributes);
    if (!attributes)
        return -1;
    int result = take_attributes(owner.codec, out, DELIMITED(number), Py_NewRef(attributes));
    if (result == 0)
        result = take_count(out, VARINT(number + 1),
                            read_dropped(owner, NAME_dropped_attributes, attributes, SHAPE_BoundedAttributes));
    Py_DECREF(attributes);
    return result;
}

int take_parts(Codec *codec, Buffer *out, uint8_t tag, PyObject *parts, WritePart write)
{
    /* Most are empty, and copying a deque is slow even then. */
    int result = parts ? PyObject_IsTrue(parts) : -1;
    if (result > 0) {
        result = (parts = take_tuple(parts)) ? 0 : -1;
        for (Py_ssize_t i = 0; result == 0 && i < PyTuple_GET_SIZE(parts); i++) {
            Py_ssize_t start = open_field(out, tag);
            result = start < 0 || write(codec, out, PyTuple_GET_ITEM(parts, i)) < 0 ? -1 : close_field(out, start);
        }
    }
    Py_XDECREF(parts);
    return result;
}

#include "encode/scalars.h"
#include "os/interrupts.h"

#include <math.h>

/* Decimal text takes quadratic time, so a larger integer is sent in hexadecimal. */
#define MAX_DECIMAL_BITS 400000
/* Below the lowest limit that sys.set_int_max_str_digits accepts. */
#define CHUNK_DIGITS 600
/* A __str__ that logs its own object would otherwise stack encodings until little stack was left. */
#define MAX_NESTED_STRS 32

/* The decimal digits of a natural number. They are made a chunk at a time, lowest first, since str() has a limit. */
static PyObject *decimal_digits(PyObject *natural)
{
    char power[CHUNK_DIGITS + 2] = "1";
    memset(power + 1, '0', CHUNK_DIGITS);
    PyObject *base = PyLong_FromString(power, NULL, 10), *rest = Py_NewRef(natural);
    PyObject *text = base ? PyUnicode_New(0, 0) : NULL;
    for (bool more = true; text && more;) {
        PyObject *pair = PyNumber_Divmod(rest, base);
        PyObject *digits = pair ? PyObject_Str(PyTuple_GET_ITEM(pair, 1)) : NULL;
        if (digits) {
            Py_SETREF(rest, Py_NewRef(PyTuple_GET_ITEM(pair, 0)));
            more = PyObject_IsTrue(rest);
        }
        const char *padding = digits && more ? power + 1 + PyUnicode_GET_LENGTH(digits) : "";
        Py_SETREF(text, digits ? PyUnicode_FromFormat("%s%U%U", padding, digits, text) : NULL);
        Py_XDECREF(digits);
        Py_XDECREF(pair);
    }
    Py_XDECREF(base);
    Py_DECREF(rest);
    return text;
}

static PyObject *integer_text(PyObject *integer)
{
    if ((size_t)_PyLong_NumBits(integer) > MAX_DECIMAL_BITS)
        return PyNumber_ToBase(integer, 16);
    PyObject *natural = PyLong_Type.tp_as_number->nb_absolute(integer);
    PyObject *text = natural ? decimal_digits(natural) : NULL;
    int overflow;
    if (text && (PyLong_AsLongLongAndOverflow(integer, &overflow) < 0 && overflow <= 0))
        Py_SETREF(text, PyUnicode_FromFormat("-%U", text));
    Py_XDECREF(natural);
    return text;
}

PyObject *text_of(PyObject *object)
{
    if (PyUnicode_CheckExact(object))
        return ready_text(object) < 0 ? NULL : Py_NewRef(object);
    int overflow = 0;
    if (PyLong_Check(object))
        PyLong_AsLongLongAndOverflow(object, &overflow);
    static _Thread_local int nested;
    PyObject *text = NULL;
    if (nested < MAX_NESTED_STRS) {
        nested++;
        text = overflow ? integer_text(object) : PyObject_Str(object);
        if (!text && clear_ordinary_exception())
            text = PyObject_Repr(object);
        nested--;
    }
    if (!text && (!PyErr_Occurred() || clear_ordinary_exception()))
        text = PyUnicode_FromFormat("<unprintable %s>", Py_TYPE(object)->tp_name);
    if (text && ready_text(text) < 0)
        Py_CLEAR(text);
    return text;
}

int take_text(Buffer *out, uint8_t tag, PyObject *text)
{
    if (text && text != Py_None && !PyUnicode_Check(text))
        Py_SETREF(text, PyBytes_Check(text) ? PyUnicode_FromEncodedObject(text, "utf-8", "replace") : text_of(text));
    if (!text)
        return -1;
    int result = text == Py_None ? 0 : ready_text(text);
    if (result == 0 && text != Py_None && PyUnicode_GET_LENGTH(text) > 0)
        result = write_text(out, tag, text);
    Py_DECREF(text);
    return result;
}

static int out_of_range(const char *what)
{
    PyErr_Format(PyExc_ValueError, "%s is out of range", what);
    return -1;
}

/* An int for None or for some other kind of number. A float is rounded. */
static PyObject *as_integer(PyObject *number, const char *what)
{
    if (number == Py_None)
        return PyLong_FromLong(0);
    if (PyIndex_Check(number))
        return PyNumber_Index(number);
    if (!PyFloat_Check(number))
        return PyErr_Format(PyExc_TypeError, "%s must be a number, not %s", what, Py_TYPE(number)->tp_name);
    double value = PyFloat_AS_DOUBLE(number);
    return isfinite(value) ? PyLong_FromDouble(nearbyint(value))
                           : PyErr_Format(PyExc_ValueError, "%s is not finite", what);
}

static inline int take_unsigned(PyObject *number, const char *what, uint64_t *value)
{
    if (number && !PyLong_Check(number))
        Py_SETREF(number, as_integer(number, what));
    if (!number)
        return -1;
    /* The first is several times as fast. */
    *value = SIZEOF_LONG >= 8 ? PyLong_AsUnsignedLong(number) : PyLong_AsUnsignedLongLong(number);
    Py_DECREF(number);
    return *value == UINT64_MAX && PyErr_Occurred() ? out_of_range(what) : 0;
}

static inline int take_signed(PyObject *number, const char *what, int64_t *value)
{
    if (number && !PyLong_Check(number))
        Py_SETREF(number, as_integer(number, what));
    if (!number)
        return -1;
    int overflow;
    *value = PyLong_AsLongLongAndOverflow(number, &overflow);
    Py_DECREF(number);
    return overflow ? out_of_range(what) : 0;
}

static inline int take_double_bits(PyObject *number, uint64_t *bits)
{
    if (!number)
        return -1;
    /* The last would serve for all, but makes a float object of an int. */
    double value = PyFloat_CheckExact(number)  ? PyFloat_AS_DOUBLE(number)
                   : PyLong_CheckExact(number) ? PyLong_AsDouble(number)
                                               : PyFloat_AsDouble(number);
    Py_DECREF(number);
    *bits = double_bits(value);
    return value == -1 && PyErr_Occurred() ? -1 : 0;
}

int take_fixed64(Buffer *out, uint8_t tag, PyObject *number, const char *what)
{
    uint64_t value;
    if (take_unsigned(number, what, &value) < 0)
        return -1;
    return value ? write_fixed(out, tag, value, 8) : 0;
}

int take_count(Buffer *out, uint8_t tag, PyObject *count)
{
    uint64_t value;
    if (take_unsigned(count, "a count", &value) < 0)
        return -1;
    return value ? write_varint(out, tag, Py_MIN(value, UINT32_MAX)) : 0;
}

int take_sint32(Buffer *out, uint8_t tag, PyObject *number)
{
    int64_t value;
    if (take_signed(number, "a scale or offset", &value) < 0)
        return -1;
    if (value < INT32_MIN || value > INT32_MAX)
        return out_of_range("a scale or offset");
    return value ? write_varint(out, tag, (uint64_t)(value < 0 ? -2 * value - 1 : 2 * value)) : 0;
}

int take_double(Buffer *out, uint8_t tag, PyObject *number)
{
    uint64_t bits;
    if (number == Py_None) {
        Py_DECREF(number);
        return 0;
    }
    return take_double_bits(number, &bits) < 0 ? -1 : write_fixed(out, tag, bits, 8);
}

int take_number(Buffer *out, uint8_t int_tag, uint8_t double_tag, PyObject *number)
{
    int64_t value;
    uint64_t bits;
    int whole = number && PyLong_Check(number);
    /* A proxy for an int passes isinstance. */
    if (number && !whole && !PyFloat_Check(number) && PyIndex_Check(number)
        && (whole = PyObject_IsInstance(number, (PyObject *)&PyLong_Type)) < 0) {
        Py_DECREF(number);
        return -1;
    }
    if (whole)
        return take_signed(number, "a value", &value) < 0 ? -1 : write_fixed(out, int_tag, (uint64_t)value, 8);
    return take_double_bits(number, &bits) < 0 ? -1 : write_fixed(out, double_tag, bits, 8);
}

static int write_packed(Buffer *out, uint8_t tag, PyObject *tuple, Packing packing)
{
    Py_ssize_t start = open_field(out, tag);
    for (Py_ssize_t i = 0; start >= 0 && i < PyTuple_GET_SIZE(tuple); i++) {
        PyObject *number = Py_NewRef(PyTuple_GET_ITEM(tuple, i));
        uint64_t value;
        int result = packing == PACKED_DOUBLE ? take_double_bits(number, &value)
                                              : take_unsigned(number, "a count", &value);
        uint8_t *at = result < 0 ? NULL : buffer_reserve(out, 10);
        if (!at)
            return -1;
        buffer_commit(out, packing == PACKED_UINT64 ? put_varint(at, value) : put_little_endian(at, value, 8));
    }
    return start < 0 ? -1 : close_field(out, start);
}

int take_packed(Buffer *out, uint8_t tag, PyObject *numbers, Packing packing)
{
    PyObject *tuple = take_tuple(numbers);
    int result = !tuple ? -1 : PyTuple_GET_SIZE(tuple) ? write_packed(out, tag, tuple, packing) : 0;
    Py_XDECREF(tuple);
    return result;
}

static int take_trace_id(PyObject *id, uint8_t bytes[16])
{
    if (!id)
        return -1;
    int result = -1;
    if (!PyLong_Check(id))
        PyErr_Format(PyExc_TypeError, "a trace id must be an int, not %s", Py_TYPE(id)->tp_name);
#if PY_VERSION_HEX < 0x030D0000
    else if ((result = _PyLong_AsByteArray((PyLongObject *)id, bytes, 16, 0, 0)) < 0)
#else
    else if ((result = _PyLong_AsByteArray((PyLongObject *)id, bytes, 16, 0, 0, 1)) < 0)
#endif
        out_of_range("a trace id");
    Py_DECREF(id);
    return result;
}

int take_id(Buffer *out, uint8_t tag, PyObject *id, size_t size, bool required)
{
    static const uint8_t zero[16] = {0};
    uint8_t bytes[16] = {0};
    uint64_t value;
    if (id == Py_None && !required) {
        Py_DECREF(id);
        return 0;
    }
    if (size == 16) {
        if (take_trace_id(id, bytes) < 0)
            return -1;
        return required || memcmp(bytes, zero, 16) ? write_bytes(out, tag, bytes, 16) : 0;
    }
    if (take_unsigned(id, "a span id", &value) < 0)
        return -1;
    for (int i = 0; i < 8; i++)
        bytes[i] = (uint8_t)(value >> (56 - 8 * i));
    return required || value ? write_bytes(out, tag, bytes, 8) : 0;
}

int take_truth(PyObject *object)
{
    if (!object)
        return -1;
    int truth = PyObject_IsTrue(object);
    Py_DECREF(object);
    return truth;
}

int take_trace_flags(PyObject *flags)
{
    if (!flags)
        return -1;
    int bits = PyLong_Check(flags) ? (int)(PyLong_AsUnsignedLongMask(flags) & 0xFF) : 0;
    Py_DECREF(flags);
    return bits;
}

PyObject *copy_list(PyObject *list)
{
#if PY_VERSION_HEX < 0x030C0000
    /* Allocating the tuple may run the collector, and so other threads, after the list's storage was found. */
    int collecting = PyGC_Disable();
    PyObject *tuple = PyList_AsTuple(list);
    if (collecting)
        PyGC_Enable();
    return tuple;
#else
    return PyList_AsTuple(list);
#endif
}

PyObject *take_tuple(PyObject *iterable)
{
    if (iterable)
        Py_SETREF(iterable, iterable == Py_None           ? PyTuple_New(0)
                            : PyList_CheckExact(iterable) ? copy_list(iterable)
                                                          : PySequence_Tuple(iterable));
    return iterable;
}

int read_level(FieldReader from, Name name)
{
    PyObject *member = read_field(from, name);
    if (!member)
        return -1;
    int index = index_of(from.codec->levels, member);
    if (index >= 0 || member == Py_None) {
        Py_DECREF(member);
        return Py_MAX(index, 0);
    }
    if (!PyLong_Check(member))
        Py_SETREF(member, read_field(public_reader(from.codec, member), NAME_value));
    if (!member)
        return clear_ordinary_exception() ? 0 : -1;
    int overflow;
    long value = PyLong_Check(member) ? PyLong_AsLongAndOverflow(member, &overflow) : 0;
    Py_DECREF(member);
    return value > 0 && value <= INT32_MAX ? (int)value : 0;
}

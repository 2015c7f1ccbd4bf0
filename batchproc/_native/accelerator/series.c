/* The totals and exemplars stay in the SDK's own objects, and change under the SDK's own locks. So collection needs
 * nothing from us, and the SDK can take any measurement in our place, as it does each series' first in an interval.
 *
 * Each step returns 1 if it was made, 0 if the SDK must make it, and -1 with an exception set. */
#include "accelerator/series.h"
#include "accelerator/names.h"

/* In the order of `_Series` in internals/accelerator/series.py, which documents them. */
struct Series {
    PyObject_HEAD
    PyObject *arguments; /* the constructor's tuple, from which the rest is borrowed */
    PyObject *match, *key, *found, *aggregation, *boundaries, *reservoir, *buckets;
    PyObject *match_lock, *aggregation_lock, *reservoir_lock;
    Py_hash_t hash;
    int min_max;
    Py_ssize_t size;
};

/* A lock is a tuple of its methods: (acquire, release); or (locked,), where the GIL keeps a free lock free until we
 * next run Python code; or none, if the SDK has no such lock. */
static int try_lock(PyObject *lock)
{
    Py_ssize_t methods = PyTuple_GET_SIZE(lock);
    if (methods == 0)
        return 1;
    PyObject *result = PyObject_Vectorcall(PyTuple_GET_ITEM(lock, 0), (PyObject *[]){Py_False}, methods > 1, NULL);
    int held = !result ? -1 : result == (methods > 1 ? Py_True : Py_False);
    Py_XDECREF(result);
    return held;
}

/* Passes on the status of the step that was made under the lock. */
static int unlock(PyObject *lock, int status)
{
    if (PyTuple_GET_SIZE(lock) < 2)
        return status;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    int released = discard_result(PyObject_CallNoArgs(PyTuple_GET_ITEM(lock, 1)));
    if (status < 0)
        PyErr_Restore(type, value, traceback);
    return released < 0 ? -1 : status;
}

/* Arithmetic on these runs no Python code. */
static bool is_number(PyObject *object)
{
    return object && (PyFloat_CheckExact(object) || PyLong_CheckExact(object));
}

static int add_to_field(PyObject *owner, PyObject *name, PyObject *amount)
{
    PyObject *total = PyObject_GenericGetAttr(owner, name);
    int status = !total ? -1 : is_number(total);
    if (status > 0) {
        Py_SETREF(total, PyNumber_Add(total, amount));
        status = total && PyObject_GenericSetAttr(owner, name, total) == 0 ? 1 : -1;
    }
    Py_XDECREF(total);
    return status;
}

static bool extend_range(PyObject *owner, PyObject *name, PyObject *amount, int beyond)
{
    PyObject *limit = PyObject_GenericGetAttr(owner, name);
    int further = limit ? PyObject_RichCompareBool(amount, limit, beyond) : -1;
    Py_XDECREF(limit);
    return further == 0 || (further > 0 && PyObject_GenericSetAttr(owner, name, amount) == 0);
}

/* A bucket includes its upper bound. */
static Py_ssize_t bucket_of(Series *series, double value)
{
    Py_ssize_t low = 0, high = PyTuple_GET_SIZE(series->boundaries);
    while (low < high) {
        Py_ssize_t middle = (low + high) / 2;
        if (PyFloat_AS_DOUBLE(PyTuple_GET_ITEM(series->boundaries, middle)) < value)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool count_in(PyObject *counts, Py_ssize_t index)
{
    Py_ssize_t count = PyLong_AsSsize_t(PyList_GET_ITEM(counts, index));
    PyObject *more = count < 0 && PyErr_Occurred() ? NULL : PyLong_FromSsize_t(count + 1);
    return more && PyList_SetItem(counts, index, more) == 0;
}

static int add_to_histogram(Series *series, Measurement *measurement)
{
    PyObject *histogram = series->aggregation, *amount = measurement->amount;
    PyObject *counts = PyObject_GenericGetAttr(histogram, NAMED(_value));
    Py_ssize_t index = bucket_of(series, measurement->value);
    int status = !counts ? -1 : PyList_CheckExact(counts) && index < PyList_GET_SIZE(counts);
    if (status > 0 && (status = add_to_field(histogram, NAMED(_sum), amount)) > 0
        && !(count_in(counts, index)
             && (!series->min_max || (extend_range(histogram, NAMED(_min), amount, Py_LT)
                                      && extend_range(histogram, NAMED(_max), amount, Py_GT)))))
        status = -1;
    Py_XDECREF(counts);
    return status;
}

static int aggregate(Series *series, Measurement *measurement)
{
    int status = series->aggregation == Py_None ? 0 : try_lock(series->aggregation_lock);
    if (status <= 0)
        return status;
    status = series->boundaries == Py_None ? add_to_field(series->aggregation, NAMED(_value), measurement->amount)
                                           : add_to_histogram(series, measurement);
    return unlock(series->aggregation_lock, status);
}

static PyObject *time_of(Measurement *measurement)
{
    return measurement->time ? measurement->time : (measurement->time = PyObject_CallNoArgs(measurement->api->time_ns));
}

/* Draws as `random.randrange` does, so that a seeded program's later ids are those that it always had. */
static Py_ssize_t draw_below(Api *api, Py_ssize_t limit)
{
    long bits = 0;
    while (limit >> bits)
        bits++;
    PyObject *size = PyLong_FromLong(bits);
    Py_ssize_t drawn = size ? limit : -1;
    while (drawn >= limit) {
        PyObject *number = PyObject_CallOneArg(api->getrandbits, size);
        drawn = number ? PyLong_AsSsize_t(number) : -1;
        Py_XDECREF(number);
    }
    Py_XDECREF(size);
    return drawn;
}

/* The last two may free an application's objects, and so run its code. */
static int fill_bucket(Series *series, Py_ssize_t index, Measurement *measurement)
{
    PyObject *key = PyLong_FromSsize_t(index), *bucket = key ? dict_get(series->buckets, key) : NULL;
    Py_XDECREF(key);
    if (!bucket)
        return PyErr_Occurred() ? -1 : 0;
    PyObject *span = measurement->span_context;
#define SET(field, value) (PyObject_GenericSetAttr(bucket, NAMED(_ExemplarBucket__##field), value) == 0)
    bool filled = time_of(measurement) && SET(time_unix_nano, measurement->time)
                  && (span == Py_None || (SET(span_id, PyTuple_GET_ITEM(span, SPAN_ID))
                                          && SET(trace_id, PyTuple_GET_ITEM(span, TRACE_ID))))
                  && SET(offered, Py_True) && SET(value, measurement->amount)
                  && SET(attributes, measurement->attributes);
#undef SET
    Py_DECREF(bucket);
    return filled ? 1 : -1;
}

/* Reservoir sampling, once the reservoir is full. SDKs differ in how they fill it. */
static int sample_uniformly(Series *series, Measurement *measurement)
{
    PyObject *seen = PyObject_GenericGetAttr(series->reservoir, NAMED(_measurements_seen));
    Py_ssize_t count = seen ? PyLong_AsSsize_t(seen) : -1;
    Py_XDECREF(seen);
    if (count < series->size || PyDict_GET_SIZE(series->buckets) < series->size)
        return PyErr_Occurred() ? -1 : 0;
    seen = PyLong_FromSsize_t(++count);
    bool counted = seen && PyObject_GenericSetAttr(series->reservoir, NAMED(_measurements_seen), seen) == 0;
    Py_XDECREF(seen);
    Py_ssize_t index = counted ? draw_below(measurement->api, count) : -1;
    return index < 0 ? -1 : index < series->size ? fill_bucket(series, index, measurement) : 1;
}

/* -1 with an exception set. */
static int offer(Series *series, Measurement *measurement)
{
    int status = try_lock(series->reservoir_lock);
    if (status > 0)
        status = unlock(series->reservoir_lock,
                        series->size ? sample_uniformly(series, measurement)
                                     : fill_bucket(series, bucket_of(series, measurement->value), measurement));
    if (status != 0 || !time_of(measurement))
        return status > 0 ? 0 : -1;
    return discard_result(PyObject_CallMethodObjArgs(series->reservoir, NAMED(offer), measurement->amount,
                                                     measurement->time, measurement->attributes, measurement->context,
                                                     NULL));
}

/* -1 with an exception set. */
static int pass_to_sdk(Series *series, Measurement *it)
{
    if (!it->stock && time_of(it))
        it->stock = PyObject_CallFunctionObjArgs(it->Measurement, it->amount, it->time, it->instrument, it->context,
                                                 it->attributes, NULL);
    if (!it->stock)
        return -1;
    return discard_result(PyObject_CallMethodObjArgs(series->match, NAMED(consume_measurement), it->stock,
                                                     it->exemplar ? Py_True : Py_False, NULL));
}

/* The key is the dict's own, so this compares only addresses, until the SDK replaces the series. */
static bool is_current(Series *series, PyObject *aggregations)
{
    PyObject *found = _PyDict_GetItem_KnownHash(aggregations, series->key, series->hash);
    if (!found)
        PyErr_Clear();
    return (found ? found : Py_None) == series->found;
}

int series_consume(Series *series, Measurement *measurement)
{
    bool current = true;
    int status = try_lock(series->match_lock);
    if (status > 0) {
        PyObject *aggregations = PyObject_GenericGetAttr(series->match, NAMED(_attributes_aggregation));
        current = aggregations && is_current(series, aggregations);
        status = !aggregations ? -1 : current ? aggregate(series, measurement) : 0;
        Py_XDECREF(aggregations);
        if (status > 0 && measurement->exemplar && offer(series, measurement) < 0)
            status = -1;
        status = unlock(series->match_lock, status);
    }
    return status < 0 || (status == 0 && pass_to_sdk(series, measurement) < 0) ? -1 : current;
}

static bool is_usable(Series *series)
{
    PyObject *boundaries = series->boundaries;
    bool usable = boundaries == Py_None ? series->size > 0 : PyTuple_Check(boundaries) && series->size >= 0;
    for (Py_ssize_t i = 0; usable && boundaries != Py_None && i < PyTuple_GET_SIZE(boundaries); i++)
        usable = PyFloat_Check(PyTuple_GET_ITEM(boundaries, i));
    if (!usable)
        PyErr_SetString(PyExc_TypeError, "a series needs a tuple of floats or a reservoir's size");
    return usable;
}

static PyObject *Series_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Series *series = (Series *)type->tp_alloc(type, 0);
    if (!series)
        return NULL;
    series->arguments = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "OOOOOpOO!nO!O!O!", &series->match, &series->key, &series->found, &series->aggregation,
                          &series->boundaries, &series->min_max, &series->reservoir, &PyDict_Type, &series->buckets,
                          &series->size, &PyTuple_Type, &series->match_lock, &PyTuple_Type, &series->aggregation_lock,
                          &PyTuple_Type, &series->reservoir_lock)
        || !is_usable(series) || (series->hash = PyObject_Hash(series->key)) == -1)
        Py_CLEAR(series);
    return (PyObject *)series;
}

static int Series_traverse(Series *series, visitproc visit, void *arg)
{
    Py_VISIT(series->arguments);
    return 0;
}

PyTypeObject SeriesType = {
    TYPE_HEAD(Series, Py_TPFLAGS_HAVE_GC),
    .tp_new = Series_new,
    .tp_dealloc = dealloc_by_traversal,
    .tp_traverse = (traverseproc)Series_traverse,
};

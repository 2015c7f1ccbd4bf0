/* `add` and `record`. An instrument's plan caches the series that each set of attributes leads to.
 *
 * The cache is a dict, keyed by a hash of the attributes. A value is how often they have been seen, until that is often
 * enough to pay for finding their series. From then on it is an entry, and a rare collision just replaces that. */
#include "accelerator/context.h"
#include "accelerator/series.h"

#include <math.h>

enum { ARG_AMOUNT = 1, ARG_ATTRIBUTES, ARG_CONTEXT };
enum { EXEMPLARS_NEVER, EXEMPLARS_ALWAYS, EXEMPLARS_IN_SAMPLED_SPANS };
enum { ENTRY_ATTRIBUTES, ENTRY_ITEMS, ENTRY_SERIES }; /* a dict or None; its keys and values in turn; a tuple */
enum { MAX_CACHED = 4096, MAX_TEXT_LENGTH = 256 };

typedef struct {
    Plan plan;
    PyObject *cache, *find_series, *Measurement;
    int exemplars, monotonic, sightings_to_learn;
} InstrumentPlan;

/* False if the amount is not a finite number that a double holds exactly. */
static bool read_amount(PyObject *amount, double *value)
{
    if (amount && PyFloat_CheckExact(amount))
        return isfinite(*value = PyFloat_AS_DOUBLE(amount));
    int overflow = 1;
    if (amount && PyLong_CheckExact(amount))
        *value = (double)PyLong_AsLongLongAndOverflow(amount, &overflow);
    return !overflow && fabs(*value) < 0x1p53;
}

static bool is_plain_item(PyObject *key, PyObject *value)
{
    return PyUnicode_CheckExact(key) && PyUnicode_GET_LENGTH(key) > 0
           && ((PyUnicode_CheckExact(value) && PyUnicode_GET_LENGTH(value) <= MAX_TEXT_LENGTH)
               || PyLong_CheckExact(value) || PyBool_Check(value)
               || (PyFloat_CheckExact(value) && !isnan(PyFloat_AS_DOUBLE(value))));
}

/* False if the attributes are not plain. Hashing plain ones cannot fail. */
static bool hash_attributes(PyObject *attributes, size_t *hash)
{
    bool plain = attributes == Py_None || PyDict_CheckExact(attributes);
    *hash = attributes == Py_None;
    if (!PyDict_CheckExact(attributes))
        return plain;
    Py_BEGIN_CRITICAL_SECTION(attributes);
    PyObject *key, *value;
    Py_ssize_t position = 0;
    for (Py_ssize_t left = PyDict_GET_SIZE(attributes); plain && left > 0; left--)
        if ((plain = PyDict_Next(attributes, &position, &key, &value) && is_plain_item(key, value))) {
            size_t item = (size_t)Py_TYPE(key)->tp_hash(key) * 31 + (size_t)Py_TYPE(value)->tp_hash(value);
            *hash = (*hash + item + (uintptr_t)Py_TYPE(value)) * 1000003;
        }
    Py_END_CRITICAL_SECTION();
    return plain;
}

/* `known` is plain. */
static inline bool same_scalar(PyObject *known, PyObject *given)
{
    if (known == given || !Py_IS_TYPE(given, Py_TYPE(known)))
        return known == given;
    if (PyFloat_CheckExact(known) && !signbit(PyFloat_AS_DOUBLE(known)) != !signbit(PyFloat_AS_DOUBLE(given)))
        return false;
    return PyObject_RichCompareBool(known, given, Py_EQ) > 0;
}

static bool entry_matches(PyObject *entry, PyObject *attributes)
{
    if (attributes == Py_None || PyTuple_GET_ITEM(entry, ENTRY_ATTRIBUTES) == Py_None)
        return attributes == PyTuple_GET_ITEM(entry, ENTRY_ATTRIBUTES);
    PyObject *items = PyTuple_GET_ITEM(entry, ENTRY_ITEMS), *key, *value;
    bool same;
    Py_BEGIN_CRITICAL_SECTION(attributes);
    same = PyTuple_GET_SIZE(items) == 2 * PyDict_GET_SIZE(attributes);
    for (Py_ssize_t i = 0, position = 0; same && i < PyTuple_GET_SIZE(items); i += 2)
        same = PyDict_Next(attributes, &position, &key, &value) && same_scalar(PyTuple_GET_ITEM(items, i), key)
               && same_scalar(PyTuple_GET_ITEM(items, i + 1), value);
    Py_END_CRITICAL_SECTION();
    return same;
}

/* `attributes` is our own copy. None if it is no longer plain, since the application has changed the original. */
static PyObject *new_entry(InstrumentPlan *plan, PyObject *attributes)
{
    size_t hash;
    if (!hash_attributes(attributes, &hash))
        Py_RETURN_NONE;
    PyObject *items = PyTuple_New(attributes == Py_None ? 0 : 2 * PyDict_GET_SIZE(attributes)), *key, *value;
    for (Py_ssize_t i = 0, position = 0; items && PyDict_Next(attributes, &position, &key, &value); i += 2) {
        PyTuple_SET_ITEM(items, i, Py_NewRef(key));
        PyTuple_SET_ITEM(items, i + 1, Py_NewRef(value));
    }
    PyObject *found = items ? PyObject_CallOneArg(plan->find_series, attributes) : NULL;
    bool usable = found && PyTuple_CheckExact(found);
    for (Py_ssize_t i = 0; usable && i < PyTuple_GET_SIZE(found); i++)
        usable = Py_IS_TYPE(PyTuple_GET_ITEM(found, i), &SeriesType);
    PyObject *entry = usable ? PyTuple_Pack(3, attributes, items, found) : found ? Py_NewRef(Py_None) : NULL;
    Py_XDECREF(items);
    Py_XDECREF(found);
    return entry;
}

/* The SDK takes the measurement first, and so makes any series that is new. `known` may be NULL. */
static PyObject *pass_and_learn(InstrumentPlan *plan, Call *call, PyObject *attributes, PyObject *key, PyObject *known)
{
    PyObject *result = call_sdk(call), *next;
    if (!result)
        return NULL;
    long sightings = 1 + (known && PyLong_CheckExact(known) ? PyLong_AsLong(known) : 0);
    if (sightings < plan->sightings_to_learn)
        next = PyLong_FromLong(sightings);
    else if ((next = attributes == Py_None ? Py_NewRef(Py_None) : PyDict_Copy(attributes)))
        Py_SETREF(next, new_entry(plan, next));
    if (next && !known && PyDict_GET_SIZE(plan->cache) >= MAX_CACHED)
        PyDict_Clear(plan->cache);
    if (!next || PyDict_SetItem(plan->cache, key, next) < 0)
        Py_CLEAR(result);
    Py_XDECREF(next);
    return result;
}

static PyObject *consume(InstrumentPlan *plan, Call *call, PyObject *key, PyObject *entry, double value)
{
    Api *api = &plan->plan.api;
    PyObject *context = context_or_current(api, call->values[ARG_CONTEXT]), *span = NULL;
    if (context && context == call->values[ARG_CONTEXT] && PyDict_GET_SIZE(context) == 0) /* the SDK takes it as none */
        Py_SETREF(context, context_or_current(api, NULL));
    if (context)
        span = plan->exemplars == EXEMPLARS_NEVER ? Py_NewRef(Py_None) : span_context_in(api, context);
    int status = span ? 1 : -1;
    Measurement measurement = {
        .api = api,
        .instrument = call->values[0],
        .amount = call->values[ARG_AMOUNT],
        .attributes = PyTuple_GET_ITEM(entry, ENTRY_ATTRIBUTES),
        .context = context,
        .span_context = span,
        .value = value,
        .exemplar = plan->exemplars == EXEMPLARS_ALWAYS || (!is_absent(span) && flags_of(span) & SAMPLED),
        .Measurement = plan->Measurement,
    };
    PyObject *series = PyTuple_GET_ITEM(entry, ENTRY_SERIES);
    for (Py_ssize_t i = 0; status >= 0 && i < PyTuple_GET_SIZE(series); i++)
        if ((status = series_consume((Series *)PyTuple_GET_ITEM(series, i), &measurement)) == 0)
            status = PyDict_SetItem(plan->cache, key, Py_False); /* which counts as no sightings */
    Py_XDECREF(measurement.time);
    Py_XDECREF(measurement.stock);
    Py_XDECREF(span);
    Py_XDECREF(context);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *measure_by(InstrumentPlan *plan, Call *call)
{
    PyObject *attributes = call->values[ARG_ATTRIBUTES] ? call->values[ARG_ATTRIBUTES] : Py_None;
    double value;
    size_t hash;
    if (!read_amount(call->values[ARG_AMOUNT], &value) || (plan->monotonic && value < 0)
        || !hash_attributes(attributes, &hash))
        return NULL;
    PyObject *key = PyLong_FromSize_t(hash >> 8), *known = key ? dict_get(plan->cache, key) : NULL, *result = NULL;
    if (known && PyTuple_CheckExact(known) && entry_matches(known, attributes))
        result = consume(plan, call, key, known, value);
    else if (known != Py_None && !PyErr_Occurred())
        result = pass_and_learn(plan, call, attributes, key, known);
    Py_XDECREF(known);
    Py_XDECREF(key);
    return result;
}

static PyObject *InstrumentPlan_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *details;
    InstrumentPlan *plan = (InstrumentPlan *)plan_new(type, args, &details);
    if (plan && !(PyArg_ParseTuple(details, "OOipi", &plan->find_series, &plan->Measurement, &plan->exemplars,
                                   &plan->monotonic, &plan->sightings_to_learn)
                  && (plan->cache = PyDict_New())))
        Py_CLEAR(plan);
    return (PyObject *)plan;
}

static int InstrumentPlan_traverse(InstrumentPlan *plan, visitproc visit, void *arg)
{
    Py_VISIT(plan->cache);
    return plan_traverse(&plan->plan, visit, arg);
}

PyTypeObject InstrumentPlanType = {
    TYPE_HEAD(InstrumentPlan, Py_TPFLAGS_HAVE_GC),
    .tp_new = InstrumentPlan_new,
    .tp_dealloc = dealloc_by_traversal,
    .tp_traverse = (traverseproc)InstrumentPlan_traverse,
    .tp_methods = (PyMethodDef[]){REDUCE_TO_NONE, {0}},
};

static PyObject *measure(Call *call)
{
    InstrumentPlan *plan = (InstrumentPlan *)plan_of(call, &InstrumentPlanType);
    PyObject *result = plan ? measure_by(plan, call) : NULL;
    Py_XDECREF(plan);
    return result;
}

const Body instrument_bodies[] = {{"add", measure}, {"record", measure}, {0}};

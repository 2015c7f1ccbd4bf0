/* Counters is a few 64-bit integers in a mapped file, which processes update atomically without a lock. */
#include "os/mappings.h"
#include "os/threads.h"

enum { COUNT = 8 };

typedef struct {
    PyObject_HEAD
    Mapping *mapping; /* NULL if the values are this process's alone */
    unsigned long generation;
    uint64_t *shared, private[COUNT];
} Counters;

#ifdef _MSC_VER
#include <intrin.h>
#define ADD(value, change) ((uint64_t)_InterlockedExchangeAdd64((volatile __int64 *)(value), change) + (change))
#define STORE(value, new) _InterlockedExchange64((volatile __int64 *)(value), new)
#else
#define ADD(value, change) __atomic_add_fetch(value, (uint64_t)(change), __ATOMIC_SEQ_CST)
#define STORE(value, new) __atomic_store_n(value, (uint64_t)(new), __ATOMIC_SEQ_CST)
#endif

/* Parses (index, number), and returns that counter. NULL with an exception set.
 * The number wraps around, since an overwritten file can need a correction of any size. */
static uint64_t *select_counter(Counters *counters, PyObject *args, unsigned long long *number)
{
    int index;
    if (!PyArg_ParseTuple(args, "iK", &index, number))
        return NULL;
    if (index < 0 || index >= COUNT) {
        PyErr_SetString(PyExc_IndexError, "no such counter");
        return NULL;
    }
    if (!counters->mapping || counters->generation != fork_generation)
        return &counters->private[index];
    mappings_guard();
    return &counters->shared[index];
}

static PyObject *Counters_add(Counters *counters, PyObject *args)
{
    unsigned long long change;
    uint64_t *value = select_counter(counters, args, &change);
    return value ? PyLong_FromLongLong((long long)ADD(value, change)) : NULL;
}

static PyObject *Counters_set(Counters *counters, PyObject *args)
{
    unsigned long long new;
    uint64_t *value = select_counter(counters, args, &new);
    if (!value)
        return NULL;
    STORE(value, new);
    Py_RETURN_NONE;
}

static PyObject *Counters_shared(Counters *counters, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(counters->mapping && !mapping_faulted(counters->mapping));
}

static PyObject *Counters_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    int fd = -1;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|i", (char *[]){"", NULL}, &fd))
        return NULL;
    Counters *counters = (Counters *)type->tp_alloc(type, 0);
    if (counters && fd >= 0) {
        uint8_t *data = NULL;
        counters->mapping = mapping_open(fd, sizeof counters->private, &data);
        counters->shared = (uint64_t *)data;
        counters->generation = fork_generation;
    }
    return (PyObject *)counters;
}

static void Counters_dealloc(Counters *counters)
{
    if (counters->mapping)
        mapping_close(counters->mapping);
    Py_TYPE(counters)->tp_free(counters);
}

PyTypeObject CountersType = {
    TYPE_HEAD(Counters, 0),
    .tp_new = Counters_new,
    .tp_dealloc = (destructor)Counters_dealloc,
    .tp_getset = (PyGetSetDef[]){{"shared", (getter)Counters_shared, NULL, NULL, NULL}, {0}},
    .tp_methods = (PyMethodDef[]){
        {"add", METHOD(Counters_add), METH_VARARGS, NULL},
        {"set", METHOD(Counters_set), METH_VARARGS, NULL},
        {0},
    },
};

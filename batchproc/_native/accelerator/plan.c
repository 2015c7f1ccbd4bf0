#include "accelerator/plan.h"
#include "accelerator/names.h"
#include "os/threads.h"

static int parse_api(PyObject *tuple, Api *api)
{
    if (!PyArg_ParseTuple(tuple, "O!OOO!OOOO!O!O!O!", &PyContextVar_Type, &api->current, &api->span_key,
                          &api->invalid_span, &PyTuple_Type, &api->flags, &api->default_state, &api->time_ns,
                          &api->getrandbits, &PyType_Type, &api->Context, &PyType_Type, &api->Span, &PyType_Type,
                          &api->NonRecordingSpan, &PyType_Type, &api->SpanContext))
        return 0;
    if (PyTuple_GET_SIZE(api->flags) == FLAG_SETS && PyLong_Check(PyTuple_GET_ITEM(api->flags, 0))
        && PyType_IsSubtype(api->Context, &PyDict_Type) && PyType_IsSubtype(api->SpanContext, &PyTuple_Type)
        && api->NonRecordingSpan->tp_new == PyBaseObject_Type.tp_new)
        return 1;
    PyErr_SetString(PyExc_TypeError, "the API's classes are not of the kinds that we know");
    return 0;
}

Plan *plan_new(PyTypeObject *type, PyObject *args, PyObject **details)
{
    Plan *plan = (Plan *)type->tp_alloc(type, 0);
    if (!plan)
        return NULL;
    plan->arguments = Py_NewRef(args);
    plan->generation = fork_generation;
    if (!PyArg_ParseTuple(args, "O!O!O&O!", &PyDict_Type, &plan->namespace, &SnapshotType, &plan->snapshot, parse_api,
                          &plan->api, &PyTuple_Type, details))
        Py_CLEAR(plan);
    return plan;
}

/* A plan has no tp_clear: any cycle through it also passes through a dict. */
int plan_traverse(Plan *plan, visitproc visit, void *arg)
{
    Py_VISIT(plan->arguments);
    return 0;
}

/* A copy of a tracer has the original's plan in a dict of its own. */
static bool stands(PyObject *found, PyTypeObject *type, PyObject *namespace)
{
    Plan *plan = (Plan *)found;
    return found && Py_IS_TYPE(found, type) && plan->namespace == namespace && plan->generation == fork_generation
           && snapshot_holds(plan->snapshot);
}

Plan *plan_of(Call *call, PyTypeObject *type)
{
    /* A proxy, such as wrapt's, may stand in for `self` in order to change what its fields give. */
    PyObject *owner = call->values[0];
    if (Py_TYPE(owner)->tp_getattro != PyObject_GenericGetAttr)
        return NULL;
    PyObject *namespace = PyObject_GenericGetDict(owner, NULL);
    if (!namespace) {
        PyErr_Clear();
        return NULL;
    }
    PyObject *found = dict_get(namespace, NAMED(_batchproc));
    if (!stands(found, type, namespace)) {
        /* A snapshot by itself says that there can be no plan for as long as it holds. */
        bool refused = found && Py_IS_TYPE(found, &SnapshotType) && snapshot_holds((Snapshot *)found);
        Py_XSETREF(found, refused || PyErr_Occurred() ? NULL : PyObject_CallOneArg(call->method->helper, owner));
        if (!stands(found, type, namespace))
            Py_CLEAR(found);
    }
    Py_DECREF(namespace);
    return (Plan *)found;
}

#include "accelerator/context.h"
#include "accelerator/names.h"
#include "accelerator/span.h"

PyObject *context_or_current(Api *api, PyObject *given)
{
    PyObject *context = NULL;
    if (!is_absent(given))
        context = Py_NewRef(given);
    else if (PyContextVar_Get(api->current, NULL, &context) < 0)
        return NULL;
    if (context && !Py_IS_TYPE(context, api->Context) && !PyDict_CheckExact(context))
        Py_CLEAR(context);
    return context;
}

static bool is_plain_span_context(Api *api, PyObject *context)
{
    if (!Py_IS_TYPE(context, api->SpanContext) || PyTuple_GET_SIZE(context) != CONTEXT_LENGTH)
        return false;
    PyObject **fields = &PyTuple_GET_ITEM(context, 0);
    return PyLong_CheckExact(fields[TRACE_ID]) && PyBool_Check(fields[IS_REMOTE]) && PyBool_Check(fields[IS_VALID])
           && Py_IS_TYPE(fields[TRACE_FLAGS], Py_TYPE(PyTuple_GET_ITEM(api->flags, 0)));
}

PyObject *span_context_in(Api *api, PyObject *context)
{
    PyObject *span = dict_get(context, api->span_key), *found = NULL;
    if (is_absent(span) || span == api->invalid_span)
        found = PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    else if (!(found = plain_span_context(span)) && PyObject_TypeCheck(span, api->Span)) {
        found = PyObject_CallMethodNoArgs(span, NAMED(get_span_context));
        if (found && !is_plain_span_context(api, found))
            Py_CLEAR(found);
    }
    Py_XDECREF(span);
    return found;
}

PyObject *attach_span(Api *api, PyObject *span)
{
    PyObject *current, *token = NULL;
    if (PyContextVar_Get(api->current, NULL, &current) < 0 || !current)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_LookupError, "there is no current context");
    PyObject *context = PyDict_Type.tp_new(api->Context, api->flags, NULL); /* it ignores the arguments */
    bool empty = PyDict_Check(current) && PyDict_GET_SIZE(current) == 0;
    if (context && (empty || PyDict_Update(context, current) == 0) && PyDict_SetItem(context, api->span_key, span) == 0)
        token = PyContextVar_Set(api->current, context);
    Py_XDECREF(context);
    Py_DECREF(current);
    return token;
}

PyObject *new_span_context(Api *api, PyObject *trace_id, PyObject *span_id, int flags, PyObject *state)
{
    PyObject *context = trace_id && span_id ? api->SpanContext->tp_alloc(api->SpanContext, CONTEXT_LENGTH) : NULL;
    if (!context) {
        Py_XDECREF(trace_id);
        Py_XDECREF(span_id);
        return NULL;
    }
#if PY_VERSION_HEX >= 0x030E0000
    ((PyTupleObject *)context)->ob_hash = -1;
#endif
    PyTuple_SET_ITEM(context, TRACE_ID, trace_id);
    PyTuple_SET_ITEM(context, SPAN_ID, span_id);
    PyTuple_SET_ITEM(context, IS_REMOTE, Py_NewRef(Py_False));
    PyTuple_SET_ITEM(context, TRACE_FLAGS, Py_NewRef(PyTuple_GET_ITEM(api->flags, flags % FLAG_SETS)));
    PyTuple_SET_ITEM(context, TRACE_STATE, Py_NewRef(state));
    PyTuple_SET_ITEM(context, IS_VALID, Py_NewRef(Py_True));
    return context;
}

/* A plain span has an empty dict. So a read of one of the SDK's private fields reaches the SpanField of that name on
 * its class, which builds them all. A write goes into the dict, where it takes precedence over what is built later. */
#include "accelerator/span.h"
#include "accelerator/attributes.h"

static PyObject *events_as_list(PlainSpan *span)
{
    PyObject *list = PyList_New(0);
    for (PlainEvent *event = span->events; list && event < span->events + span->event_count; event++) {
        PyObject *attributes = attributes_as_dict(&event->attributes);
        if (list_append_new(list, Py_BuildValue("ONO", event->name, attributes, event->timestamp)) < 0)
            Py_CLEAR(list);
    }
    return list;
}

/* The SDK's fields for a frozen span, as a dict. */
static PyObject *sdk_fields(PlainSpan *span, PyObject *attributes, PyObject *links)
{
    PyObject *args[FIELDS + 3], *fields = NULL;
    memcpy(args, span->fields, sizeof span->fields);
    PyObject *dict = args[FIELDS] = attributes ? Py_NewRef(attributes) : attributes_as_dict(&span->attributes);
    PyObject *events = args[FIELDS + 1] = dict ? events_as_list(span) : NULL;
    args[FIELDS + 2] = links ? links : Py_None;
    if (events)
        fields = PyObject_Vectorcall(((TracerPlan *)span->plan)->build, args, Py_ARRAY_LENGTH(args), NULL);
    Py_XDECREF(dict);
    Py_XDECREF(events);
    return fields;
}

/* Threads that race each build the fields, and each field is the first that arrives. */
int span_build(PlainSpan *span, PyObject *attributes, PyObject *links)
{
    bool built;
    Py_BEGIN_CRITICAL_SECTION(span);
    if (!(built = span->state == SPAN_BUILT))
        span->state = SPAN_FROZEN;
    Py_END_CRITICAL_SECTION();
    if (built)
        return 0;
    PyObject *fields = sdk_fields(span, attributes, links);
    PyObject *dict = fields ? PyObject_GenericGetDict((PyObject *)span, NULL) : NULL;
    int status = dict ? PyDict_Merge(dict, fields, 0) : -1;
    Py_BEGIN_CRITICAL_SECTION(span);
    if (status == 0)
        span->state = SPAN_BUILT;
    Py_END_CRITICAL_SECTION();
    Py_XDECREF(dict);
    Py_XDECREF(fields);
    return status;
}

PyObject *plain_span_context(PyObject *object)
{
    PlainSpan *span = as_plain_span(object);
    PyObject *context = NULL;
    if (!span || !span->plan || !snapshot_holds(((Plan *)span->plan)->snapshot))
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(span);
    if (span_is_plain(span))
        context = Py_NewRef(span->fields[FIELD_CONTEXT]);
    Py_END_CRITICAL_SECTION();
    return context;
}

static PyObject *Span_get_dict(PlainSpan *span, void *Py_UNUSED(closure))
{
    return span_build(span, NULL, NULL) < 0 ? NULL : PyObject_GenericGetDict((PyObject *)span, NULL);
}

static int Span_set_dict(PlainSpan *span, PyObject *dict, void *Py_UNUSED(closure))
{
    return span_build(span, NULL, NULL) < 0 ? -1 : PyObject_GenericSetDict((PyObject *)span, dict, NULL);
}

/* It has no tp_clear: any cycle through it also passes through a dict. */
static int Span_traverse(PlainSpan *span, visitproc visit, void *arg)
{
    Py_VISIT(span->dict);
    Py_VISIT(span->plan);
    for (int i = 0; i < FIELDS; i++)
        Py_VISIT(span->fields[i]);
    return 0;
}

static void Span_dealloc(PlainSpan *span)
{
    PyObject_GC_UnTrack(span);
    if (span->weak_references)
        PyObject_ClearWeakRefs((PyObject *)span);
    Py_XDECREF(span->dict);
    Py_XDECREF(span->plan);
    for (int i = 0; i < FIELDS; i++)
        Py_XDECREF(span->fields[i]);
    attributes_free(&span->attributes);
    for (Py_ssize_t i = 0; i < span->event_count; i++) {
        Py_DECREF(span->events[i].name);
        Py_DECREF(span->events[i].timestamp);
        attributes_free(&span->events[i].attributes);
    }
    PyMem_Free(span->events);
    Py_TYPE(span)->tp_free(span);
}

PyTypeObject PlainSpanType = {
    TYPE_HEAD(PlainSpan, Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC),
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)Span_dealloc,
    .tp_traverse = (traverseproc)Span_traverse,
    .tp_dictoffset = offsetof(PlainSpan, dict),
    .tp_weaklistoffset = offsetof(PlainSpan, weak_references),
    .tp_getset = (PyGetSetDef[]){{"__dict__", (getter)Span_get_dict, (setter)Span_set_dict, NULL, NULL}, {0}},
};

typedef struct {
    PyObject_HEAD
    PyObject *name;
    Py_ssize_t index; /* in `fields`, or -1 for a field that has to be built */
} SpanField;

static PyObject *SpanField_get(SpanField *field, PyObject *object, PyObject *Py_UNUSED(owner))
{
    if (!object || !PyObject_TypeCheck(object, &PlainSpanType))
        return Py_NewRef((PyObject *)field);
    PlainSpan *span = (PlainSpan *)object;
    PyObject *value = NULL;
    Py_BEGIN_CRITICAL_SECTION(span);
    if (field->index >= 0 && span->state == SPAN_PLAIN)
        value = Py_NewRef(span->fields[field->index]);
    Py_END_CRITICAL_SECTION();
    PyObject *dict = value ? NULL : Span_get_dict(span, NULL);
    if (dict && !(value = dict_get(dict, field->name)) && !PyErr_Occurred())
        PyErr_Format(PyExc_AttributeError, "'%s' object has no attribute %R", Py_TYPE(span)->tp_name, field->name);
    Py_XDECREF(dict);
    return value;
}

static PyObject *SpanField_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *name;
    Py_ssize_t index;
    SpanField *field = PyArg_ParseTuple(args, "Un", &name, &index) ? (SpanField *)type->tp_alloc(type, 0) : NULL;
    if (field) {
        field->name = Py_NewRef(name);
        field->index = index < FIELDS ? index : -1;
    }
    return (PyObject *)field;
}

static int SpanField_traverse(SpanField *field, visitproc visit, void *arg)
{
    Py_VISIT(field->name);
    return 0;
}

PyTypeObject SpanFieldType = {
    TYPE_HEAD(SpanField, Py_TPFLAGS_HAVE_GC),
    .tp_new = SpanField_new,
    .tp_descr_get = (descrgetfunc)SpanField_get,
    .tp_dealloc = dealloc_by_traversal,
    .tp_traverse = (traverseproc)SpanField_traverse,
};

#include "accelerator/method.h"

/* Keywords in source code are interned, as the parameters are. Any other is left to the SDK. */
bool bind_arguments(Call *call)
{
    PyObject *parameters = call->method->parameters;
    if (call->positional < 1 || call->positional > call->method->positional)
        return false;
    for (Py_ssize_t i = 0; i < MAX_PARAMETERS; i++)
        call->values[i] = i < call->positional ? call->args[i] : NULL;
    for (Py_ssize_t i = 0; call->keywords && i < PyTuple_GET_SIZE(call->keywords); i++) {
        Py_ssize_t slot = call->positional, count = PyTuple_GET_SIZE(parameters);
        while (slot < count && PyTuple_GET_ITEM(parameters, slot) != PyTuple_GET_ITEM(call->keywords, i))
            slot++;
        if (slot == count || call->values[slot])
            return false;
        call->values[slot] = call->args[call->positional + i];
    }
    return true;
}

/* As `super().method(...)`, so that a patch of the base class takes effect whenever it is made. */
static PyObject *call_inherited(Call *call)
{
    PyTypeObject *base = (PyTypeObject *)call->method->inherited_from;
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *member = _PyType_LookupRef(base, call->method->name);
#else
    PyObject *member = Py_XNewRef(_PyType_Lookup(base, call->method->name));
#endif
    if (!member)
        return PyErr_Format(PyExc_AttributeError, "'%s' object has no attribute %R", base->tp_name, call->method->name);
    int bound = !PyFunction_Check(member);
    descrgetfunc bind = Py_TYPE(member)->tp_descr_get;
    if (bound && bind)
        Py_SETREF(member, bind(member, call->args[0], (PyObject *)Py_TYPE(call->args[0])));
    size_t positional = (size_t)(call->positional - bound);
    PyObject *result = member ? PyObject_Vectorcall(member, call->args + bound, positional, call->keywords) : NULL;
    Py_XDECREF(member);
    return result;
}

PyObject *call_sdk(Call *call)
{
    if (call->method->inherited_from != Py_None && call->positional > 0)
        return call_inherited(call);
    return PyObject_Vectorcall(call->method->original, call->args, (size_t)call->positional, call->keywords);
}

static PyObject *FastMethod_call(PyObject *method, PyObject *const *args, size_t count, PyObject *keywords)
{
    Call call;
    call.method = (FastMethod *)method;
    call.args = args;
    call.positional = PyVectorcall_NARGS(count);
    call.keywords = keywords;
    PyObject *result = bind_arguments(&call) ? call.method->body->run(&call) : NULL;
    return result || PyErr_Occurred() ? result : call_sdk(&call);
}

static PyObject *FastMethod_get(PyObject *method, PyObject *instance, PyObject *Py_UNUSED(owner))
{
    return is_absent(instance) ? Py_NewRef(method) : PyMethod_New(method, instance);
}

/* To `inspect`, `mock` and wrapt it is a function that wraps the original. */
static PyObject *FastMethod_getattr(FastMethod *method, PyObject *name)
{
    if (PyUnicode_CompareWithASCIIString(name, "__wrapped__") == 0)
        return Py_NewRef(method->original);
    bool own = PyUnicode_CompareWithASCIIString(name, "__get__") == 0
               || PyUnicode_CompareWithASCIIString(name, "__call__") == 0
               || PyUnicode_CompareWithASCIIString(name, "__reduce_ex__") == 0;
    return own ? PyObject_GenericGetAttr((PyObject *)method, name) : PyObject_GetAttr(method->original, name);
}

static int FastMethod_setattr(FastMethod *method, PyObject *name, PyObject *value)
{
    return PyObject_SetAttr(method->original, name, value);
}

/* It is pickled by name, as a function is. */
static PyObject *FastMethod_reduce(FastMethod *method, PyObject *Py_UNUSED(protocol))
{
    return PyObject_GetAttrString(method->original, "__qualname__");
}

static const Body *find_body(const Body *const *tables, PyObject *name)
{
    for (; *tables; tables++)
        for (const Body *body = *tables; body->name; body++)
            if (PyUnicode_CompareWithASCIIString(name, body->name) == 0)
                return body;
    return NULL;
}

PyObject *fast_method_new(const Body *const *tables, PyObject *args)
{
    FastMethod *method = (FastMethod *)FastMethodType.tp_alloc(&FastMethodType, 0);
    if (!method)
        return NULL;
    method->vectorcall = FastMethod_call;
    method->arguments = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "UOO!nOO", &method->name, &method->original, &PyTuple_Type, &method->parameters,
                          &method->positional, &method->helper, &method->inherited_from))
        Py_CLEAR(method);
    else if (!(method->body = find_body(tables, method->name)) || PyTuple_GET_SIZE(method->parameters) > MAX_PARAMETERS
             || method->positional > PyTuple_GET_SIZE(method->parameters)
             || !(method->inherited_from == Py_None || PyType_Check(method->inherited_from))) {
        PyErr_Format(PyExc_ValueError, "there is no such fast method as %R", method->name);
        Py_CLEAR(method);
    }
    return (PyObject *)method;
}

static int FastMethod_traverse(FastMethod *method, visitproc visit, void *arg)
{
    Py_VISIT(method->arguments);
    return 0;
}

static void FastMethod_dealloc(FastMethod *method)
{
    PyObject_GC_UnTrack(method);
    PyObject_ClearWeakRefs((PyObject *)method);
    dealloc_by_traversal((PyObject *)method);
}

PyTypeObject FastMethodType = {
    TYPE_HEAD(FastMethod, Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR),
    .tp_vectorcall_offset = offsetof(FastMethod, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = FastMethod_get,
    .tp_getattro = (getattrofunc)FastMethod_getattr,
    .tp_setattro = (setattrofunc)FastMethod_setattr,
    .tp_weaklistoffset = offsetof(FastMethod, weak_references),
    .tp_methods = (PyMethodDef[]){{"__reduce_ex__", METHOD(FastMethod_reduce), METH_O, NULL}, {0}},
    .tp_dealloc = (destructor)FastMethod_dealloc,
    .tp_traverse = (traverseproc)FastMethod_traverse,
};

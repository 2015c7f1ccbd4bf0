/* An Activation is what start_as_current_span returns. Like the SDK's generator, it does nothing until it is entered.
 *
 * It keeps the call, so that the SDK's own context manager can take over at any point. The method's helper, in
 * internals/accelerator/activations.py, arranges that for an exception and for use as a decorator. */
#include "accelerator/context.h"
#include "accelerator/names.h"
#include "accelerator/span_methods.h"
#include "accelerator/tracer.h"

/* What an activation holds between its entry and its exit: the first three, or else the last. */
typedef struct {
    TracerPlan *plan;
    PyObject *span, *token;
    PyObject *stock;
    bool ends;
} Entered;

typedef struct {
    PyObject_HEAD
    PyObject *dict, *weak_references;
    FastMethod *method;
    PyObject *keywords, *args[MAX_PARAMETERS];
    Py_ssize_t positional;
    /* The activation's critical section guards these two. */
    bool used;
    Entered entered;
} Activation;

extern PyTypeObject ActivationType;

static Call call_of(Activation *activation)
{
    Call call;
    call.method = activation->method;
    call.args = activation->args;
    call.positional = activation->positional;
    call.keywords = activation->keywords;
    return call;
}

/* The call's arguments have been bound, so they fit. */
static PyObject *start_as_current_span(Call *call)
{
    if (!is_text(call->values[ARG_NAME]))
        return NULL;
    Activation *activation = (Activation *)PyType_GenericAlloc(&ActivationType, 0);
    if (!activation)
        return NULL;
    activation->method = (FastMethod *)Py_NewRef((PyObject *)call->method);
    activation->keywords = Py_XNewRef(call->keywords);
    activation->positional = call->positional;
    for (Py_ssize_t i = call->positional + (call->keywords ? PyTuple_GET_SIZE(call->keywords) : 0); i-- > 0;)
        activation->args[i] = Py_NewRef(call->args[i]);
    return (PyObject *)activation;
}

const Body activation_bodies[] = {{"start_as_current_span", start_as_current_span}, {0}};

static void release(Entered entered)
{
    Py_XDECREF(entered.plan);
    Py_XDECREF(entered.span);
    Py_XDECREF(entered.token);
    Py_XDECREF(entered.stock);
}

static PyObject *Activation_enter(Activation *activation, PyObject *Py_UNUSED(ignored))
{
    bool used;
    Py_BEGIN_CRITICAL_SECTION(activation);
    used = activation->used;
    activation->used = true;
    Py_END_CRITICAL_SECTION();
    if (used) /* the SDK's raises the same type */
        return PyErr_Format(PyExc_AttributeError, "the result of start_as_current_span can be entered only once");
    Call call = call_of(activation);
    bind_arguments(&call);
    PyObject *ends = call.values[ARG_END_ON_EXIT], *span = NULL;
    Entered entered = {.ends = ends != Py_False};
    if ((!ends || PyBool_Check(ends)) && (entered.plan = (TracerPlan *)plan_of(&call, &TracerPlanType))
        && (entered.span = start_span(entered.plan, call.values))
        && (entered.token = attach_span(&entered.plan->plan.api, entered.span)))
        span = Py_NewRef(entered.span);
    else if (!PyErr_Occurred() && (entered.stock = call_sdk(&call)))
        span = PyObject_CallMethodNoArgs(entered.stock, NAMED(__enter__));
    if (!span) {
        release(entered);
        return NULL;
    }
    Py_BEGIN_CRITICAL_SECTION(activation);
    activation->entered = entered;
    Py_END_CRITICAL_SECTION();
    return span;
}

/* The SDK's context manager for the same call, with another object as the tracer if one is given. */
static PyObject *Activation_stock(Activation *activation, PyObject *tracer)
{
    PyObject *args[MAX_PARAMETERS];
    memcpy(args, activation->args, sizeof args);
    args[0] = tracer == Py_None ? args[0] : tracer;
    Call call = call_of(activation);
    call.args = args;
    return call_sdk(&call);
}

/* The API logs a token that cannot be reset, so it gets those too. -1 with an exception set. */
static int detach(Activation *activation, Entered *entered)
{
    Plan *plan = &entered->plan->plan;
    if (snapshot_holds(plan->snapshot) && PyContextVar_Reset(plan->api.current, entered->token) == 0)
        return 0;
    PyErr_Clear();
    return discard_result(PyObject_CallMethod(activation->method->helper, "detach", "O", entered->token));
}

/* The SDK records the exception, and ends the span. Near the recursion limit, it may not get that far. */
static PyObject *fail(Activation *activation, Entered *entered, PyObject *const *error)
{
    PyObject *result = PyObject_CallMethod(activation->method->helper, "fail", "OOOOO", activation, entered->span,
                                           error[0], error[1], error[2]);
    if (!result && entered->ends) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        Py_XDECREF(end_plain(entered->span, NULL));
        PyErr_Restore(type, value, traceback);
    }
    return result;
}

/* `error` has the three arguments of __exit__. */
static PyObject *leave(Activation *activation, Entered *entered, PyObject *const *error)
{
    if (entered->stock)
        return PyObject_CallMethodObjArgs(entered->stock, NAMED(__exit__), error[0], error[1], error[2], NULL);
    if (!entered->span)
        Py_RETURN_FALSE;
    if (detach(activation, entered) < 0)
        return NULL;
    if (error[0] != Py_None)
        return fail(activation, entered, error);
    if (!entered->ends)
        Py_RETURN_FALSE;
    PyObject *ended = end_plain(entered->span, NULL);
    if (!ended && !PyErr_Occurred())
        ended = PyObject_CallMethodNoArgs(entered->span, NAMED(end));
    return discard_result(ended) < 0 ? NULL : Py_NewRef(Py_False);
}

static PyObject *Activation_exit(Activation *activation, PyObject *const *args, Py_ssize_t count)
{
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "__exit__ takes three arguments");
    Entered entered;
    Py_BEGIN_CRITICAL_SECTION(activation);
    entered = activation->entered;
    activation->entered = (Entered){0};
    Py_END_CRITICAL_SECTION();
    PyObject *result = leave(activation, &entered, args);
    release(entered);
    return result;
}

static PyObject *Activation_again(Activation *activation, PyObject *Py_UNUSED(ignored))
{
    Call call = call_of(activation);
    bind_arguments(&call);
    return start_as_current_span(&call);
}

static PyObject *Activation_call(Activation *activation, PyObject *args, PyObject *kwargs)
{
    PyObject *function;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O", (char *[]){"func", NULL}, &function))
        return NULL;
    return PyObject_CallMethod(activation->method->helper, "decorate", "OO", activation, function);
}

/* The SDK's generator ends its span when it is collected without an exit. */
static void Activation_finalize(Activation *activation)
{
    if (!activation->entered.span)
        return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (discard_result(Activation_exit(activation, (PyObject *[]){Py_None, Py_None, Py_None}, 3)) < 0)
        PyErr_WriteUnraisable((PyObject *)activation);
    PyErr_Restore(type, value, traceback);
}

/* It has no tp_clear: the finalizer empties `entered`, and any cycle through the rest passes through a dict. */
static int Activation_traverse(Activation *activation, visitproc visit, void *arg)
{
    Py_VISIT(activation->dict);
    Py_VISIT(activation->method);
    Py_VISIT(activation->keywords);
    for (int i = 0; i < MAX_PARAMETERS && activation->args[i]; i++)
        Py_VISIT(activation->args[i]);
    Py_VISIT(activation->entered.plan);
    Py_VISIT(activation->entered.span);
    Py_VISIT(activation->entered.token);
    Py_VISIT(activation->entered.stock);
    return 0;
}

static void Activation_dealloc(Activation *activation)
{
    if (activation->entered.span && PyObject_CallFinalizerFromDealloc((PyObject *)activation) < 0)
        return;
    PyObject_GC_UnTrack(activation);
    Py_TRASHCAN_BEGIN(activation, Activation_dealloc)
    if (activation->weak_references)
        PyObject_ClearWeakRefs((PyObject *)activation);
    dealloc_by_traversal((PyObject *)activation);
    Py_TRASHCAN_END
}

PyTypeObject ActivationType = {
    TYPE_HEAD(Activation, Py_TPFLAGS_HAVE_GC),
    .tp_call = (ternaryfunc)Activation_call,
    .tp_dictoffset = offsetof(Activation, dict),
    .tp_weaklistoffset = offsetof(Activation, weak_references),
    .tp_getset = (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL}, {0}},
    .tp_finalize = (destructor)Activation_finalize,
    .tp_dealloc = (destructor)Activation_dealloc,
    .tp_traverse = (traverseproc)Activation_traverse,
    .tp_methods = (PyMethodDef[]){
        {"__enter__", METHOD(Activation_enter), METH_NOARGS, NULL},
        {"__exit__", METHOD(Activation_exit), METH_FASTCALL, NULL},
        {"_recreate_cm", METHOD(Activation_again), METH_NOARGS, NULL},
        {"_stock", METHOD(Activation_stock), METH_O, NULL},
        {0},
    },
};

#include "os/interrupts.h"
#include "os/threads.h"

#include <frameobject.h>
#include <signal.h>

enum { MOST_FRAMES = 100 }; /* that are looked at, since a stored exception's traceback grows whenever it is raised */

PyObject *take_exception(void)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

/* A list of the frame's positional arguments, with *args spread out. NULL with an exception set. */
static PyObject *arguments_of(PyFrameObject *frame)
{
    PyCodeObject *code = PyFrame_GetCode(frame);
    PyObject *names = PyObject_GetAttrString((PyObject *)code, "co_varnames");
    PyObject *locals = names ? PyObject_GetAttrString((PyObject *)frame, "f_locals") : NULL;
    PyObject *arguments = locals ? PyList_New(0) : NULL;
    for (int i = 0; arguments && i < code->co_argcount; i++)
        if (list_append_new(arguments, PyObject_GetItem(locals, PyTuple_GET_ITEM(names, i))) < 0)
            Py_CLEAR(arguments);
    if (arguments && code->co_flags & CO_VARARGS) {
        PyObject *rest = PyObject_GetItem(locals, PyTuple_GET_ITEM(names, code->co_argcount + code->co_kwonlyargcount));
        if (!rest || (PyTuple_CheckExact(rest) && PyList_SetSlice(arguments, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, rest) < 0))
            Py_CLEAR(arguments);
        Py_XDECREF(rest);
    }
    Py_XDECREF(locals);
    Py_XDECREF(names);
    Py_DECREF(code);
    return arguments;
}

/* Python calls a signal handler with a number and the frame that it interrupts. Those arguments show a handler
 * however it is wrapped, and even if it has since been uninstalled. */
static bool has_a_handlers_arguments(PyFrameObject *frame)
{
    PyObject *caller = (PyObject *)PyFrame_GetBack(frame), *arguments = caller ? arguments_of(frame) : NULL;
    if (!arguments)
        PyErr_Clear();
    bool found = false;
    for (Py_ssize_t i = 1; arguments && !found && i < PyList_GET_SIZE(arguments); i++)
        found = PyList_GET_ITEM(arguments, i) == caller && PyLong_Check(PyList_GET_ITEM(arguments, i - 1));
    Py_XDECREF(arguments);
    Py_XDECREF(caller);
    return found;
}

/* Fills in new references to the installed handlers' code, which shows one that deletes its arguments. A closure is
 * left out, since a decorator gives the same code to every function that it wraps. */
static size_t read_handlers(PyObject *codes[NSIG])
{
    size_t count = 0;
    PyObject *name = PyUnicode_FromString("_signal"); /* `signal` wraps it in Python, and may be patched */
    PyObject *module = name ? PyImport_GetModule(name) : NULL;
    PyObject *getsignal = module ? PyObject_GetAttrString(module, "getsignal") : NULL;
    for (int number = 1; getsignal && number < NSIG; number++) {
        PyObject *handler = PyObject_CallFunction(getsignal, "i", number);
        PyObject *function = handler && PyMethod_Check(handler) ? PyMethod_GET_FUNCTION(handler) : handler;
        if (function && PyFunction_Check(function) && !PyFunction_GET_CLOSURE(function))
            codes[count++] = Py_NewRef(PyFunction_GET_CODE(function));
        Py_XDECREF(handler);
        PyErr_Clear();
    }
    PyErr_Clear();
    Py_XDECREF(getsignal);
    Py_XDECREF(module);
    Py_XDECREF(name);
    return count;
}

static bool is_from_signal_handler(PyObject *error)
{
    PyObject *first = PyException_GetTraceback(error), *handlers[NSIG];
    PyTracebackObject *entry = first && PyTraceBack_Check(first) ? (PyTracebackObject *)first : NULL; /* or None */
    size_t count = entry ? read_handlers(handlers) : 0;
    bool found = false;
    for (int depth = 0; entry && !found && depth < MOST_FRAMES; depth++, entry = entry->tb_next) {
        PyObject *code = (PyObject *)PyFrame_GetCode(entry->tb_frame);
        found = has_a_handlers_arguments(entry->tb_frame);
        for (size_t i = 0; i < count; i++)
            found |= handlers[i] == code;
        Py_DECREF(code);
    }
    while (count)
        Py_DECREF(handlers[--count]);
    Py_XDECREF(first);
    return found;
}

static bool is_interrupt(PyObject *error)
{
    return !PyErr_GivenExceptionMatches(error, PyExc_Exception) || is_from_signal_handler(error);
}

static bool current_exception_passes(bool (*test)(PyObject *))
{
    PyObject *error = take_exception();
    bool passes = test(error);
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
    return passes;
}

bool interrupted(void)
{
    return PyErr_Occurred() && current_exception_passes(is_interrupt);
}

bool clear_ordinary_exception(void)
{
    if (!PyErr_Occurred() || interrupted())
        return false;
    PyErr_Clear();
    return true;
}

PyObject *take_interrupt(void)
{
    return current_exception_passes(is_from_signal_handler) ? take_exception() : NULL;
}

/* Runs on the main thread. `pending` holds an exception, the thread in which it was raised, and the fork generation.
 * Newer SDKs log it and go on, but waiting for their code to return could carry it past the application's `try`. */
static int raise_pending(void *pending)
{
    PyObject *error;
    unsigned long thread, generation;
    int status = PyArg_ParseTuple(pending, "Okk", &error, &thread, &generation) ? 0 : -1;
    if (status == 0 && generation == fork_generation) {
        if (thread != PyThread_get_thread_ident())
            PyThreadState_SetAsyncExc(thread, (PyObject *)Py_TYPE(error));
        else {
            PyErr_SetObject((PyObject *)Py_TYPE(error), error);
            status = -1;
        }
    }
    Py_DECREF((PyObject *)pending);
    return status;
}

void raise_later(PyObject *error)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *pending = Py_BuildValue("Nkk", error, PyThread_get_thread_ident(), fork_generation);
    if (pending && Py_AddPendingCall(raise_pending, pending) < 0)
        Py_DECREF(pending);
    PyErr_Restore(type, value, traceback);
}

PyObject *call_back(PyObject *object, const char *method, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *args = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *function = !args ? NULL : method ? PyObject_GetAttrString(object, method) : Py_NewRef(object);
    PyObject *result = function ? PyObject_Call(function, args, NULL) : NULL;
    PyObject *interrupt = function && !result ? take_interrupt() : NULL;
    if (interrupt) {
        result = PyObject_Call(function, args, NULL);
        raise_later(interrupt);
    }
    Py_XDECREF(function);
    Py_XDECREF(args);
    return result;
}

static PyObject *py_is_interrupt(PyObject *Py_UNUSED(module), PyObject *error)
{
    if (!PyExceptionInstance_Check(error))
        return PyErr_Format(PyExc_TypeError, "is_interrupt takes an exception");
    return PyBool_FromLong(is_interrupt(error));
}

PyMethodDef interrupts_functions[] = {{"is_interrupt", py_is_interrupt, METH_O, NULL}, {0}};

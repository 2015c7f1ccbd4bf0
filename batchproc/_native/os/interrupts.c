#include "os/interrupts.h"

#include <frameobject.h>

/* Clears the current exception, and returns it with its traceback. */
static PyObject *take_exception(void)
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
static bool is_signal_handler(PyFrameObject *frame, PyFrameObject *caller)
{
    PyObject *arguments = arguments_of(frame);
    if (!arguments)
        PyErr_Clear();
    bool found = false;
    for (Py_ssize_t i = 1; arguments && !found && i < PyList_GET_SIZE(arguments); i++)
        found = PyList_GET_ITEM(arguments, i) == (PyObject *)caller && PyLong_Check(PyList_GET_ITEM(arguments, i - 1));
    Py_XDECREF(arguments);
    return found;
}

static bool is_from_signal_handler(PyObject *error)
{
    PyTracebackObject *first = (PyTracebackObject *)PyException_GetTraceback(error);
    bool found = false;
    for (PyTracebackObject *entry = first; entry && entry->tb_next && !found; entry = entry->tb_next)
        found = is_signal_handler(entry->tb_next->tb_frame, entry->tb_frame);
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

/* Runs on the main thread. `pending` holds an exception, and the thread in which it was raised. */
static int raise_again(void *pending)
{
    PyObject *error = PyTuple_GET_ITEM((PyObject *)pending, 0);
    unsigned long thread = PyLong_AsUnsignedLong(PyTuple_GET_ITEM((PyObject *)pending, 1));
    bool here = thread == PyThread_get_thread_ident();
    if (here)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    else
        PyThreadState_SetAsyncExc(thread, (PyObject *)Py_TYPE(error));
    Py_DECREF((PyObject *)pending);
    return -here;
}

PyObject *call_again(PyObject *function, PyObject *args)
{
    PyObject *error = take_exception(), *result = PyObject_Call(function, args, NULL);
    PyObject *pending = result ? Py_BuildValue("Ok", error, PyThread_get_thread_ident()) : NULL;
    if (!pending)
        Py_CLEAR(result);
    else if (Py_AddPendingCall(raise_again, pending) < 0)
        Py_DECREF(pending);
    Py_DECREF(error);
    return result;
}

PyObject *call_back(PyObject *object, const char *method, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *args = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *function = !args ? NULL : method ? PyObject_GetAttrString(object, method) : Py_NewRef(object);
    PyObject *result = function ? PyObject_Call(function, args, NULL) : NULL;
    if (function && !result && current_exception_passes(is_from_signal_handler))
        result = call_again(function, args);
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

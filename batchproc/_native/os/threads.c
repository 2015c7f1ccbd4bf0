#include "os/threads.h"

#ifndef _WIN32
#include <pthread.h>
#include <sys/stat.h>
#include <time.h>
#endif
#if USES_LINUX
#include <sys/prctl.h>
#endif

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

static _Thread_local bool own_thread;

/* Each thread that waits for the GIL wakes 200 times a second, so a few hundred of ours waking together would take
 * both cores from the application. They queue here instead, asleep. It is held only while taking the GIL. */
static PyThread_type_lock gil_queue;

static void take_gil(PyThreadState *state)
{
    PyThread_type_lock queue = own_thread ? gil_queue : NULL;
    if (queue)
        PyThread_acquire_lock(queue, WAIT_LOCK);
    PyEval_RestoreThread(state);
    if (queue)
        PyThread_release_lock(queue);
}

struct Notifier {
    PyObject_HEAD
    PyThread_type_lock lock; /* used as a semaphore: unlocked exactly while a notification is pending */
    int pending;             /* guarded by the GIL, or atomic where there is none */
};

/* Returns the old value. It takes no critical section: waiting for one would let go of the ring's, which
 * the caller may be in, and a shutdown could then come between a record's admission and its queueing. */
static int set_pending(Notifier *notifier, int pending)
{
#ifdef Py_GIL_DISABLED
    return _Py_atomic_exchange_int(&notifier->pending, pending);
#else
    int old = notifier->pending;
    notifier->pending = pending;
    return old;
#endif
}

void notify(Notifier *notifier)
{
    if (!set_pending(notifier, true))
        PyThread_release_lock(notifier->lock);
}

static PyObject *Notifier_notify(Notifier *notifier, PyObject *Py_UNUSED(ignored))
{
    notify(notifier);
    Py_RETURN_NONE;
}

static PyObject *Notifier_wait(Notifier *notifier, PyObject *timeout)
{
    double seconds = PyFloat_AsDouble(timeout);
    if (seconds == -1 && PyErr_Occurred())
        return NULL;
    /* Callers loop on their own condition, so cutting a very long wait to a day is harmless. */
    PY_TIMEOUT_T micros = seconds > 0 ? (PY_TIMEOUT_T)(Py_MIN(seconds, 86400.0) * 1e6) + 1 : 0;
    PyThreadState *state = PyEval_SaveThread();
    PyLockStatus status = PyThread_acquire_lock_timed(notifier->lock, micros, 1);
    take_gil(state);
    if (status == PY_LOCK_ACQUIRED)
        set_pending(notifier, false);
    else if (PyErr_CheckSignals() < 0)
        return NULL;
    return PyBool_FromLong(status == PY_LOCK_ACQUIRED);
}

static PyObject *Notifier_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs))
{
    PyThread_type_lock lock = PyThread_allocate_lock();
    if (!lock)
        return PyErr_NoMemory();
    Notifier *notifier = (Notifier *)type->tp_alloc(type, 0);
    if (!notifier) {
        PyThread_free_lock(lock);
        return NULL;
    }
    PyThread_acquire_lock(lock, NOWAIT_LOCK);
    notifier->lock = lock;
    return (PyObject *)notifier;
}

static void Notifier_dealloc(Notifier *notifier)
{
    if (!notifier->pending)
        PyThread_release_lock(notifier->lock);
    PyThread_free_lock(notifier->lock);
    Py_TYPE(notifier)->tp_free(notifier);
}

PyTypeObject NotifierType = {
    TYPE_HEAD(Notifier, 0),
    .tp_new = Notifier_new,
    .tp_dealloc = (destructor)Notifier_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"notify", METHOD(Notifier_notify), METH_NOARGS, NULL},
        {"wait", METHOD(Notifier_wait), METH_O, NULL},
        {0},
    },
};

unsigned long fork_generation;
static PyObject *own_greenlet; /* a ContextVar, set in the greenlets that make calls for our threads */

bool on_own_thread(void)
{
    PyObject *marked = NULL;
    if (!own_thread && PyContextVar_Get(own_greenlet, NULL, &marked) < 0)
        PyErr_Clear();
    Py_XDECREF(marked);
    return own_thread || marked == Py_True;
}

void name_thread(const char *name)
{
#if USES_LINUX
    prctl(PR_SET_NAME, name);
#else
    (void)name;
#endif
}

typedef struct {
    PyInterpreterState *interpreter;
    PyObject *function; /* our own threads take over a reference, and a guest thread borrows one */
    const char *name;
    bool own;
    PyThread_type_lock known; /* released once the interpreter knows of the thread */
} Start;

static void run_thread(void *argument)
{
    Start start = *(Start *)argument;
    own_thread = start.own;
    name_thread(start.name);
    PyThreadState *state = Py_IsFinalizing() ? NULL : PyThreadState_New(start.interpreter);
    PyThread_release_lock(start.known);
    if (!state)
        return;
    take_gil(state);
    if (discard_result(PyObject_CallNoArgs(start.function)) < 0)
        PyErr_WriteUnraisable(start.function);
    if (start.own)
        Py_DECREF(start.function);
    PyThreadState_Clear(state);
    PyThreadState_DeleteCurrent();
}

/* Waits until the thread has its thread state, so that the interpreter cannot be finalized before then. */
static bool launch(Start start, bool release_gil)
{
    if (!(start.known = PyThread_allocate_lock()))
        return false;
    PyThread_acquire_lock(start.known, NOWAIT_LOCK);
    bool started = PyThread_start_new_thread(run_thread, &start) != PYTHREAD_INVALID_THREAD_ID;
    if (started) {
        PyThreadState *state = release_gil ? PyEval_SaveThread() : NULL;
        PyThread_acquire_lock(start.known, WAIT_LOCK);
        if (state)
            PyEval_RestoreThread(state);
    }
    PyThread_release_lock(start.known);
    PyThread_free_lock(start.known);
    return started;
}

void start_guest_thread(PyObject *function, const char *name)
{
    launch((Start){.interpreter = PyInterpreterState_Main(), .function = function, .name = name}, false);
}

/* Unlike Thread.start, this takes no lock, waits for no Python code, and works in an exit handler. */
static PyObject *start_thread(PyObject *module, PyObject *args)
{
    (void)module;
    Start start = {.interpreter = PyInterpreterState_Get(), .own = true};
    if (!PyArg_ParseTuple(args, "Os", &start.function, &start.name))
        return NULL;
    if (Py_IsFinalizing())
        return PyErr_Format(PyExc_RuntimeError, "the interpreter is exiting");
    Py_BEGIN_CRITICAL_SECTION(module);
    if (!gil_queue)
        gil_queue = PyThread_allocate_lock(); /* without it, threads take the GIL directly */
    Py_END_CRITICAL_SECTION();
    /* Before 3.12, a child hangs if it is forked while a thread joins the interpreter's list. Keeping the GIL
     * keeps forks out. But with tracemalloc on, which this call reveals, joining the list needs the GIL. */
    bool release_gil = PY_VERSION_HEX >= 0x030C0000 || PyTraceMalloc_Untrack(0, 0) != -2;
    Py_INCREF(start.function);
    if (launch(start, release_gil))
        Py_RETURN_NONE;
    Py_DECREF(start.function);
    return PyErr_Format(PyExc_RuntimeError, "can't start new thread");
}

static int call_pending(void *function)
{
    int status = discard_result(PyObject_CallNoArgs(function));
    Py_DECREF((PyObject *)function);
    return status;
}

static PyObject *call_on_main_thread(PyObject *Py_UNUSED(module), PyObject *function)
{
    if (Py_AddPendingCall(call_pending, Py_NewRef(function)) < 0)
        Py_DECREF(function);
    Py_RETURN_NONE;
}

static PyObject *py_on_own_thread(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(on_own_thread());
}

static PyObject *py_fork_generation(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromUnsignedLong(fork_generation);
}

/* Unlike os.fstat it keeps the GIL, which is cheaper, and lets no Python thread close the descriptor meanwhile. */
static PyObject *descriptor_identity(PyObject *Py_UNUSED(module), PyObject *number)
{
    long long descriptor = PyLong_AsLongLong(number);
    if (descriptor == -1)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
#ifdef _WIN32
    return Py_BuildValue("(ii)", 0, 0); /* a socket is no descriptor here, so os.closerange spares it */
#else
    struct stat status;
    if (fstat((int)descriptor, &status) != 0)
        Py_RETURN_NONE;
    return Py_BuildValue("(KK)", (unsigned long long)status.st_dev, (unsigned long long)status.st_ino);
#endif
}

/* The clocks of the time module, read where freezegun and time-machine cannot replace them. */
#if PY_VERSION_HEX < 0x030D0000
#ifdef _WIN32
/* The monotonic clock ticks only every 16 ms there, so a failure could seem to follow a flush that it came before.
 * Python 3.13 changed to this counter too. */
#define PyTime_MonotonicRaw(nanoseconds) (*(nanoseconds) = _PyTime_GetPerfCounter())
#else
#define PyTime_MonotonicRaw(nanoseconds) (*(nanoseconds) = _PyTime_GetMonotonicClock())
#endif
#define PyTime_TimeRaw(nanoseconds) (*(nanoseconds) = _PyTime_GetSystemClock())
#endif

static PyObject *py_monotonic(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    int64_t nanoseconds = 0;
    (void)PyTime_MonotonicRaw(&nanoseconds);
    return PyFloat_FromDouble((double)nanoseconds / 1e9);
}

static PyObject *py_time_ns(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    int64_t nanoseconds = 0;
    (void)PyTime_TimeRaw(&nanoseconds);
    return PyLong_FromLongLong(nanoseconds);
}

#ifndef _WIN32
int64_t monotonic_nanos(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

void unblock_signal(int number)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}

static void after_fork(void)
{
    fork_generation++;
    own_thread = false;
    gil_queue = NULL; /* a thread that is gone may hold it */
}
#endif

int threads_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"start_thread", start_thread, METH_VARARGS, NULL},
        {"call_on_main_thread", call_on_main_thread, METH_O, NULL},
        {"on_own_thread", py_on_own_thread, METH_NOARGS, NULL},
        {"fork_generation", py_fork_generation, METH_NOARGS, NULL},
        {"descriptor_identity", descriptor_identity, METH_O, NULL},
        {"monotonic", py_monotonic, METH_NOARGS, NULL},
        {"time_ns", py_time_ns, METH_NOARGS, NULL},
        {0},
    };
#ifndef _WIN32
    if (pthread_atfork(NULL, NULL, after_fork) != 0) {
        PyErr_NoMemory();
        return -1;
    }
#endif
    gil_queue = NULL; /* a thread of an earlier interpreter may have exited while it held the lock */
    if (!own_greenlet && !(own_greenlet = PyContextVar_New("batchproc.own_greenlet", NULL)))
        return -1;
    if (PyModule_AddObjectRef(module, "USES_LINUX", USES_LINUX ? Py_True : Py_False) < 0)
        return -1;
    if (PyModule_AddObjectRef(module, "own_greenlet", own_greenlet) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}

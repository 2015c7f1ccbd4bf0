/* A C handler for SIGTERM, which runs before Python's.
 *
 * Python runs a handler only when the main thread is next between two bytecodes, which may be never. So the
 * signal itself starts the clock and wakes the watcher, a thread that never needs the GIL. The watcher starts
 * the drain on another thread, and kills the process when the time is up. __init__.pyi describes the calls. */
#include "os/threads.h"

#ifdef _WIN32

/* Nothing can send a process SIGTERM here. */
static PyObject *nothing(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    Py_RETURN_NONE;
}
#define IF_POSIX(function) nothing

#else

#define IF_POSIX(function) function

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

/* A semaphore, since a signal handler may post one, and a pipe could be closed by the application. */
#ifdef __APPLE__
#include <dispatch/dispatch.h>
static dispatch_semaphore_t wakeup;
#define WAKEUP_INIT() (wakeup = dispatch_semaphore_create(0))
#define WAKEUP_POST() dispatch_semaphore_signal(wakeup)
#define WAKEUP_WAIT() dispatch_semaphore_wait(wakeup, DISPATCH_TIME_FOREVER)
#else
#include <semaphore.h>
static sem_t wakeup;
#define WAKEUP_INIT() sem_init(&wakeup, 0, 0)
#define WAKEUP_POST() sem_post(&wakeup)
#define WAKEUP_WAIT() sem_wait(&wakeup)
#endif

enum { UNWATCHED = -1, WATCHING = 0, NANOS = 1000000000 };
typedef void (*Handler)(int);

static _Atomic int64_t kill_at = UNWATCHED; /* once positive, a time on the monotonic clock, and final */
static _Atomic int64_t drain_nanos;
static _Atomic pid_t watched_pid;
static _Atomic unsigned long watched_generation;
static _Atomic(Handler) chained_handler; /* Python's C handler, or NULL if Python has none to chain to */

static Handler pythons_handler; /* only the main thread sets it */
static PyObject *signal_module; /* set at import */
/* The module's critical section guards these. `on_signal` is set once, before the watcher that reads it starts. */
static pthread_t watcher;
static PyObject *on_signal;

static Handler disposition(void)
{
    struct sigaction action;
    sigaction(SIGTERM, NULL, &action);
    return action.sa_handler;
}

static void set_disposition(Handler handler, int flags)
{
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_ONSTACK | flags};
    sigemptyset(&action.sa_mask);
    sigaction(SIGTERM, &action, NULL);
}

static void die(void)
{
    set_disposition(SIG_DFL, 0);
    unblock_signal(SIGTERM);
    raise(SIGTERM);
}

/* A signal can reach a child before its fork handlers have run, hence the pid. */
static int64_t state(void)
{
    return watched_pid == getpid() && watched_generation == fork_generation ? kill_at : UNWATCHED;
}

/* Only the first call sets the time. With no watcher there is nothing to drain, so it kills the process. */
static void start_clock(void)
{
    int64_t seen = state();
    if (seen == WATCHING && atomic_compare_exchange_strong(&kill_at, &seen, monotonic_nanos() + drain_nanos))
        WAKEUP_POST();
    else if (seen == UNWATCHED)
        die();
}

static void native_handler(int number)
{
    int saved = errno;
    /* The default action spares PID 1, and a C handler that chains to us decides for itself. */
    if (getpid() != 1 && disposition() == native_handler) {
        start_clock();
        Handler next = chained_handler;
        if (next)
            next(number);
    }
    else if (state() == WATCHING)
        WAKEUP_POST();
    errno = saved;
}

/* Starting a Python thread allocates, and under tracemalloc that needs the GIL. So the watcher delegates it. */
static void *start_drain(void *Py_UNUSED(argument))
{
    start_guest_thread(on_signal, "batchproc-drain");
    return NULL;
}

static void *watch(void *Py_UNUSED(argument))
{
    name_thread("batchproc-term");
    int64_t end;
    do {
        while (WAKEUP_WAIT() != 0) {}
        if (kill_at == UNWATCHED)
            return NULL;
        end = kill_at;
        pthread_t starter;
        if (pthread_create(&starter, NULL, start_drain, NULL) == 0)
            pthread_detach(starter);
    } while (end == WATCHING);
    for (int64_t left; (left = end - monotonic_nanos()) > 0;)
        nanosleep(&(struct timespec){left / NANOS, left % NANOS}, NULL);
    die();
    return NULL;
}

static void start_watcher(void)
{
    /* It takes no signal, so that an application that blocks one in its own threads still gets it. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    WAKEUP_INIT();
    kill_at = WATCHING;
    if (pthread_create(&watcher, NULL, watch, NULL) == 0) {
        watched_generation = fork_generation;
        watched_pid = getpid();
    }
    else
        kill_at = UNWATCHED;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Signals belong to the main interpreter. */
static bool may_handle(void)
{
    return PyInterpreterState_Get() == PyInterpreterState_Main();
}

static PyObject *sigterm_watch(PyObject *module, PyObject *args)
{
    PyObject *function;
    double seconds;
    if (!PyArg_ParseTuple(args, "Od", &function, &seconds))
        return NULL;
    (void)module;
    Py_BEGIN_CRITICAL_SECTION(module);
    int64_t seen = state();
    if (seconds > 0 && may_handle()) {
        on_signal = on_signal ? on_signal : Py_NewRef(function);
        drain_nanos = (int64_t)(Py_MIN(seconds, 1e9) * NANOS);
        if (seen == UNWATCHED)
            start_watcher();
    }
    else if (may_handle() && seen == WATCHING && atomic_compare_exchange_strong(&kill_at, &seen, UNWATCHED)) {
        WAKEUP_POST();
        pthread_join(watcher, NULL);
    }
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

/* These two call C functions that keep the GIL, so no thread can change the handler between reading and setting it. */
static bool python_has(PyObject *handler)
{
    PyObject *current = PyObject_CallMethod(signal_module, "getsignal", "i", SIGTERM);
    Py_XDECREF(current);
    return current == handler;
}

/* False off the main thread, or with an exception set. */
static bool python_set(PyObject *handler)
{
    PyObject *previous = PyObject_CallMethod(signal_module, "signal", "iO", SIGTERM, handler);
    Py_XDECREF(previous);
    if (!previous && PyErr_ExceptionMatches(PyExc_ValueError))
        PyErr_Clear();
    return previous != NULL;
}

static PyObject *sigterm_take(PyObject *Py_UNUSED(module), PyObject *handler)
{
    Handler found = may_handle() ? disposition() : SIG_IGN;
    bool unfinished = false;
    if (found == SIG_DFL || (found == native_handler && !chained_handler)) {
        if (python_set(handler))
            pythons_handler = disposition();
        else if ((unfinished = found == SIG_DFL)) {
            chained_handler = NULL;
            set_disposition(native_handler, SA_RESTART);
        }
    }
    if (!PyErr_Occurred() && pythons_handler && disposition() == pythons_handler && python_has(handler)) {
        chained_handler = pythons_handler;
        set_disposition(native_handler, 0);
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(unfinished);
}

static PyObject *sigterm_give_back(PyObject *Py_UNUSED(module), PyObject *handler)
{
    PyObject *by_default = PyObject_GetAttrString(signal_module, "SIG_DFL");
    if (!by_default)
        return NULL;
    Handler found = may_handle() && state() <= WATCHING ? disposition() : SIG_IGN;
    bool unfinished = false;
    if (found == native_handler && !chained_handler)
        set_disposition(SIG_DFL, 0);
    else if ((found == native_handler || found == pythons_handler) && python_has(handler))
        unfinished = !python_set(by_default);
    Py_DECREF(by_default);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(unfinished);
}

static PyObject *sigterm_start_clock(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    if (getpid() != 1)
        start_clock();
    Py_RETURN_NONE;
}

static PyObject *sigterm_seconds_left(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    int64_t end = state();
    return end > WATCHING ? PyFloat_FromDouble((double)(end - monotonic_nanos()) / NANOS) : Py_NewRef(Py_None);
}

static PyObject *sigterm_die(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    die();
    Py_RETURN_NONE;
}

#endif

int sigterm_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"sigterm_take", IF_POSIX(sigterm_take), METH_O, NULL},
        {"sigterm_give_back", IF_POSIX(sigterm_give_back), METH_O, NULL},
        {"sigterm_watch", IF_POSIX(sigterm_watch), METH_VARARGS, NULL},
        {"sigterm_start_clock", IF_POSIX(sigterm_start_clock), METH_NOARGS, NULL},
        {"sigterm_seconds_left", IF_POSIX(sigterm_seconds_left), METH_NOARGS, NULL},
        {"sigterm_die", IF_POSIX(sigterm_die), METH_NOARGS, NULL},
        {0},
    };
#ifndef _WIN32
    if (!signal_module && !(signal_module = PyImport_ImportModule("_signal")))
        return -1;
#endif
    return PyModule_AddFunctions(module, functions);
}

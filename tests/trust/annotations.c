/* Tells ThreadSanitizer what an interpreter that was built without it would not. `make test-tsan` links it in. */
#include <Python.h>
#include <sanitizer/tsan_interface.h>

/* The object whose critical section this thread is in. */
static _Thread_local PyObject *held;

void __real_PyCriticalSection_Begin(PyCriticalSection *section, PyObject *object);
void __real_PyCriticalSection_End(PyCriticalSection *section);

void __wrap_PyCriticalSection_Begin(PyCriticalSection *section, PyObject *object)
{
    if (held)
        Py_FatalError("nested critical sections: a wait for the inner one would let go of the outer");
    __real_PyCriticalSection_Begin(section, object);
    __tsan_acquire(held = object);
}

void __wrap_PyCriticalSection_End(PyCriticalSection *section)
{
    __tsan_release(held);
    held = NULL;
    __real_PyCriticalSection_End(section);
}

int __real_PyDict_SetItem(PyObject *dict, PyObject *key, PyObject *value);
int __real_PyDict_GetItemRef(PyObject *dict, PyObject *key, PyObject **value);

/* A dict publishes its values: what was written before one was stored is visible to the thread that gets it. */
int __wrap_PyDict_SetItem(PyObject *dict, PyObject *key, PyObject *value)
{
    __tsan_release(value);
    return __real_PyDict_SetItem(dict, key, value);
}

int __wrap_PyDict_GetItemRef(PyObject *dict, PyObject *key, PyObject **value)
{
    int found = __real_PyDict_GetItemRef(dict, key, value);
    if (found > 0)
        __tsan_acquire(*value);
    return found;
}

static void keep(void *Py_UNUSED(context), void *Py_UNUSED(memory))
{
}

/* The interpreter's allocator is unseen too, so a new object at an old address would seem to race with the old. */
__attribute__((constructor)) static void never_reuse_objects(void)
{
    PyMemAllocatorEx allocator;
    PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &allocator);
    allocator.free = keep;
    PyMem_SetAllocator(PYMEM_DOMAIN_OBJ, &allocator);
}

/* The module batchproc._native. */
#include "native.h"

static int exec_module(PyObject *module)
{
    int (*const parts[])(PyObject *) = {
        counters_init,
        files_init,
        frames_init,
        gc_init,
        intake_init,
        json_init,
        deferred_init,
        processor_init,
        repair_init,
        requests_init,
        resources_init,
        ring_init,
        codec_init,
        schema_init,
        sigterm_init,
        threads_init,
    };
    for (size_t i = 0; i < Py_ARRAY_LENGTH(parts); i++)
        if (parts[i](module) < 0)
            return -1;
    return 0;
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, exec_module},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "batchproc._native", .m_slots = slots};

PyMODINIT_FUNC PyInit__native(void)
{
    return PyModuleDef_Init(&definition);
}

/* The module batchproc._native. __init__.pyi documents its types and functions, file by file. */
#include "accelerator/method.h"
#include "queue/checksum.h"

extern PyTypeObject ChunkType, ClaimType, CodecType, CountersType, DeferredCommitType, IntakeType, NotifierType,
    OpenSpanType, ProcessorBaseType, ResourceScopeType, RingType, RuleType, SnapshotType;
extern PyTypeObject ActivationType, InstrumentPlanType, PlainSpanType, SeriesType, SpanFieldType, TracerPlanType;
extern const Body activation_bodies[], bounded_bodies[], instrument_bodies[], span_bodies[], tracer_bodies[];
extern PyMethodDef deferred_functions[], frames_functions[], interrupts_functions[], json_functions[],
    processor_functions[], repair_functions[], requests_functions[], resources_functions[], schema_functions[],
    tracking_functions[], rules_functions[];

/* These files also set up process-wide state, so they add their own functions. -1 with an exception set. */
int files_init(PyObject *module);
int sigterm_init(PyObject *module);
int threads_init(PyObject *module);

int names_init(void);
int open_spans_init(void);
void snapshot_init(void);

static PyObject *fast_method(PyObject *Py_UNUSED(module), PyObject *args)
{
    const Body *tables[] = {activation_bodies, bounded_bodies, instrument_bodies, span_bodies, tracer_bodies, NULL};
    return fast_method_new(tables, args);
}

static PyMethodDef own_functions[] = {{"fast_method", fast_method, METH_VARARGS, NULL}, {0}};

static int exec_module(PyObject *module)
{
    PyTypeObject *types[] = {&ChunkType, &ClaimType, &CodecType, &CountersType, &DeferredCommitType, &IntakeType,
                             &NotifierType, &ProcessorBaseType, &ResourceScopeType, &RingType, &SnapshotType,
                             &ActivationType, &FastMethodType, &InstrumentPlanType, &PlainSpanType, &SeriesType,
                             &SpanFieldType, &TracerPlanType, &OpenSpanType, &RuleType};
    PyMethodDef *tables[] = {deferred_functions, frames_functions, json_functions, processor_functions,
                             repair_functions, requests_functions, resources_functions, schema_functions,
                             tracking_functions, rules_functions, interrupts_functions, own_functions};
    if (open_spans_init() < 0)
        return -1;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(types); i++)
        if (PyModule_AddType(module, types[i]) < 0)
            return -1;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(tables); i++)
        if (PyModule_AddFunctions(module, tables[i]) < 0)
            return -1;
    checksum_init();
    snapshot_init();
    return names_init() < 0 || files_init(module) < 0 || sigterm_init(module) < 0 ? -1 : threads_init(module);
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

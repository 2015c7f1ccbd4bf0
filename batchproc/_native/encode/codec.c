/* The Codec type. */
#include "encode/values.h"

#define DEFAULT_LIMIT (64 << 20)

int codec_wanted(Codec *codec, PyObject *record)
{
    return codec->signal == SIGNAL_TRACES ? span_wanted(codec, record) : 1;
}

int codec_priority(Codec *codec, PyObject *record)
{
    return codec->signal == SIGNAL_TRACES ? span_priority(codec, record) : log_priority(codec, record);
}

int codec_source(Codec *codec, PyObject *record, PyObject **resource, PyObject **scope)
{
    FieldReader from = started_reader(codec, record);
    *resource = read_field(from, NAME_resource);
    *scope = *resource ? read_field(from, NAME_instrumentation_scope) : NULL;
    if (*scope)
        return 0;
    Py_CLEAR(*resource);
    return -1;
}

/* Enforces the buffer's exact limit, and raises OverflowError for no other cause. */
static int encode(Codec *codec, WritePart write, PyObject *object, Buffer *out)
{
    out->full = false;
    if (write(codec, out, object) == 0)
        return out->size > out->limit ? buffer_overflow(out) : 0;
    if (!out->full && PyErr_ExceptionMatches(PyExc_OverflowError))
        PyErr_SetString(PyExc_ValueError, "reading the record raised OverflowError");
    return -1;
}

static WritePart record_writer(Codec *codec)
{
    return codec->signal == SIGNAL_TRACES ? write_span : write_log_record;
}

int codec_encode(Codec *codec, PyObject *record, Buffer *out)
{
    return encode(codec, record_writer(codec), record, out);
}

int codec_encode_open(Codec *codec, PyObject *span, bool text, Buffer *out)
{
    return encode(codec, text ? write_open_span : write_anonymous_span, span, out);
}

static PyObject *to_bytes(Codec *codec, WritePart write, PyObject *object, size_t limit)
{
    Buffer out;
    buffer_init(&out, limit);
    PyObject *bytes = encode(codec, write, object, &out) < 0 ? NULL : buffer_finish(&out);
    buffer_free(&out);
    return bytes;
}

static PyObject *Codec_resource(Codec *codec, PyObject *resource)
{
    return to_bytes(codec, write_resource, resource, DEFAULT_LIMIT);
}

static PyObject *Codec_scope(Codec *codec, PyObject *scope)
{
    return to_bytes(codec, write_scope, scope, DEFAULT_LIMIT);
}

static PyObject *Codec_encode(Codec *codec, PyObject *const *args, Py_ssize_t count)
{
    if (count < 1 || count > 2)
        return PyErr_Format(PyExc_TypeError, "encode takes a record and, optionally, a limit");
    size_t limit = count == 2 ? PyLong_AsSize_t(args[1]) : DEFAULT_LIMIT;
    return limit == (size_t)-1 && PyErr_Occurred() ? NULL : to_bytes(codec, record_writer(codec), args[0], limit);
}

static PyObject *Codec_priority(Codec *codec, PyObject *record)
{
    int priority = codec_priority(codec, record);
    return priority < 0 ? NULL : PyLong_FromLong(priority);
}

static PyObject *Codec_wanted(Codec *codec, PyObject *record)
{
    int wanted = codec_wanted(codec, record);
    return wanted < 0 ? NULL : PyBool_FromLong(wanted);
}

static PyObject *Codec_source(Codec *codec, PyObject *record)
{
    PyObject *resource, *scope;
    return codec_source(codec, record, &resource, &scope) < 0 ? NULL : Py_BuildValue("NN", resource, scope);
}

static int set_names(Codec *codec)
{
#define X(name) "_" #name,
    static const char *const names[] = {EACH_NAME(X)};
#undef X
    for (int i = 0; i < NAMES; i++)
        if (!(codec->names[0][i] = PyUnicode_InternFromString(names[i] + 1))
            || !(codec->names[1][i] = PyUnicode_InternFromString(names[i])))
            return -1;
    return 0;
}

static int set_shapes(Codec *codec, PyObject *shapes)
{
#define X(shape) #shape,
    static const char *const names[] = {EACH_SHAPE(X)};
#undef X
    for (int i = 0; i < SHAPES; i++) {
        PyObject *entry = PyDict_GetItemString(shapes, names[i]), *accessors, *blank;
        PyTypeObject *type;
        if (!entry)
            continue;
        if (!PyArg_Parse(entry, "(O!O!O)", &PyType_Type, &type, &PyDict_Type, &accessors, &blank))
            return -1;
        if ((i == SHAPE_SpanContext && !PyType_IsSubtype(type, &PyTuple_Type))
            || (i == SHAPE_TraceFlags && !PyType_IsSubtype(type, &PyLong_Type)))
            continue;
        if (!(accessors = PyDict_Copy(accessors)))
            return -1;
        codec->shapes[i] = (Shape){Py_NewRef((PyObject *)type), accessors, Py_NewRef(blank), UINT_MAX};
    }
    return 0;
}

static PyObject *import_from(const char *module_name, const char *name)
{
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *object = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return object;
}

static PyObject *Codec_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"signal", "shapes", "kinds", "levels", "default_resource", NULL};
    int signal;
    PyObject *shapes, *kinds, *levels, *default_resource;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "iO!O!O!O", keywords, &signal, &PyDict_Type, &shapes,
                                     &PyTuple_Type, &kinds, &PyTuple_Type, &levels, &default_resource))
        return NULL;
    Codec *codec = (Codec *)type->tp_alloc(type, 0);
    if (!codec)
        return NULL;
    codec->signal = signal;
    codec->kinds = Py_NewRef(kinds);
    codec->levels = Py_NewRef(levels);
    codec->default_resource = Py_NewRef(default_resource);
    if (set_names(codec) < 0 || set_shapes(codec, shapes) < 0
        || !(codec->sequence_type = import_from("collections.abc", "Sequence"))
        || !(codec->mapping_type = import_from("collections.abc", "Mapping"))
        || !(codec->user_string_type = import_from("collections", "UserString")))
        Py_CLEAR(codec);
    return (PyObject *)codec;
}

/* Like a tuple, a codec has no tp_clear: any cycle through it also passes through something mutable. */
static int Codec_traverse(Codec *codec, visitproc visit, void *arg)
{
    for (int i = 0; i < SHAPES; i++) {
        Py_VISIT(codec->shapes[i].type);
        Py_VISIT(codec->shapes[i].accessors);
        Py_VISIT(codec->shapes[i].blank);
    }
    for (int i = 0; i < NAMES; i++) {
        Py_VISIT(codec->names[0][i]);
        Py_VISIT(codec->names[1][i]);
    }
    Py_VISIT(codec->kinds);
    Py_VISIT(codec->levels);
    Py_VISIT(codec->default_resource);
    Py_VISIT(codec->sequence_type);
    Py_VISIT(codec->mapping_type);
    Py_VISIT(codec->user_string_type);
    return 0;
}

PyTypeObject CodecType = {
    TYPE_HEAD(Codec, Py_TPFLAGS_HAVE_GC),
    .tp_new = Codec_new,
    .tp_traverse = (traverseproc)Codec_traverse,
    .tp_dealloc = dealloc_by_traversal,
    .tp_methods = (PyMethodDef[]){
        {"resource", METHOD(Codec_resource), METH_O, NULL},
        {"scope", METHOD(Codec_scope), METH_O, NULL},
        {"encode", METHOD(Codec_encode), METH_FASTCALL, NULL},
        {"collection", METHOD(Codec_collection), METH_VARARGS, NULL},
        {"priority", METHOD(Codec_priority), METH_O, NULL},
        {"wanted", METHOD(Codec_wanted), METH_O, NULL},
        {"source", METHOD(Codec_source), METH_O, NULL},
        {0},
    },
};

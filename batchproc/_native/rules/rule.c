/* The Rule type. */
#include "rules/rule.h"

static int parse_text(PyObject *object, WireReader *text)
{
    if (PyBytes_Check(object))
        *text = contents_of(object);
    else
        PyErr_SetString(PyExc_TypeError, "expected bytes");
    return PyBytes_Check(object);
}

/* A tuple of bytes. */
static int parse_texts(PyObject *object, PyObject **texts)
{
    bool valid = PyTuple_Check(*texts = object);
    for (Py_ssize_t i = 0; valid && i < PyTuple_GET_SIZE(object); i++)
        valid = PyBytes_Check(PyTuple_GET_ITEM(object, i));
    if (!valid)
        PyErr_SetString(PyExc_TypeError, "expected a tuple of bytes");
    return valid;
}

static bool parse_conditions(Rule *rule, PyObject *conditions)
{
    if (!(rule->conditions = PyMem_New(Condition, PyTuple_GET_SIZE(conditions))))
        return PyErr_NoMemory();
    for (; rule->condition_count < PyTuple_GET_SIZE(conditions); rule->condition_count++) {
        Condition *one = &rule->conditions[rule->condition_count];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(conditions, rule->condition_count), "iiO&O", &one->kind, &one->subject,
                              parse_text, &one->key, &one->wanted))
            return false;
        rule->innermost = Py_MAX(rule->innermost, one->kind);
    }
    return true;
}

static bool is_sound(Rule *rule)
{
    bool sound = rule->record_row >= 0 && rule->record_row < rule->row_count
                 && PyTuple_GET_SIZE(rule->resource_pairs) % 2 == 0 && PyTuple_GET_SIZE(rule->record_pairs) % 2 == 0;
    for (Py_ssize_t i = 0; sound && i < rule->row_count * ROW_BYTES; i++)
        sound = i % ROW_BYTES >= ROW_FIELDS || rule->rows[i] < MESSAGE + rule->row_count;
    if (!sound)
        PyErr_SetString(PyExc_ValueError, "a row is missing, or a key has no value");
    return sound;
}

static PyObject *Rule_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Rule *rule = (Rule *)type->tp_alloc(type, 0);
    if (!rule)
        return NULL;
    rule->arguments = Py_NewRef(args);
    PyObject *conditions;
    WireReader rows = {0};
    bool parsed = PyArg_ParseTuple(args, "iO&niO!O&OO&KO&O&p", &rule->signal, parse_text, &rows, &rule->record_row,
                                   &rule->action, &PyTuple_Type, &conditions, parse_texts, &rule->keys, &rule->find,
                                   parse_text, &rule->text, &rule->number, parse_texts, &rule->resource_pairs,
                                   parse_texts, &rule->record_pairs, &rule->overwrites);
    rule->rows = rows.at;
    rule->row_count = (Py_ssize_t)length_of(rows) / ROW_BYTES;
    if (!(parsed && is_sound(rule) && parse_conditions(rule, conditions)))
        Py_CLEAR(rule);
    return (PyObject *)rule;
}

static PyObject *Rule_count(Rule *rule, PyObject *more)
{
    unsigned long long count = PyLong_AsUnsignedLongLong(more);
    if (PyErr_Occurred())
        return NULL;
    Py_BEGIN_CRITICAL_SECTION(rule);
    count = rule->dropped += count;
    Py_END_CRITICAL_SECTION();
    return PyLong_FromUnsignedLongLong(count);
}

static int Rule_traverse(Rule *rule, visitproc visit, void *arg)
{
    Py_VISIT(rule->arguments);
    return 0;
}

static void Rule_dealloc(Rule *rule)
{
    PyMem_Free(rule->conditions);
    dealloc_by_traversal((PyObject *)rule);
}

PyTypeObject RuleType = {
    TYPE_HEAD(Rule, Py_TPFLAGS_HAVE_GC),
    .tp_new = Rule_new,
    .tp_dealloc = (destructor)Rule_dealloc,
    .tp_traverse = (traverseproc)Rule_traverse,
    .tp_methods = (PyMethodDef[]){{"count", METHOD(Rule_count), METH_O, NULL}, {0}},
};

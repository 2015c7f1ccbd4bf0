/* Checking a serialized message against its schema, without building it. */
#include "proto/schema.h"

typedef struct {
    const uint8_t *table;
    size_t rows;
    FaultPath path;
} Check;

void note_step(FaultPath *path, WireReader before, uint32_t number)
{
    Py_ssize_t index = 0;
    for (WireField field; before.at < before.end && !read_field(&before, &field);)
        index += field.number == number;
    path->steps[path->length].number = number;
    path->steps[path->length++].index = index;
}

PyObject *describe_fault(const FaultPath *path, const char *cause)
{
    PyObject *steps = PyList_New(path->length);
    for (int i = 0; steps && i < path->length; i++) {
        PyObject *step = Py_BuildValue("In", (unsigned)path->steps[i].number, path->steps[i].index);
        if (step)
            PyList_SET_ITEM(steps, path->length - 1 - i, step);
        else
            Py_CLEAR(steps);
    }
    return Py_BuildValue("sN", cause, steps);
}

/* Returns NULL, or the first fault. The outermost message has depth 1. */
static const char *check_message(Check *check, WireReader message, size_t row, int depth)
{
    const uint8_t *rules = check->table + row * ROW_SIZE, *start = message.at;
    while (message.at < message.end) {
        WireField field;
        const char *fault = read_field(&message, &field);
        if (fault)
            return fault;
        unsigned rule = rule_of(rules, field.number);
        if (rule < RULE_MESSAGE)
            fault = check_scalar(&field, rule);
        else if (!(fault = check_nested(&field, rule, depth, check->rows)))
            fault = check_message(check, field.body, rule - RULE_MESSAGE, depth + 1);
        if (fault) {
            note_step(&check->path, (WireReader){start, field.start}, field.number);
            return fault;
        }
    }
    return NULL;
}

static PyObject *find_fault(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *table;
    Py_buffer payload;
    if (!PyArg_ParseTuple(args, "Sy*:find_fault", &table, &payload))
        return NULL;
    Check check; /* its path is large, and is written before it is read */
    check.table = (const uint8_t *)PyBytes_AS_STRING(table);
    check.rows = (size_t)PyBytes_GET_SIZE(table) / ROW_SIZE;
    check.path.length = 0;
    PyThreadState *state = release_gil_if_large(&payload);
    const char *fault = check.rows ? check_message(&check, whole(&payload), 0, 1) : "the schema is empty";
    restore_gil(state);
    PyBuffer_Release(&payload);
    return fault ? describe_fault(&check.path, fault) : Py_NewRef(Py_None);
}

PyMethodDef schema_functions[] = {
    {"find_fault", find_fault, METH_VARARGS, NULL},
    {0},
};

#include "encode/fields.h"

/* Python changes a type's version tag whenever it or a base is modified, and zero is no tag at all. */
bool still_unpatched(Shape *shape)
{
    PyTypeObject *type = (PyTypeObject *)shape->type;
    unsigned int version = type->tp_version_tag;
    if (type->tp_getattro != PyObject_GenericGetAttr)
        return false;
    PyObject *name, *accessor;
    for (Py_ssize_t position = 0; PyDict_Next(shape->accessors, &position, &name, &accessor);)
        if (_PyType_Lookup(type, name) != accessor)
            return false;
    if (version)
        shape->version = version;
    return true;
}

/* The resource and the scope, which are laid out alike for every signal. */
#include "encode/values.h"

int write_resource(Codec *codec, Buffer *out, PyObject *given)
{
    PyObject *object = given == Py_None ? PyObject_CallNoArgs(codec->default_resource) : Py_NewRef(given);
    FieldReader resource = public_reader(codec, object);
    Py_ssize_t start = object ? open_field(out, DELIMITED(1)) : -1;
    bool failed = start < 0
                  || take_attributes(codec, out, DELIMITED(1), read_field(resource, NAME_attributes)) < 0
                  || close_field(out, start) < 0
                  || take_text(out, DELIMITED(3), read_field(resource, NAME_schema_url)) < 0;
    Py_XDECREF(object);
    return failed ? -1 : 0;
}

int write_scope(Codec *codec, Buffer *out, PyObject *object)
{
    FieldReader scope = public_reader(codec, object);
    Py_ssize_t start = open_field(out, DELIMITED(1));
    if (start < 0 || object == Py_None)
        return start < 0 ? -1 : 0;
    if (take_text(out, DELIMITED(1), read_field(scope, NAME_name)) < 0
        || take_text(out, DELIMITED(2), read_field(scope, NAME_version)) < 0
        || take_attributes(codec, out, DELIMITED(3), read_field(scope, NAME_attributes)) < 0
        || close_field(out, start) < 0)
        return -1;
    return take_text(out, DELIMITED(3), read_field(scope, NAME_schema_url));
}

#include "accelerator/names.h"

PyObject *attribute_names[ATTRIBUTES] = {0};

int names_init(void)
{
#define X(name) #name,
    static const char *const names[] = {EACH_ATTRIBUTE(X)};
#undef X
    for (int i = 0; i < ATTRIBUTES; i++)
        if (!(attribute_names[i] = PyUnicode_InternFromString(names[i])))
            return -1;
    return 0;
}

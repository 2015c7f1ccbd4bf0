"""Makes the C methods that take the place of the SDK's."""

import inspect
import sys
from typing import Any

from batchproc._native import FastMethod, fast_method
from batchproc.internals.exporters import require

_START = "self name context kind attributes links start_time record_exception set_status_on_exception"
_MEASURE = "self amount attributes context"

# The parameters in the order that the C code has them. Those after a * are keyword-only, and an SDK
# may lack them. A - holds a place.
SPAN_METHODS = {
    "set_attribute": "self key value",
    "set_attributes": "self attributes",
    "add_event": "self name attributes timestamp",
    "set_status": "self status description",
    "update_name": "self name",
    "is_recording": "self",
    "get_span_context": "self",
    "end": "self end_time",
}
_PARAMETERS = SPAN_METHODS | {
    "start_span": f"{_START} * - _type",
    "start_as_current_span": f"{_START} end_on_exit * _type",
    "add": _MEASURE,
    "record": _MEASURE,
    "_set_items": "self attributes",
}


def fast(
    name: str, original: Any, helper: object, *, like: Any = None, base: type | None = None
) -> FastMethod:
    """*like* has the true signature, if the *original* only passes its arguments on.

    The calls that C declines go to the *original*, or else to whatever the *base* class has at that time.
    """
    positional, _, keywords = (names.split() for names in _PARAMETERS[name].partition("*"))
    code = inspect.unwrap(like or original).__code__
    theirs = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    passes_on = code.co_argcount == 1 and code.co_flags & inspect.CO_VARARGS
    require(passes_on or list(theirs[: len(positional)]) == positional, f"`{name}` has other parameters")
    known = [*map(sys.intern, positional), *(sys.intern(one) if one in theirs else None for one in keywords)]
    return fast_method(name, original, tuple(known), len(positional), helper, base)

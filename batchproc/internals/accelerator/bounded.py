"""Has C check a new log record's attributes, which is the largest part of `emit` that we can take."""

from opentelemetry import attributes
from opentelemetry.attributes import BoundedAttributes

from batchproc.internals.accelerator.methods import fast
from batchproc.internals.accelerator.probing import VALUES, describe, require_same
from batchproc.internals.inspection import Inspection

_METHOD = "_set_items"


def hook(inspection: Inspection) -> None:
    """It does nothing for an older SDK, which adds attributes one at a time."""
    if (original := vars(BoundedAttributes).get(_METHOD)) is None:
        return
    Inspection().require_stock(BoundedAttributes, _METHOD)
    inspection.require_stock(attributes, "_clean_attribute_value")
    inspection.require_stock(BoundedAttributes, "_raise_if_immutable _setitem_locked")
    method = fast(_METHOD, original, (inspection.snapshot(), BoundedAttributes))
    stock, ours = (BoundedAttributes(len(VALUES), immutable=False, max_value_len=4) for _ in range(2))
    original(stock, VALUES)
    method(ours, VALUES)
    require_same(*({"a record's attributes": describe(one)} for one in (stock, ours)))
    setattr(BoundedAttributes, _METHOD, method)

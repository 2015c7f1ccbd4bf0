"""From a trace that was saved from Tempo, Grafana or Jaeger to OTLP/JSON. Only files are read this way.

| Source                               | Shape                                  | Ids         |
| Tempo's /api/traces                  | {"batches": [...]}                     | base64      |
| Tempo's /api/v2/traces               | {"trace": {"resourceSpans": [...]}}    | base64      |
| Grafana's download of a Tempo trace  | {"batches": [...]}                     | hexadecimal |
| Jaeger's /api/v3/traces              | {"result": {"resourceSpans": [...]}}   | hexadecimal |

Grafana and older versions of Tempo also write `instrumentationLibrarySpans` for `scopeSpans`.
"""

import base64
import re
from typing import Any

import msgspec

from batchproc.otlp import json_text

WRAPPERS = ("trace", "result")
BATCHES = "batches"

_DECODER = msgspec.json.Decoder(dict[str, Any])
_SPAN_ID, _TRACE_ID = re.compile(r"[A-Za-z0-9+/]{11}="), re.compile(r"[A-Za-z0-9+/]{22}==")
_BASE64_IDS = {"traceId": _TRACE_ID, "spanId": _SPAN_ID, "parentSpanId": _SPAN_ID}


def as_otlp(data: bytes) -> bytes | None:
    """None if the JSON object has none of those differences from OTLP. ValueError if it cannot be used."""
    document = request = json_text.parse(data, _DECODER)
    if any("processes" in trace for trace in (document, *_objects(document, "data"))):
        raise ValueError("it is in the format of Jaeger's UI; save the trace from /api/v3/traces/ID instead")
    for key in WRAPPERS:
        if isinstance(document.get(key), dict):
            request = document[key] or {BATCHES: []}
    changed = _rename(request, BATCHES, "resourceSpans") or request is not document
    for resource in _objects(request, "resourceSpans"):
        changed |= _rename(resource, "instrumentationLibrarySpans", "scopeSpans")
        for scope in _objects(resource, "scopeSpans"):
            changed |= _rename(scope, "instrumentationLibrary", "scope")
            for span in _objects(scope, "spans"):
                for holder in (span, *_objects(span, "links")):
                    changed |= _ids_to_hex(holder)
    try:
        return msgspec.json.encode(request) if changed else None
    except RecursionError:
        raise ValueError("its values are nested too deeply") from None


def _objects(parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Any other type is left in place, for `from_json` to name."""
    items = parent.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _rename(parent: dict[str, Any], old: str, new: str) -> bool:
    if old not in parent or parent.get(new):
        return False
    parent[new] = parent.pop(old)
    return True


def _ids_to_hex(holder: dict[str, Any]) -> bool:
    """An id in base64 ends in padding, so no hexadecimal one is mistaken for it."""
    changed = False
    for key, pattern in _BASE64_IDS.items():
        if isinstance(value := holder.get(key), str) and pattern.fullmatch(value):
            holder[key], changed = base64.b64decode(value).hex(), True
    return changed

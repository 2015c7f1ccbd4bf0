"""What docs/rules.md says, in plain Python over parsed messages."""

import re

from batchproc.otlp.requests import field_values, is_repeated
from batchproc.signals import Signal

LEVELS = "trace debug info warn error fatal".split()
TRUNCATED = """AnyValue.string_value AnyValue.bytes_value Span.name Event.name Status.message
    LogRecord.event_name Metric.description"""


def glob(pattern, text, flags=0):
    parts = [{"*": ".*", "?": "."}.get(one) or re.escape(one) for one in pattern]
    return bool(re.fullmatch("".join(parts), text, re.DOTALL | flags))


def equal(wanted, value):
    if isinstance(wanted, str):
        return type(value) in (str, int) and glob(wanted, str(value))
    return (
        type(value) in (bool, int, float)
        and (type(wanted) is bool) == (type(value) is bool)
        and wanted == value
    )


def value_at(attributes, key):
    values = [pair.value for pair in attributes if pair.key == key]
    return getattr(values[-1], kind) if values and (kind := values[-1].WhichOneof("value")) else None


def holds(rule, subject, holder):
    for path, wanted in rule.get("where", {}).items():
        word, _, key = path.partition(".")
        if word != subject:
            continue
        if word == "severity" and isinstance(wanted, str):
            names = [
                holder.severity_text,
                *LEVELS[(holder.severity_number - 1) // 4 :][: holder.severity_number > 0],
            ]
            matches = any(glob(wanted, name, re.IGNORECASE | re.ASCII) for name in names)
        elif word == "severity":
            matches = equal(wanted, holder.severity_number)
        else:
            matches = equal(wanted, value_at(holder.attributes, key) if key else holder)
        if not matches:
            return False
    return True


def keep(items, wanted):
    """Whether the list has anything left, or never had anything."""
    unwanted = [index for index, item in enumerate(items) if not wanted(item)]
    for index in reversed(unwanted):
        del items[index]
    return len(items) > 0 or not unwanted


def changed(rule, name, text):
    data = text.encode() if isinstance(text, str) else text
    if rule["action"] == "mask" and not name.endswith((".key", ".schema_url")):
        data = re.sub(rule["pattern"].encode(), rule.get("replacement", "***").encode(), data)
    elif rule["action"] == "truncate" and name in TRUNCATED.split():
        data = data[: rule["max_bytes"]]
    return data.decode(errors="ignore") if isinstance(text, str) else data


def redact(rule, message, but=()):
    for field, value in message.ListFields():
        name = f"{message.DESCRIPTOR.name}.{field.name}"
        if field.type == field.TYPE_STRING or name == "AnyValue.bytes_value":
            setattr(message, field.name, changed(rule, name, value))
        elif field.message_type and field.number not in but:
            if field.message_type.name == "KeyValue":
                keys = rule.get("keys", ())
                keep(value, lambda pair, keys=keys: not any(glob(k, pair.key, re.I | re.A) for k in keys))
            for inner in value if is_repeated(field) else [value]:
                redact(rule, inner)


def set_pairs(rule, holder, pairs):
    for key, value in pairs.items():
        if rule.get("overwrite"):
            keep(holder.attributes, lambda pair, key=key: pair.key != key)
        if all(pair.key != key for pair in holder.attributes):
            kind = {str: "string_value", bool: "bool_value", int: "int_value", float: "double_value"}
            holder.attributes.add(key=key, value={kind[type(value)]: value})


def is_sampled(rule, record):
    if not any(record.trace_id):
        return True
    members = [one.strip() for one in getattr(record, "trace_state", "").split(",") if one.strip()]
    ours = next((one[3:] for one in members if one.startswith("ot=")), "").split(";")
    given = {one[:2]: one[3:] for one in reversed(ours) if re.fullmatch("(rv|th):.*", one, re.DOTALL)}
    given = {key: text for key, text in given.items() if re.fullmatch("[0-9a-f]{1,14}", text)}
    randomness = int(given["rv"] if len(given.get("rv", "")) == 14 else record.trace_id.hex()[-14:], 16)
    written = {0: "100000000000000", 10: "e666", 25: "c", 50: "8", 100: "0"}[rule["percent"]]
    if randomness < (threshold := int(written.ljust(14, "0"), 16)):
        return False
    if hasattr(record, "trace_state") and int(given.get("th", "").ljust(14, "0"), 16) < threshold:
        ours = [one.strip() for one in ours if one.strip() and not one.strip().startswith("th:")]
        first = "ot=" + ";".join([*ours, f"th:{written}"])
        record.trace_state = ",".join([first, *(one for one in members if not one.startswith("ot="))])
    return True


def apply(rule, signal, request):
    """Changes the request, and returns how many records were dropped."""
    subjects, dropped = {path.partition(".")[0] for path in rule.get("where", {})}, []

    def record(one):
        name = getattr(one, "event_name", "") if signal is Signal.LOGS else getattr(one, "name", None)
        if not all([holds(rule, "attributes", one), holds(rule, "severity", one)]):
            return True
        if name is not None and not holds(rule, "name", name):
            return True
        if rule["action"] == "drop" or (rule["action"] == "sample" and not is_sampled(rule, one)):
            return dropped.append(one)
        redact(rule, one), set_pairs(rule, one, rule.get("attributes", {}))
        return True

    def metric(one):
        if not holds(rule, "name", one.name):
            return True
        if "attributes" not in subjects:
            redact(rule, one, but=range(5, 12))
        return keep(getattr(one, one.WhichOneof("data")).data_points, record)

    def scope(one):
        if not holds(rule, "scope", one.scope.name):
            return True
        if subjects <= {"resource", "scope"}:
            redact(rule, one, but=[2])
        return keep(field_values(one, 2), metric if signal is Signal.METRICS else record)

    def resource(one):
        if not holds(rule, "resource", one.resource):
            return True
        if subjects <= {"resource"}:
            redact(rule, one, but=[2]), set_pairs(rule, one.resource, rule.get("resource", {}))
        return keep(field_values(one, 2), scope)

    keep(field_values(request, 1), resource)
    return len(dropped)

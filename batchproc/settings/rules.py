"""Reads and checks rules, from a list of tables or a TOML file."""

import os
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from batchproc.otlp.rules.model import Action, Condition, Pairs, Rule, Rules, Scalar, Subject
from batchproc.otlp.rules.patterns import Pattern
from batchproc.settings import files, references, values
from batchproc.settings.files import SettingsError
from batchproc.signals import Signal

MOST_RULES = 256
VARIABLE = "BATCHPROC_RULES"
INSTANCE_KEY, _AN_INSTANCE = "service.instance.id", "6f1c2b7e-9a4d-4e0b-8c35-d27a90f4be61"

_COMMON = ["action", "name", "signals", "where"]
_OWN = {
    Action.DROP: [],
    Action.REMOVE: ["keys"],
    Action.MASK: ["pattern", "replacement"],
    Action.TRUNCATE: ["max_bytes"],
    Action.SET: ["resource", "attributes", "overwrite"],
    Action.SAMPLE: ["percent"],
}
_NEEDS = {  # one of these, as the example shows
    Action.DROP: (["where", "signals"], 'where = { name = "GET /health" }'),
    Action.REMOVE: (["keys"], 'keys = ["*password*"]'),
    Action.MASK: (["pattern"], "pattern = '\\d{16}'"),
    Action.TRUNCATE: (["max_bytes"], "max_bytes = 4096"),
    Action.SET: (["resource", "attributes"], 'resource = { "deployment.environment.name" = "staging" }'),
    Action.SAMPLE: (["percent"], "percent = 10"),
}


def for_daemon(given: object) -> Rules:
    """From a file's path, or a list of tables. Raises `SettingsError`."""
    if not isinstance(given, str | os.PathLike):
        return Rules(_rules(given, ""))
    if not os.fsdecode(given).strip():
        raise SettingsError("the path of the rules is empty; name a file")
    path = values.path(os.fsdecode(given))
    table = references.expand(files.read(path, "rules", ["rules"]), path)
    if "rules" not in table:
        raise SettingsError(f"{path} has no [[rules]]; add one, or write rules = [] if you want none")
    return Rules(_rules(table["rules"], f" in {path}"))


def for_application(given: object) -> Rules:
    """A bad list raises. A bad file must not stop the application, so it gives rules that export nothing."""
    if isinstance(given, Rules):
        return given
    if not isinstance(given, str | os.PathLike):
        return for_daemon(given)._replace(in_code=True)
    try:
        return for_daemon(given)
    except (SettingsError, OSError) as error:
        return Rules(error=str(error))


_installed = Rules()


def add_installed(rules: Rules) -> None:
    """For `install`, whose rules hold for every pipeline in the process."""
    global _installed
    _installed = _installed.then(rules._replace(in_code=False))


def with_ambient(own: Rules | None = None) -> Rules:
    """An application's *own* rules, and then those of `install` and of the variable."""
    path = os.environ.get(VARIABLE, "").strip()
    return (own or Rules()).then(_installed).then(_named_by_variable(path) if path else Rules())


@cache
def _named_by_variable(path: str) -> Rules:
    """It is read once, since the program may change its working directory."""
    return for_application(path)


def hides(rule: Rule, key: str, text: str) -> bool:
    """Whether the rule, where it applies, would remove or change a resource's attribute."""
    if any(fnmatchcase(key, glob.lower().replace("[", "[[]")) for glob in rule.keys):
        return True
    if rule.action is Action.TRUNCATE:
        return len(text.encode(errors="replace")) > rule.max_bytes
    return (
        bool(Pattern(rule.pattern).matches(text))
        if rule.pattern
        else rule.overwrite and key in dict(rule.resource)
    )


def shown(rules: Rules) -> str:
    return rules.error or ", ".join(f"{rule.name}: {rule.action.name.lower()}" for rule in rules.rules)


def _rules(tables: object, where: str) -> tuple[Rule, ...]:
    if not isinstance(tables, list | tuple) or not all(isinstance(table, Mapping) for table in tables):
        raise SettingsError(f"the rules{where} must be a list of tables; in TOML, begin each with [[rules]]")
    if len(tables) > MOST_RULES:
        raise SettingsError(
            f"there are over {MOST_RULES} rules{where}; join patterns with | and keys in lists"
        )
    found: dict[str, Rule] = {}
    for number, table in enumerate(tables, 1):
        named = f" ({table['name']})" if isinstance(table.get("name"), str) else ""
        place = f"rule {number}{named}{where}"
        try:
            rule = _rule(table, number, place)
        except SettingsError:
            raise
        except ValueError as error:
            raise SettingsError(f"{place}: {error}") from None
        if found.setdefault(rule.name, rule) is not rule:
            raise SettingsError(f"{place} has the name of an earlier one; change it")
    return tuple(found.values())


def _rule(given: Mapping[Any, Any], number: int, place: str) -> Rule:
    table = files.known(given, [*_COMMON, *(name for own in _OWN.values() for name in own)], place)
    word = _field("action", values.one_of(*(one.name.lower() for one in Action)), table.pop("action", ""))
    action = Action[word.upper()]
    if stray := table.keys() - {*_COMMON, *_OWN[action]}:
        raise ValueError(f"a {word} rule takes no {min(stray)}; remove it, or move it to a rule of its own")
    fields = {name: _field(name, _PARSERS[name], value) for name, value in table.items()}
    needed, example = _NEEDS[action]
    if all(fields.get(name, ()) == () for name in needed):
        raise ValueError(f"a {word} rule needs {' or '.join(needed)}, such as {example}")
    signals = _signals(action, fields.get("where", ()), fields.pop("signals", None))
    rule = Rule(fields.pop("name", f"rule {number}"), action, signals, **fields)
    if rule.resource and any(condition.subject is not Subject.RESOURCE for condition in rule.where):
        raise ValueError("many records share a resource, so it can be set only where resource.KEY matches")
    if Signal.METRICS in signals and _loses_instances(rule):
        raise ValueError(
            f"without their own {INSTANCE_KEY}, different processes' metrics would be the same series; "
            'give the rule signals = ["traces", "logs"], or spare that key'
        )
    return rule


def _field(name: str, parse: Callable[[Any], Any], value: object) -> Any:
    try:
        return parse(value)
    except UnicodeError:
        raise ValueError(f"{name} has text that is not valid Unicode") from None
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None


def _signals(
    action: Action, where: tuple[Condition, ...], given: tuple[Signal, ...] | None
) -> frozenset[Signal]:
    possible, why = set(Signal), ""
    if action is Action.SAMPLE:
        possible, why = {Signal.TRACES, Signal.LOGS}, "metrics have no trace id to sample by"
    if any(condition.subject is Subject.SEVERITY for condition in where):
        possible, why = {Signal.LOGS}, "only logs have a severity"
    if given and not possible.issuperset(given):
        raise ValueError(f"{why}; take the others out of signals")
    return frozenset(given or (possible - {Signal.LOGS} or possible if action is Action.SAMPLE else possible))


def _loses_instances(rule: Rule) -> bool:
    if any(condition.subject is not Subject.RESOURCE for condition in rule.where):
        return False  # it leaves resources alone
    if rule.pattern:  # what is left of an id like the SDK's own must still tell processes apart
        masked = sum(end - start for start, end in Pattern(rule.pattern).matches(_AN_INSTANCE))
        return len(_AN_INSTANCE) - masked < 12
    return hides(rule, INSTANCE_KEY, _AN_INSTANCE[:8])


def _scalar(value: object) -> Scalar:
    if type(value) not in (str, bool, int, float):
        raise ValueError(
            "may hold only text, numbers and booleans; for a choice of values, write several rules"
        )
    if type(value) is int and not -(1 << 63) <= value < 1 << 63:
        raise ValueError("has a number that does not fit 64 bits")
    str(value).encode()
    return value  # type: ignore[return-value]


def _flattened(table: object, prefix: str = "") -> Iterator[tuple[str, Scalar]]:
    """TOML reads a dotted key without quotes as nested tables."""
    if not isinstance(table, Mapping):
        raise ValueError('must be a table, such as { "key" = "value" }')
    for key, value in table.items():
        if not (name := str(_scalar(key)).strip()):
            raise ValueError("has an empty key")
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, _scalar(value)


def _pairs(table: object) -> Pairs:
    return tuple(dict(_flattened(table)).items())


def _where(table: object) -> tuple[Condition, ...]:
    conditions = []
    for path, wanted in _flattened(table):
        word, _, key = path.partition(".")
        subject = Subject.__members__.get(word.upper())
        if subject is None or bool(key) != (subject in (Subject.RESOURCE, Subject.ATTRIBUTES)):
            raise ValueError(
                f"cannot look at {path!r}, only at name, scope, severity, attributes.KEY and resource.KEY; "
                + (
                    "a body can be masked, but not matched"
                    if word == "body"
                    else f'did you mean "attributes.{path}"?'
                )
            )
        if subject in (Subject.NAME, Subject.SCOPE) and not isinstance(wanted, str):
            raise ValueError(f"needs text for {word}; put it in quotes")
        if subject is Subject.SEVERITY and str(wanted).startswith(("<", ">", "=")):
            raise ValueError("cannot compare severities; write a rule for each")
        if subject is Subject.SEVERITY and str(wanted).lower() in _SEVERITIES:
            wanted = _SEVERITIES[str(wanted).lower()]
        conditions.append(Condition(subject, key, wanted))
    return tuple(conditions)


def _keys(given: object) -> tuple[str, ...]:
    entries = given if isinstance(given, list | tuple) else values.text(given).split(",")
    keys = tuple(str(_scalar(values.text(key))) for key in entries)
    if any(key.startswith("attributes.") for key in keys):
        raise ValueError(
            'are the attributes\' own; leave out "attributes.", or begin with * if that is meant'
        )
    return keys


def _pattern(given: object) -> str:
    if not isinstance(given, str):
        raise ValueError("must be text")
    if "\b" in given:
        raise ValueError("has a backspace; to write \\b, use single quotes in TOML, or r'...' in Python")
    if Pattern(given).matches_empty_text:
        raise ValueError("matches empty text; use + in place of *")
    return given


def _replacement(given: object) -> str:
    if not isinstance(_scalar(given), str):
        raise ValueError("must be text")
    return str(given)


def _percent(given: object) -> float:
    if (number := values.number(str(given).strip().removesuffix("%"))) > 100:
        raise ValueError("must be from 0 to 100")
    return number


_SEVERITIES = {"warning": "warn", "critical": "fatal"}  # the names in `logging`
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "name": values.text,
    "signals": values.signals,
    "where": _where,
    "keys": _keys,
    "pattern": _pattern,
    "replacement": _replacement,
    "max_bytes": values.size,
    "resource": _pairs,
    "attributes": _pairs,
    "overwrite": values.on_or_off,
    "percent": _percent,
}

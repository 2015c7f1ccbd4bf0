"""Parsers for the settings' values. Each takes text or a TOML value. No error quotes it: it may be secret."""

import math
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from batchproc.otlp.headers import checked
from batchproc.otlp.urls import Url
from batchproc.signals import Signal

_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_TIME_UNITS = {
    1: "ms millisecond milliseconds",
    1000: "s sec secs second seconds",
    60_000: "m min mins minute minutes",
    3_600_000: "h hr hrs hour hours",
    86_400_000: "d day days",
}
_MILLIS = {unit: length for length, units in _TIME_UNITS.items() for unit in units.split()}
_DURATION_PART = r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*"
_LARGEST = 1 << 56
_ON, _OFF = ("on", "true", "yes", "1"), ("off", "false", "no", "none", "0")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def number(value: object) -> float:
    """Not negative."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not result >= 0:
        raise ValueError("must be a number, and not negative")
    return result


def count(value: object) -> int:
    """A positive whole number."""
    result = number(value)
    if result < 1 or math.isinf(result) or result != int(result):
        raise ValueError("must be a positive integer")
    return min(int(result), _LARGEST)


def size(value: object) -> int:
    """Bytes, as a number or as text such as "64MiB"."""
    if isinstance(value, str):
        match = re.fullmatch(r"([\d_]+(?:\.\d+)?)\s*(?:([kmg]i?)b?|b?)", value.strip().lower())
        if match is None:
            raise ValueError('must be a number of bytes, or a size such as "64MiB"')
        value = int(min(float(match[1]) * _UNITS[match[2] or ""], _LARGEST))
    return count(value)


def millis(value: object) -> float:
    """Milliseconds, as a number or as text such as "72h" or "1m 30s"."""
    if isinstance(value, str) and re.fullmatch(f"(?:{_DURATION_PART})+", word := value.strip().lower()):
        parts = re.findall(_DURATION_PART, word)
        if all(unit in _MILLIS for _, unit in parts):
            return sum(float(amount) * _MILLIS[unit] for amount, unit in parts)
    try:
        return number(value)
    except ValueError:
        raise ValueError(
            'must be a number of milliseconds, not negative, or a duration such as "30s"'
        ) from None


def positive_millis(value: object) -> float:
    if (result := millis(value)) == 0:
        raise ValueError("must be positive")
    return result


def overflow(value: object) -> str:
    if (word := str(value).strip().lower()) not in ("drop", "block"):
        raise ValueError('must be "drop" or "block"')
    return word


def on_or_off(value: object) -> bool:
    if (word := str(value).strip().lower()) not in (*_ON, *_OFF):
        raise ValueError('must be "on" or "off"')
    return word in _ON


def spool(value: object) -> str:
    if not isinstance(value, str | os.PathLike | bool) or not str(value).strip():
        raise ValueError('must be a folder, or "off"')
    if not isinstance(value, os.PathLike):
        word = str(value).strip().lower()
        if word in _OFF:
            return "off"
        if word in _ON:
            return "on"
        value = str(value).strip()
    try:
        return os.path.abspath(os.path.expanduser(os.fsdecode(value)))
    except OSError:
        raise ValueError("must be an absolute path, since the working directory is gone") from None


def function(value: object) -> object:
    if not callable(value):
        raise ValueError("must be a function of the record, given in code")
    return value


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be text, and not empty")
    return value.strip()


def path(value: object) -> str:
    if "-----" in str(value):
        raise ValueError("must be a file's path, not the PEM text itself")
    return os.path.abspath(os.path.expanduser(text(value)))


def one_of(*words: str, **aliases: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if (word := aliases.get(word, word)) not in words:
            raise ValueError(f"must be {' or '.join(words)}")
        return word

    return parse


def signals(value: object) -> tuple[Signal, ...]:
    """From a list, or text with commas."""
    words = (
        ",".join(map(str, value if isinstance(value, list | tuple) else [value])).replace(",", " ").split()
    )
    parse = one_of(*(signal.label for signal in Signal), spans="traces")
    if not words:
        raise ValueError("must name traces, logs or metrics")
    return tuple(sorted({Signal[parse(word).upper()] for word in words}))


def origin(value: object) -> str:
    """As a browser writes it: in lower case, with no path and no default port."""
    word = text(value).lower().rstrip("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://([\w.*-]+|\[[0-9a-f:]+\])(:(\d+|\*))?", word, re.ASCII):
        raise ValueError(
            "must be an origin with no path, such as https://app.example or https://*.example, or *"
        )
    return word.removesuffix(":443" if word.startswith("https:") else ":80")


def address(value: object) -> Address | None:
    """None for "off". A port alone is on loopback."""
    word = str(value).strip().lower().removeprefix("http://").removeprefix("https://").rstrip("/")
    if word in ("off", "none", "false"):
        return None
    match = re.fullmatch(r"(?:(?:\[([\w:.%]+)\]|([\w.-]+)):)?(\d{1,5})", word, re.ASCII)
    if match is None or int(match[3]) > 65535:
        raise ValueError("must be HOST:PORT, such as localhost:4317 or 0.0.0.0:4317, or off")
    return Address(match[1] or match[2] or "localhost", int(match[3]))


def is_url(store: str) -> bool:
    """Whether the store is a server's URL, rather than a folder."""
    return "://" in store


def store(value: object) -> str:
    """The word "memory", a URL or an absolute path."""
    word = text(value)
    if is_url(word):
        return word
    if re.search(r"(?i)(^|[\s;,])(host|password|dbname)\s*=", word):
        raise ValueError("looks like a connection string; give a redis:// or postgresql:// URL")
    return "memory" if word.lower() == "memory" else path(word)


def header(value: object) -> tuple[str, str]:
    match = re.fullmatch(r"([^=:]+)[=:](.*)", text(value), re.DOTALL)
    if match is None:
        raise ValueError("must be NAME=VALUE")
    return header_name(match[1]), checked({match[1]: match[2]}).popitem()[1].decode()


def header_name(value: object) -> str:
    try:
        return checked({text(value): ""}).popitem()[0]
    except KeyError:
        raise ValueError("names a header that the sender writes itself") from None
    except ValueError:
        raise ValueError("needs a header name of letters, digits and dashes") from None


def brokers(value: object) -> str:
    entries = value if isinstance(value, list) else text(value).split(",")
    return ",".join(map(text, entries))


def pair(value: object) -> tuple[str, str]:
    name, equals, rest = text(value).partition("=")
    if not equals:
        raise ValueError("must be NAME=VALUE")
    return name.strip().lower(), rest.strip()


def topic(value: object) -> tuple[str, str]:
    label, name = pair(value)
    if label not in ("traces", "logs", "metrics") or not re.fullmatch(r"[\w.-]{1,249}", name, re.ASCII):
        raise ValueError("must be traces, logs or metrics, then = and a topic's name or off")
    return label, "off" if name.lower() == "off" else name


def without_secrets(url: str) -> str:
    """A URL without its login, query or long path segments. A plain path stays as it is."""
    scheme, separator, rest = url.partition("://")
    if not separator:
        return url if url.startswith(("/", ".", "~")) else url.rpartition("@")[2].partition("?")[0]
    if re.search(r"\?.*@", rest):  # a password could be on either side of the @
        return f"{scheme}://***"
    try:
        return str(Url.parse(url, "it"))
    except ValueError:
        return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"

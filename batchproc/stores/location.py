"""A shared store's URL, and what may be shown of it."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from batchproc.stores.contract import StoreError


class Location(NamedTuple):
    url: str
    """For the client library, so without our own parameter."""
    prefix: str
    shown: str
    secrets: tuple[str, ...]


def locate(scheme: str, rest: str) -> Location:
    match = re.fullmatch(r"(?:([^@/?#]*)@)?([^@?#]*)(?:\?([^@#]*))?", rest)
    if match is None:  # part of a password could be taken for the host, and shown
        raise StoreError(f"the {scheme}:// URL is ambiguous; percent-encode any @, /, ? or # in its password")
    pairs = [pair.partition("=") for pair in (match[3] or "").split("&") if pair]
    prefix = next((unquote(value) for name, _, value in pairs if name == "prefix"), "batchproc")
    if not re.fullmatch(r"[\w.:{}-]{1,63}", prefix, re.ASCII):
        raise StoreError(
            f"the {scheme}:// URL's prefix must be 1 to 63 letters, digits or any of _ . : - {{ }}"
        )
    query = "&".join("".join(pair) for pair in pairs if pair[0] != "prefix")
    secrets = [(match[1] or "").partition(":")[2], *(value for name, _, value in pairs if "password" in name)]
    return Location(
        f"{scheme}://{rest.partition('?')[0]}{'?' * bool(query)}{query}",
        prefix,
        f"{scheme}://{match[2]}" + f"?prefix={prefix}" * (prefix != "batchproc"),
        tuple(form for secret in secrets if secret for form in (secret, unquote(secret))),
    )

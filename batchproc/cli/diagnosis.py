"""Trying a destination with an empty request, and saying what a failure means."""

import contextlib
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple

from batchproc.host import clock
from batchproc.otlp.destination import Destination, resolve
from batchproc.otlp.sender import ExportResult, Outcome, Target
from batchproc.otlp.target import OtlpTarget

PROBE_MILLIS = 2000

_ONE_EMPTY_RESOURCE = b"\x0a\x00"
_NAMES = {"grpc": "gRPC", "http/protobuf": "HTTP"}
_PORTS = {"grpc": 4317, "http/protobuf": 4318}
Cause = tuple[str, str]  # the problem's name, and advice


class Finding(NamedTuple):
    problem: str | None
    """A stable name for the failure, for --json. None if the destination took the request."""
    detail: str
    advice: str
    millis: float


class Spelling(NamedTuple):
    """How the advice names each setting, since applications and daemons differ."""

    protocol: str
    headers: str
    certificate: str
    client_certificate: str


DAEMON = Spelling(
    "--protocol ", "--header", "--certificate-file", "--client-certificate-file and --client-key-file"
)
APPLICATION = Spelling(
    "OTEL_EXPORTER_OTLP_PROTOCOL=",
    "OTEL_EXPORTER_OTLP_HEADERS",
    "OTEL_EXPORTER_OTLP_CERTIFICATE",
    "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and _CLIENT_KEY",
)


def diagnose(target: OtlpTarget, spelling: Spelling) -> Finding:
    started = clock.monotonic()
    result = _try(target)
    millis = round((clock.monotonic() - started) * 1000, 1)
    if result.outcome is Outcome.DELIVERED:
        return Finding(None, result.detail, "", millis)
    failure = target, result, spelling
    problem, advice = _evident_cause(*failure) or _protocol_mismatch(*failure) or _likely_cause(*failure)
    if target.proxy:
        advice += f" The request went through the proxy {target.proxy}; no_proxy exempts a host."
    return Finding(problem, result.detail, advice, millis)


def _try(target: Target) -> ExportResult:
    with contextlib.closing(target.open()) as sender:
        result = sender.send(b"", ())
        # MLflow refuses a request that has no resource, though OTLP allows it.
        return sender.send(_ONE_EMPTY_RESOURCE, ()) if result.outcome is Outcome.REFUSED else result


def _evident_cause(target: OtlpTarget, result: ExportResult, spelling: Spelling) -> Cause | None:
    """The problem and advice, if the result alone shows the cause."""
    peer, code, detail = target.proxy or target.url, result.code, result.detail.lower()
    if code == "gaierror":
        return "dns", f"The name {peer.host} does not resolve. Check its spelling, and this machine's DNS."
    if code in ("ConnectionRefusedError", "FileNotFoundError"):
        place = peer.host if peer.scheme == "unix" else peer.address
        usual = _PORTS[target.protocol]
        known = peer.port in (0, usual) or target.proxy
        port = "" if known else f" OTLP over {_NAMES[target.protocol]} usually has port {usual}."
        return "refused", f"Nothing is listening at {place}. Check that the backend is running.{port}"
    if "cannot load the tls" in detail:
        return "tls_files", "The certificates and the key must be PEM, and the key not encrypted."
    if code == "SSLCertVerificationError":
        if "mismatch" in detail:
            return "tls_name", f"The certificate is not for {target.url.host}. Use a name that it lists."
        if "expired" in detail or "not yet valid" in detail:
            return "tls_dates", "The certificate is outside its dates. Renew it, or set this machine's clock."
        advice = f"The certificate's authority is unknown. Name its file in {spelling.certificate}."
        return "tls_trust", advice
    if "alert" in detail and ("certificate" in detail or "unknown ca" in detail):
        return "tls_client", _client_certificate(target, spelling)
    if code in ("401", "403", "UNAUTHENTICATED", "PERMISSION_DENIED"):
        if sent := ", ".join(target.headers()):
            return "authentication", f"The credentials were refused. Check the value of: {sent}."
        return "authentication", f"No credentials were sent. Give the backend's key in {spelling.headers}."
    if code == "407" or "the proxy answered" in detail:
        return "proxy", "The proxy would not pass the request on. Check its login and its rules."
    if code.startswith("3"):
        return "redirect", "Redirects are not followed, since they could take credentials elsewhere."
    if result.outcome in (Outcome.RETRY, Outcome.THROTTLED) and _is_status_of(target.protocol, result):
        advice = "The endpoint is there, but cannot take data now. Data would wait and be retried."
        return "unavailable", advice
    if detail.startswith("cannot connect") and ("unreachable" in detail or "no route" in detail):
        return "network", "The host cannot be reached. Check the address, routes and firewalls."
    return None


def _is_status_of(protocol: str, result: ExportResult) -> bool:
    """Whether the server answered in that protocol."""
    return result.code.isupper() if protocol == "grpc" else result.code.isdigit()


def _protocol_mismatch(target: OtlpTarget, result: ExportResult, spelling: Spelling) -> Cause | None:
    """Ask the same port in the other protocol, and with or without TLS. These requests carry no secret."""
    url = target.url
    if url.scheme == "unix" or target.proxy or _understood(target.protocol, result):
        return None
    protocols = sorted(_NAMES if find_spec("grpc") else ["http/protobuf"], key=lambda x: x != target.protocol)
    for scheme, protocol in product((url.scheme, "http" if url.scheme == "https" else "https"), protocols):
        if (scheme, protocol) == (url.scheme, target.protocol) or not _answers(target, scheme, protocol):
            continue
        fix = f" Start the endpoint with {scheme}://." if scheme != url.scheme else ""
        if protocol == target.protocol:
            return "tls_mismatch", f"This port {'uses' if scheme == 'https' else 'has no'} TLS.{fix}"
        return "protocol", (
            f"This port speaks {_NAMES[protocol]}, not {_NAMES[target.protocol]}. Set "
            f"{spelling.protocol}{protocol}, or use the {_NAMES[target.protocol]} port, "
            f"which is usually {_PORTS[target.protocol]}.{fix}"
        )
    return None


def _understood(protocol: str, result: ExportResult) -> bool:
    """A TLS port may answer plain HTTP with a 400, and a gRPC port may answer anything with a 415."""
    return _is_status_of(protocol, result) and result.code not in ("400", "415", "505")


def _answers(target: OtlpTarget, scheme: str, protocol: str) -> bool:
    url = target.url
    bare = Destination(f"{scheme}://{url.address}", protocol=protocol, timeout_millis=PROBE_MILLIS, proxy="")
    probe = resolve(bare, target.signal)
    assert isinstance(probe, OtlpTarget)
    if scheme == url.scheme and target.tls and probe.tls:
        probe.tls.roots = target.tls.roots
    if probe.tls:  # on a busy machine, reading the system's roots would use up the probe's time
        with contextlib.suppress(OSError):
            probe.tls.load()
    reply = _try(probe)
    return _understood(protocol, reply) or (scheme != url.scheme and reply.code == "SSLCertVerificationError")


def _likely_cause(target: OtlpTarget, result: ExportResult, spelling: Spelling) -> Cause:
    code, label = result.code, target.signal.label
    if code == "UNIMPLEMENTED":
        return "signal", f"The server speaks gRPC, but does not take {label}, or not this compression."
    if code in ("404", "405"):
        return "path", f"The server does not take {label} there. Check the endpoint's path and port."
    if code == "TimeoutError":
        return "timeout", "Nothing answered in time. Check the address, firewalls and the backend's load."
    if _is_status_of(target.protocol, result):
        return "rejected", "The server refused an empty request, which OTLP allows. It may still take data."
    if target.tls and code not in ("ProtocolError", "NotOTLP"):
        return "tls_client", f"The server hung up. {_client_certificate(target, spelling)}"
    return "not_otlp", "Something listens there, but it does not speak OTLP. Check the host and port."


def _client_certificate(target: OtlpTarget, spelling: Spelling) -> str:
    if target.tls and target.tls.certificate:
        return "It may not accept our client certificate. Check its issuer and its dates."
    return f"It may want a client certificate. Give one in {spelling.client_certificate}."

"""Telling the log when a failure began, what it probably means, and when it ended."""

import math
import re
import time
from collections.abc import Callable

from batchproc.host.clock import Clock
from batchproc.otlp.requests import service_name
from batchproc.otlp.sender import ExportResult, Outcome, Target
from batchproc.pipeline.policy.breaker import CircuitBreaker
from batchproc.pipeline.policy.sources import SourceBreaker

# A blip that a few retries mend is not worth a line in the application's log.
PAUSES_TO_WARN = 4
FIRST_REPEAT, LONGEST_REPEAT = 30.0, 3600.0

_MISTAKES = (
    (
        "(401|403|UNAUTHENTICATED|PERMISSION_DENIED) ",
        "The key is probably wrong or expired; check the header that carries it",
    ),
    (
        "(404|405|410|NOT_FOUND) ",
        "The endpoint's path or port is probably wrong, or the backend is redeploying; "
        "OTLP over HTTP is usually at port 4318, under /v1/traces, /v1/logs and /v1/metrics",
    ),
    ("UNIMPLEMENTED ", "The server probably does not take this signal; check the port, or stop sending it"),
    ("(30[12378]|NotOTLP) ", "The endpoint is probably wrong, or a login page stands before it"),
    ("407 ", "The proxy's login is probably wrong"),
    ("gaierror ", "The host's name does not resolve; check its spelling"),
    (
        "ConnectionRefusedError ",
        "Nothing listens there; start the backend, or check the port: usually 4317 for gRPC, 4318 for HTTP",
    ),
    (
        "ProtocolError .*not speak gRPC",
        "Set the protocol to http/protobuf, or use the gRPC port, usually 4317",
    ),
    (
        "ProtocolError .*not speak HTTP",
        "Set the protocol to grpc, or use the HTTP port, usually 4318. If the port has TLS, use https://",
    ),
    (
        "(ConnectionResetError|BrokenPipeError|RemoteDisconnected) no answer",
        "If this is a gRPC port, set the protocol to grpc. If it has TLS, use https://",
    ),
    (r"\w+ cannot write: ", "Check the file's folder, and its disk"),
    (
        "SSLError .*(WRONG_VERSION_NUMBER|record layer failure)",
        "The port probably has no TLS; start the endpoint with http://",
    ),
    (
        "SSLCertVerificationError ",
        "Check the host's name, or give the certificate's authority as the certificate file",
    ),
)
"""A wrong setting's likely fix, by a pattern for the result's code and detail."""
_CAUSES = {
    "402": "The account's plan or quota has probably run out",
    "260": "The backend has probably blocked ingestion for this tenant",
}
_GENERAL_CAUSES = {
    Outcome.UNREACHABLE: "The destination is probably down, or its address is wrong",
    Outcome.THROTTLED: "A rate limit or quota has probably been reached",
    Outcome.REFUSED: "It refuses all that we have tried, so a header or the key is probably wrong",
    Outcome.TOO_LARGE: "It refuses even single records, so a quota has probably been reached",
}


def _likely_fix(result: ExportResult) -> str | None:
    return next((fix for sign, fix in _MISTAKES if re.match(sign, f"{result.code} {result.detail}")), None)


def explain(result: ExportResult) -> str:
    general = _GENERAL_CAUSES.get(result.outcome, "The backend, or a gateway before it, is probably down")
    return f"{result.detail}. {_likely_fix(result) or _CAUSES.get(result.code, general)}"


class OutageLog:
    """Reminders of a long failure grow rarer, and so do reports of one that comes and goes."""

    def __init__(self, target: Target, clock: Clock, warn: Callable[[str], None]) -> None:
        self._target = target
        self._clock = clock
        self._warn = warn
        self._reported: dict[CircuitBreaker, float] = {}
        """When each failure that has been logged is due for a reminder."""
        self._quiet_until = -math.inf

    def failed(self, breaker: CircuitBreaker) -> None:
        now, result = self._clock.monotonic(), breaker.result
        misconfigured = breaker.accepted_at == -math.inf and _likely_fix(result)
        if not misconfigured and breaker.pauses < (2 if result.outcome is Outcome.DENIED else PAUSES_TO_WARN):
            return
        if now < self._reported.get(breaker, self._quiet_until):
            return
        self._reported[breaker] = now + min(max(now - breaker.failing_since, FIRST_REPEAT), LONGEST_REPEAT)
        self._warn(
            f"{self._subject(breaker)} is failing, and will be retried: {explain(result)}. "
            f"The failure began at {self._time_of(breaker.failing_since)}"
        )

    def recovered(self, breaker: CircuitBreaker) -> None:
        if self._reported.pop(breaker, None) is not None:
            now = self._clock.monotonic()
            seconds = now - breaker.failing_since
            if seconds < FIRST_REPEAT:
                self._quiet_until = now + 5.0
            ended = f"recovered at {self._time_of(now)}, after failing for {seconds:.0f} s"
            if breaker.control.pending:
                ended = f"took other data at {self._time_of(now)}, so the fault may be in what failed"
            self._warn(f"{self._subject(breaker)} {ended}")

    def _subject(self, breaker: CircuitBreaker) -> str:
        if not isinstance(breaker, SourceBreaker) or not breaker.fails_alone:
            return self._target.name
        if (resource := breaker.source.resource) is None:  # a header's value never reaches the log
            return f"{self._target.name}, for one forwarded tenant,"
        return f'{self._target.name}, for the service "{service_name(resource)}",'

    def _time_of(self, moment: float) -> str:
        seconds = self._clock.time_ns() / 1e9 + moment - self._clock.monotonic()
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))

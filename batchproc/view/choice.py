"""Which traces to draw, and in what detail."""

from dataclasses import dataclass, field

from batchproc.view.records import ERROR, Records


class AmbiguousId(Exception):
    """Several traces' ids start with the given digits."""


@dataclass
class Choice:
    """Each part that is given must match."""

    errors: bool = False
    slow_nanos: float | None = None
    trace: str = ""  # an id or the start of one, in lower case
    attributes: bool = field(default=False, compare=False)  # draw those of spans; it is no filter
    found: bytes | None = field(default=None, init=False)  # the id that `trace` has matched

    def wants_id(self, trace_id: bytes) -> bool:
        digits = trace_id.hex()
        # Tempo and Jaeger show an id without its leading zeros.
        if not digits.startswith(self.trace) and digits != self.trace.zfill(32):
            return False
        if self.found and self.found != trace_id:
            both = f"{self.found.hex()} and {digits}"
            raise AmbiguousId(f"{self.trace} starts several trace ids, such as {both}; give more of it")
        self.found = trace_id
        return True

    def outside_traces(self, records: Records) -> Records:
        """The wanted ones among records that are in no trace."""
        if self.trace or self.slow_nanos is not None:
            return Records()
        return (
            Records(logs=[log for log in records.logs if log.severity >= ERROR]) if self.errors else records
        )

"""Keeps a processor's record of its open spans up to date."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from opentelemetry.sdk.resources import SERVICE_NAME, Resource

from batchproc import _native
from batchproc.host import diagnostics, polling
from batchproc.internals import span_chains
from batchproc.pipeline.inlet import Inlet
from batchproc.sdk import exit_hooks
from batchproc.sdk.sources import Source, Sources

MOST_VERDICTS = 64  # for a processor that many providers share


class Verdict(NamedTuple):
    """Whether a chain's open spans may be stored with their text. In the order of tracking.c."""

    chain: object
    snapshot: _native.Snapshot
    keeps_text: bool
    anonymous_source: Source  # for a span that is stored without it


@dataclass(eq=False, repr=False)
class Tracker:
    """Answers what the native `Intake` asks rarely about open spans. It has no lock."""

    _processor: Any
    _name: str  # of the destination
    _inlet: Inlet
    _sources: Sources
    _codec: _native.Codec
    _encodes_natively: bool

    def __post_init__(self) -> None:
        self.intake: _native.Intake  # set as soon as there is one, since it is built from the tracker
        self._verdicts: dict[int, Verdict] = {}
        self._warned = False

    @property
    def untracked(self) -> int:
        return self._inlet.ring.open_state()[0]

    def stop(self) -> None:
        """Forget the open spans, unless SIGTERM is killing the process, and track no more."""
        self._inlet.stop_tracking()
        polling.remove(self._beat)

    # Called from C

    def verdict(self, chain: object, span: Any) -> Verdict:
        if (verdict := self._verdicts.get(id(chain))) is None or not verdict.snapshot.holds():
            snapshot, alone = span_chains.nothing_intervenes(chain, self._processor)
            service = {name: text for name, text in span.resource.attributes.items() if name == SERVICE_NAME}
            source = self._sources.of(self._codec.resource(Resource(service)), b"")
            if len(self._verdicts) >= MOST_VERDICTS:
                self._verdicts = {}
            self._verdicts[id(chain)] = verdict = Verdict(
                chain, snapshot, alone and self._encodes_natively, source
            )
        return verdict

    def watch(self) -> bool:
        """Start the heartbeats. False if that fails."""
        if not self._processor._handle.options.drain_millis:  # nothing of ours would otherwise see an exit
            exit_hooks.on_normal_exit(self.stop)
        return polling.add(self._beat)

    # The polling thread

    def _beat(self) -> None:
        """Record that the process lives, and store what its open spans have gained."""
        ring = self._inlet.ring
        due = ring.heartbeat()
        unpatched = bool(due) and not self._processor._handle.find_patch()
        for entry in due:
            if (span := entry()) is None:
                continue
            if getattr(span, "end_time", None) is None:
                _native.refresh_span(self.intake, entry, span, unpatched and span_chains.has_own_end(span))
            else:  # a wrapper that we cannot see has withheld it, or it is on its way to us
                entry.note_ended()
        if self.untracked and not self._warned:
            self._warned = True
            diagnostics.warn_once(
                f"some open spans for {self._name} are too many or too large to be tracked, so "
                "they would be lost if the process died. Check for spans that are never ended"
            )
        if not ring.open_state()[1]:
            polling.remove(self._beat)
            if ring.open_state()[1]:  # a span has started meanwhile
                polling.add(self._beat)

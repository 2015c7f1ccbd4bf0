import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar, final

from _typeshed import ReadableBuffer
from typing_extensions import disjoint_base

# os/interrupts.c

def is_interrupt(error: BaseException, /) -> bool:
    """Whether it must reach the application: a signal handler raised it, or it is not an `Exception`."""

# os/threads.c

USES_LINUX: bool
"""Whether files may be mapped and /proc read: on Linux, unless the build defined BATCHPROC_UNMAPPED."""

@final
class Notifier:
    """Wakes one waiter. A notification that nobody is waiting for is kept for the next wait."""

    def notify(self) -> None: ...
    def wait(self, seconds: float, /) -> bool:
        """False on a timeout or a signal. It may return early, so loop on your own condition."""

def start_thread(function: Callable[[], object], name: str, /) -> None: ...
def call_on_main_thread(function: Callable[[], object], /) -> None:
    """Call it when that thread next runs Python code. It is skipped if CPython's queue of calls is full."""

own_greenlet: ContextVar[bool]
"""True in a greenlet that makes a call for one of our threads. `on_own_thread` is then true as well."""

def on_own_thread() -> bool: ...
def fork_generation() -> int: ...
def descriptor_identity(descriptor: int, /) -> tuple[int, int] | None:
    """The device and inode of a socket, or None if the descriptor is not open."""

def monotonic() -> float: ...
def time_ns() -> int: ...

# encode/codec.c

@final
class Codec:
    """One signal's encoder. `batchproc.internals.layout.codec` makes them."""

    def __new__(
        cls,
        signal: int,
        shapes: dict[str, tuple[type, dict[str, object], object]],
        kinds: tuple[object, ...],
        levels: tuple[object, ...],
        default_resource: Callable[[], object],
    ) -> Codec: ...
    def resource(self, resource: object, /) -> bytes:
        """The fields of ResourceSpans or ResourceLogs, other than the scopes."""

    def scope(self, scope: object, /) -> bytes:
        """The fields of ScopeSpans or ScopeLogs, other than the records."""

    def encode(self, record: object, limit: int = ..., /) -> bytes:
        """The fields of the Span or LogRecord. OverflowError past `limit` bytes, by default 64 MiB."""

    def collection(self, data: object, limit: int, /) -> tuple[bytes, int, int, int, str | None]:
        """The request for a `MetricsData`, and how many data points are in it.

        Then come the counts of those left out as unencodable, and as growing past `limit` bytes, and the
        name of a metric that lost one.
        """

    def priority(self, record: object, /) -> int: ...
    def wanted(self, record: object, /) -> bool:
        """False for a span that is not sampled."""

    def source(self, record: object, /) -> tuple[object, object]:
        """The record's resource and scope."""

# proto/requests.c

_Payload = TypeVar("_Payload", bound=ReadableBuffer)
_Fault: TypeAlias = tuple[str, list[tuple[int, int]]] | None

def survey(signal: int, payload: ReadableBuffer, /) -> tuple[int, int, int]:
    """Count a serialized request's records by priority: high, normal, low. ValueError on bad framing."""

def split(
    signal: int,
    payload: _Payload,
    max_bytes: int,
    max_items: int,
    priorities: int = 7,
    *,
    record: int = -1,
    inverted: bool = False,
) -> list[tuple[_Payload | bytes, int]]:
    """Cut a request into standalone requests, in order, each with its record count.

    *priorities* is a mask of the records to keep. *record* is the index of one to leave out or, if
    *inverted*, of the only one to keep. Every piece has a record, so there may be no pieces.
    A payload that fits is returned itself. A piece exceeds *max_bytes* only if it has one record, or if
    its resource and scope take over half of *max_bytes*. It then holds about as many bytes of records,
    so only a lower *max_items* is sure to make it smaller. A resource, scope or metric without records
    goes with the normal priority, where a piece has room for it.
    """

def find_fault(schema: bytes, payload: ReadableBuffer, /) -> _Fault:
    """The first violation of the schema (see proto/schema.h), and the (field number, index) steps to it."""

# proto/repair.c

def repair_request(schema: bytes, roles: bytes, payload: ReadableBuffer, /) -> tuple[bytes, int, _Fault]:
    """A valid copy, the number of records left out of it, and the first fault that could not be repaired.

    Raises ValueError if the request's own fields cannot be told apart.
    """

# proto/json.c

def encode_document(plan: object, document: object, most_depth: int, fault: list[str], /) -> bytes:
    """Parsed JSON as protobuf, in which each value that cannot be converted has the wrong wire type.

    *fault* gets the cause of the first such value, and then the names that lead to it, innermost first.
    """

# proto/resources.c

def resources(payload: ReadableBuffer, most: int = ..., /) -> list[tuple[bytes, int]]:
    """For each top-level entry of a request, its serialized resource and the offset at which it ends."""

def series(payload: ReadableBuffer, /) -> list[int]:
    """For each point of a metrics request, a hash of its metric's name and its attributes."""

# rules/. batchproc/otlp/rules/compiled.py documents the arguments.

@final
class Rule:
    def __new__(cls, *fields: object) -> Rule: ...
    def count(self, dropped: int, /) -> int:
        """Add to the records that it has dropped, and return their total."""

def apply_rule(rule: Rule, request: bytes, limit: int = ..., /) -> tuple[bytes, int, bool]:
    """The valid request after the rule, which is the same object if nothing changed. Then the records that it
    dropped, which it does not count, and whether its conditions held for any resource and scope.

    Raises OverflowError if the result, or the work, would be out of proportion to *limit* bytes.
    """

# os/sigterm.c

def sigterm_take(handler: Callable[..., object], /) -> bool:
    """Install *handler* if SIGTERM has its default action, with a C handler that runs before it.

    True if the main thread should repeat the call. Until it does, only the C handler is installed.
    """

def sigterm_give_back(handler: Callable[..., object], /) -> bool:
    """Restore the default action if *handler* is in place. True if the main thread must repeat the call."""

def sigterm_watch(on_signal: Callable[[], object], seconds: float, /) -> None:
    """At SIGTERM, call *on_signal* on a new thread, and kill the process *seconds* later.

    With 0, which a forked child starts with, no thread watches and the signal kills at once.
    Only the first *on_signal* is kept.
    """

def sigterm_start_clock() -> None:
    """Start the countdown, as the C handler does when the signal arrives. It does nothing as PID 1."""

def sigterm_seconds_left() -> float | None:
    """Until the process is killed, if the countdown has started."""

def sigterm_die() -> None: ...

# queue/ring.c, push.c, segments.c, chunk.c and open_spans.c

@final
class ResourceScope:
    """The encoded resource and scope that many records share or, for whole requests, their tenant."""

@final
class Ring:
    """The bounded queue between producers and the builder. Its own critical section guards it."""

    def __new__(
        cls,
        notifier: Notifier,
        *,
        encodes: bool = True,
        blocks: bool = False,
        max_bytes: int,
        max_items: int,
        min_items: int = 0,
        grow: Callable[[Ring, int], bool] | None = None,
        grow_slots: Callable[[Ring, int], bool | None] | None = None,
        start: Callable[[], bool] | None = None,
    ) -> Ring:
        """A producer calls *start* before it adds to a ring with no builder. False means that none starts."""

    def claim_builder(self) -> bool:
        """Record that a builder thread is being started. False if one is already starting or running."""

    def release_builder(self) -> None: ...
    def resource_scope(self, head: bytes, scope: bytes | None, /) -> ResourceScope: ...
    def append(
        self, resource_scope: ResourceScope, body: bytes, count: int, priority: int, reserved: bool, /
    ) -> bool:
        """Queue encoded data, or count it as dropped. False if the ring blocks and is full."""

    def append_object(self, item: object, size: int, wait: bool, /) -> bool:
        """Queue an object, or count it as dropped. False if the ring blocks, is full, and you *wait*."""

    def count_lost(self, unencodable: int, too_large: int, queue_full: int, /) -> None: ...
    def take(self, max_items: int, max_bytes: int, by_priority: bool, /) -> Chunk: ...
    def take_objects(self, most: int, most_bytes: int, /) -> tuple[list[object], int]:
        """At least one of the oldest objects, if there is any, and their estimated size."""

    def state(self) -> tuple[int, int, int, int, int, int, int, bool, int]:
        """The fields of `pipeline.builder.RingState`."""

    def counts(self) -> tuple[int, tuple[int, int, int, int]]:
        """Records received, and dropped by reason."""

    def charge(self, size: int, items: int, lowest_priority: int, /) -> None:
        """Say how much of the budget the store is using."""

    def arm(self, items: int, size: int, /) -> None:
        """Wake the notifier, once, when this many records or bytes are waiting."""

    def watch_for_loss(self) -> None:
        """Wake the notifier at the next drop."""

    def close(self) -> None: ...
    def add_segment(self, fd: int, path: str, header: bytes, size: int, for_slots: bool, /) -> None:
        """Map an empty file, for records or open spans. OSError with ENOTSUP if that is not safe."""

    def disown_segments(self) -> None:
        """Put no more records in the present segments, whose files are gone."""

    def trim(self, spare_bytes: int, /) -> list[str]:
        """Give up idle segments, and return their files. It must not run during `sync`."""

    def sync(self) -> bool:
        """Wait until mapped records are on the device. False if any are not mapped. Builder thread only."""

    def stop_tracking(self, empties: bool, /) -> None:
        """Add and store no more open spans. If it *empties*, it also takes them off the disk."""

    def open_spans(self) -> list[OpenSpan]: ...
    def open_state(self) -> tuple[int, bool]:
        """How many spans have gone untracked, and whether heartbeats are still wanted."""

    def heartbeat(self) -> list[OpenSpan]:
        """Record that the process lives. Returns the open spans whose turn it is to be stored again."""

@final
class OpenSpan(weakref.ref[Any]):
    """A ring's entry for a span that has started. It leaves the ring when the span ends or is collected."""

    def earliest_end(self) -> int:
        """The end of a child that was given one in the future, or 0."""

    def note_ended(self) -> None:
        """The fifth call removes the entry."""

@final
class Chunk:
    """Records taken from a ring, in groups by resource and scope.

    A *layout* describes one request: literal bytes, and the indexes of groups whose records go between them.
    """

    @property
    def damaged(self) -> int:
        """Records left out because their file was truncated or overwritten."""

    @property
    def mapped(self) -> bool:
        """Whether all its records are in sound files."""

    @property
    def in_files(self) -> bool:
        """Whether any of its records is in a file, even one that may be damaged."""

    def groups(self) -> list[tuple[bytes, bytes | None, int, int, int]]:
        """Each group's head, scope, lowest priority, record count and encoded size."""

    def discard_damaged(self) -> bool:
        """Leave out the records whose file has changed. If there are any, earlier layouts are void."""

    def render(self, layout: tuple[bytes | int, ...], /) -> bytes: ...
    def release(self, layout: tuple[bytes | int, ...], /) -> None: ...

# sdk/deferred.c

_ByRecord: TypeAlias = dict[int, DeferredCommit]
_Current: TypeAlias = ContextVar[DeferredCommit | None]

@final
class DeferredCommit:
    """The commits that wait for a chain of processors to return. As it ends, it leaves *by_record*."""

    def __new__(cls, by_record: _ByRecord, chain: object, record: object, /) -> DeferredCommit: ...
    @property
    def chain(self) -> object: ...
    def then(self, queue: Callable[[Any], object], record: object, /) -> None:
        """Call `queue(record)` when the deferred commit ends, or now if it has."""

    def take(self) -> list[tuple[Callable[[Any], object], object]]:
        """Remove and return the calls that `then` has queued."""

    def end(self) -> None: ...

def find_deferred(by_record: _ByRecord, current: _Current, record: object, /) -> DeferredCommit | None:
    """The record's deferred commit, or else the context's. None if there is none, or it has ended."""

def run_deferred(
    by_record: _ByRecord, current: _Current, chain: object, method: Any, args: Any, kwargs: Any, /
) -> object:
    """Call the chain's *method*. Commits of its first argument, the record, wait until it returns."""

# sdk/intake.c

@final
class Intake:
    def __new__(
        cls,
        ring: Ring,
        codec: Codec,
        resolver: object,
        tracker: object,
        deferred_of: Callable[[object], DeferredCommit | None],
        prioritize: Callable[[object], int] | None,
        snapshot: Callable[[object], object] | None,
        encode: Callable[[object], bytes] | None,
        /,
    ) -> Intake: ...
    def commit(self, record: object, no_wait: bool = ..., /) -> None: ...
    def accelerated(self) -> int:
        """How many spans it has been given as they were in the accelerator."""

    def encode_held(self, most: int, /) -> None: ...
    def forget(self) -> None: ...

# sdk/tracking.c

def refresh_span(intake: Intake, entry: OpenSpan, span: object, may_have_text: bool, /) -> None:
    """Store an open span as it is now."""

# sdk/snapshot.c

@final
class Snapshot:
    def __new__(cls, *triples: object) -> Snapshot:
        """Each triple is one of these.

        - A dict, a key and its value, or the dict again if the key is absent.
        - A dict, None and its size.
        - Any other object, None, and its class or the version of that.
        """

    def holds(self) -> bool: ...

# accelerator/. batchproc/internals/accelerator documents the arguments.

@final
class FastMethod:
    __wrapped__: Any
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...

def fast_method(
    name: str,
    original: object,
    parameters: tuple[str | None, ...],
    positional: int,
    helper: object,
    inherited_from: type | None,
    /,
) -> FastMethod: ...

@disjoint_base
class PlainSpan: ...

@final
class SpanField:
    def __new__(cls, name: str, index: int, /) -> SpanField: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...

@final
class Activation:
    def __enter__(self) -> Any: ...
    def __exit__(self, *error: object) -> bool: ...
    def __call__(self, func: Any) -> Any: ...

@final
class TracerPlan:
    def __new__(cls, namespace: Any, snapshot: Snapshot, api: Any, details: Any, /) -> TracerPlan: ...

@final
class InstrumentPlan:
    def __new__(cls, namespace: Any, snapshot: Snapshot, api: Any, details: Any, /) -> InstrumentPlan: ...

@final
class Series:
    def __new__(cls, *fields: object) -> Series: ...

# sdk/processor.c

@disjoint_base
class ProcessorBase:
    """Subclasses add `_open_intake(record, patched) -> Intake | None`; for logs, `_is_recursive()` too."""

    def _set_patched(self, patched: bool, snapshot: Snapshot, /) -> None:
        """Choose between two intakes. Once the *snapshot* is out of date, `_check_patches()` chooses."""

    def _track_spans(self, wanted: bool, /) -> None:
        """Whether the next two methods do anything."""

    def _on_start(self, span: object, parent_context: object = None) -> None: ...
    def _track_in_memory(self, span: object, /) -> None: ...
    def _untrack(self, span: object, /) -> None: ...
    def _on_end(self, span: object) -> None: ...
    def _on_emit(self, log_record: object) -> None: ...

def class_version(cls: type, any_name: str, /) -> int:
    """A number that changes when the class or one of its bases does. 0 if Python has run out of them."""

def note_collection(phase: str, info: object, /) -> None:
    """For `gc.callbacks`."""

def collecting() -> bool:
    """Whether this thread is inside the garbage collector, as far as `note_collection` has been told."""

# queue/frames.c

def write_frames(frames: tuple[tuple[int, int, bytes], ...], /) -> bytes:
    """A file of (kind, priority, body) frames. A tenant's frame is the parent of the next."""

def read_frames(file: bytes, /) -> tuple[list[tuple[int, int, int, int, bytes]], int]:
    """The intact, unsettled frames as (offset, kind, parent, priority, body), and the bytes of damage."""

# os/files.c

@final
class Claim:
    """A lock that lasts until it is released or this process dies. BlockingIOError if it is taken."""

    def __new__(cls, path: str, *, create: bool = False, lasting: bool = False) -> Claim:
        """A *lasting* claim also maps the file, which on most of Linux holds the lock with no descriptor."""

    @property
    def held(self) -> bool:
        """False once it is released, or the application has closed its descriptor."""

    def release(self) -> None: ...

def open_file(path: str, flags: int, /) -> int:
    """`os.open` with mode 0600, on a descriptor that the application is unlikely to be given next.

    On Windows it is binary instead, and others may rename or delete the file while it is open.
    """

if sys.platform != "win32":
    def list_folder(path: str, /) -> str:
        """A folder's names, each followed by a slash, read through such a descriptor."""

# os/counters.c

@final
class Counters:
    """Eight atomic integers: the first 64 bytes of a file, or private memory if it cannot be mapped."""

    def __new__(cls, fd: int = -1, /) -> Counters: ...
    @property
    def shared(self) -> bool: ...
    def add(self, index: int, change: int, /) -> int:
        """Returns the new value."""

    def set(self, index: int, value: int, /) -> None: ...
